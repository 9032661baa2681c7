"""The refusals and the plans of quantize.cu, quantize_tiles.cu and global_scale.cu."""

from collections.abc import Mapping

from jax_fp4_kernels.core.nvrtc import compile_cuda
from jax_fp4_kernels.core.plan import NULL, Pointer, Scratch, Step, i32
from jax_fp4_kernels.core.problem import Quantize, ceil_div, round_up
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.quantize.common import (
    Tiling,
    conversion_kernel,
    is_aligned,
    lanes_for,
    launch,
    why_not_any,
)

_UNIT = 16  # kUnit in units.cuh.
_TILE_ROWS, _TILE_K, _TILE_THREADS = 64, 256, 256  # A CTA of quantize_tiles.cu.


def why_not(problem: Quantize, target: Target) -> str | None:
    q = problem.q
    if not (q.is_fp4 or q.dtype == "fp8"):
        return f"writes only FP4 and FP8, got {q.dtype}"
    if problem.rule not in (q.format.scale_rules if q.is_fp4 else (None,)):
        return f"has no rule {problem.rule!r} for {q.dtype}"
    if q.layout not in ("plain", "blocked" if q.is_fp4 else "interleaved"):
        return f"does not write {q.dtype} in the {q.layout} layout"
    if q.dtype == "fp8" and (q.global_scale != "row" or problem.global_given or problem.stochastic):
        return "writes FP8 only by rounding to nearest, with a scale that it computes for each row"
    if q.is_fp4 and not q.format.has_global_scale and q.global_scale is not None:
        return f"cannot give {q.dtype} a global scale"
    if not problem.is_rowwise and (not q.is_fp4 or q.layout != "plain" or q.global_scale == "row"):
        return (
            "supports transposed input, Hadamard transforms and square blocks only for FP4 in the "
            "plain layout, without a global scale for each row"
        )
    return why_not_any(problem, target)


def quantize_steps(
    problem: Quantize,
    target: Target,
    pointers: Mapping[str, Pointer],
    scratch: Scratch,
    has_successor: bool = True,
) -> tuple[Step, ...]:
    """The launches that solve `problem`, whose buffers are at `pointers`, by name.

    There is one, unless a global scale has to be computed over a matrix or the whole tensor.
    `has_successor` says that another launch of the same plan follows them.
    """
    q = problem.q
    computed = None if problem.global_given else q.global_scale
    macros = _macros(problem, has_successor)
    buffers = (
        pointers["x"],
        pointers["seeds"] if problem.stochastic else NULL,
        pointers["q"],
        pointers["q_scales"] if q.is_fp4 else NULL,
        pointers["q_global"] if q.global_scale else NULL,
    )
    if not problem.is_rowwise:
        return _tile_steps(problem, target, macros, buffers, scratch)
    tiling = _tiling(problem, target, whole_rows=computed == "row")
    arguments = (
        *buffers,
        *map(i32, (*q.global_strides(problem.rows), problem.rows, problem.k)),
        *tiling.arguments,
        i32(tiling.steps),
    )
    binary = compile_cuda("cuda/quantize/quantize.cu", target, macros)
    last = launch(binary, "cuda_quantize", target, tiling.ctas, tiling.threads, *arguments)
    if computed in (None, "row"):
        return (last,)
    return (*_global_scale_steps(problem, target, pointers, scratch), last)


def _tile_steps(
    problem: Quantize,
    target: Target,
    macros: Mapping[str, object],
    buffers: tuple[Pointer, ...],
    scratch: Scratch,
) -> tuple[Step, ...]:
    binary = compile_cuda("cuda/quantize/quantize_tiles.cu", target, macros)
    ctas = problem.batch * ceil_div(problem.rows, _TILE_ROWS) * ceil_div(problem.k, _TILE_K)
    grid, sizes = (target, ctas, _TILE_THREADS), (i32(problem.rows), i32(problem.k))
    per_matrix = i32(problem.q.global_strides(problem.rows)[0])
    last = launch(binary, "cuda_quantize_tiles", *grid, *buffers, per_matrix, *sizes)
    if problem.global_given or problem.q.global_scale is None:
        return (last,)
    maxima = scratch.take(4 * ctas)
    scan = launch(binary, "cuda_quantize_tiles_maxima", *grid, buffers[0], maxima, *sizes)
    return scan, _reduction(problem, target, maxima, ctas, buffers[-1]), last


def _macros(problem: Quantize, has_successor: bool) -> dict[str, object]:
    """The parameters that config.cuh lists."""
    return {
        **_input_macros(problem),
        "FORMAT": problem.q.dtype,
        "LAYOUT": problem.q.layout,
        "RULE": f"Rule::{problem.rule or 'nearest'}",
        "STOCHASTIC": problem.stochastic,
        "ROW_SCALE": problem.q.global_scale == "row" and not problem.global_given,
        "HAS_SUCCESSOR": has_successor,
        "TRANSPOSED": problem.transposed,
        "HADAMARD": problem.hadamard,
        "SQUARE_BLOCKS": problem.square_blocks,
    }


def _input_macros(problem: Quantize) -> dict[str, object]:
    """The parameters that describe the input, which are all that global_scale.cu takes."""
    return {"IN_DTYPE": problem.dtype, "ALIGNED": is_aligned(problem.x_shape[-1], problem.dtype)}


def _tiling(problem: Quantize, target: Target, whole_rows: bool) -> Tiling:
    """The CTAs of quantize.cu, which also cover the layout's padding.

    `whole_rows` says that every CTA must read its whole row, to find the row's global scale.
    """
    block = problem.q.format.block_size if problem.q.is_fp4 else _UNIT
    rows = problem.rows
    blocks = ceil_div(problem.k, block)
    if problem.q.layout == "blocked":
        rows, blocks = round_up(rows, 128), round_up(blocks, 4)
    elif problem.q.layout == "interleaved":
        blocks = round_up(blocks, 8)
    units = blocks * block // _UNIT
    all_rows = problem.batch * problem.rows
    # One unit for each thread gives the least latency. Once the GPU is full, several units for
    # each thread spread the cost of starting it.
    steps = min(4, ceil_div(all_rows * units, 1024 * target.sm_count))
    if whole_rows:
        # If SMs would be idle, divide long rows among them, even though each reads the whole row.
        slices = max(1, min(ceil_div(units, 256), target.sm_count // all_rows))
        lanes = lanes_for(min(ceil_div(units, slices), 512 * steps), steps, 512)
    else:
        lanes = max(lanes_for(units, steps, 256), block // _UNIT)
        slices = ceil_div(units, lanes * steps)
    return Tiling(problem.batch, rows, units, lanes, ceil_div(units, lanes * slices))


def _global_scale_steps(
    problem: Quantize, target: Target, pointers: Mapping[str, Pointer], scratch: Scratch
) -> tuple[Step, ...]:
    units = ceil_div(problem.k, _UNIT)
    tiling = Tiling(problem.batch, problem.rows, units, lanes_for(units, 4, 256), steps=4)
    maxima = scratch.take(4 * tiling.ctas)
    sizes = (i32(problem.rows), i32(problem.k), *tiling.arguments, i32(tiling.steps))
    scan = (pointers["x"], maxima, *sizes)
    binary = compile_cuda("cuda/quantize/global_scale.cu", target, _input_macros(problem))
    return (
        launch(binary, "cuda_tile_maxima", target, tiling.ctas, tiling.threads, *scan),
        _reduction(problem, target, maxima, tiling.ctas, pointers["q_global"]),
    )


def _reduction(
    problem: Quantize, target: Target, maxima: Pointer, count: int, out: Pointer
) -> Step:
    """The launch that turns the maxima of `count` CTAs into the global scales."""
    scales = problem.batch if problem.q.global_scale == "matrix" else 1
    tiles = count // scales
    threads = min(1024, round_up(tiles, 32))
    binary = compile_cuda("cuda/quantize/global_scale.cu", target, _input_macros(problem))
    return launch(binary, "cuda_global_scale", target, scales, threads, maxima, out, i32(tiles))


QUANTIZE = conversion_kernel("cuda_quantize", Quantize, why_not, quantize_steps)
