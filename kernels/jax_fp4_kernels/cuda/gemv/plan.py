"""The configuration, refusals, estimate and plan of gemv.cu."""

from dataclasses import dataclass
from typing import ClassVar

from jax_fp4_kernels.core.estimate import Estimate
from jax_fp4_kernels.core.expression import Expression
from jax_fp4_kernels.core.plan import LaunchPlan
from jax_fp4_kernels.core.problem import ITEMSIZE, Matmul, ceil_div
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common import activations, estimate, product, streaming
from jax_fp4_kernels.cuda.common.planner import Planner
from jax_fp4_kernels.cuda.common.variant import variant

_MAX_GRID_ROWS = 65535  # CUDA's limit on a grid's second and third axes.
_MAX_PROLOGUE_BYTES = 6  # For each element, in all inputs. More would spill registers.
_SHORTCUT_SHARE = 0.04
_OPERATION_SHARE = 0.035
_K_WARPS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)


@dataclass(frozen=True)
class Config:
    """How gemv.cu divides a problem. The size of its tile is fixed.

    Attributes:
        warps: the warps of a CTA, which divide K. If the CTA adds up a token's experts, each expert
            gets an equal number of them.
        evaluates_prologue: whether every CTA evaluates the prologue, so that no launch before it
            has to.
    """

    warps: int
    evaluates_prologue: bool = False
    block_m: ClassVar[int] = 1
    block_n: ClassVar[int] = 16
    block_k: ClassVar[int] = 256


def _why_not(p: Matmul, target: Target) -> str | None:
    if p.k % 64:
        return f"needs K to be a multiple of 64, got {p.k}"
    if max(p.m, p.batch) > _MAX_GRID_ROWS:
        return f"takes at most {_MAX_GRID_ROWS} rows and as many matrices, got {p.m} and {p.batch}"
    return product.why_not_permuted(p) or product.why_not_layout(p)


def _configs(p: Matmul, target: Target) -> list[Config]:
    experts = variant(p).summed_experts
    ways = (False, True) if _factored_prologue(p) else (False,)
    return [Config(experts * k, way) for k in _K_WARPS if experts * k <= 32 for way in ways]


def _factored_prologue(p: Matmul) -> tuple[Expression, int] | None:
    """The prologue in the GEMV's form and the node of its row factor, or None if it has none.

    The activations are multiplied before the factor is applied, so they need bfloat16's range.
    """
    if p.prologue is None or p.a_values != "bfloat16" or p.batch > 1 or p.grouped:
        return None
    loaded_bytes = sum(ITEMSIZE[x.dtype] for x in p.prologue.inputs if x.varies_by_column)
    return p.prologue.with_row_factor() if loaded_bytes <= _MAX_PROLOGUE_BYTES else None


def _multiplied_inputs(expression: Expression, index: int) -> set[int]:
    """The inputs of which a node is the product, if they are bfloat16 and vary along the row."""
    node = expression.nodes[index]
    factors = [expression.nodes[i] for i in node.operands]
    if node.op != "mul" or any(factor.op != "input" for factor in factors):
        return set()
    inputs = [expression.inputs[factor.number] for factor in factors]
    is_packed = all(x.dtype == "bfloat16" and x.varies_by_column for x in inputs)
    return {factor.number for factor in factors} if is_packed else set()


def _shortcuts(p: Matmul, c: Config) -> tuple[int, bool]:
    """SQUARED_INPUT and MULTIPLIES_INPUTS of config.cuh."""
    factored = _factored_prologue(p) if c.evaluates_prologue else None
    if factored is None:
        return -1, False
    prologue, _ = factored
    squared = (
        _multiplied_inputs(prologue, prologue.nodes[prologue.sums[0]].operands[0])
        if prologue.sums
        else set()
    )
    return min(squared) if len(squared) == 1 else -1, _multiplied_inputs(
        prologue, prologue.result
    ) == {0, 1}


def _prologue_steps(p: Matmul, c: Config) -> float:
    """The instructions that the prologue adds to the main loop, as a share of the loop's own."""
    if not c.evaluates_prologue or p.prologue is None:
        return 0
    squared, multiplies = _shortcuts(p, c)
    nodes = sum(bool(node.operands) for node in p.prologue.nodes)
    # Unpacking the inputs and one operation cost about as much for the sum as for the values.
    generated = (bool(p.prologue.sums) and squared < 0) + (not multiplies)
    return _SHORTCUT_SHARE + generated * _OPERATION_SHARE * (2 + max(nodes - 7, 0) / 2)


def _ctas_per_sm(p: Matmul, target: Target, c: Config) -> int:
    """Registers limit this. Hardware decoding needs a few more, and two terms twice as many."""
    sm_warps = 28 if target.has(Feature.CVT_E2M1) else 32
    return streaming.ctas_per_sm(sm_warps // activations.terms(p), c.warps)


def _estimate(p: Matmul, target: Target, c: Config) -> Estimate:
    experts = variant(p).summed_experts
    ctas = ceil_div(estimate.busy_tiles(p, c) // experts, target.sm_count)
    waves = ceil_div(ctas, _ctas_per_sm(p, target, c))
    steps = ctas * experts * c.block_n * p.k / estimate.STEP_WEIGHTS
    searches_groups = p.grouped and not variant(p).reads_expert_ids
    launches = 0 if c.evaluates_prologue else len(activations.conversions(p, streaming.FORM))
    serial = {
        "gemv start": estimate.start(p, target),
        "gemv wave": waves,
        "gemv search": waves * ceil_div(p.batch, 32) * searches_groups,
        **estimate.conversions(p, target, launches),
    }
    instructions = {"gemv step": steps * (1 + _prologue_steps(p, c)), "gemv warp": ctas * c.warps}
    # With few warps on an SM, nothing hides the latency of a warp's loads.
    latency = {"gemv latency": waves * ceil_div(p.k, c.block_k * (c.warps // experts))}
    tensor_clocks = estimate.tensor_clocks(target, steps, 8 * activations.terms(p))
    return Estimate(serial, (instructions, latency, estimate.memory(p, target)), tensor_clocks)


def _macros(p: Matmul, target: Target, c: Config) -> dict[str, object]:
    """The parameters that config.cuh lists."""
    squared, multiplies = _shortcuts(p, c)
    return {
        "WARPS": c.warps,
        "CTAS_PER_SM": _ctas_per_sm(p, target, c),
        "SQUARED_INPUT": squared,
        "MULTIPLIES_INPUTS": multiplies,
    }


def _plan(name: str, p: Matmul, target: Target, c: Config) -> LaunchPlan:
    out_rows = p.m // variant(p).summed_experts
    grid = (product.n_tiles(p, c.block_n), out_rows, 1 if p.grouped else p.batch)
    macros = _macros(p, target, c)
    prologue = _factored_prologue(p) if c.evaluates_prologue else None
    return streaming.launch_plan(
        name, p, target, c, "cuda/gemv/gemv.cu", macros, grid, c.warps, prologue
    )


PLANNER = Planner(_why_not, _configs, _estimate, _plan)
