"""The refusals and the plan of dequantize.cu."""

from collections.abc import Mapping

from jax_fp4_kernels.core.nvrtc import compile_cuda
from jax_fp4_kernels.core.plan import NULL, Pointer, Scratch, Step, i32
from jax_fp4_kernels.core.problem import ITEMSIZE, Dequantize, ceil_div
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.quantize.common import (
    Tiling,
    conversion_kernel,
    is_aligned,
    lanes_for,
    launch,
    why_not_any,
)

_STEPS = 4  # kSteps in dequantize.cu.


def why_not(problem: Dequantize, target: Target) -> str | None:
    if not problem.q.is_fp4:
        return f"needs MXFP4 or NVFP4, got {problem.q.dtype}"
    if problem.q.layout not in ("plain", "blocked", "aiter"):
        return f"needs the plain, blocked or aiter layout, got {problem.q.layout}"
    return why_not_any(problem, target)


def dequantize_steps(
    problem: Dequantize,
    target: Target,
    pointers: Mapping[str, Pointer],
    scratch: Scratch,
    has_successor: bool = True,
) -> tuple[Step, ...]:
    """The launch that solves `problem`. The arguments are those of `quantize_steps`."""
    q = problem.q
    macros = {
        "FORMAT": q.dtype,
        "LAYOUT": q.layout,
        "HAS_SUCCESSOR": has_successor,
        "OUT_DTYPE": problem.out_dtype,
        "ALIGNED": is_aligned(problem.k, problem.out_dtype),
    }
    units = ceil_div(problem.k * ITEMSIZE[problem.out_dtype], 16)
    tiling = Tiling(problem.batch, problem.rows, units, lanes_for(units, _STEPS, 256), _STEPS)
    arguments = (
        pointers["q"],
        pointers["q_scales"],
        pointers["q_global"] if q.global_scale else NULL,
        pointers["out"],
        *map(i32, (*q.global_strides(problem.rows), problem.rows, problem.k)),
        *tiling.arguments,
    )
    binary = compile_cuda("cuda/quantize/dequantize.cu", target, macros)
    return (launch(binary, "cuda_dequantize", target, tiling.ctas, tiling.threads, *arguments),)


DEQUANTIZE = conversion_kernel("cuda_dequantize", Dequantize, why_not, dequantize_steps)
