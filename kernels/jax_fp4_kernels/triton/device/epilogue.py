"""What follows a product's sums: the global scales, the bias, the fused function and split-K.

A product has one *side*, or two if its function is gated, such as gate and up. The argument
`epilogue` is (the activations' global scale or `()`, each side's global scale and bias, the
function's inputs). FUNCTION is a program for `expression.evaluate`.
"""

import triton
import triton.language as tl

from jax_fp4_kernels.triton.device.expression import evaluate
from jax_fp4_kernels.triton.device.layouts import load_global_scale
from jax_fp4_kernels.triton.device.schedule import find_part


@triton.jit
def _load_bias(bias, matrix, column, live):
    """`bias` is (pointer, kind, group stride, column stride).

    The kind is 0 for none, and then 1 to 3 for bfloat16, float16 and float32. It is a run-time
    value, so that products with and without a bias share a binary.
    """
    pointer, kind, by_group, by_column = bias
    index = matrix * by_group + column * by_column
    narrow = tl.load(pointer + index, live & (kind % 3 != 0), 0)
    wide = tl.load(pointer.to(tl.pointer_type(tl.float32)) + index, live & (kind == 3), 0.0)
    from_bfloat16 = narrow.to(tl.bfloat16, bitcast=True).to(tl.float32)
    from_float16 = narrow.to(tl.float16, bitcast=True).to(tl.float32)
    return tl.where(kind == 1, from_bfloat16, tl.where(kind == 2, from_float16, wide))


@triton.jit
def load_columns(epilogue, matrix, column, live):
    """Each side's global scale and bias. `matrix` is the batch entry or group, in 64 bits."""
    found = ()
    for i in tl.static_range(len(epilogue[1])):
        scale, bias = epilogue[1][i]
        factor = load_global_scale(scale, matrix, column, live)
        found += ((factor, _load_bias(bias, matrix, column, live)),)
    return found


@triton.jit
def scale_and_bias(sums, columns, epilogue, matrix, row, live):
    """Each side's sums times the global scales, plus the bias. `columns` is from `load_columns`."""
    products = ()
    for i in tl.static_range(len(sums)):
        # One scale after the other, since the product of two small ones may flush to zero.
        scaled = sums[i] * columns[i][0]
        if len(epilogue[0]):
            scaled *= load_global_scale(epilogue[0], matrix, row, live)
        products += (scaled + columns[i][1],)
    return products


@triton.jit
def sum_splits(
    parts, column_tiles, batches, m, split_k,
    FUNCTION: tl.constexpr, STEP: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Adds split-K's partial sums in a fixed order, and finishes BLOCK_N columns of one row.

    `parts` is for `find_part`, and each part is (`out`, `n`, `epilogue`, `sources`). `sources`
    holds the row pitch of `out`, and the address and row pitch of each side's partial sums. Those
    have the shape `[split_k, batches, m, n]`, and their columns lie STEP elements apart.
    """
    part, column_tile = find_part(parts, tl.program_id(0) % column_tiles)
    out, n, epilogue, sources = part
    pitch, partial_sums = sources
    line = (tl.program_id(0) // column_tiles).to(tl.int64)
    column = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    row, live, sums = line.to(tl.int32) % m, column < n, ()
    for side in tl.static_range(len(partial_sums)):
        pointer, sums_pitch = partial_sums[side]
        total = tl.zeros((BLOCK_N,), tl.float32)
        for first in range(0, split_k, 8):
            for i in tl.static_range(8):  # Unrolled, so that the loads wait for memory together.
                offsets = (line + (first + i) * batches * m) * sums_pitch + column * STEP
                total += tl.load(pointer + offsets, live & (first + i < split_k), 0.0)
        sums += (total,)
    matrix = (line.to(tl.int32) // m).to(tl.int64)
    columns = load_columns(epilogue, matrix, column, live)
    sides = scale_and_bias(sums, columns, epilogue, matrix, row, True)
    result = evaluate(FUNCTION, sides, epilogue[2], line, column, True, live)
    tl.store(out + line * pitch + column, result.to(out.dtype.element_ty), live)
