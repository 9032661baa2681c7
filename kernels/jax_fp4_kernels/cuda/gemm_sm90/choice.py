"""Which problems the `wgmma` GEMM takes, and the configurations that it chooses among."""

from dataclasses import replace

from jax_fp4_kernels.core.problem import Matmul
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.common import activations, product
from jax_fp4_kernels.cuda.common.variant import variant
from jax_fp4_kernels.cuda.gemm_sm90 import fp8
from jax_fp4_kernels.cuda.gemm_sm90.config import Config, fits
from jax_fp4_kernels.cuda.gemm_sm90.estimate import USABLE_SMS

# A permuted copy of more activations than this is not worth its scratch memory.
_MOST_PERMUTED_ELEMENTS = 32 << 20
# Stream-K over all tiles puts the CTAs far apart. With taller tiles than this, their activations
# would no longer stay in L2.
_MOST_STREAM_K_ROWS = 64

# For each main loop: `block_m`, `block_n`, `block_k`, `unit_k` and `k_slices`. Every entry needs a
# fitted cost in core/costs/.
_TILES = {
    "permuted": (
        (8, 64, 256, 64, 4),
        (8, 128, 256, 64, 2),
        (8, 256, 256, 64, 1),
        (16, 64, 256, 64, 2),
        (16, 64, 256, 64, 4),
        (16, 128, 256, 64, 2),
        (16, 256, 256, 64, 1),
        (24, 64, 256, 64, 4),
        (32, 64, 256, 64, 4),
        (32, 128, 256, 64, 2),
        (32, 192, 256, 64, 1),
        (48, 64, 256, 64, 2),
        (48, 128, 256, 64, 2),
        (48, 192, 256, 64, 1),
        (64, 64, 128, 64, 2),
        (64, 128, 256, 64, 1),
        (64, 192, 256, 64, 1),
        (72, 64, 128, 64, 2),
        (80, 128, 128, 64, 1),
        (88, 64, 128, 64, 2),
        (88, 128, 128, 64, 1),
        (96, 64, 128, 64, 2),
        (96, 128, 128, 64, 1),
        (96, 192, 128, 64, 1),
        (104, 128, 128, 64, 1),
        (128, 64, 128, 64, 2),
        (128, 128, 128, 64, 1),
        (128, 192, 128, 32, 1),
        (144, 128, 128, 64, 1),
        (160, 128, 128, 64, 1),
    ),
    "ordered": (
        (32, 64, 256, 64, 2),
        (48, 64, 256, 64, 2),
        (64, 64, 256, 64, 2),
        (72, 64, 128, 64, 2),
        (88, 64, 128, 64, 2),
        (96, 64, 128, 64, 2),
        (104, 64, 128, 64, 2),
        (128, 64, 128, 32, 2),
        (128, 128, 128, 64, 1),
        (144, 128, 128, 64, 1),
        (160, 128, 128, 64, 1),
        (176, 64, 128, 64, 2),
        (176, 128, 128, 64, 1),
        (192, 128, 128, 64, 1),
        (200, 64, 128, 32, 2),
        (200, 128, 128, 32, 1),
        (224, 128, 128, 32, 1),
        (256, 128, 128, 32, 1),
    ),
    "transposed": (
        (16, 128, 128, 64, 2),
        (32, 128, 128, 64, 2),
        (32, 256, 128, 64, 1),
        (64, 128, 128, 64, 1),
        (64, 256, 128, 32, 1),
        (96, 128, 128, 64, 1),
        (128, 128, 128, 64, 1),
        (160, 128, 128, 64, 1),
        (192, 128, 128, 64, 1),
        (256, 128, 128, 32, 1),
    ),
    "fp8": (
        (16, 64, 256, 256, 4),
        (16, 256, 256, 256, 1),
        (32, 64, 256, 256, 2),
        (32, 192, 256, 256, 1),
        (64, 64, 256, 256, 2),
        (64, 128, 256, 256, 1),
        (128, 64, 256, 256, 2),
        (128, 128, 256, 256, 1),
        (160, 128, 256, 256, 1),
        (176, 128, 256, 256, 1),
        (192, 128, 256, 256, 1),
        (208, 128, 256, 256, 1),
        (224, 128, 256, 256, 1),
        (240, 128, 256, 256, 1),
        (256, 128, 256, 256, 1),
    ),
}
# More tiles for the permuted loop, which were faster only for small groups.
_SMALL_GROUP_TILES = (
    (8, 128, 256, 128, 2),
    (8, 192, 256, 128, 1),
    (24, 192, 256, 128, 1),
    (32, 192, 256, 128, 1),
)


def why_not(p: Matmul, target: Target) -> str | None:
    reason = product.why_not_unsorted(p) or product.why_not_async_copy(p)
    if reason is None and not any(fits(p, target, c) for c in configs(p, target)):
        return f"has too little shared memory for a table of {p.batch} groups"
    return reason


def _mainloops(p: Matmul) -> list[str]:
    v = variant(p)
    if v.b_transposed:
        return ["transposed"]
    is_copied_anyway = v.permuted_a or v.routing == "gathered"
    usable = {
        "permuted": is_copied_anyway or activations.rows(p) * p.k <= _MOST_PERMUTED_ELEMENTS,
        "ordered": not v.permuted_a,
        "fp8": fp8.takes(p),
    }
    return [mainloop for mainloop, is_usable in usable.items() if is_usable]


def _tiles(p: Matmul, mainloop: str) -> list[Config]:
    tiles = [Config(mainloop, *fields) for fields in _TILES[mainloop]]
    if not p.grouped:
        return tiles
    if mainloop == "permuted":
        tiles += [Config(mainloop, *fields) for fields in _SMALL_GROUP_TILES]
    # Grouped GEMMs use at most two-way sliced-K, because they have many short tiles and each ends
    # in a reduction. Real groups also vary more in size than random ones, so the shortest tile
    # needs room for four times the mean.
    mean = product.rows_per_matrix(p)
    tiles = [c for c in tiles if c.k_slices <= 2 and c.block_m >= min(4 * mean, 16)]
    if mainloop == "fp8":
        return tiles
    # Taller tiles must adapt their loop to the group: see `config.tile_heights`. A tile of 192
    # columns reads the activations less often, which saves power.
    if mainloop == "permuted":
        tallest_fixed, shapes = 64, [(96, 192), (160, 128)]
        if p.a_values != "float16":  # That loop would run out of registers.
            shapes.append((160, 192))
    else:
        tallest_fixed, shapes = 96, [(160, 128), (256, 128)] if mean > 128 else [(160, 128)]
    short = [c for c in tiles if c.block_m <= tallest_fixed]
    short = [c for c in short if c.block_m < 48 or c.block_m % 16 == 0]
    return short + [Config(mainloop, *shape, 128, 32) for shape in shapes]


def _divisions(p: Matmul, tile: Config) -> list[Config]:
    """`tile` with each way of dividing the work among CTAs: split-K, and Stream-K."""
    found = [] if p.grouped else [replace(tile, k_splits=splits) for splits in USABLE_SMS]
    is_short = tile.block_m <= _MOST_STREAM_K_ROWS
    # Tall 16-bit tiles with few columns need CTAs that move along K together, or else L2 cannot
    # supply their activations.
    if is_short or tile.block_n > 64 or tile.mainloop == "fp8":
        found.append(replace(tile, schedule="stream_k" if is_short else "hybrid"))
    return found


def configs(p: Matmul, target: Target) -> list[Config]:
    """The configurations that fit. If none does it is the first, since a refusal has a cost too."""
    found = [c for loop in _mainloops(p) for tile in _tiles(p, loop) for c in _divisions(p, tile)]
    return [c for c in found if fits(p, target, c)] or found[:1]
