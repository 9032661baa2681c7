"""The block-scaled GEMM.

Ownership: a program owns one BLOCK_N x BLOCK_M tile of one batch entry or group, over one range of
  K. It computes the transposed tile, `b @ a.T`, so that decoded weights go from registers straight
  into the MMA and a few rows of `a` fill its short side.
"""

import triton
import triton.language as tl

from jax_fp4_kernels.triton.device.formats import decode_bfloat16
from jax_fp4_kernels.triton.device.layouts import load_dense, load_fp4
from jax_fp4_kernels.triton.device.product import finish, locate
from jax_fp4_kernels.triton.device.rounding import to_fp4


@triton.jit
def _scaled_dot(b, b_scales, a, a_scales, sums, SCALE_BLOCK: tl.constexpr):
    if SCALE_BLOCK == 16:  # The instruction's E4M3 has no sign, and wants that bit clear.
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
    A_FORM: tl.constexpr, A_LAYOUT: tl.constexpr, B_LAYOUT: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    GROUPS: tl.constexpr, HAS_BFLOAT16: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Writes `out [splits, batches, m, n]`. GROUPS is 0, or a power of two above `batches`.

    A_FORM is "bfloat16"; "pair", two bfloat16 matrices that add up to `a`; "fp4" or "fp8", for
    the native instruction; or "quantize", dense values that become MXFP4 on the way to it.
    """
    groups = tl.arange(0, GROUPS) if GROUPS else None
    plane, batch, first_row, end_row, first_column, first_step, end_step = locate(
        group_sizes, groups, batches, m, n, row_tiles, tl.cdiv(blocks, BLOCK_K // SCALE_BLOCK),
        steps_per_split, BLOCK_M, BLOCK_N,
    )  # fmt: skip
    if first_row >= end_row:
        return
    served = batch < batches
    column = first_column + tl.arange(0, BLOCK_N)
    batch = batch.to(tl.int64)
    row = first_row + tl.arange(0, BLOCK_M)
    live_row, live_column = row < end_row, column < n
    a_index, b_index = batch * a_batched, batch * b_batched

    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(first_step, end_step):
        w, w_scales = load_fp4(
            b,
            b_scales,
            b_index,
            column,
            live_column,
            step,
            n,
            blocks,
            SCALE_BLOCK,
            B_LAYOUT,
            BLOCK_K,
        )
        if A_FORM == "fp4":
            x, x_scales = load_fp4(
                a, a_scales, a_index, row, live_row, step, m, blocks, SCALE_BLOCK, A_LAYOUT, BLOCK_K
            )
            sums = _scaled_dot(w, w_scales, x, x_scales, sums, SCALE_BLOCK)
        elif A_FORM == "fp8":  # Its one scale for each row comes in the epilogue.
            x = load_dense(a, a_index, row, live_row, step, m, k, BLOCK_K)
            ones = tl.full((BLOCK_M, BLOCK_K // 32), 127, tl.uint8)
            sums = tl.dot_scaled(w, w_scales, "e2m1", x.T, ones, "e4m3", sums)
        elif A_FORM == "quantize":
            dense = load_dense(a, a_index, row, live_row, step, m, k, BLOCK_K)
            x, x_scales = to_fp4(dense, carry, None, None, 32, 2)
            sums = _scaled_dot(w, w_scales, x.to(tl.uint8), x_scales, sums, SCALE_BLOCK)
        else:
            PARTS: tl.constexpr = 2 if A_FORM == "pair" else 1
            weights = decode_bfloat16(w, w_scales, SCALE_BLOCK, HAS_BFLOAT16)
            for part in tl.static_range(PARTS):
                x = load_dense(a, a_index * PARTS + part, row, live_row, step, m, k, BLOCK_K)
                sums = tl.dot(weights, x.T, sums)

    result = finish(
        sums, a_global, b_global, bias, batch, batch * n if GROUPS else 0,
        row[None, :], column[:, None], live_row[None, :] & served, live_column[:, None] & served,
    )  # fmt: skip
    out += (plane.to(tl.int64) * m + first_row) * n + column[:, None]
    _store_rows(out, result.to(out.dtype.element_ty), live_column[:, None], end_row - first_row, n)
