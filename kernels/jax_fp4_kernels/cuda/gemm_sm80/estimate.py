"""Counts the work of the `mma.sync` GEMM for the cost model. common/estimate.py defines a step."""

from dataclasses import astuple

from jax_fp4_kernels.core.estimate import Estimate
from jax_fp4_kernels.core.problem import Matmul, ceil_div
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.common import activations, product
from jax_fp4_kernels.cuda.common import estimate as common
from jax_fp4_kernels.cuda.gemm_sm80.config import FORM, Config, tile_scheduler


def estimate(p: Matmul, target: Target, c: Config) -> Estimate:
    scheduler = tile_scheduler(target, c)
    work = scheduler.busiest(common.busy_tiles(p, c), ceil_div(p.k, c.block_k))
    ctas = ceil_div(work.ctas, target.sm_count)  # On the busiest SM.
    steps = ctas * work.stages * c.block_n * c.block_k / common.STEP_WEIGHTS
    rows = c.block_m
    if p.grouped:  # A partial tile skips the MMAs for rows beyond the end of its group.
        rows = min(rows, round(8 * common.busy_m_tiles(p, 8) / common.busy_m_tiles(p, c.block_m)))
    rows *= activations.terms(p)
    tile = " ".join(map(str, astuple(c)[:-1]))  # Stream-K does not change the main loop.
    # These tiles decode with shifts, and so must check the range of each MXFP4 scale.
    checks_scales = p.b.dtype == "mxfp4" and c.block_m < c.warp_n
    instructions = {
        # Decoding a step costs about as much as multiplying 20 rows.
        f"mma {tile}": steps * (20 + rows) / (20 + c.block_m),
        "mma MXFP4": steps * checks_scales / c.lane_words,
        "mma NVFP4": steps * (p.b.dtype == "nvfp4") / c.lane_words,
        "mma unaligned scales": steps * product.has_unaligned_scales(p) / c.block_k,
        "mma SM part empty": steps * (c.ctas_per_sm - ctas) / ctas,
    }
    accumulators = ctas * work.tiles * c.block_n * c.block_m
    serial = {
        "mma start": common.start(p, target),
        "mma start of groups": p.grouped,
        "mma first stage": ctas * c.block_k * (c.block_n + 4 * c.block_m) / common.STEP_WEIGHTS,
        "mma tile": work.tiles,
        "mma accumulator": accumulators,
        "mma reduced accumulator": accumulators * (c.k_warps - 1),
        **common.fixup("mma", scheduler, work),
        **common.conversions(p, target, len(activations.conversions(p, FORM))),
    }
    bounds = instructions, common.memory(p, target)
    return Estimate(serial, bounds, common.tensor_clocks(target, steps, rows))
