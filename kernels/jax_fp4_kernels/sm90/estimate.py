"""How long a configuration takes, in clocks, from constants fitted to timings on an H200.

An estimate counts steps, each 16 along K for 64 rows, on the busiest multiprocessor. It moves
smoothly with M, so no M stands on a cliff.
"""

from jax_fp4_kernels.core.problem import Matmul, ceil_div
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.sm90 import activations, arguments, gemm, streaming

# The clocks of one step, by (loop, tokens, row_groups, ways, stage_k, unit_k).
GEMM_STEP = {
    ("permuted", 8, 1, 4, 256, 64): 39,
    ("permuted", 16, 1, 4, 256, 64): 41,
    ("permuted", 16, 1, 2, 256, 64): 44,
    ("permuted", 16, 2, 1, 256, 64): 46,
    ("permuted", 32, 1, 4, 256, 64): 45,
    ("permuted", 32, 2, 2, 256, 64): 43,
    ("permuted", 32, 2, 1, 256, 64): 49,
    ("permuted", 64, 2, 1, 256, 64): 55,
    ("permuted", 64, 1, 2, 128, 64): 56,
    ("permuted", 96, 2, 1, 128, 64): 65,
    ("permuted", 96, 1, 2, 128, 64): 70,
    ("permuted", 128, 1, 2, 128, 64): 80,
    ("permuted", 128, 2, 1, 128, 64): 75,
    ("permuted", 128, 3, 1, 128, 32): 75,
    ("permuted", 160, 2, 1, 128, 64): 88,
    ("ordered", 32, 1, 2, 256, 64): 60,
    ("ordered", 64, 1, 2, 256, 64): 70,
    ("ordered", 128, 1, 2, 128, 32): 93,
    ("ordered", 128, 2, 1, 128, 64): 85,
    ("ordered", 160, 2, 1, 128, 64): 94,
    ("ordered", 192, 2, 1, 128, 64): 104,
    ("ordered", 256, 2, 1, 128, 32): 136,
    ("fp8", 16, 1, 4, 256, 256): 41,
    ("fp8", 16, 4, 1, 256, 256): 37,
    ("fp8", 32, 1, 2, 256, 256): 45,
    ("fp8", 32, 3, 1, 256, 256): 43,
    ("fp8", 64, 1, 2, 256, 256): 53,
    ("fp8", 64, 2, 1, 256, 256): 52,
    ("fp8", 128, 1, 2, 256, 256): 66,
    ("fp8", 128, 2, 1, 256, 256): 60,
    ("fp8", 160, 2, 1, 256, 256): 69,
    ("fp8", 192, 2, 1, 256, 256): 78,
    ("fp8", 256, 2, 1, 256, 256): 94,
}
# A cluster stays within one group of multiprocessors, which leaves some of them over.
USABLE_BY_SPLITS = {1: 1, 2: 1, 3: 0.89, 4: 0.91, 6: 0.78}

_GEMM_START = 3800
_STORE = 12  # for each token of each row group
_REDUCE = 110
_REDUCE_TOKEN = 7.8
_CLUSTER = 1400
_CLUSTER_TOKEN = 3.4
_RESTART = 2600  # A block that reduces cannot start its next tile meanwhile.

_GEMV_START = 2700
_GEMV_STEP = 31
_GEMV_WARP = 61
_GEMV_LATENCY = 1900

_DECODE_START = 2700
_DECODE_WAVE = 1700
_DECODE_STEP = 34
_DECODE_TILE = 3.9  # to permute and multiply 8 tokens
_DECODE_TOKEN = 1.5  # to load one from L1
_DECODE_LATENCY = 830

_CONVERT_START = 2200
_CONVERT_THOUSAND = 65  # elements on each multiprocessor


def of_gemm(p: Matmul, target: Target, c: gemm.Config) -> float:
    step: float = GEMM_STEP[c.loop, c.tokens, c.row_groups, c.ways, c.stage_k, c.unit_k]
    if activations.terms(p) == 2:  # The tensor cores take half a clock for each token.
        step = max(step + c.tokens / 2, 1.1 * c.tokens)
    at_once = max(1, int(target.sm_count * USABLE_BY_SPLITS[c.splits] / c.splits))
    waves = ceil_div(_busy_tiles(p, c.rows, c.tokens), at_once)
    stages = ceil_div(ceil_div(p.k, c.stage_k), c.parts) * c.ways
    tile = c.row_groups * (stages * c.stage_k / 16 * step + _STORE * c.tokens / c.splits)
    start = _GEMM_START + _converting(p, target, c.loop)
    if c.parts == 1:
        return start + waves * tile
    tile += _REDUCE + _REDUCE_TOKEN * c.tokens * c.row_groups
    if c.splits > 1:
        tile += _CLUSTER + _CLUSTER_TOKEN * c.tokens * c.row_groups
    return start + waves * tile + (waves - 1) * _RESTART


def of_streaming(p: Matmul, target: Target, c: streaming.Config) -> float:
    blocks = ceil_div(_busy_tiles(p, c.rows, c.tokens), target.sm_count)
    waves = ceil_div(blocks, streaming.resident(p, c))
    if c.tokens == 1:
        fixed = _GEMV_START
        working = blocks * (p.k / 64 * _GEMV_STEP + _GEMV_WARP * c.warps)
        waiting = waves * ceil_div(p.k, 256 * c.warps) * _GEMV_LATENCY
    else:
        loaded = min(c.tokens, arguments.typical_tokens(p)) * activations.terms(p)
        step = _DECODE_STEP + (_DECODE_TILE * c.tokens / 8 + _DECODE_TOKEN * loaded) / c.row_tiles
        fixed = _DECODE_START + _DECODE_WAVE * waves
        working = blocks * c.row_tiles * p.k / 64 * step
        waiting = waves * ceil_div(p.k, 128 * c.warps) * _DECODE_LATENCY
    # With few warps on a multiprocessor, each of a warp's loads is waited for.
    return fixed + (working**3 + waiting**3) ** (1 / 3) + _converting(p, target, "packed")


def _busy_tiles(p: Matmul, rows: int, tokens: int) -> int:
    """Tiles with work in them. Rows are taken to pick their groups at random."""
    if p.grouped:
        used = round(p.batch * (1 - (1 - 1 / p.batch) ** p.m))
        return ceil_div(p.n, rows) * min(p.m, max(used, p.m // tokens + used // 2))
    return arguments.tiles(p, rows, tokens)


def _converting(p: Matmul, target: Target, form: str) -> float:
    each = _CONVERT_START + _CONVERT_THOUSAND * activations.rows(p) * p.k / target.sm_count / 1000
    return each * len(activations.conversions(p, form))
