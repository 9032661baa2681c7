"""Which problems each kernel takes, and its configurations in order of their estimated time."""

from jax_fp4_kernels.core.problem import BLOCK, Matmul
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.sm90 import activations, arguments, estimate, gemm, streaming

_WORTH_TIMING = 6
_MOST_GRID_ROWS = 65535
_MOST_PERMUTED = 32 << 20  # Activations; a copy of more is not worth its scratch memory.


def why_not_decode(p: Matmul, target: Target) -> str | None:
    return None if target.has(Feature.WGMMA) else f"needs sm_90, got {target.name}"


def why_not_gemv(p: Matmul, target: Target) -> str | None:
    if reason := _why_not_rows(p, target):
        return reason
    if p.k % 64:
        return f"needs K a multiple of 64, got {p.k}"
    if max(p.m, p.batch) > _MOST_GRID_ROWS:
        return f"takes at most {_MOST_GRID_ROWS} rows and matrices"
    return None


def why_not_gemm(p: Matmul, target: Target) -> str | None:
    if reason := _why_not_rows(p, target):
        return reason
    if arguments.blocks(p) * BLOCK[p.b.dtype] % 32:
        return f"needs NVFP4 rows of a multiple of 32 elements, got K={p.k}; pad K with zeros"
    return None


def _why_not_rows(p: Matmul, target: Target) -> str | None:
    if reason := why_not_decode(p, target):
        return reason
    if p.b.layout == "aiter":
        return "needs weights in the plain or blocked layout; jax_fp4.prepare converts them"
    return None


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
