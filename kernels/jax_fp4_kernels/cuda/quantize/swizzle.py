"""Plans for swizzle.cu."""

from dataclasses import dataclass

from jax_fp4_kernels.core.nvrtc import compile_cuda
from jax_fp4_kernels.core.plan import NULL, Argument, Pointer, Step, i32
from jax_fp4_kernels.core.problem import ceil_div
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.quantize.common import launch


@dataclass(frozen=True)
class Swizzle:
    """`count` matrices of plain scales, and the place for their blocked copies."""

    plain: Pointer
    blocked: Pointer
    count: int
    rows: int


_NOTHING = Swizzle(NULL, NULL, 0, 0)


def swizzle_steps(
    target: Target, columns: int, a: Swizzle, b: Swizzle = _NOTHING
) -> tuple[Step, ...]:
    """One launch that blocks the scales of one or two operands, with `columns` scales to a row."""
    a_blocks, b_blocks = (s.count * ceil_div(s.rows, 128) * ceil_div(columns, 32) for s in (a, b))
    sizes = [i32(n) for n in (a.rows, b.rows, columns, a_blocks)]
    arguments: tuple[Argument, ...] = (a.plain, a.blocked, b.plain, b.blocked, *sizes)
    binary = compile_cuda("cuda/quantize/swizzle.cu", target, {})
    return (launch(binary, "cuda_swizzle_scales", target, a_blocks + b_blocks, 256, *arguments),)
