"""The configuration, refusals, estimate and plan of small_m.cu."""

from dataclasses import dataclass
from typing import ClassVar

from jax_fp4_kernels.core.estimate import Estimate
from jax_fp4_kernels.core.plan import LaunchPlan
from jax_fp4_kernels.core.problem import Matmul, ceil_div
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.common import activations, estimate, product, streaming
from jax_fp4_kernels.cuda.common.planner import Planner


@dataclass(frozen=True)
class Config:
    """How small_m.cu divides a problem.

    Attributes:
        block_m: the rows of a CTA's tile, 8 or 16.
        block_n: its columns, a multiple of 16.
        warps: the warps of a CTA, which divide K.
    """

    block_m: int
    block_n: int
    warps: int
    block_k: ClassVar[int] = 128


def _why_not(p: Matmul, target: Target) -> str | None:
    return product.why_not_unsorted(p) or product.why_not_permuted(p)


def _configs(p: Matmul, target: Target) -> list[Config]:
    found = [Config(8, block_n, warps) for block_n in (32, 16) for warps in (8, 4)]
    if activations.terms(p) == 1 and p.m > 8:
        found += [Config(16, 32, warps) for warps in (8, 4)]
    return found


def _ctas_per_sm(p: Matmul, c: Config) -> int:
    """A second term, or a second 8 rows, needs twice the registers."""
    sm_warps = 8 if activations.terms(p) == 2 or c.block_m == 16 else 16
    return streaming.ctas_per_sm(sm_warps, c.warps)


def _estimate(p: Matmul, target: Target, c: Config) -> Estimate:
    ctas = ceil_div(estimate.busy_tiles(p, c), target.sm_count)
    waves = ceil_div(ctas, _ctas_per_sm(p, c))
    steps = ctas * c.block_n * p.k / estimate.STEP_WEIGHTS
    terms, rows = activations.terms(p), min(c.block_m, product.rows_per_matrix(p))
    n_tiles, is_tall = c.block_n // 16, c.block_m == 16
    serial = {
        "decode start": estimate.start(p, target),
        "decode wave": waves,
        "decode activations": p.k * rows,
        "decode wave of 16 rows": waves * is_tall,
        "decode search": waves * ceil_div(p.batch, 32) * p.grouped,
        **estimate.conversions(p, target, len(activations.conversions(p, streaming.FORM))),
    }
    instructions = {
        "decode step": steps,
        "decode warp": ctas * c.warps,
        "decode row tile": steps * terms * c.block_m / 8 / n_tiles,
        "decode step of 16 rows": steps * is_tall,
        "decode row": steps * terms * rows / n_tiles,
    }
    # With few warps on an SM, nothing hides the latency of a warp's loads.
    loads = waves * ceil_div(p.k, c.block_k * c.warps)
    latency = {"decode latency": loads, "decode latency of 16 rows": loads * is_tall}
    tensor_clocks = estimate.tensor_clocks(target, steps, c.block_m * terms)
    return Estimate(serial, (instructions, latency, estimate.memory(p, target)), tensor_clocks)


def _macros(p: Matmul, c: Config) -> dict[str, object]:
    """The parameters that config.cuh lists."""
    return {"WARPS": c.warps, "CTAS_PER_SM": _ctas_per_sm(p, c)}


def _plan(name: str, p: Matmul, target: Target, c: Config) -> LaunchPlan:
    source, grid = "cuda/small_m/small_m.cu", (product.tiles(p, c), 1, 1)
    return streaming.launch_plan(name, p, target, c, source, _macros(p, c), grid, c.warps)


PLANNER = Planner(_why_not, _configs, _estimate, _plan)
