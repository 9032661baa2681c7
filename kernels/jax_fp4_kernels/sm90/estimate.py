"""Counts the work of the `wgmma` GEMM for the cost model. sm80/estimate.py defines a step."""

from jax_fp4_kernels.core.estimate import Estimate
from jax_fp4_kernels.core.problem import ITEMSIZE, Matmul, ceil_div
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.sm80 import activations, schedule
from jax_fp4_kernels.sm80.estimate import STEP, busy_tiles, conversions, fixup, memory
from jax_fp4_kernels.sm80.role import role
from jax_fp4_kernels.sm90 import gemm

# A cluster stays within one GPC, which leaves some SMs over.
USABLE_BY_SPLITS = {1: 1, 2: 1, 4: 0.91}
_EXPOSED_START = 0.4  # In a layer, the rest passes while the product before ends.
_L2_BYTES = 24 << 20  # that one SM can reach quickly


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
    per_stage = c.rows * c.stage_k / STEP
    steps, results = load.stages * per_stage, load.tiles * c.rows * c.tokens
    if c.loop == "fp8":
        launches = int(p.a_values == "mxfp4")
    else:
        launches = len(activations.conversions(p, c.loop))
    issued = {
        f"wgmma {c.loop} {c.tokens} {c.row_groups} {c.slices} {c.stage_k} {c.unit_k}": steps,
        "wgmma NVFP4": steps * (p.b.dtype == "nvfp4"),
        "wgmma power": steps * c.tokens * min(load.blocks / target.sm_count, 1),  # The clock drops.
        "wgmma second term": steps * c.tokens * (activations.terms(p) - 1),
    }
    stored = "staged" if gemm.is_staged(p, c) else f"{ITEMSIZE[p.out_dtype]}-byte"
    summed = "chain" if c.is_persistent else "reduction"
    serial = {
        "wgmma start": _EXPOSED_START if role(p).follows else 1,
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
        **conversions(p, target, launches, "wgmma conversion"),
    }
    return Estimate(serial, (issued, memory(p, target)))


def _spilled(p: Matmul, target: Target, c: gemm.Config, load: schedule.Load) -> float:
    """Under Stream-K blocks are at different K, so L2 must hold all the tokens that they meet."""
    shared = min(busy_tiles(p, c.rows, c.tokens), 2 * target.sm_count)
    tokens = min(p.m, c.tokens * max(4, shared // ceil_div(p.n, c.rows)))
    if not load.contributors or 2 * tokens * p.k <= _L2_BYTES:
        return 0
    return shared * 2 * c.tokens * p.k / (target.sm_count * target.bytes_per_clock)
