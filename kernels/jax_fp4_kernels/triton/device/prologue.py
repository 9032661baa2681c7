"""The kernel that prepares activations a row at a time: it computes, rotates and quantises them.

Ownership: a program owns one row, and goes along it BLOCK_K elements at a time.
Why fast: the unquantised values never go to memory. Each sum, and a global scale for the row, takes
  one more pass over the inputs, which are then in the cache.
"""

import triton
import triton.language as tl

from jax_fp4_kernels.triton.device.expression import evaluate
from jax_fp4_kernels.triton.device.formats import INF_BITS, NAN_BITS, as_bits, as_float, split_terms
from jax_fp4_kernels.triton.device.layouts import load_global_scale, store_fp4
from jax_fp4_kernels.triton.device.rounding import (
    encode_e4m3,
    finite_amax,
    nvfp4_global_scale,
    to_fp4,
)


@triton.constexpr_function
def _dtype(name):
    return getattr(tl, name)


@triton.jit
def _load_rotation(matrix, SIZE: tl.constexpr):
    """A matrix as two bfloat16 terms. If it is smaller than an MMA, it is made block-diagonal."""
    index = tl.arange(0, SIZE if SIZE > 16 else 16)
    row, column = index[:, None], index[None, :]
    on_diagonal = row // SIZE == column // SIZE
    return split_terms(tl.load(matrix + row % SIZE * SIZE + column % SIZE, on_diagonal, 0.0))


@triton.jit
def _rotate(x, rotation):
    """Multiplies each run of `x` by the rotation on the tensor cores, keeping 16 bits of both."""
    SIZE: tl.constexpr = rotation[0].shape[0]
    high, low = split_terms(x.reshape(x.shape[0] // SIZE, SIZE))
    # The product of the two low terms is too small to matter.
    small = tl.dot(high, rotation[1], tl.dot(low, rotation[0]))
    return tl.dot(high, rotation[0], small).reshape(x.shape[0])


@triton.jit
def _values(PROGRAM: tl.constexpr, source, column, DTYPE: tl.constexpr):
    """The activations in these columns as a tile of one row, which is zero past the row's end."""
    sums, inputs, rotation, row, k = source
    x = tl.where(column < k, evaluate(PROGRAM, sums, inputs, row, column, True, column < k), 0.0)
    if len(rotation):
        x = _rotate(x, rotation)
    return x.to(_dtype(DTYPE)).to(tl.float32)[None, :]


@triton.jit
def _row_scale(
    PROGRAM: tl.constexpr, source, DTYPE: tl.constexpr, FP8: tl.constexpr, BLOCK_K: tl.constexpr
):
    """The row's global scale. For FP8 it is amax / 448, or NaN if the row is not finite."""
    largest = tl.zeros((1, BLOCK_K if FP8 else BLOCK_K // 16), tl.int32)
    for start in range(0, source[4], BLOCK_K):
        x = _values(PROGRAM, source, start + tl.arange(0, BLOCK_K), DTYPE)
        largest = tl.maximum(largest, as_bits(x) & 0x7FFFFFFF if FP8 else finite_amax(x))
    amax = tl.max(largest, 1)
    if FP8:
        scale = tl.where(amax > 0, tl.maximum(tl.div_rn(as_float(amax), 448.0), 2.0**-126), 1.0)
        return as_float(tl.where(amax < INF_BITS, as_bits(scale), NAN_BITS))
    else:
        return nvfp4_global_scale(amax)


@triton.jit
def prologue(
    out, scales, global_scale, saved, inputs, matrix, m, k, blocks, carry,
    SUMS: tl.constexpr, VALUE: tl.constexpr, SAVED: tl.constexpr, ROTATION: tl.constexpr,
    DTYPE: tl.constexpr, FP8: tl.constexpr, FNUZ: tl.constexpr, SCALE_BLOCK: tl.constexpr,
    SCALE_LAYOUT: tl.constexpr, SEARCH: tl.constexpr, ROW_SCALE: tl.constexpr,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Writes one row of `out` and of each array in `saved`. A matrix has `m` rows.

    Args:
        SUMS, VALUE, SAVED: the programs for each sum's terms, the activations and each saved value.
        ROTATION: the size of the `matrix` that multiplies each run of the activations, or 0.
        DTYPE: the type that the activations are rounded to before they are quantised.
        FP8, FNUZ: whether to quantise to E4M3, and whether an MI300 will read it.
        SCALE_BLOCK: the size of a block if they are quantised to FP4, or else 0.
        carry, SEARCH: the scale rule, as in `to_fp4`.
        ROW_SCALE: whether to compute and write `global_scale`. If not, it is given or absent.
    """
    row, sums = tl.program_id(0).to(tl.int64), ()
    for i in tl.static_range(len(SUMS)):
        total = tl.zeros((BLOCK_K,), tl.float32)
        for start in range(0, k, BLOCK_K):
            column = start + tl.arange(0, BLOCK_K)
            terms = evaluate(SUMS[i], sums, inputs, row, column, True, column < k)
            total += tl.where(column < k, terms, 0.0)
        sums += (tl.sum(total),)
    source = sums, inputs, _load_rotation(matrix, ROTATION) if ROTATION else (), row, k
    batch, own_row = (tl.program_id(0) // m).to(tl.int64), tl.program_id(0) % m + tl.arange(0, 1)
    if ROW_SCALE:
        factor = _row_scale(VALUE, source, DTYPE, FP8, BLOCK_K)
        tl.store(global_scale[0] + batch * m + own_row, factor)
    else:
        factor = load_global_scale(global_scale, batch, own_row, own_row < m)
    factor = factor[:, None]

    for start in range(0, k, BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)
        for i in tl.static_range(len(SAVED)):
            value = evaluate(SAVED[i], sums, inputs, row, column, True, column < k)
            tl.store(saved[i] + row * k + column, value.to(saved[i].dtype.element_ty), column < k)
        x = _values(VALUE, source, column, DTYPE)
        if SCALE_BLOCK:
            fp4 = to_fp4(x, carry, factor, None, SCALE_BLOCK, 8, SEARCH)
            place = batch, own_row, own_row < m, start, m, blocks
            store_fp4(out, scales, fp4, place, SCALE_BLOCK, SCALE_LAYOUT)
        else:
            if FP8:
                x = encode_e4m3(tl.where(factor == factor, tl.div_rn(x, factor), 0.0), FNUZ)
            column = column[None, :]
            tl.store(out + row * k + column, x.to(out.dtype.element_ty), column < k)
