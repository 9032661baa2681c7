"""The configuration of gemm.cu, and the sizes and compile-time parameters that follow from it."""

from dataclasses import dataclass

from jax_fp4_kernels.core.problem import Matmul, ceil_div, round_up
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.common import activations, product, schedule

FORM = "dense"  # The form of common/activations.py that the kernel reads.

# Pipelines use only the shared memory that the smallest GPUs have, so that all GPUs run the same
# ones. The exception is tall tiles, which pay off where tensor cores are fast, and which take a
# third stage if there is room for it.
_PORTABLE_SHARED_BYTES = 99 * 1024
_TALL_BLOCK_M = 96
_RESERVED_BYTES = 1024  # The shared memory that the driver takes for each CTA.
_MAX_STAGES = 8


@dataclass(frozen=True)
class Config:
    """How gemm.cu divides a problem.

    Attributes:
        block_m: the rows of a CTA's tile, a multiple of 8.
        block_n: its columns, a multiple of `16 * n_warps`.
        block_k: the elements of K in one stage of the pipeline.
        n_warps: the warps that divide the tile's columns.
        k_warps: the warps that divide each stage's K (sliced-K).
        lane_words: the consecutive words of a column that a lane reads at once, 2 or 4.
        ctas_per_sm: the CTAs that share an SM.
        stream_k: whether CTAs may divide a tile's K among them.
    """

    block_m: int
    block_n: int
    block_k: int
    n_warps: int
    k_warps: int
    lane_words: int
    ctas_per_sm: int = 1
    stream_k: bool = False

    @property
    def threads(self) -> int:
        return 32 * self.n_warps * self.k_warps

    @property
    def warp_n(self) -> int:
        """The columns of one warp."""
        return self.block_n // self.n_warps

    @property
    def fragments(self) -> int:
        """A warp's `mma.sync` tiles, which have 8 rows and 16 columns."""
        return self.block_m // 8 * (self.warp_n // 16)

    @property
    def parks_cursors(self) -> bool:
        """Whether registers are so scarce that cursor.cuh must pack its state into one."""
        return self.fragments >= 24


def _stage_bytes(p: Matmul, c: Config) -> int:
    """`sizeof(Stage)` in pipeline.cuh."""
    scales = c.block_k // p.b.format.block_size + 4 * product.has_unaligned_scales(p)
    weights = c.block_n * (c.block_k // 2 + scales)
    return round_up(weights + 2 * activations.terms(p) * c.block_m * c.block_k, 128)


def _fixed_bytes(p: Matmul) -> int:
    """The shared memory of the barriers and of the table of groups."""
    return 128 + round_up(schedule.group_table_bytes(p), 128)


def _stages(p: Matmul, target: Target, c: Config) -> int:
    room = (target.shared_bytes + _RESERVED_BYTES) // c.ctas_per_sm - _RESERVED_BYTES
    if c.block_m < _TALL_BLOCK_M:
        room = min(room, _PORTABLE_SHARED_BYTES)
    return min((room - _fixed_bytes(p)) // _stage_bytes(p, c), _MAX_STAGES)


def shared_bytes(p: Matmul, target: Target, c: Config) -> int:
    return _stages(p, target, c) * _stage_bytes(p, c) + _fixed_bytes(p)


def fits(p: Matmul, target: Target, c: Config) -> bool:
    """Whether shared memory holds two stages, and the kernel's 32-bit counters cannot overflow.

    The warps add up their sums through one stage, so it must also hold a round of that reduction.
    """
    reduction_bytes = 16 * c.threads * min(c.fragments, c.k_warps)
    all_stages = product.tiles(p, c) * ceil_div(p.k, c.block_k)
    return (
        _stages(p, target, c) >= 2
        and reduction_bytes <= _stage_bytes(p, c)
        and max(all_stages, p.k) < 2**30
    )


def tile_scheduler(target: Target, c: Config) -> schedule.TileScheduler:
    tile_floats = 4 * c.threads * ceil_div(c.fragments, c.k_warps)
    fixup_stages = 0 if c.stream_k else schedule.NEVER_SPLIT
    ctas = target.sm_count * c.ctas_per_sm
    return schedule.TileScheduler("stream_k", ctas, tile_floats, fixup_stages)


def macros(p: Matmul, target: Target, c: Config) -> dict[str, object]:
    """The parameters that config.cuh lists."""
    return {
        "N_WARPS": c.n_warps,
        "K_WARPS": c.k_warps,
        "LANE_WORDS": c.lane_words,
        "PARKS_CURSORS": c.parks_cursors,
        "STAGES": _stages(p, target, c),
        "CTAS_PER_SM": c.ctas_per_sm,
        "SHARED_BYTES": shared_bytes(p, target, c),
        "SCALE_ALIGNMENT": product.scale_alignment(p),
    }
