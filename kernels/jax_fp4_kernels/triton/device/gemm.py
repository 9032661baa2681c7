"""The block-scaled GEMM and the sum of its split-K parts.

Ownership: a program owns one TILE_N x TILE_M tile of one batch entry or group, over one range of
  K. It computes the transposed tile, `b @ a.T`, so that decoded weights go from registers straight
  into the MMA and a few rows of `a` fill its short side.
Order: programs walk down BAND tiles of M before they move along N, so those in flight share
  weights and activations in L2.
Split-K: each range writes its own float32 sums, and `sum_splits` adds them in order.
"""

import triton
import triton.language as tl

from jax_fp4_kernels.triton.device.formats import decode_bfloat16, quantize_mxfp4
from jax_fp4_kernels.triton.device.layouts import load_dense, load_fp4, load_global_scale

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
def _find_group(group_sizes, groups, tile, m, GROUPS: tl.constexpr, TILE_M: tl.constexpr):
    """The group that owns row tile `tile`, the tile's first row and the group's end.

    The rows left over make one more group, number `groups`. A spare tile gets no rows.
    """
    index = tl.arange(0, GROUPS)
    sizes = tl.maximum(tl.load(group_sizes + index, index < groups, m), 0).to(tl.int64)
    total = tl.cumsum(sizes, 0)
    starts = tl.minimum(total - sizes, m).to(tl.int32)
    ends = tl.minimum(total, m).to(tl.int32)
    tiles = tl.cdiv(ends - starts, TILE_M)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (within >= 0) & (within < tiles)
    return (
        tl.sum(tl.where(mine, index, 0)),
        tl.sum(tl.where(mine, starts + within * TILE_M, 0)),
        tl.sum(tl.where(mine, ends, 0)),
    )


@triton.jit
def _scaled_dot(b, b_scales, a, a_scales, sums, BLOCK: tl.constexpr):
    if BLOCK == 16:  # The instruction's E4M3 has no sign, and wants that bit clear.
        a_scales = (a_scales & 0x7F).to(tl.float8e4nv, bitcast=True)
        b_scales = (b_scales & 0x7F).to(tl.float8e4nv, bitcast=True)
    return tl.dot_scaled(b, b_scales, "e2m1", a.T, a_scales, "e2m1", sums)


@triton.jit
def _store_rows(out, tile, live, rows, n):
    """Stores the first `rows` of a transposed tile, few enough at a time that nothing spills."""
    HEIGHT: tl.constexpr = tile.shape[1]
    if HEIGHT > 64:
        first, second = tile.reshape(tile.shape[0], 2, HEIGHT // 2).permute(0, 2, 1).split()
        _store_rows(out, first, live, rows, n)
        if rows > HEIGHT // 2:
            _store_rows(out + n.to(tl.int64) * (HEIGHT // 2), second, live, rows - HEIGHT // 2, n)
    else:
        row = tl.arange(0, HEIGHT)[None, :]
        tl.store(out + row.to(tl.int64) * n, tile, live & (row < rows))


@triton.jit
def gemm(
    out, a, a_scales, b, b_scales, group_sizes, a_global, b_global, bias,
    batches, m, n, k, blocks, a_batched, b_batched, row_tiles, steps_per_split, carry,
    A_FORM: tl.constexpr, A_LAYOUT: tl.constexpr, B_LAYOUT: tl.constexpr, BLOCK: tl.constexpr,
    GROUPS: tl.constexpr, HAS_BFLOAT16: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """Writes `out [splits, batches, m, n]`. GROUPS is 0, or a power of two above `batches`.

    A_FORM is "bfloat16"; "pair", two bfloat16 matrices that add up to `a`; "fp4", for the native
    instruction; or "quantize", dense values that become MXFP4 on the way to it.
    """
    column_tiles = tl.cdiv(n, TILE_N)
    tile = tl.program_id(0) % (row_tiles * column_tiles)
    plane = tl.program_id(0) // (row_tiles * column_tiles)
    band_start = tile // (BAND * column_tiles) * BAND
    band_height = tl.minimum(row_tiles - band_start, BAND)
    in_band = tile % (BAND * column_tiles)
    row_tile = band_start + in_band % band_height
    column = in_band // band_height * TILE_N + tl.arange(0, TILE_N)

    steps = tl.cdiv(blocks, TILE_K // BLOCK)
    if GROUPS:
        batch, first_row, end_row = _find_group(group_sizes, batches, row_tile, m, GROUPS, TILE_M)
        if first_row >= end_row:
            return
        served = batch < batches
        first_step = 0
        end_step = tl.where(served, steps, 0)
    else:
        batch, first_row, end_row = plane % batches, row_tile * TILE_M, m
        served = True
        first_step = plane // batches * steps_per_split
        end_step = tl.minimum(first_step + steps_per_split, steps)
    batch = batch.to(tl.int64)
    row = first_row + tl.arange(0, TILE_M)
    live_row, live_column = row < end_row, column < n
    a_index, b_index = batch * a_batched, batch * b_batched

    sums = tl.zeros((TILE_N, TILE_M), tl.float32)
    for step in range(first_step, end_step):
        w, w_scales = load_fp4(
            b, b_scales, b_index, column, live_column, step, n, blocks, BLOCK, B_LAYOUT, TILE_K
        )
        if A_FORM == "fp4":
            x, x_scales = load_fp4(
                a, a_scales, a_index, row, live_row, step, m, blocks, BLOCK, A_LAYOUT, TILE_K
            )
            sums = _scaled_dot(w, w_scales, x, x_scales, sums, BLOCK)
        elif A_FORM == "quantize":
            dense = load_dense(a, a_index, row, live_row, step, m, k, TILE_K)
            x, x_scales = quantize_mxfp4(dense, carry)
            sums = _scaled_dot(w, w_scales, x, x_scales, sums, BLOCK)
        else:
            PARTS: tl.constexpr = 2 if A_FORM == "pair" else 1
            weights = decode_bfloat16(w, w_scales, BLOCK, HAS_BFLOAT16)
            for part in tl.static_range(PARTS):
                x = load_dense(a, a_index * PARTS + part, row, live_row, step, m, k, TILE_K)
                sums = tl.dot(weights, x.T, sums)

    a_factor = load_global_scale(a_global, batch, row, live_row & served)
    b_factor = load_global_scale(b_global, batch, column, live_column & served)
    offset = _load_bias(bias, (batch * n if GROUPS else 0) + column, live_column & served)
    result = sums * (b_factor[:, None] * a_factor[None, :]) + offset[:, None]
    out += (plane.to(tl.int64) * m + first_row) * n + column[:, None]
    _store_rows(out, result.to(out.dtype.element_ty), live_column[:, None], end_row - first_row, n)


@triton.jit
def sum_splits(out, parts, a_global, b_global, bias, batches, m, n, splits, TILE: tl.constexpr):
    """Adds `parts [splits, batches, m, n]` in order, then scales, adds the bias and rounds."""
    line = (tl.program_id(0) // tl.cdiv(n, TILE)).to(tl.int64)
    column = tl.program_id(0) % tl.cdiv(n, TILE) * TILE + tl.arange(0, TILE)
    batch, row = line.to(tl.int32) // m, line.to(tl.int32) % m
    live = column < n
    sums = tl.zeros((TILE,), tl.float32)
    for split in range(splits):
        sums += tl.load(parts + (line + split * batches * m) * n + column, live, 0.0)
    a_factor = load_global_scale(a_global, batch, row, True)
    b_factor = load_global_scale(b_global, batch, column, live)
    result = sums * (b_factor * a_factor) + _load_bias(bias, column, live)
    tl.store(out + line * n + column, result.to(out.dtype.element_ty), live)
