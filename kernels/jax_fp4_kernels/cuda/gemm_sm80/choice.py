"""Which problems the `mma.sync` GEMM takes, and the configurations that it chooses among."""

from jax_fp4_kernels.core.problem import Matmul
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common import activations, product
from jax_fp4_kernels.cuda.gemm_sm80.config import Config, fits

# For each `block_m`: `block_n`, `block_k`, `n_warps`, `k_warps`, `lane_words` and `ctas_per_sm`.
# Every entry needs a fitted cost in core/costs/.
_TILES = {
    (8, 16): (
        (32, 512, 1, 8, 2, 1),
        (64, 256, 2, 2, 4, 3),
        (64, 256, 1, 4, 2, 2),
        (128, 256, 2, 4, 2, 1),
        (128, 256, 4, 2, 4, 2),
    ),
    (24, 32): (
        (64, 256, 2, 4, 2, 1),
        (128, 256, 2, 4, 2, 1),
        (128, 128, 4, 1, 4, 3),
        (128, 128, 2, 2, 2, 2),
    ),
    (48, 64): (
        (64, 128, 2, 2, 2, 2),
        (128, 128, 4, 1, 4, 2),
        (128, 128, 4, 2, 2, 1),
        (96, 128, 2, 2, 2, 2),
        (192, 128, 4, 2, 2, 1),
    ),
    (96, 104, 128): ((128, 128, 4, 2, 2, 1), (256, 128, 8, 1, 2, 1)),
}


def why_not(p: Matmul, target: Target) -> str | None:
    reason = (
        product.why_not_unsorted(p) or product.why_not_permuted(p) or product.why_not_async_copy(p)
    )
    if reason is None and not any(fits(p, target, c) for c in configs(p, target)):
        return (
            f"has too little shared memory for a table of {p.batch} groups, or the problem has too "
            "many tiles for its 32-bit counters"
        )
    return reason


def configs(p: Matmul, target: Target) -> list[Config]:
    """The configurations that fit, or else the first, because refused problems are costed too."""
    found = [
        Config(block_m, *tile, stream_k=stream_k)
        for heights, tiles in _TILES.items()
        for block_m in heights
        for tile in tiles
        for stream_k in ((True,) if p.grouped else (False, True))
    ]
    return [c for c in found if fits(p, target, c) and not _spills(p, target, c)] or found[:1]


def _spills(p: Matmul, target: Target, c: Config) -> bool:
    """Whether the tile would run out of registers, as found by compiling the largest ones."""
    tile = c.block_m, c.block_n
    if p.grouped or activations.terms(p) > 1 or target.has(Feature.TCGEN05):
        return tile in ((104, 256), (128, 128), (128, 256))
    return tile == (128, 256) and target.has(Feature.CVT_E2M1)
