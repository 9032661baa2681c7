"""Plans gemm.cu, the pipelined `mma.sync` GEMM."""

from dataclasses import dataclass

from jax_fp4_kernels.core.plan import Launch, LaunchPlan, Scratch, i32, i64
from jax_fp4_kernels.core.problem import Matmul, ceil_div, round_up
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common import activations, arguments, schedule
from jax_fp4_kernels.cuda.common.compiler import compile_kernel

# What the smallest GPUs have, so that all run the same pipelines. Only the wide tiles, which pay
# where tensor cores are fast, take a third stage if there is room.
_PORTABLE_SHARED_BYTES = 99 * 1024
_WIDE = 96
_RESERVED_BYTES = 1024  # by the driver, for each block
_MOST_STAGES = 8


@dataclass(frozen=True)
class Config:
    """How gemm.cu divides a problem.

    Attributes:
        tokens: per tile, a multiple of 8.
        row_tiles: tiles of 16 rows for each warp.
        row_warps, k_warps: a block's warps along its rows, and along each stage's K.
        words: of 8 codes, that a lane takes of a row at once: 2 or 4.
        stage_k: the K of one stage of the pipeline.
        resident: blocks on each SM.
        stream_k: whether blocks may share a tile's K.
    """

    tokens: int
    row_tiles: int
    row_warps: int
    k_warps: int
    words: int
    stage_k: int
    resident: int = 1
    stream_k: bool = False

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.k_warps

    @property
    def fragments(self) -> int:
        """A warp's tiles of 16 rows by 8 tokens."""
        return self.row_tiles * self.tokens // 8


def _stage_bytes(p: Matmul, c: Config) -> int:
    """`sizeof(Stage)` in ring.cuh."""
    row = c.stage_k // 2 + c.stage_k // p.b.format.block_size + 4 * arguments.has_skewed_scales(p)
    return round_up(c.rows * row + 2 * activations.terms(p) * c.tokens * c.stage_k, 128)


def _fixed_bytes(p: Matmul) -> int:
    """The barriers and the table of groups."""
    return 128 + round_up(schedule.table_bytes(p), 128)


def stages(p: Matmul, target: Target, c: Config) -> int:
    room = (target.shared_bytes + _RESERVED_BYTES) // c.resident - _RESERVED_BYTES
    if c.tokens < _WIDE:
        room = min(room, _PORTABLE_SHARED_BYTES)
    return min((room - _fixed_bytes(p)) // _stage_bytes(p, c), _MOST_STAGES)


def fits(p: Matmul, target: Target, c: Config) -> bool:
    """Whether there is room for a pipeline, and in a stage for a round of the warps' reduction."""
    exchanged = 16 * c.threads * min(c.fragments, c.k_warps)
    counted = arguments.tiles(p, c.rows, c.tokens) * ceil_div(p.k, c.stage_k) < 2**30
    counted &= p.k < 2**30
    return stages(p, target, c) >= 2 and exchanged <= _stage_bytes(p, c) and counted


def persistence(target: Target, c: Config) -> schedule.Persistence:
    floats = 4 * c.threads * ceil_div(c.fragments, c.k_warps)
    fixup_stages = 0 if c.stream_k else schedule.NEVER_SPLIT
    return schedule.Persistence("shares", target.sm_count * c.resident, floats, fixup_stages)


def plan(name: str, p: Matmul, target: Target, c: Config) -> LaunchPlan:
    scratch = Scratch()
    a = activations.stage(p, target, scratch, "rows")
    division, count = persistence(target, c), stages(p, target, c)
    shared_bytes = count * _stage_bytes(p, c) + _fixed_bytes(p)
    macros = {
        **arguments.product_macros(p, a, c.tokens, "rows"),
        **division.macros(p),
        "NAME": name,
        "ROW_TILES": c.row_tiles,
        "ROW_WARPS": c.row_warps,
        "K_WARPS": c.k_warps,
        "WORDS": c.words,
        "STAGE_K": c.stage_k,
        "STAGES": count,
        "RESIDENT": c.resident,
        "SHARED_BYTES": shared_bytes,
        "SCALE_ALIGNMENT": arguments.scale_alignment(p),
    }
    given = (
        a.data,
        *arguments.product_arguments(p, a, c.tokens),
        i64(2 * activations.rows(p) * a.k),
        division.scratch(scratch),
        i32(a.k),
        i32(division.fixup_stages),
    )
    # Idle blocks would leave at once, and the busy ones then crowd onto their SMs.
    load = division.busiest(arguments.tiles(p, c.rows, c.tokens), ceil_div(p.k, c.stage_k))
    blocks = division.blocks if p.grouped else load.blocks
    launch = Launch(
        compile_kernel("cuda/gemm_sm80/gemm.cu", target, macros),
        name,
        (blocks, 1, 1),
        c.threads,
        given,
        shared_bytes,
        dependent=target.has(Feature.PDL),
    )
    return LaunchPlan((*a.steps, launch), scratch.nbytes)
