"""Which problems each `mma.sync` kernel takes, and the configurations that it chooses among."""

from jax_fp4_kernels.core.problem import Matmul
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common import activations, arguments, streaming
from jax_fp4_kernels.cuda.common.role import role
from jax_fp4_kernels.cuda.gemm_sm80 import gemm

_MOST_GRID_ROWS = 65535

# For tiles of so many tokens: row_tiles, row_warps, k_warps, words, stage_k and resident.
_GEMM_SHAPES = {
    (8, 16): (
        (2, 1, 8, 2, 512, 1),
        (2, 2, 2, 4, 256, 3),
        (4, 1, 4, 2, 256, 2),
        (4, 2, 4, 2, 256, 1),
        (2, 4, 2, 4, 256, 2),
    ),
    (24, 32): (
        (2, 2, 4, 2, 256, 1),
        (4, 2, 4, 2, 256, 1),
        (2, 4, 1, 4, 128, 3),
        (4, 2, 2, 2, 128, 2),
    ),
    (48, 64): (
        (2, 2, 2, 2, 128, 2),
        (2, 4, 1, 4, 128, 2),
        (2, 4, 2, 2, 128, 1),
        (3, 2, 2, 2, 128, 2),
        (3, 4, 2, 2, 128, 1),
    ),
    (96, 104, 128): ((2, 4, 2, 2, 128, 1), (2, 8, 1, 2, 128, 1)),
}


def why_not_decode(p: Matmul, target: Target) -> str | None:
    if not target.has(Feature.MMA_SYNC):
        return f"needs an NVIDIA GPU from sm_80 on, got {target.name}"
    if role(p).by_id or role(p).permuted_in:
        return "reads neither ids nor permuted activations"
    return None


def why_not_gemv(p: Matmul, target: Target) -> str | None:
    if not target.has(Feature.MMA_SYNC) or role(p).permuted_in:
        return why_not_decode(p, target)
    if p.k % 64:
        return f"needs K a multiple of 64, got {p.k}"
    if max(p.m, p.batch) > _MOST_GRID_ROWS:
        return f"takes at most {_MOST_GRID_ROWS} rows and matrices"
    return why_not_layout(p)


def why_not_gemm(p: Matmul, target: Target) -> str | None:
    reason = why_not_decode(p, target) or why_not_copied(p)
    if reason is None and not any(gemm.fits(p, target, c) for c in gemm_configs(p, target)):
        return f"has no room for {p.batch} groups, or cannot count so many tiles"
    return reason


def why_not_layout(p: Matmul) -> str | None:
    if p.b.layout == "aiter":
        return "needs weights in the plain or blocked layout; jax_fp4.prepare converts them"
    return None


def why_not_copied(p: Matmul) -> str | None:
    """Why the weights cannot be copied to shared memory 16 bytes at a time."""
    if arguments.blocks(p) * p.b.format.block_size % 32:
        return f"needs NVFP4 rows of a multiple of 32 elements, got K={p.k}; pad K with zeros"
    return why_not_layout(p)


def gemv_configs(p: Matmul, target: Target) -> list[streaming.Config]:
    experts = role(p).choices if role(p).rows == "combined" else 1
    warps = [experts * w for w in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16) if experts * w <= 32]
    return [streaming.Config(1, 1, count) for count in warps]


def decode_configs(p: Matmul, target: Target) -> list[streaming.Config]:
    found = [streaming.Config(8, tiles, warps) for tiles in (2, 1) for warps in (8, 4)]
    if activations.terms(p) == 1 and p.m > 8:
        found += [streaming.Config(16, 2, warps) for warps in (8, 4)]
    return found


def gemm_configs(p: Matmul, target: Target) -> list[gemm.Config]:
    found = [
        gemm.Config(tokens, *shape, stream_k=stream_k)
        for counts, shapes in _GEMM_SHAPES.items()
        for tokens in counts
        for shape in shapes
        for stream_k in ((True,) if p.grouped else (False, True))
    ]
    return [c for c in found if gemm.fits(p, target, c)] or found[:1]
