"""Which kernel and configuration serve a problem: those with the least estimated time."""

from jax_fp4_kernels.hopper import activations, estimate, gemm, product, streaming
from jax_fp4_kernels.problem import BLOCK, Matmul
from jax_fp4_kernels.target import Target

_WORTH_TIMING = 6
_MOST_GRID_ROWS = 65535
_MOST_PERMUTED = 32 << 20  # Activations; a copy of more is not worth its scratch memory.


def why_not_decode(p: Matmul, target: Target) -> str | None:
    return None if target.name == "sm_90" else f"needs sm_90, got {target.name}"


def why_not_gemv(p: Matmul, target: Target) -> str | None:
    if reason := _why_not_rows(p, target):
        return reason
    if p.k % 64:
        return f"needs K a multiple of 64, got {p.k}"
    if max(p.m, p.batch) > _MOST_GRID_ROWS:
        return f"takes at most {_MOST_GRID_ROWS} rows and matrices"
    own, rival = (configs(p, target)[0] for configs in (gemv_configs, decode_configs))
    if estimate.of_streaming(p, target, rival) < estimate.of_streaming(p, target, own):
        return "hopper_decode is faster for so many rows"
    return None


def why_not_gemm(p: Matmul, target: Target) -> str | None:
    if reason := _why_not_tiles(p, target):
        return reason
    name, configs = (
        ("decode", decode_configs) if why_not_gemv(p, target) else ("gemv", gemv_configs)
    )
    rival = estimate.of_streaming(p, target, configs(p, target)[0])
    if rival <= estimate.of_gemm(p, target, gemm_configs(p, target)[0]):
        return f"hopper_{name} is faster for so few rows"
    return None


def why_slow(p: Matmul, target: Target) -> str | None:
    """Why hopper_gemm leaves to the other kernels a product that it would do twice as fast."""
    if reason := _why_not_tiles(p, target):
        decode = estimate.of_streaming(p, target, decode_configs(p, target)[0])
        if decode > 2 * estimate.of_gemm(p, target, gemm_configs(p, target)[0]):
            return f"hopper_gemm, which is much faster for so many rows, {reason}"
    return None


def _why_not_tiles(p: Matmul, target: Target) -> str | None:
    if reason := _why_not_rows(p, target):
        return reason
    if product.blocks(p) * BLOCK[p.b.dtype] % 32:
        return f"needs NVFP4 rows of a multiple of 32 elements, got K={p.k}; pad K with zeros"
    return None


def _why_not_rows(p: Matmul, target: Target) -> str | None:
    if p.b.layout == "aiter" and target.name == "sm_90":
        return "needs weights in the plain or blocked layout; jax_fp4.prepare converts them"
    return why_not_decode(p, target)


def gemv_configs(p: Matmul, target: Target) -> list[streaming.Config]:
    found = [streaming.Config(1, 1, warps) for warps in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)]
    return sorted(found, key=lambda c: estimate.of_streaming(p, target, c))[:_WORTH_TIMING]


def decode_configs(p: Matmul, target: Target) -> list[streaming.Config]:
    found = [streaming.Config(8, tiles, warps) for tiles in (2, 1) for warps in (8, 4)]
    if activations.terms(p) == 1 and p.m > 8:
        found += [streaming.Config(16, 2, warps) for warps in (8, 4)]
    return sorted(found, key=lambda c: estimate.of_streaming(p, target, c))[:_WORTH_TIMING]


def gemm_configs(p: Matmul, target: Target) -> list[gemm.Config]:
    usable = {
        "ordered": True,
        "permuted": activations.rows(p) * p.k <= _MOST_PERMUTED,
        "fp8": p.b.dtype == "mxfp4" and activations.has_fp8_form(p),
    }
    found = [
        gemm.Config(loop, tokens, row_groups, ways, splits, stage_k, unit_k)
        for loop, tokens, row_groups, ways, stage_k, unit_k in estimate.GEMM_STEP
        if usable[loop]
        for splits in estimate.USABLE_BY_SPLITS
    ]
    found = [c for c in found if gemm.fits(p, target, c)]
    return sorted(found, key=lambda c: estimate.of_gemm(p, target, c))[:_WORTH_TIMING]
