"""The arguments and limits that the Triton kernels share."""

import math

from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.plan import NULL, Pointer
from jax_fp4_kernels.core.problem import Operand, Problem, ceil_div
from jax_fp4_kernels.triton.compiler import Size, Unaligned

# Each MXFP4 scale rule adds a constant to the mantissa of a block's amax, and takes the exponent.
# "floor" never carries into the exponent, "even" does from 1.75 up, and "rceil" does above 1.5.
CARRY = {"floor": 0, "even": 0x200000, "rceil": 0x3FFFFF}

GlobalScale = tuple[Unaligned, int, int, int]
NO_GLOBAL_SCALE: GlobalScale = (Unaligned(NULL, "float32"), 0, 0, 0)


def global_scale(operand: Operand, name: str, rows: int) -> GlobalScale:
    if operand.global_scale is None:
        return NO_GLOBAL_SCALE
    return Unaligned(Pointer(f"{name}_global"), "float32"), 1, *operand.global_strides(rows)


def row_length(k: int) -> Size:
    return Size(k, 8)


def block_count(k: int, format: str) -> Size:
    return Size(ceil_div(k, FORMATS[format].block_size), 128 // FORMATS[format].block_size)


def why_too_large(problem: Problem) -> str | None:
    """Offsets are 64 bits wide, but row numbers, column numbers and the grid are only 32."""
    for buffer in (*problem.inputs, *problem.outputs):
        if max(math.prod(buffer.shape[:-1]), buffer.shape[-1]) >= 2**29:
            return f"needs fewer than 2^29 rows and columns, got {buffer.shape} for `{buffer.name}`"
    return None
