"""Which kernel and configuration serve a problem: those with the least estimated time.

Estimates are in clocks, from constants fitted to timings on Hopper. They count steps, each 16 along
K for 64 rows, on the busiest multiprocessor. An estimate moves smoothly with M, so no M stands on a
cliff.
"""

from jax_fp4_kernels.hopper import activations, decode, gemm, product
from jax_fp4_kernels.problem import BLOCK, Matmul, ceil_div
from jax_fp4_kernels.target import Target

_WORTH_TIMING = 6

# The clocks of one step, by (loop, tokens, row_groups, ways, stage_k, unit_k).
_GEMM_STEP = {
    ("permuted", 8, 1, 4, 256, 64): 43,
    ("permuted", 8, 2, 2, 256, 64): 42,
    ("permuted", 16, 1, 4, 256, 64): 48,
    ("permuted", 16, 1, 2, 256, 64): 48,
    ("permuted", 16, 2, 2, 256, 64): 45,
    ("permuted", 16, 2, 1, 256, 64): 45,
    ("permuted", 32, 1, 2, 256, 64): 59,
    ("permuted", 32, 2, 2, 256, 64): 52,
    ("permuted", 32, 1, 4, 128, 64): 59,
    ("permuted", 32, 2, 1, 256, 64): 52,
    ("permuted", 64, 2, 2, 128, 64): 67,
    ("permuted", 64, 2, 1, 256, 64): 67,
    ("permuted", 64, 1, 2, 128, 64): 80,
    ("permuted", 96, 2, 1, 128, 64): 81,
    ("permuted", 128, 2, 1, 128, 64): 96,
    ("ordered", 32, 1, 2, 256, 64): 66,
    ("ordered", 32, 2, 1, 128, 64): 66,
    ("ordered", 64, 1, 2, 128, 64): 74,
    ("ordered", 64, 2, 1, 256, 64): 74,
    ("ordered", 64, 2, 1, 128, 64): 74,
    ("ordered", 96, 2, 1, 128, 64): 82,
    ("ordered", 96, 1, 2, 128, 64): 82,
    ("ordered", 128, 2, 1, 128, 64): 90,
    ("ordered", 128, 3, 1, 128, 32): 90,
    ("ordered", 160, 2, 1, 128, 64): 98,
    ("ordered", 192, 2, 1, 128, 64): 106,
    ("ordered", 256, 2, 1, 128, 32): 141,
    ("ordered", 256, 2, 1, 128, 64): 141,
    ("fp8", 16, 1, 4, 256, 64): 27,
    ("fp8", 16, 2, 2, 256, 64): 27,
    ("fp8", 32, 2, 2, 256, 64): 30,
    ("fp8", 32, 1, 2, 256, 64): 30,
    ("fp8", 64, 1, 2, 256, 64): 37,
    ("fp8", 64, 2, 1, 256, 64): 37,
    ("fp8", 64, 2, 2, 256, 32): 37,
    ("fp8", 96, 3, 1, 256, 64): 43,
    ("fp8", 128, 2, 1, 256, 64): 50,
    ("fp8", 128, 2, 1, 256, 128): 50,
    ("fp8", 160, 2, 1, 256, 64): 56,
}
_GEMM_START = 6000
_STORE = 6  # for each token of each row group
_REDUCE = 500
_REDUCE_TOKEN = 4
_RESTART = 2500  # A block that reduces cannot start its next tile meanwhile.
# A cluster stays within one group of multiprocessors, which leaves some of them over.
_USABLE_BY_SPLITS = {1: 1, 2: 1, 3: 0.89, 4: 0.91, 6: 0.78}

_DECODE_START = 3500
_DECODE_WAVE = 700
_DECODE_STEP = 35
_DECODE_PERMUTE = 4  # for each 8 tokens
_L1_STEP = 22
_L1_TOKEN = 5
_LOAD_LATENCY = 1300


def why_not_decode(p: Matmul, target: Target) -> str | None:
    return None if target.name == "sm_90" else f"needs sm_90, got {target.name}"


def why_not_gemm(p: Matmul, target: Target) -> str | None:
    if reason := why_not_decode(p, target):
        return reason
    if p.b.layout == "aiter":
        return "needs weights in the plain or blocked layout; jax_fp4.prepare converts them"
    if product.blocks(p) * BLOCK[p.b.dtype] % 32:
        return f"needs NVFP4 rows of a multiple of 32 elements, got K={p.k}"
    best_gemm = _gemm_clocks(p, target, gemm_configs(p, target)[0])
    if _decode_clocks(p, target, decode_configs(p, target)[0]) <= best_gemm:
        return "hopper_decode is faster for so few rows"
    return None


def decode_configs(p: Matmul, target: Target) -> list[decode.Config]:
    found = [decode.Config(8, tiles, warps) for tiles in (2, 1) for warps in (8, 4)]
    if activations.terms(p) == 1 and p.m > 8:
        found += [decode.Config(16, tiles, warps) for tiles in (4, 2, 1) for warps in (8, 4)]
    return sorted(found, key=lambda c: _decode_clocks(p, target, c))[:_WORTH_TIMING]


def gemm_configs(p: Matmul, target: Target) -> list[gemm.Config]:
    on_fp8 = p.b.dtype == "mxfp4" and p.quantize_a is not None and p.quantize_a.format == "fp8"
    found = [
        gemm.Config(loop, tokens, row_groups, ways, splits, stage_k, unit_k)
        for loop, tokens, row_groups, ways, stage_k, unit_k in _GEMM_STEP
        if (loop == "fp8") == on_fp8
        for splits in _USABLE_BY_SPLITS
    ]
    found = [c for c in found if gemm.fits(p, target, c)]
    return sorted(found, key=lambda c: _gemm_clocks(p, target, c))[:_WORTH_TIMING]


def _busy_tiles(p: Matmul, rows: int, tokens: int) -> int:
    """Tiles with work in them. A group is taken to end halfway through its last tile."""
    if p.grouped:
        used = min(p.m, p.batch)
        return ceil_div(p.n, rows) * max(used, p.m // tokens + used // 2)
    return ceil_div(p.n, rows) * product.token_tiles(p, tokens)


def _decode_clocks(p: Matmul, target: Target, c: decode.Config) -> float:
    blocks = ceil_div(_busy_tiles(p, c.rows, c.tokens), target.processors)
    loaded = min(c.tokens, product.typical_tokens(p)) * activations.terms(p)
    # Decoding sets the pace until L1, which serves the activations, does.
    step = max(
        _DECODE_STEP + _DECODE_PERMUTE * c.tokens / 8 / c.row_tiles,
        _L1_STEP + _L1_TOKEN * loaded / c.row_tiles,
    )
    waves = ceil_div(blocks, decode.resident(p, c))
    # With few warps on a multiprocessor, each of a warp's loads is waited for.
    waiting = waves * ceil_div(p.k, 128 * c.warps) * _LOAD_LATENCY
    working = blocks * c.row_tiles * p.k / 64 * step
    return _DECODE_START + _DECODE_WAVE * waves + (working**3 + waiting**3) ** (1 / 3)


def _gemm_clocks(p: Matmul, target: Target, c: gemm.Config) -> float:
    step: float = _GEMM_STEP[c.loop, c.tokens, c.row_groups, c.ways, c.stage_k, c.unit_k]
    if activations.terms(p) == 2:  # The tensor cores take half a clock for each token.
        step = max(step + c.tokens / 2, 1.1 * c.tokens)
    at_once = max(1, int(target.processors * _USABLE_BY_SPLITS[c.splits] / c.splits))
    waves = ceil_div(_busy_tiles(p, c.rows, c.tokens), at_once)
    stages = ceil_div(ceil_div(p.k, c.stage_k), c.parts) * c.ways
    tile = c.row_groups * (stages * c.stage_k / 16 * step + _STORE * c.tokens / c.splits)
    if c.parts == 1:
        return _GEMM_START + waves * tile
    tile += _REDUCE * c.splits**0.5 + _REDUCE_TOKEN * c.tokens * c.row_groups
    return _GEMM_START + waves * tile + (waves - 1) * _RESTART
