"""Plans for quantize.cu, quantize_tiles.cu and global_scale.cu."""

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

_UNIT = 16  # kUnit in the source.
_TILE_ROWS, _TILE_K, _TILE_THREADS = 64, 256, 256  # A thread block of quantize_tiles.cu.
_RULES = {"mxfp4": ("floor", "rceil", "even", "mse"), "nvfp4": ("nearest", "mse"), "fp8": (None,)}


def why_not(problem: Quantize, target: Target) -> str | None:
    q = problem.q
    if problem.rule not in _RULES.get(q.dtype, ()):
        return f"has no rule {problem.rule!r} for {q.dtype}"
    if q.layout not in ("plain", "blocked" if q.is_fp4 else "interleaved"):
        return f"does not write {q.dtype} in the {q.layout} layout"
    if q.dtype == "fp8" and (q.global_scale != "row" or problem.global_given or problem.stochastic):
        return "rounds FP8 to nearest, with a scale that it computes for each row"
    if q.dtype == "mxfp4" and q.global_scale is not None:
        return "has no global scale for MXFP4"
    if not problem.is_rowwise and (not q.is_fp4 or q.layout != "plain" or q.global_scale == "row"):
        return "transposes, transforms or shares scales only for plain FP4 with no row scales"
    return why_not_any(problem, target)


def quantize_steps(
    problem: Quantize,
    target: Target,
    pointers: Mapping[str, Pointer],
    scratch: Scratch,
    followed: bool = True,
) -> tuple[Step, ...]:
    """The launches that solve `problem`, whose buffers are at `pointers`, by name.

    There is one, unless a global scale has to be computed over a matrix or the whole tensor.
    `followed` says that they do not end their plan.
    """
    q = problem.q
    computed = None if problem.global_given else q.global_scale
    macros = {
        "FORMAT": q.dtype,
        "RULE": f"Rule::{problem.rule or 'nearest'}",
        "STOCHASTIC": problem.stochastic,
        "FOLLOWED": followed,
        **_input_macros(problem),
    }
    buffers = (
        pointers["x"],
        pointers["seeds"] if problem.stochastic else NULL,
        pointers["q"],
        pointers["q_scales"] if q.is_fp4 else NULL,
        pointers["q_global"] if q.global_scale else NULL,
    )
    if not problem.is_rowwise:
        return _tile_steps(problem, target, macros, buffers, scratch)
    macros |= {"ROW_SCALE": computed == "row", "LAYOUT": q.layout}
    tiling = _tiling(problem, target, whole_rows=computed == "row")
    arguments = (
        *buffers,
        *map(i32, (*q.global_strides(problem.rows), problem.rows, problem.k)),
        *tiling.arguments,
        i32(tiling.steps),
    )
    binary = compile_cuda("cuda/quantize/quantize.cu", target, macros)
    last = launch(binary, "cuda_quantize", target, tiling.blocks, tiling.threads, *arguments)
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
    options = {
        "TRANSPOSED": problem.transposed,
        "HADAMARD": problem.hadamard,
        "SQUARE": problem.square_blocks,
    }
    binary = compile_cuda("cuda/quantize/quantize_tiles.cu", target, {**macros, **options})
    blocks = problem.batch * ceil_div(problem.rows, _TILE_ROWS) * ceil_div(problem.k, _TILE_K)
    grid, sizes = (target, blocks, _TILE_THREADS), (i32(problem.rows), i32(problem.k))
    per_matrix = i32(problem.q.global_strides(problem.rows)[0])
    last = launch(binary, "cuda_quantize_tiles", *grid, *buffers, per_matrix, *sizes)
    if problem.global_given or problem.q.global_scale is None:
        return (last,)
    maxima = scratch.take(4 * blocks)
    scan = launch(binary, "cuda_quantize_tiles_maxima", *grid, buffers[0], maxima, *sizes)
    return scan, _reduction(problem, target, maxima, blocks, buffers[-1]), last


def _input_macros(problem: Quantize) -> dict[str, object]:
    return {"DTYPE": problem.dtype, "ALIGNED": is_aligned(problem.x_shape[-1], problem.dtype)}


def _tiling(problem: Quantize, target: Target, whole_rows: bool) -> Tiling:
    """Covers the layout's padding too. With `whole_rows`, every slice reads its row."""
    block = problem.q.format.block_size if problem.q.is_fp4 else _UNIT
    rows = problem.rows
    blocks = ceil_div(problem.k, block)
    if problem.q.layout == "blocked":
        rows, blocks = round_up(rows, 128), round_up(blocks, 4)
    elif problem.q.layout == "interleaved":
        blocks = round_up(blocks, 8)
    units = blocks * block // _UNIT
    all_rows = problem.batch * problem.rows
    # Latency wants one unit to a thread. Once the GPU is full, more share the cost of starting.
    steps = min(4, ceil_div(all_rows * units, 1024 * target.sm_count))
    if whole_rows:
        # Idle SMs take slices of long rows, though each must read the row for its scale.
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
    maxima = scratch.take(4 * tiling.blocks)
    sizes = (i32(problem.rows), i32(problem.k), *tiling.arguments, i32(tiling.steps))
    scan = (pointers["x"], maxima, *sizes)
    binary = compile_cuda("cuda/quantize/global_scale.cu", target, _input_macros(problem))
    return (
        launch(binary, "cuda_tile_maxima", target, tiling.blocks, tiling.threads, *scan),
        _reduction(problem, target, maxima, tiling.blocks, pointers["q_global"]),
    )


def _reduction(
    problem: Quantize, target: Target, maxima: Pointer, count: int, out: Pointer
) -> Step:
    """The launch that turns `count` thread blocks' maxima into the global scales."""
    scales = problem.batch if problem.q.global_scale == "matrix" else 1
    tiles = count // scales
    threads = min(1024, round_up(tiles, 32))
    binary = compile_cuda("cuda/quantize/global_scale.cu", target, _input_macros(problem))
    return launch(binary, "cuda_global_scale", target, scales, threads, maxima, out, i32(tiles))


QUANTIZE = conversion_kernel("cuda_quantize", Quantize, why_not, quantize_steps)
