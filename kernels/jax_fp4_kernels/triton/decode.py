"""Plans for `triton_decode`, which multiplies few rows by weights that it widens in registers."""

import math
from dataclasses import dataclass, replace

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import Launch, LaunchPlan, Pointer, Scratch
from jax_fp4_kernels.core.problem import Matmul, ceil_div
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.triton import estimate, product
from jax_fp4_kernels.triton.compiler import Size, Typed, launch
from jax_fp4_kernels.triton.product import Arguments
from jax_fp4_kernels.triton.tiles import is_native, matrix_unit


@dataclass(frozen=True)
class Config:
    """A program's tile of rows of `a`, rows of `b` and K, and how its warps and others divide it.

    `splits` is a run-time argument, so changing it compiles nothing.
    """

    tile_m: int
    tile_n: int
    tile_k: int
    warps_n: int
    warps_k: int
    splits: int = 1

    @property
    def warps(self) -> int:
        return self.warps_n * self.warps_k


# The more rows of `a`, the more rows of `b` must share the cost of staging them.
_TILES = (
    Config(1, 16, 1024, 1, 4),
    Config(1, 32, 512, 2, 2),
    Config(4, 16, 1024, 1, 4),
    Config(4, 32, 512, 2, 2),
    Config(8, 32, 512, 2, 2),
    Config(16, 32, 256, 2, 2),
    Config(16, 64, 256, 2, 2),
    Config(16, 128, 256, 4, 2),
    Config(32, 64, 128, 4, 1),
    Config(32, 128, 128, 4, 1),
    Config(64, 128, 128, 4, 1),
)
_FMA_TILES = tuple(Config(rows, 16, 512, 1, 4) for rows in (1, 2, 4, 8))
_SCALE_TILE_K = {"plain": 32, "blocked": 128, "aiter": 256}  # A step takes whole tiles of scales.
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_WORTH_TIMING = 6

# The main loop's vector instructions for each weight, by decoder and format.
_INSTRUCTIONS = {
    "shift": {"mxfp4": 3.4, "nvfp4": 3.1},
    "float": {"mxfp4": 5.6, "nvfp4": 5.9},
    "table": {"mxfp4": 2.7, "nvfp4": 3.3},
    "convert": {"mxfp4": 1.0, "nvfp4": 2.1},
}
_STAGING = 3.3  # and the time to stage each activation, in instructions
_OF_PEAK_FMA = 0.7
_SHARED_READ = 0.0007  # Clocks for each multiply-add, to read the activations from shared memory.


def _decoder(target: Target) -> str:
    if target.platform == "cuda":
        return "shift" if target.has(Feature.MMA_SYNC) else "float"
    return "convert" if target.has(Feature.CVT_E2M1) else "table"


def why_not(p: Matmul, target: Target) -> str | None:
    if matrix_unit(target) is None:
        return f"does not know the matrix unit of {target.name}"
    if p.quantize_a is not None:
        return "does not quantise activations"
    if p.b.dtype == "nvfp4" and p.b.layout == "aiter":
        return "reads aiter's layout for MXFP4 only"
    if p.b.dtype == "nvfp4" and ceil_div(p.k, 16) % 2:
        return f"needs NVFP4 rows of a multiple of 32 elements, got K={p.k}; pad K with zeros"
    if p.b.buffers("b", 1, p.n, p.k)[0].nbytes >= 2**31 - 2**20 or p.k >= 2**23:
        return f"needs a matrix below 2 GiB and K below 2^23, got N={p.n}, K={p.k}"
    return product.why_not(p)


def tiles(p: Matmul, target: Target) -> list[Config]:
    """The tiles that fit this GPU's registers."""
    unit, shortest = matrix_unit(target), _SCALE_TILE_K[p.b.layout]
    if unit == "fma":
        return list(_FMA_TILES)
    # A Radeon's lanes share a row among fewer, so the same step would take more registers.
    shorter = 2 if unit in ("wmma1", "wmma2") else 1
    most_rows = 32 if product.is_pair(p) or unit == "wmma1" else 64
    fitting = (c for c in _TILES if c.tile_m <= most_rows)
    return [replace(c, tile_k=max(c.tile_k // shorter, shortest)) for c in fitting]


def configs(p: Matmul, target: Target) -> list[Config]:
    fitting = tiles(p, target)
    # A shorter tile would read the weights again. With groups, allow for one that gets an eighth
    # of the rows, as when every token picks the same expert.
    least_rows = min(ceil_div(p.m, 8) if p.grouped else p.m, 16, fitting[-1].tile_m)
    found = []
    for tile in (c for c in fitting if c.tile_m >= least_rows):
        steps = ceil_div(p.k, tile.tile_k)
        # None of the splits is left empty.
        splits = {ceil_div(steps, ceil_div(steps, n)) for n in ((1,) if p.grouped else _SPLITS)}
        found += [replace(tile, splits=n) for n in sorted(splits)]
    return sorted(found, key=lambda c: _clocks(p, target, c))[:_WORTH_TIMING]


def _is_light(p: Matmul, c: Config) -> bool:
    """Whether a thread needs at most 128 registers, so that an SM holds 16 warps."""
    return c.tile_m <= 16 and not product.is_pair(p)


def _clocks(p: Matmul, target: Target, c: Config) -> float:
    unit, parts = matrix_unit(target), 2 if product.is_pair(p) else 1
    instructions = _INSTRUCTIONS[_decoder(target)][p.b.dtype] * (2 if unit == "wmma1" else 1)
    instructions += _STAGING * parts * c.tile_m / c.tile_n
    if unit == "fma":
        multiplying = 2 * c.tile_m / estimate.vector_lanes(target)
    else:
        rows = max(c.tile_m, 8 if unit == "mma" else 16)
        multiplying = rows * (1 / (_OF_PEAK_FMA * target.fma_per_clock) + _SHARED_READ)
    each = instructions / estimate.vector_lanes(target) + parts * multiplying
    resident = (16 if _is_light(p, c) else 8) // c.warps
    work = estimate.Work(c.tile_m, c.tile_n, c.tile_k, c.warps, c.splits, each, resident)
    return estimate.clocks(p, target, work, launches=not product.is_ready(p))


def cost(p: Matmul, target: Target, config: Config) -> float:
    if is_native(p, target):  # The GEMM has an instruction for these operands.
        return math.inf
    return estimate.widening_penalty(target) * _clocks(p, target, config)


def plan(p: Matmul, target: Target, config: Config) -> LaunchPlan:
    scratch = Scratch()
    a = product.as_bfloat16(p, target, scratch)
    data, scales, *_ = p.b.buffers("b", 1, p.n, p.k)
    block = p.b.format.block_size

    def multiply(out: Typed, shared: Arguments) -> Launch:
        arguments: Arguments = {
            "out": out,
            "a": Typed(a.data.pointer, "int32"),
            "b": Typed(Pointer("b"), "int32"),
            "b_scales": Typed(Pointer("b_scales"), "uint8"),
            **shared,
            "pairs": Size(a.k // 2, 4),
            "chunks": ceil_div(p.k, 32),
            "a_batched": int(p.a.batched),
            "b_stride": p.b.batched * data.nbytes // 16,
            "scales_stride": p.b.batched * scales.nbytes * block // 32,
            "row_tiles": product.row_tiles(p, config.tile_m),
            "steps_per_split": ceil_div(ceil_div(p.k, config.tile_k), config.splits),
        }
        constants = {
            "PARTS": 2 if a.form == "pair" else 1,
            "LAYOUT": p.b.layout,
            "BLOCK": block,
            "GROUPS": product.group_slots(p),
            "UNIT": matrix_unit(target),
            "DECODER": _decoder(target),
            "TILE_M": config.tile_m,
            "TILE_N": config.tile_n,
            "TILE_K": config.tile_k,
            "WARPS_K": config.warps_k,
        }
        programs = product.programs(p, config.tile_m, config.tile_n, config.splits)
        # The limit is worth a fourth program on each SM. An A100 would spill under it.
        limit = 128 if target.has(Feature.WGMMA) and _is_light(p, config) else None
        warps = config.warps
        return launch(
            "decode.decode", target, programs, arguments, constants, warps=warps, registers=limit
        )

    steps = product.summed(p, target, config.splits, scratch, multiply)
    return LaunchPlan((*a.steps, *steps), scratch.nbytes)


DECODE = Kernel(
    name="triton_decode",
    family="triton",
    solves=Matmul,
    why_not=why_not,
    configs=configs,
    plan=plan,
    ran_on=frozenset({"sm_90"}),
    fuses=frozenset({"bias"}),
    cost=cost,
)
