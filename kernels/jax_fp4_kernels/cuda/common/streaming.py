"""The host's side of streaming.cuh: what the plans of the GEMV and the few-row kernel share."""

from collections.abc import Mapping

from jax_fp4_kernels.core.expression import Expression
from jax_fp4_kernels.core.plan import NULL, Launch, LaunchPlan, Pointer, Scratch, i64
from jax_fp4_kernels.core.problem import Matmul
from jax_fp4_kernels.core.staging import Staged
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common import activations, product
from jax_fp4_kernels.cuda.common.compiler import compile_kernel

FORM = "packed"  # The form of activations.py that these kernels read.
_MOST_CTAS_PER_SM = 16  # The limit of sm_86, which is the lowest.


def ctas_per_sm(sm_warps: int, cta_warps: int) -> int:
    """The CTAs of `cta_warps` warps that fit on an SM with registers for `sm_warps`."""
    return min(max(sm_warps // cta_warps, 1), _MOST_CTAS_PER_SM)


def launch_plan(
    name: str,
    p: Matmul,
    target: Target,
    tile: product.Tile,
    source: str,
    kernel_macros: Mapping[str, object],
    grid: tuple[int, int, int],
    warps: int,
    prologue: tuple[Expression, int] | None = None,
) -> LaunchPlan:
    """Stages the activations, and launches `source` compiled for the shape of the weights.

    Args:
        prologue: what `Expression.with_row_factor` gave, if the kernel evaluates the prologue.
    """
    scratch = Scratch()
    if prologue is None:
        a, inputs = activations.stage(p, target, scratch, FORM), []
    else:
        a, inputs = Staged(p.a, p.k, NULL), [Pointer(buffer.name) for buffer in p.prologue_inputs]
    batch_stride, column_stride = p.b.global_strides(product.matrix_rows(p))
    macros = {
        **product.macros(name, p, a, tile),
        **kernel_macros,
        "SHAPE_N": p.n,
        "A_PITCH": a.k,
        "A_BATCHED": a.operand.batched,
        "B_SCALE_BLOCKS": product.scale_blocks(p),
        "B_BATCHED": p.b.batched,
        "B_GLOBAL_BATCH_STRIDE": batch_stride,
        "B_GLOBAL_COLUMN_STRIDE": column_stride,
    }
    arguments = (a.data, *product.arguments(p, a, tile), i64(activations.term_bytes(p, a)), *inputs)
    binary = compile_kernel(source, target, macros, product.generated(p, *prologue or ()))
    launch = Launch(binary, name, grid, 32 * warps, arguments, dependent=target.has(Feature.PDL))
    return LaunchPlan((*a.steps, launch), scratch.nbytes)
