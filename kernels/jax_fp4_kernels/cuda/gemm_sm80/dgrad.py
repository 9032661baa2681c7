"""The configuration, refusals, cost and plan of dgrad.cu, the `mma.sync` backward pass.

M, N and K are those of the forward product, so the result is `[M, K]` and the sum runs along N.
"""

from dataclasses import dataclass

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import NULL, Argument, Launch, LaunchPlan, Pointer, Scratch, i32, i64
from jax_fp4_kernels.core.problem import Dgrad, ceil_div, most_group_tiles, round_up
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common.compiler import compile_kernel
from jax_fp4_kernels.cuda.common.product import why_not_dgrad

_THREADS, _BLOCK_K, _BLOCK_N = 256, 256, 64  # As in dgrad_config.cuh.
_BLOCK_MS = (32, 64, 96, 128, 160)
_N_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_TILE_CLOCKS = 4000  # To start and end a tile.
_REDUCE_CLOCKS = 4000  # To launch cuda_dgrad_reduce.
_DECODE_CLOCKS = 5  # The decoding, for each index of N, that the tensor cores do not hide.
# With more rows for each matrix, it is faster to dequantise the weights and run a dense product.
_MAX_DENSE_ROWS = 256


@dataclass(frozen=True)
class Config:
    """How dgrad.cu divides a problem.

    Attributes:
        block_m: the most rows in a CTA's tile, a multiple of 32.
        n_splits: the CTAs that divide the sum of one tile. A second launch adds their results.
    """

    block_m: int
    n_splits: int


def why_not(p: Dgrad, target: Target) -> str | None:
    if not target.has(Feature.MMA_SYNC):
        return f"needs an NVIDIA GPU with bfloat16, got {target.name}"
    return why_not_dgrad(p)


def configs(p: Dgrad, target: Target) -> list[Config]:
    needed = round_up(p.m, 32)
    found = [
        Config(rows, splits)
        for rows in _BLOCK_MS
        for splits in _N_SPLITS
        if rows <= needed and _split_n(p, splits) * (splits - 1) < p.n
    ]
    return sorted(found, key=lambda c: cost(p, target, c))[:6]


def cost(p: Dgrad, target: Target, c: Config) -> float:
    """The clocks for all waves of tiles, each limited by arithmetic or memory, and for the sum."""
    rows = c.block_m
    if p.grouped:  # Many groups are larger than the mean, so allow two standard deviations.
        groups = min(p.batch, p.m)
        mean = p.m / groups
        m_tiles = groups * ceil_div(int(mean + 2 * mean**0.5), rows)
        rows = min(rows, max(32, p.m // m_tiles + 16))
    else:
        m_tiles = p.batch * ceil_div(p.m, rows)
    waves = ceil_div(m_tiles * ceil_div(p.k, _BLOCK_K) * c.n_splits, target.sm_count)
    multiply = rows * _BLOCK_K / target.fma_per_clock
    load = _BLOCK_K * (0.5 + 1 / p.b.format.block_size) / target.bytes_per_clock
    per_index_of_n = max(multiply + _DECODE_CLOCKS, load)
    clocks = waves * (_split_n(p, c.n_splits) * per_index_of_n + _TILE_CLOCKS)
    if c.n_splits > 1:
        clocks += _REDUCE_CLOCKS + _scratch_bytes(p, c) / (target.bytes_per_clock * target.sm_count)
    return clocks


def is_default(p: Dgrad, target: Target) -> bool:
    return not target.has(Feature.WGMMA) and (p.grouped or p.m <= _MAX_DENSE_ROWS)


def _stage_bytes(p: Dgrad, c: Config) -> int:
    """`sizeof(Stage)` in dgrad_pipeline.cuh."""
    terms = 2 if p.b.global_scale == "row" else 1
    multipliers = terms * _BLOCK_K // p.b.format.block_size * 36 * 4
    return round_up((c.block_m + _BLOCK_N) * 128 + multipliers, 1024)


def _stages(p: Dgrad, target: Target, c: Config) -> int:
    room = target.shared_bytes // _ctas_per_sm(c) - 2048
    return min(room // _stage_bytes(p, c), 6)


def _macros(p: Dgrad, target: Target, c: Config) -> dict[str, object]:
    """The parameters that dgrad_config.cuh lists."""
    return {
        "BLOCK_M": c.block_m,
        "N_SPLITS": c.n_splits,
        "STAGES": _stages(p, target, c),
        "STAGE_BYTES": _stage_bytes(p, c),
        "CTAS_PER_SM": _ctas_per_sm(c),
        "GROUPED": p.grouped,
        "B_FORMAT": p.b.dtype,
        "B_LAYOUT": p.b.layout,
        "B_GLOBAL_ALONG_SUM": p.b.global_scale == "row",
        "OUT_DTYPE": p.out_dtype,
    }


def plan(p: Dgrad, target: Target, c: Config) -> LaunchPlan:
    # Blackwell's conversion pairs codes along K, and this kernel needs them paired along N.
    macros = _macros(p, target, c) | {"HAS_CVT_E2M1": False}
    shared_bytes = _stages(p, target, c) * _stage_bytes(p, c)
    binary, scratch = compile_kernel("cuda/gemm_sm80/dgrad.cu", target, macros), Scratch()
    out = Pointer("out") if c.n_splits == 1 else scratch.take(_scratch_bytes(p, c))
    m_tiles = p.batch * ceil_div(p.m, c.block_m)
    if p.grouped:
        m_tiles = most_group_tiles(p.m, p.batch, c.block_m)
    sizes = p.b.global_strides(p.n)[0], p.batch, p.m, p.n, p.k, _split_n(p, c.n_splits)
    arguments: tuple[Argument, ...] = (
        Pointer("cotangent"),
        Pointer("b"),
        Pointer("b_scales"),
        Pointer("b_global") if p.b.global_scale else NULL,
        Pointer("group_sizes") if p.grouped else NULL,
        out,
        *map(i32, sizes),
    )
    grid = (m_tiles * ceil_div(p.k, _BLOCK_K), c.n_splits, 1)
    steps = [Launch(binary, "cuda_dgrad", grid, _THREADS, arguments, shared_bytes)]
    if c.n_splits > 1:
        vectors = _results(p) // 4
        grid, given = (ceil_div(vectors, _THREADS), 1, 1), (out, Pointer("out"), i64(vectors))
        steps.append(Launch(binary, "cuda_dgrad_reduce", grid, _THREADS, given))
    return LaunchPlan(tuple(steps), scratch.nbytes)


def _split_n(p: Dgrad, splits: int) -> int:
    """The part of N that each of `splits` CTAs sums over."""
    return round_up(ceil_div(p.n, splits), _BLOCK_N)


def _ctas_per_sm(c: Config) -> int:
    """Two CTAs fit on an SM only if their accumulators take few registers."""
    return 2 if c.block_m <= 64 else 1


def _results(p: Dgrad) -> int:
    return (1 if p.grouped else p.batch) * p.m * p.k


def _scratch_bytes(p: Dgrad, c: Config) -> int:
    return 4 * c.n_splits * _results(p)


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
