"""The addresses of an FP4 operand's codes and scales, in each layout.

An operand is stored as `[matrices, rows, K]`, where `rows` is M for activations and N for weights.
In every layout, an offset is the sum of a term for the row and a term for the position along K.
`matrix` is a 64-bit integer, and so is the row's term. `blocks` counts the scales in a row.
"""

import triton
import triton.language as tl


@triton.jit
def data_offsets(matrix, row, byte, rows, blocks, SCALE_BLOCK: tl.constexpr, LAYOUT: tl.constexpr):
    if LAYOUT == "aiter":
        band = (matrix * tl.cdiv(rows, 16) + row // 16) * tl.cdiv(blocks, 64 // SCALE_BLOCK) * 512
        return (band + row % 16 * 16)[:, None] + (byte // 16 * 256 + byte % 16)[None, :]
    else:
        return ((matrix * rows + row) * blocks * (SCALE_BLOCK // 2))[:, None] + byte[None, :]


@triton.jit
def scale_offsets(matrix, row, block, rows, blocks, LAYOUT: tl.constexpr):
    if LAYOUT == "aiter":
        band = (matrix * tl.cdiv(rows, 256) * 8 + row // 32) * tl.cdiv(blocks, 8) * 256
        down = band + row % 16 * 4 + row // 16 % 2
        across = block // 8 * 256 + block % 4 * 64 + block // 4 % 2 * 2
    elif LAYOUT == "blocked":
        band = (matrix * tl.cdiv(rows, 128) + row // 128) * tl.cdiv(blocks, 4) * 512
        down = band + row % 32 * 16 + row // 32 % 4 * 4
        across = block // 4 * 512 + block % 4
    else:
        down = (matrix * rows + row) * blocks
        across = block
    return down[:, None] + across[None, :]


@triton.jit
def _load(pointers, live, index, end, EVEN_K: tl.constexpr):
    """A load that gives zero where `index >= end`, and in rows that the optional `live` masks."""
    if live is None and EVEN_K:
        return tl.load(pointers)
    elif live is None:
        return tl.load(pointers, (index < end)[None, :], 0.0)
    else:
        return tl.load(pointers, live[:, None] & (index < end)[None, :], 0.0)


@triton.jit
def load_fp4(
    data, scales, matrix, row, live, step, rows, blocks, SCALE_BLOCK: tl.constexpr,
    LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr = False,
):  # fmt: skip
    """Tile `step` along K of the `live` rows. Padding, which may hold NaN, is not read."""
    byte = step * (BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)
    block = step * (BLOCK_K // SCALE_BLOCK) + tl.arange(0, BLOCK_K // SCALE_BLOCK)
    data += data_offsets(matrix, row, byte, rows, blocks, SCALE_BLOCK, LAYOUT)
    scales += scale_offsets(matrix, row, block, rows, blocks, LAYOUT)
    return (
        _load(data, live, byte, blocks * (SCALE_BLOCK // 2), EVEN_K),
        _load(scales, live, block, blocks, EVEN_K),
    )


@triton.jit
def load_dense(
    x, matrix, row, live, step, rows, k, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr = False
):
    column = step * BLOCK_K + tl.arange(0, BLOCK_K)
    x += ((matrix * rows + row) * k)[:, None] + column[None, :]
    return _load(x, live, column, k, EVEN_K)


@triton.jit
def store_dense(out, tile, matrix, row, step, rows, k):
    column = step * tile.shape[1] + tl.arange(0, tile.shape[1])
    out += ((matrix * rows + row) * k)[:, None] + column[None, :]
    tl.store(out, tile.to(out.dtype.element_ty), (row < rows)[:, None] & (column < k)[None, :])


@triton.jit
def store_fp4(data, scales, fp4, place, SCALE_BLOCK: tl.constexpr, SCALE_LAYOUT: tl.constexpr):
    """Stores the words of codes and the scales that `to_fp4` made of a tile. Codes are plain.

    `place` is (matrix, row indices, mask of valid rows, first column, the operand's `rows`, its
    `blocks`). In the blocked layout, the padding along K gets the scales of the tile's zeros.
    """
    matrix, row, live, first_column, rows, blocks = place
    word, row_words = first_column // 8 + tl.arange(0, fp4[0].shape[1]), blocks * (SCALE_BLOCK // 8)
    data = data.to(tl.pointer_type(tl.int32)) + ((matrix * rows + row) * row_words)[:, None]
    tl.store(data + word[None, :], fp4[0], live[:, None] & (word < row_words)[None, :])
    block = first_column // SCALE_BLOCK + tl.arange(0, fp4[1].shape[1])
    end = tl.cdiv(blocks, 4) * 4 if SCALE_LAYOUT == "blocked" else blocks
    scales += scale_offsets(matrix, row, block, rows, blocks, SCALE_LAYOUT)
    tl.store(scales, fp4[1], live[:, None] & (block < end)[None, :])


@triton.jit
def locate_tile(rows, k, BLOCK_ROWS: tl.constexpr, BLOCK_K: tl.constexpr):
    """This program's matrix, rows and step along K, when the grid covers `[matrices, rows, k]`."""
    across, down = tl.cdiv(k, BLOCK_K), tl.cdiv(rows, BLOCK_ROWS)
    band = tl.program_id(0) // across
    row = band % down * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    return (band // down).to(tl.int64), row, tl.program_id(0) % across


@triton.jit
def load_global_scale(scale, batch, row, live):
    """One factor per row. `scale` is (pointer, present, batch stride, row stride)."""
    pointer, present, by_batch, by_row = scale
    return tl.load(pointer + batch * by_batch + row * by_row, live & (present != 0), 1.0)
