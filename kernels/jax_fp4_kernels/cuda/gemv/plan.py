"""The configuration, refusals, estimate and plan of gemv.cu."""

from dataclasses import dataclass
from typing import ClassVar

from jax_fp4_kernels.core.estimate import Estimate
from jax_fp4_kernels.core.plan import LaunchPlan
from jax_fp4_kernels.core.problem import Matmul, ceil_div
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common import activations, estimate, product, streaming
from jax_fp4_kernels.cuda.common.planner import Planner
from jax_fp4_kernels.cuda.common.variant import variant

_MOST_GRID_ROWS = 65535  # CUDA's limit on a grid's second and third axes.
_K_WARPS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)


@dataclass(frozen=True)
class Config:
    """How gemv.cu divides a problem. The size of its tile is fixed.

    Attributes:
        warps: the warps of a CTA, which divide K. If the CTA adds up a token's experts, each expert
            gets an equal number of them.
    """

    warps: int
    block_m: ClassVar[int] = 1
    block_n: ClassVar[int] = 16
    block_k: ClassVar[int] = 256


def _why_not(p: Matmul, target: Target) -> str | None:
    if p.k % 64:
        return f"needs K to be a multiple of 64, got {p.k}"
    if max(p.m, p.batch) > _MOST_GRID_ROWS:
        return f"takes at most {_MOST_GRID_ROWS} rows and as many matrices, got {p.m} and {p.batch}"
    return product.why_not_permuted(p) or product.why_not_layout(p)


def _configs(p: Matmul, target: Target) -> list[Config]:
    experts = variant(p).summed_experts
    return [Config(experts * warps) for warps in _K_WARPS if experts * warps <= 32]


def _ctas_per_sm(p: Matmul, target: Target, c: Config) -> int:
    """Decoding in hardware needs a few more registers, and a second term twice as many."""
    sm_warps = 28 if target.has(Feature.CVT_E2M1) else 32
    return streaming.ctas_per_sm(sm_warps // activations.terms(p), c.warps)


def _estimate(p: Matmul, target: Target, c: Config) -> Estimate:
    experts = variant(p).summed_experts
    ctas = ceil_div(estimate.busy_tiles(p, c) // experts, target.sm_count)
    waves = ceil_div(ctas, _ctas_per_sm(p, target, c))
    steps = ctas * experts * c.block_n * p.k / estimate.STEP_WEIGHTS
    searches_groups = p.grouped and not variant(p).reads_expert_ids
    serial = {
        "gemv start": estimate.start(p, target),
        "gemv wave": waves,
        "gemv search": waves * ceil_div(p.batch, 32) * searches_groups,
        **estimate.conversions(p, target, len(activations.conversions(p, streaming.FORM))),
    }
    instructions = {"gemv step": steps, "gemv warp": ctas * c.warps}
    # With few warps on an SM, nothing hides the latency of a warp's loads.
    latency = {"gemv latency": waves * ceil_div(p.k, c.block_k * (c.warps // experts))}
    tensor_clocks = estimate.tensor_clocks(target, steps, 8 * activations.terms(p))
    return Estimate(serial, (instructions, latency, estimate.memory(p, target)), tensor_clocks)


def _macros(p: Matmul, target: Target, c: Config) -> dict[str, object]:
    """The parameters that config.cuh lists."""
    return {"WARPS": c.warps, "CTAS_PER_SM": _ctas_per_sm(p, target, c)}


def _plan(name: str, p: Matmul, target: Target, c: Config) -> LaunchPlan:
    out_rows = p.m // variant(p).summed_experts
    grid = (ceil_div(p.n, c.block_n), out_rows, 1 if p.grouped else p.batch)
    macros = _macros(p, target, c)
    return streaming.launch_plan(name, p, target, c, "cuda/gemv/gemv.cu", macros, grid, c.warps)


PLANNER = Planner(_why_not, _configs, _estimate, _plan)
