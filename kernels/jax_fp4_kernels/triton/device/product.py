"""What the product kernels share: which tile a program owns, the epilogue and split-K's sum.

Order: programs walk down BAND tiles of M before they move along N, so those in flight share
  weights and activations in L2.
Split-K: each range of K writes its own float32 sums, and `sum_splits` adds them in order.
"""

import triton
import triton.language as tl

from jax_fp4_kernels.triton.device.layouts import load_global_scale

BAND = tl.constexpr(8)


@triton.jit
def _load_bias(bias, index, live):
    """`bias` is (pointer, kind): 0 for none, then bfloat16, float16, float32."""
    pointer, kind = bias
    narrow = tl.load(pointer.to(tl.pointer_type(tl.int16)) + index, live & (kind % 3 != 0), 0)
    wide = tl.load(pointer + index, live & (kind == 3), 0.0)
    from_bfloat16 = narrow.to(tl.bfloat16, bitcast=True).to(tl.float32)
    from_float16 = narrow.to(tl.float16, bitcast=True).to(tl.float32)
    return tl.where(kind == 1, from_bfloat16, tl.where(kind == 2, from_float16, wide))


@triton.jit
def _find_group(group_sizes, index, groups, tile, m, BLOCK_M: tl.constexpr):
    """The group that owns row tile `tile`, the tile's first row and the group's end.

    The rows left over make one more group, number `groups`. A spare tile gets no rows.
    """
    sizes = tl.maximum(tl.load(group_sizes + index, index < groups, m), 0).to(tl.int64)
    total = tl.cumsum(sizes, 0)
    starts = tl.minimum(total - sizes, m).to(tl.int32)
    ends = tl.minimum(total, m).to(tl.int32)
    tiles = tl.cdiv(ends - starts, BLOCK_M)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (within >= 0) & (within < tiles)
    return (
        tl.sum(tl.where(mine, index, 0)),
        tl.sum(tl.where(mine, starts + within * BLOCK_M, 0)),
        tl.sum(tl.where(mine, ends, 0)),
    )


@triton.jit
def locate(
    group_sizes, group_index, batches, m, n, row_tiles, steps, steps_per_split,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """This program's plane of the output, batch entry or group, rows, first column and steps of K.

    `group_index` is None, or a range that goes beyond `batches`. A spare program gets no rows, and
    the rows beyond the groups get no steps.
    """
    column_tiles = tl.cdiv(n, BLOCK_N)
    tile = tl.program_id(0) % (row_tiles * column_tiles)
    plane = tl.program_id(0) // (row_tiles * column_tiles)
    band_start = tile // (BAND * column_tiles) * BAND
    band_height = tl.minimum(row_tiles - band_start, BAND)
    in_band = tile % (BAND * column_tiles)
    row_tile = band_start + in_band % band_height
    if group_index is None:
        batch, first_row, end_row = plane % batches, row_tile * BLOCK_M, m
        first_step = plane // batches * steps_per_split
        end_step = tl.minimum(first_step + steps_per_split, steps)
    else:
        batch, first_row, end_row = _find_group(
            group_sizes, group_index, batches, row_tile, m, BLOCK_M
        )
        first_step = 0
        end_step = tl.where(batch < batches, steps, 0)
    return plane, batch, first_row, end_row, in_band // band_height * BLOCK_N, first_step, end_step


@triton.jit
def finish(sums, a_global, b_global, bias, batch, bias_start, row, column, live_row, live_column):
    """`sums` times the global scales, plus the bias. `row` and `column` broadcast against it."""
    a_factor = load_global_scale(a_global, batch, row, live_row)
    b_factor = load_global_scale(b_global, batch, column, live_column)
    # One after the other, since the product of two small scales may flush to zero.
    return sums * b_factor * a_factor + _load_bias(bias, bias_start + column, live_column)


@triton.jit
def sum_splits(out, parts, a_global, b_global, bias, batches, m, n, splits, TILE: tl.constexpr):
    """Adds `parts [splits, batches, m, n]` in order, then scales, adds the bias and rounds."""
    line = (tl.program_id(0) // tl.cdiv(n, TILE)).to(tl.int64)
    column = tl.program_id(0) % tl.cdiv(n, TILE) * TILE + tl.arange(0, TILE)
    batch, row = line.to(tl.int32) // m, line.to(tl.int32) % m
    live = column < n
    sums = tl.zeros((TILE,), tl.float32)
    for first in range(0, splits, 8):
        for i in tl.static_range(8):  # Unrolled, so that the loads wait for memory together.
            offsets = (line + (first + i) * batches * m) * n + column
            sums += tl.load(parts + offsets, live & (first + i < splits), 0.0)
    result = finish(sums, a_global, b_global, bias, batch, 0, row, column, True, live)
    tl.store(out + line * n + column, result.to(out.dtype.element_ty), live)
