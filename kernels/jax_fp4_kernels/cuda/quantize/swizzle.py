"""Plans swizzle.cu, which converts scales from the plain layout to the blocked one."""

from dataclasses import dataclass

from jax_fp4_kernels.core.nvrtc import compile_cuda
from jax_fp4_kernels.core.plan import NULL, Argument, Pointer, Step, i32
from jax_fp4_kernels.core.problem import ceil_div
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.quantize.common import launch


@dataclass(frozen=True)
class Swizzle:
    """`count` matrices of plain scales, and where their copies in the blocked layout go."""

    plain: Pointer
    blocked: Pointer
    count: int
    rows: int


_NOTHING = Swizzle(NULL, NULL, 0, 0)


def swizzle_steps(
    target: Target, columns: int, a: Swizzle, b: Swizzle = _NOTHING
) -> tuple[Step, ...]:
    """One launch that converts the scales of one or two operands. A row has `columns` scales."""
    a_ctas, b_ctas = (s.count * ceil_div(s.rows, 128) * ceil_div(columns, 32) for s in (a, b))
    sizes = [i32(n) for n in (a.rows, b.rows, columns, a_ctas)]
    arguments: tuple[Argument, ...] = (a.plain, a.blocked, b.plain, b.blocked, *sizes)
    binary = compile_cuda("cuda/quantize/swizzle.cu", target, {})
    return (launch(binary, "cuda_swizzle_scales", target, a_ctas + b_ctas, 256, *arguments),)
