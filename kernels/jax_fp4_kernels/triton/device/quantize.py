"""The quantisers. A program handles one BLOCK_ROWS x BLOCK_K tile of one matrix, or one row.

Their compile-time parameters:
  SCALE_BLOCK: how many elements share a scale: 32 for MXFP4 and 16 for NVFP4.
  DATA_LAYOUT, SCALE_LAYOUT: the layouts of the codes and of the scales.
  FNUZ: whether FP8 is written for an MI300.
  SEARCH: whether the scale rule is "mse".
  STOCHASTIC, TRANSPOSED, HADAMARD, SQUARE: the options of `problem.Quantize`.
"""

import triton
import triton.language as tl

from jax_fp4_kernels.triton.device.formats import (
    INF_BITS,
    as_bits,
    as_float,
    decode_float32,
    decode_scales,
    spread,
)
from jax_fp4_kernels.triton.device.layouts import (
    data_offsets,
    load_dense,
    load_fp4,
    load_global_scale,
    locate_tile,
    scale_offsets,
    store_dense,
)
from jax_fp4_kernels.triton.device.rounding import (
    encode_e4m3,
    finite_amax,
    nvfp4_global_scale,
    random_bits,
    to_fp4,
)


@triton.jit
def _hadamard(tile):
    """The orthonormal transform of each run of 16, summed in the order that every backend uses."""
    ROWS: tl.constexpr = tile.shape[0]
    RUNS: tl.constexpr = tile.shape[1] // 16
    signs = tl.where(0x4B71 >> tl.arange(0, 16) & 1 != 0, -0.25, 0.25)
    y = tile.to(tl.float32).reshape(ROWS, RUNS, 16) * signs[None, None, :]
    # Each stage pairs neighbours and moves that bit of the index to the top, so four restore it.
    for _ in tl.static_range(4):
        even, odd = y.reshape(ROWS, RUNS, 8, 2).split()
        y = tl.join(even + odd, even - odd).permute(0, 1, 3, 2).reshape(ROWS, RUNS, 16)
    return y.reshape(ROWS, 16 * RUNS)


@triton.jit
def _load_runs(x, live, left, stride, SIZE: tl.constexpr, PIECE: tl.constexpr):
    """Loads a run of SIZE elements from each pointer. Only the first `left` of a run exist.

    Loading a run in pieces and joining them keeps it in one lane, so no later step needs a shuffle.
    """
    if SIZE == PIECE:
        i = tl.arange(0, PIECE)[None, None, :]
        exists = live[:, None, None] & (i < left[None, :, None])
        return tl.load(x[:, :, None] + i * stride, exists, 0)
    else:
        HALF: tl.constexpr = SIZE // 2
        low = _load_runs(x, live, left, stride, HALF, PIECE)
        high = _load_runs(x + HALF * stride, live, left - HALF, stride, HALF, PIECE)
        return tl.join(low, high).permute(0, 1, 3, 2).reshape(x.shape[0], x.shape[1], SIZE)


@triton.jit
def _load_input(
    x, matrix, row, step, rows, k, SCALE_BLOCK: tl.constexpr,
    TRANSPOSED: tl.constexpr, HADAMARD: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    start = step * BLOCK_K + SCALE_BLOCK * tl.arange(0, BLOCK_K // SCALE_BLOCK)
    if TRANSPOSED:
        x += row[:, None] + ((matrix * k + start) * rows)[None, :]
        blocks = _load_runs(x, row < rows, k - start, rows.to(tl.int64), SCALE_BLOCK, 1)
    else:
        x += ((matrix * rows + row) * k)[:, None] + start[None, :]
        PIECE: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
        blocks = _load_runs(x, row < rows, k - start, 1, SCALE_BLOCK, PIECE)
    tile = blocks.reshape(row.shape[0], BLOCK_K)
    if HADAMARD:
        tile = _hadamard(tile)
    return tile


@triton.jit
def quantize(
    data, scales, x, global_scale, seeds, rows, k, blocks, carry,
    data_rows, data_bytes, scale_rows, scale_columns,
    SCALE_BLOCK: tl.constexpr, DATA_LAYOUT: tl.constexpr, SCALE_LAYOUT: tl.constexpr,
    STOCHASTIC: tl.constexpr, SEARCH: tl.constexpr,
    TRANSPOSED: tl.constexpr, HADAMARD: tl.constexpr, SQUARE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Writes the codes and scales, padding included. The grid covers the padded scales."""
    matrix, row, step = locate_tile(scale_rows, scale_columns * SCALE_BLOCK, BLOCK_ROWS, BLOCK_K)
    live = row < rows
    tile = _load_input(x, matrix, row, step, rows, k, SCALE_BLOCK, TRANSPOSED, HADAMARD, BLOCK_K)
    factor, random = None, None
    if SCALE_BLOCK == 16:
        owner = tl.arange(0, 1) if SQUARE else row
        factor = load_global_scale(global_scale, matrix, owner, owner < rows)[:, None]
    if STOCHASTIC:
        random = random_bits(tl.load(seeds + matrix * rows + row, live, 0), step, BLOCK_K)
    packed, scale = to_fp4(tile, carry, factor, random, SCALE_BLOCK, 8, SEARCH, SQUARE, HADAMARD)

    word = step * (BLOCK_K // 8) + tl.arange(0, BLOCK_K // 8)
    offsets = data_offsets(matrix, row, 4 * word, rows, blocks, SCALE_BLOCK, DATA_LAYOUT)
    data = (data + offsets).to(tl.pointer_type(tl.int32))
    tl.store(data, packed, (row < data_rows)[:, None] & (4 * word < data_bytes)[None, :])

    block = step * (BLOCK_K // SCALE_BLOCK) + tl.arange(0, BLOCK_K // SCALE_BLOCK)
    PADDING: tl.constexpr = 127 if SCALE_LAYOUT == "aiter" else 0
    scale = tl.where(live[:, None] & (block < blocks)[None, :], scale, PADDING)
    scales += scale_offsets(matrix, row, block, rows, blocks, SCALE_LAYOUT)
    tl.store(scales, scale, (row < scale_rows)[:, None] & (block < scale_columns)[None, :])


@triton.jit
def tile_maxima(
    out, x, rows, k, TRANSPOSED: tl.constexpr, HADAMARD: tl.constexpr, SQUARE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Each tile's amax over its finite NVFP4 blocks."""
    matrix, row, step = locate_tile(rows, k, BLOCK_ROWS, BLOCK_K)
    tile = _load_input(x, matrix, row, step, rows, k, 16, TRANSPOSED, HADAMARD, BLOCK_K)
    tl.store(out + tl.program_id(0), as_float(tl.max(finite_amax(tile, SQUARE))))


@triton.jit
def find_scales(out, x, k, BLOCK_K: tl.constexpr):
    """The global scale for each row's finite NVFP4 blocks."""
    row = tl.program_id(0) + tl.arange(0, 1)
    largest = tl.zeros((1, BLOCK_K // 16), tl.int32)
    for step in range(tl.cdiv(k, BLOCK_K)):
        tile = load_dense(x, 0, row.to(tl.int64), row >= 0, step, 0, k, BLOCK_K)
        largest = tl.maximum(largest, finite_amax(tile))
    tl.store(out + row, nvfp4_global_scale(tl.max(largest, 1)))


@triton.jit
def round_to_fp8(
    out, factors, data, scales, global_scale, rows, k, blocks,
    SCALE_BLOCK: tl.constexpr, LAYOUT: tl.constexpr, FNUZ: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One column of FP4 weights as E4M3, and the factor that restores its values.

    The weights are divided by the power of two that brings the largest block scale into [32, 64),
    so that none exceeds 384. The factor includes the global scale, and is NaN if any scale is.
    """
    matrix = (tl.program_id(0) // rows).to(tl.int64)
    row = tl.program_id(0) % rows + tl.arange(0, 1)
    largest = tl.zeros((1, BLOCK_K // SCALE_BLOCK), tl.int32)
    for step in range(tl.cdiv(k, BLOCK_K)):
        _, scale = load_fp4(
            data, scales, matrix, row, None, step, rows, blocks, SCALE_BLOCK, LAYOUT, BLOCK_K
        )
        largest = tl.maximum(largest, as_bits(decode_scales(scale, SCALE_BLOCK)))
    bits = tl.max(largest, 1)
    exponent = tl.maximum((bits >> 23) - 5, 1)
    factor = as_float(exponent << 23) * load_global_scale(global_scale, matrix, row, row >= 0)
    factor *= 4.0 if FNUZ else 1.0  # An MI300 reads each operand as half its value.
    tl.store(factors + matrix * rows + row, tl.where(bits < INF_BITS, factor, float("nan")))

    inverse = as_float((254 - exponent) << 23)[:, None]
    for step in range(tl.cdiv(k, BLOCK_K)):
        packed, scale = load_fp4(
            data, scales, matrix, row, None, step, rows, blocks, SCALE_BLOCK, LAYOUT, BLOCK_K
        )
        ratio = tl.where(bits[:, None] < INF_BITS, decode_scales(scale, SCALE_BLOCK) * inverse, 0.0)
        codes = encode_e4m3(decode_float32(packed) * spread(ratio, SCALE_BLOCK), FNUZ)
        store_dense(out, codes, matrix, row, step, rows, k)
