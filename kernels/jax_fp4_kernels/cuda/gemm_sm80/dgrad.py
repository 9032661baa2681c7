"""Plans gemm.cu: the rows in a tile, and into how many shares N is split."""

from dataclasses import dataclass

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import NULL, Argument, Launch, LaunchPlan, Pointer, Scratch, i32, i64
from jax_fp4_kernels.core.problem import Dgrad, ceil_div, most_group_tiles, round_up
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common.compiler import compile_kernel

_THREADS, _TILE_K, _STAGE_N = 256, 256, 64
_ROWS = (32, 64, 96, 128, 160)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_TILE_CLOCKS, _REDUCE_CLOCKS = 4000, 4000  # To start and end a tile, and the second launch.
_DECODE_CLOCKS = 5  # For each row of N in a tile, that the tensor cores do not hide.
_MOST_DENSE_ROWS = 256  # With more for each matrix, dequantising for a dense product costs less.


@dataclass(frozen=True)
class Config:
    rows: int
    splits: int


def why_not(p: Dgrad, target: Target) -> str | None:
    if not target.has(Feature.MMA_SYNC):
        return f"needs an NVIDIA GPU with bfloat16, got {target.name}"
    return why_not_operands(p)


def why_not_operands(p: Dgrad) -> str | None:
    if p.dtype != "bfloat16":
        return f"needs a bfloat16 cotangent, got {p.dtype}"
    if p.b.layout not in ("plain", "blocked"):
        return f"cannot read the layout {p.b.layout!r}"
    if p.n % 8 or p.k % 32:
        return f"needs N % 8 == 0 and K % 32 == 0, got N={p.n}, K={p.k}"
    if p.batch > 1 and not p.b.batched:
        return "needs a matrix of weights for each batch entry"
    return None


def configs(p: Dgrad, target: Target) -> list[Config]:
    needed = round_up(p.m, 32)
    found = [
        Config(rows, splits)
        for rows in _ROWS
        for splits in _SPLITS
        if rows <= needed and _share(p, splits) * (splits - 1) < p.n
    ]
    return sorted(found, key=lambda config: cost(p, target, config))[:6]


def cost(p: Dgrad, target: Target, config: Config) -> float:
    """Waves of tiles, each bound by its tensor cores or its memory, then the sum of the shares."""
    rows = config.rows
    if p.grouped:  # Sizes scatter about their mean, so a tile of just that height overflows.
        groups = min(p.batch, p.m)
        mean = p.m / groups
        slots = groups * ceil_div(int(mean + 2 * mean**0.5), rows)
        rows = min(rows, max(32, p.m // slots + 16))
    else:
        slots = p.batch * ceil_div(p.m, rows)
    waves = ceil_div(slots * ceil_div(p.k, _TILE_K) * config.splits, target.sm_count)
    multiply = rows * _TILE_K / target.fma_per_clock
    load = _TILE_K * (0.5 + 1 / p.b.format.block_size) / target.bytes_per_clock
    per_row_of_n = max(multiply + _DECODE_CLOCKS, load)
    clocks = waves * (_share(p, config.splits) * per_row_of_n + _TILE_CLOCKS)
    if config.splits > 1:
        clocks += _REDUCE_CLOCKS + _scratch_bytes(p, config) / (
            target.bytes_per_clock * target.sm_count
        )
    return clocks


def is_default(p: Dgrad, target: Target) -> bool:
    return not target.has(Feature.WGMMA) and (p.grouped or p.m <= _MOST_DENSE_ROWS)


def plan(p: Dgrad, target: Target, config: Config) -> LaunchPlan:
    by_row = p.b.global_scale == "row"
    multipliers = (1 + by_row) * _TILE_K // p.b.format.block_size * 36 * 4
    stage_bytes = round_up((config.rows + _STAGE_N) * 128 + multipliers, 1024)
    room = target.shared_bytes // _blocks_per_sm(config) - 2048
    stages = min(room // stage_bytes, 6)
    macros = {
        "FORMAT": p.b.dtype,
        "LAYOUT": p.b.layout,
        "OUT_DTYPE": p.out_dtype,
        "GROUPED": p.grouped,
        "ROW_SCALES": by_row,
        "ROWS": config.rows,
        "SPLITS": config.splits,
        "STAGES": stages,
        "STAGE_BYTES": stage_bytes,
        "BLOCKS_PER_SM": _blocks_per_sm(config),
        "HAS_CVT_E2M1": False,  # The hardware pairs codes along K, and this needs them along N.
    }
    binary, scratch = compile_kernel("cuda/gemm_sm80/dgrad.cu", target, macros), Scratch()
    out = Pointer("out") if config.splits == 1 else scratch.take(_scratch_bytes(p, config))
    slots = p.batch * ceil_div(p.m, config.rows)
    if p.grouped:
        slots = most_group_tiles(p.m, p.batch, config.rows)
    sizes = p.b.global_strides(p.n)[0], p.batch, p.m, p.n, p.k, _share(p, config.splits)
    arguments: tuple[Argument, ...] = (
        Pointer("cotangent"),
        Pointer("b"),
        Pointer("b_scales"),
        Pointer("b_global") if p.b.global_scale else NULL,
        Pointer("group_sizes") if p.grouped else NULL,
        out,
        *map(i32, sizes),
    )
    grid = (slots * ceil_div(p.k, _TILE_K), config.splits, 1)
    steps = [Launch(binary, "cuda_dgrad", grid, _THREADS, arguments, stages * stage_bytes)]
    if config.splits > 1:
        fours = _results(p) // 4
        grid, given = (ceil_div(fours, _THREADS), 1, 1), (out, Pointer("out"), i64(fours))
        steps.append(Launch(binary, "cuda_dgrad_reduce", grid, _THREADS, given))
    return LaunchPlan(tuple(steps), scratch.nbytes)


def _share(p: Dgrad, splits: int) -> int:
    return round_up(ceil_div(p.n, splits), _STAGE_N)


def _blocks_per_sm(config: Config) -> int:
    """As many as have registers for their accumulators."""
    return 2 if config.rows <= 64 else 1


def _results(p: Dgrad) -> int:
    return (1 if p.grouped else p.batch) * p.m * p.k


def _scratch_bytes(p: Dgrad, config: Config) -> int:
    return 4 * config.splits * _results(p)


DGRAD = Kernel(
    name="cuda_dgrad",
    family="cuda",
    solves=Dgrad,
    why_not=why_not,
    configs=configs,
    plan=plan,
    ran_on=frozenset({"sm_90"}),
    cost=cost,
    is_default=is_default,
)
