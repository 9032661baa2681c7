"""Counts the work of the `mma.sync` kernels for the cost model.

A step is 16 along K for 64 rows, in which each of an SM's four schedulers decodes one word a lane.
"""

import math

from jax_fp4_kernels.core.estimate import OF_PEAK_FMA, Counts, Estimate
from jax_fp4_kernels.core.problem import Matmul, ceil_div
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common import activations, arguments, schedule, streaming
from jax_fp4_kernels.cuda.common.role import role
from jax_fp4_kernels.cuda.gemm_sm80 import gemm

STEP = 64 * 16  # weights
_EXPOSED_START = 0.4


def token_tiles(p: Matmul, tokens: int) -> float:
    """Those with work in them. Rows are taken to pick their groups at random."""
    if not p.grouped or role(p).by_id or tokens == 1:
        return arguments.slots(p, tokens) * (1 if p.grouped else p.batch)
    mean = p.m / p.batch
    if mean > 8 * tokens:
        return p.batch * (mean / tokens + 0.5)
    spread = math.sqrt(2 * mean)
    more = sum(math.erfc((i * tokens + 0.5 - mean) / spread) / 2 for i in range(1, 16))
    return min(p.m, p.matrices_read + p.batch * more)


def busy_tiles(p: Matmul, rows: int, tokens: int) -> int:
    return ceil_div(p.n, rows) * max(1, round(token_tiles(p, tokens)))


def start(p: Matmul, target: Target) -> float:
    """How much of a launch's start counts. In a layer, the rest passes as the one before ends."""
    return _EXPOSED_START if role(p).follows and target.has(Feature.PDL) else 1


def memory(p: Matmul, target: Target) -> Counts:
    nbytes = p.matrices_read * sum(arguments.matrix_bytes(p))
    return {"memory": nbytes / (target.sm_count * target.bytes_per_clock)}


def tensor_clocks(target: Target, steps: float, tokens: int) -> float:
    return steps * STEP * tokens / (OF_PEAK_FMA * target.fma_per_clock)


def conversions(p: Matmul, target: Target, launches: int) -> Counts:
    """Those before the product. A dependent launch hides half of each one's start."""
    launches += p.quantize_a is not None
    each = activations.rows(p) * p.k / target.sm_count
    starts = launches * (1 if target.has(Feature.PDL) else 2)
    return {"conversion": starts, "converted element": launches * each}


def fixup(name: str, division: schedule.Persistence, load: schedule.Load) -> Counts:
    """Stream-K's price. A contributor that has other tiles to do is not waited for."""
    if not load.contributors:
        return {}
    kind = f"{name} fix-up"
    return {
        kind: 1,
        f"{kind} awaited": load.contributors > 1 or load.tiles == 1,
        f"{kind} contributor": load.contributors,
        f"{kind} accumulator": division.tile_floats * (1 + load.contributors),
    }


def of_gemm(p: Matmul, target: Target, c: gemm.Config) -> Estimate:
    division, stages = gemm.persistence(target, c), ceil_div(p.k, c.stage_k)
    load = division.busiest(busy_tiles(p, c.rows, c.tokens), stages)
    together = ceil_div(load.blocks, target.sm_count)
    steps = together * load.stages * c.rows * c.stage_k / STEP
    # A group's tile leaves out the tensor cores' work on tokens that it lacks.
    tokens = c.tokens
    if p.grouped:
        tokens = min(tokens, round(8 * token_tiles(p, 8) / token_tiles(p, c.tokens)))
    tokens *= activations.terms(p)
    shape = f"mma {c.tokens} {c.row_tiles} {c.row_warps} {c.k_warps} {c.words} {c.stage_k}"
    issued = {
        f"{shape} {c.resident}": steps * (20 + tokens) / (20 + c.tokens),
        "mma MXFP4": steps * (p.b.dtype == "mxfp4" and c.tokens < 16 * c.row_tiles) / c.words,
        "mma NVFP4": steps * (p.b.dtype == "nvfp4") / c.words,
        "mma skewed scales": steps * arguments.has_skewed_scales(p) / c.stage_k,
        "mma SM part empty": steps * (c.resident - together) / together,
    }
    serial = {
        "mma start": start(p, target),
        "mma start of groups": p.grouped,
        "mma first stage": together * c.stage_k * (c.rows + 4 * c.tokens) / STEP,
        "mma tile": load.tiles,
        "mma accumulator": together * load.tiles * c.rows * c.tokens,
        "mma reduced accumulator": together * load.tiles * c.rows * c.tokens * (c.k_warps - 1),
        **fixup("mma", division, load),
        **conversions(p, target, len(activations.conversions(p, "rows"))),
    }
    return Estimate(serial, (issued, memory(p, target)), tensor_clocks(target, steps, tokens))


def of_streaming(p: Matmul, target: Target, c: streaming.Config) -> Estimate:
    experts = role(p).choices if role(p).rows == "combined" else 1
    blocks = ceil_div(busy_tiles(p, c.rows, c.tokens) // experts, target.sm_count)
    waves = ceil_div(blocks, streaming.resident(p, target, c))
    steps, terms = blocks * experts * c.rows * p.k / STEP, activations.terms(p)
    name = "gemv" if c.tokens == 1 else "decode"
    issued = {f"{name} step": steps, f"{name} warp": blocks * c.warps}
    if c.tokens > 1:
        loaded = min(c.tokens, arguments.typical_tokens(p))
        issued["decode token tile"] = steps * terms * c.tokens / 8 / c.row_tiles
        issued["decode step of 16 tokens"] = steps * (c.tokens == 16)
        issued["decode token"] = steps * terms * loaded / c.row_tiles
    # With few warps on an SM, each of a warp's loads is waited for.
    loads = waves * ceil_div(p.k, (256 if c.tokens == 1 else 128) * (c.warps // experts))
    serial = {
        f"{name} start": start(p, target),
        f"{name} wave": waves,
        "decode activations": p.k * min(c.tokens, arguments.typical_tokens(p)) * (c.tokens > 1),
        "decode wave of 16 tokens": waves * (c.tokens == 16),
        f"{name} search": waves * ceil_div(p.batch, 32) * (p.grouped and not role(p).by_id),
        **conversions(p, target, len(activations.conversions(p, "packed"))),
    }
    bounds = (
        issued,
        {f"{name} latency": loads, "decode latency of 16 tokens": loads * (c.tokens == 16)},
        memory(p, target),
    )
    return Estimate(serial, bounds, tensor_clocks(target, steps, max(c.tokens, 8) * terms))
