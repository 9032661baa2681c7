"""Plans for `triton_decode`, the kernel for few rows. It widens FP4 weights in registers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import NULL, Launch, LaunchPlan, Pointer, Scratch
from jax_fp4_kernels.core.problem import Matmul, ceil_div
from jax_fp4_kernels.core.staging import Staged
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.triton import estimate, product
from jax_fp4_kernels.triton.compiler import Size, Typed, Value, launch
from jax_fp4_kernels.triton.tiles import is_native, mma_kind


@dataclass(frozen=True)
class Config:
    """The tiling of `triton_decode`.

    Attributes:
        block_m, block_n: the rows and columns of the result that one program computes.
        block_k: how much of K one iteration of the main loop covers.
        warps_n, warps_k: how many warps divide `block_n`, and how many divide `block_k`.
        split_k: how many programs share the K of one tile. It is a run-time argument, so changing
            it compiles nothing.
    """

    block_m: int
    block_n: int
    block_k: int
    warps_n: int
    warps_k: int
    split_k: int = 1

    @property
    def warps(self) -> int:
        return self.warps_n * self.warps_k


# Activations pass through shared memory. A taller tile is also wider, to spread that cost.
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
# The smallest BLOCK_K for each layout. An iteration must cover whole tiles of scales.
_MIN_BLOCK_K = {"plain": 32, "blocked": 128, "aiter": 256}
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_WORTH_TIMING = 6

# The main loop's vector instructions for each weight, by decoder and format. To be limited by
# memory, a GPU must issue them faster than weights arrive. test_amd_loops.py checks that on AMD's.
_INSTRUCTIONS = {
    "shift": {"mxfp4": 3.4, "nvfp4": 3.1},
    "float": {"mxfp4": 5.6, "nvfp4": 5.9},
    "table": {"mxfp4": 2.7, "nvfp4": 3.3},
    "convert": {"mxfp4": 1.0, "nvfp4": 2.1},
}
_STAGING = 3.3  # The time to copy one activation to shared memory, in vector instructions.
_OF_PEAK_FMA = 0.7
_SHARED_READ = 0.0007  # Clocks for each multiply-add, to read the activations from shared memory.


def _decoder(target: Target) -> str:
    if target.platform == "cuda":
        return "shift" if target.has(Feature.MMA_SYNC) else "float"
    return "convert" if target.has(Feature.CVT_E2M1) else "table"


def why_not(p: Matmul, target: Target) -> str | None:
    if mma_kind(target) in (None, "wmma3"):
        return f"has no register layouts for the matrix instructions of {target.name}"
    if p.b.dtype == "nvfp4" and p.b.layout == "aiter":
        return "needs MXFP4 weights for aiter's layout"
    if p.b.dtype == "nvfp4" and ceil_div(p.k, 16) % 2:
        return f"needs K to be a multiple of 32 for NVFP4, got K={p.k}; pad K with zeros"
    if p.b.buffers("b", 1, p.n, p.k)[0].nbytes >= 2**31 - 2**20 or p.k >= 2**23:
        return f"needs a matrix below 2 GiB and K below 2^23, got N={p.n}, K={p.k}"
    return product.why_not(p, target)


def tiles(p: Matmul, target: Target) -> list[Config]:
    """The tiles that fit this GPU's registers."""
    unit, shortest = mma_kind(target), _MIN_BLOCK_K[p.b.layout]
    if unit == "fma":
        return list(_FMA_TILES)
    # WMMA spreads K over fewer lanes, so the same BLOCK_K would need more registers.
    shorter = 2 if unit in ("wmma1", "wmma2") else 1
    most_rows = 32 if product.terms(p) > 1 or p.epilogue.is_gated or unit == "wmma1" else 64
    fitting = (c for c in _TILES if c.block_m <= most_rows)
    return [replace(c, block_k=max(c.block_k // shorter, shortest)) for c in fitting]


def configs(p: Matmul, target: Target) -> list[Config]:
    fitting = tiles(p, target)
    # A tile shorter than M would read the weights more than once. With groups, plan for a group
    # that gets an eighth of the rows, as happens when every token picks the same expert.
    least_rows = min(ceil_div(p.m, 8) if p.grouped else p.m, 16, fitting[-1].block_m)
    found = []
    for tile in (c for c in fitting if c.block_m >= least_rows):
        steps = ceil_div(p.k, tile.block_k)
        # Round each split so that no program is left with an empty range of K.
        splits = {ceil_div(steps, ceil_div(steps, n)) for n in ((1,) if p.grouped else _SPLITS)}
        found += [replace(tile, split_k=n) for n in sorted(splits)]
    return sorted(found, key=lambda c: _clocks(p, target, c))[:_WORTH_TIMING]


def _fits_128_registers(p: Matmul, c: Config) -> bool:
    """Whether a thread needs so few registers that an SM can hold 16 warps."""
    return c.block_m <= 16 and product.terms(p) == 1 and not p.epilogue.is_gated


def _clocks(p: Matmul, target: Target, c: Config) -> float:
    unit, parts = mma_kind(target), product.terms(p)
    instructions = _INSTRUCTIONS[_decoder(target)][p.b.dtype] * (2 if unit == "wmma1" else 1)
    instructions += _STAGING * parts * c.block_m / c.block_n
    if unit == "fma":
        multiplying = 2 * c.block_m / estimate.vector_lanes(target)
    else:
        rows = max(c.block_m, 8 if unit == "mma" else 16)
        multiplying = rows * (1 / (_OF_PEAK_FMA * target.fma_per_clock) + _SHARED_READ)
    clocks_per_weight = instructions / estimate.vector_lanes(target) + parts * multiplying
    resident = (16 if _fits_128_registers(p, c) else 8) // c.warps
    work = estimate.Work(
        c.block_m, c.block_n, c.block_k, c.warps, c.split_k, clocks_per_weight, resident
    )
    return estimate.clocks(p, target, work, product.staging_launches(p))


def cost(p: Matmul, target: Target, config: Config) -> float:
    if is_native(p, target):  # `triton_gemm` multiplies these operands without widening them.
        return math.inf
    return estimate.widening_penalty(target) * _clocks(p, target, config)


def plan(p: Matmul, target: Target, config: Config) -> LaunchPlan:
    scratch = Scratch()
    a = product.as_bfloat16(p, target, scratch)
    return product.plan(
        p,
        target,
        scratch,
        a,
        config.split_k,
        lambda outputs: [_launch(p, target, config, a, outputs)],
    )


def _weights(p: Matmul, side: product.Side) -> Value:
    data, scales, *_ = p.b.buffers(f"b{side.part}", 1, side.stored_n, p.k)
    return (
        Typed(Pointer(data.name), "int32"),
        Typed(Pointer(scales.name), "uint8"),
        p.b.batched * data.nbytes // 16,
        p.b.batched * scales.nbytes * p.b.format.block_size // 32,
        *(side.stored_n, side.first, side.stride),
    )


def _launch(
    p: Matmul, target: Target, c: Config, a: Staged, outputs: Sequence[product.Output]
) -> Launch:
    def part(x: product.Output) -> product.Part:
        weights = tuple(_weights(p, side) for side in x.sides)
        return x.out, Size(x.n, 8), product.epilogue(p, a, x), weights

    parts, column_tiles = product.parts([part(x) for x in outputs], c.block_n)
    row_tiles = product.row_tiles(p, c.block_m)
    arguments: dict[str, Value] = {
        "parts": parts,
        "column_tiles": column_tiles,
        "a": Typed(a.data, "int32"),
        "group_sizes": Typed(Pointer("group_sizes") if p.grouped else NULL, "int32"),
        "batches": p.batch,
        "m": p.m,
        "pairs": Size(a.k // 2, 4),
        "chunks": ceil_div(p.k, 32),
        "a_batched": int(p.a.batched),
        "row_tiles": row_tiles,
        "steps_per_split": ceil_div(ceil_div(p.k, c.block_k), c.split_k),
    }
    constants = {
        "TERMS": a.terms,
        "LAYOUT": p.b.layout,
        "SCALE_BLOCK": p.b.format.block_size,
        "GROUPS": product.group_slots(p),
        "FUNCTION": product.function(p, outputs[0]),
        "MMA": mma_kind(target),
        "DECODER": _decoder(target),
        "BLOCK_M": c.block_m,
        "BLOCK_N": c.block_n,
        "BLOCK_K": c.block_k,
        "WARPS_K": c.warps_k,
    }
    programs = p.out_matrices * c.split_k * row_tiles * column_tiles
    # On Hopper, capping registers fits a fourth program on each SM. An A100 would spill.
    limit = 128 if target.has(Feature.WGMMA) and _fits_128_registers(p, c) else None
    return launch(
        "decode.decode", target, programs, arguments, constants, warps=c.warps, registers=limit
    )


DECODE = Kernel(
    name="triton_decode",
    family="triton",
    solves=Matmul,
    why_not=why_not,
    configs=configs,
    plan=plan,
    ran_on=frozenset({"sm_90"}),
    fuses=product.FUSES,
    cost=cost,
)
