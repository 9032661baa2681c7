"""Counts the work of the `wgmma` GEMM for the cost model.

cuda/common/estimate.py defines a step.
"""

import statistics

from jax_fp4_kernels.core.estimate import Estimate
from jax_fp4_kernels.core.problem import ITEMSIZE, Matmul, ceil_div
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.common import activations, schedule
from jax_fp4_kernels.cuda.common.estimate import (
    STEP,
    busy_tiles,
    conversions,
    fixup,
    memory,
    start,
    token_tiles,
)
from jax_fp4_kernels.cuda.gemm_sm90 import gemm

# A cluster stays within one GPC, which leaves some SMs over.
USABLE_BY_SPLITS = {1: 1, 2: 1, 3: 0.89, 4: 0.91}
_L2_BYTES = 16 << 20  # that one SM can reach quickly


def of_gemm(p: Matmul, target: Target, c: gemm.Config) -> Estimate:
    tiles, stages = busy_tiles(p, c.rows, c.tokens), ceil_div(p.k, c.stage_k)
    division = gemm.persistence(target, c)
    if c.is_persistent:
        load = division.busiest(tiles, stages)
    else:
        waves = ceil_div(
            tiles, max(1, int(target.sm_count * USABLE_BY_SPLITS[c.splits] / c.splits))
        )
        load = schedule.Load(waves * ceil_div(stages, c.splits), waves, 0, tiles * c.splits)
    per_stage, width = c.rows * c.stage_k / STEP, _mean_width(p, c)
    steps, results = load.stages * per_stage, load.tiles * c.rows * width
    if c.loop == "fp8":
        launches = int(p.a_values == "mxfp4")
    else:
        launches = len(activations.conversions(p, c.loop))
    shape = f"{c.loop} {c.tokens} {c.row_groups} {c.slices} {c.stage_k} {c.unit_k}"
    issued = {
        f"wgmma {shape}": steps,
        "wgmma NVFP4": steps * (p.b.dtype == "nvfp4" and c.loop != "transposed"),
        "wgmma transposed MXFP4": steps * (p.b.dtype == "mxfp4" and c.loop == "transposed"),
        "wgmma power": steps * width * min(load.blocks / target.sm_count, 1),  # The clock drops.
        "wgmma second term": steps * width * (activations.terms(p) - 1),
    }
    stored = "staged" if gemm.is_staged(p, target, c) else f"{ITEMSIZE[p.out_dtype]}-byte"
    summed = "chain" if c.is_persistent else "reduction"
    serial = {
        "wgmma start": start(p, target),
        "wgmma start of groups": p.grouped,
        "wgmma first stage": per_stage * c.slices,
        "wgmma tile": load.tiles,
        "wgmma tile of a group": load.tiles * p.grouped,
        f"wgmma {stored} result": results / c.splits,
        f"wgmma {summed}": load.tiles * (c.parts > 1),
        f"wgmma {summed} accumulator": results * (c.parts > 1),
        "wgmma cluster": load.tiles * (c.splits > 1),
        "wgmma wide cluster": load.tiles * max(c.splits - 2, 0),
        "wgmma wide cluster accumulator": results * max(c.splits - 2, 0),
        "wgmma cluster accumulator": results * (c.splits > 1),
        "wgmma restart": (load.tiles - 1) * (not c.is_persistent),
        "wgmma tokens from memory": _spilled(p, target, c, load),
        **fixup("wgmma", division, load),
        **conversions(p, target, launches),
    }
    return Estimate(serial, (issued, memory(p, target)))


def _mean_width(p: Matmul, c: gemm.Config) -> float:
    """The tokens that the tensor cores multiply in a tile."""
    widths = gemm.widths(p, c)
    if len(widths) == 1:
        return c.tokens
    mean = p.m / token_tiles(p, c.tokens)
    counts = (mean + spread * mean**0.5 for spread in (-1, -0.3, 0.3, 1))
    return statistics.fmean(next((w for w in widths if w >= n), c.tokens) for n in counts)


def _spilled(p: Matmul, target: Target, c: gemm.Config, load: schedule.Load) -> float:
    """Under Stream-K blocks are at different K, so L2 must hold all the tokens that they meet."""
    shared = min(busy_tiles(p, c.rows, c.tokens), 2 * target.sm_count)
    tokens = min(p.m, c.tokens * max(4, shared // ceil_div(p.n, c.rows)))
    if not load.contributors or 2 * tokens * p.k <= _L2_BYTES:
        return 0
    return shared * 2 * c.tokens * p.k / (target.sm_count * target.bytes_per_clock)
