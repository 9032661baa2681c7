"""How `triton_gemm` runs a problem: which instruction, which way of loading and which tile.

The tallest tcgen05 tiles are those of Triton's block-scaled matmul tutorial, transposed. The short
ones follow `triton_kernels`, which also swaps the operands for few rows. Each pipeline is as deep
as shared memory allows. No tile has been timed on its own GPU, so a shape's first call times a few.
"""

from dataclasses import dataclass, replace

from jax_fp4_kernels.core.problem import Matmul, ceil_div
from jax_fp4_kernels.core.staging import quantized_operand
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.triton import estimate, product
from jax_fp4_kernels.triton.arguments import CARRY


@dataclass(frozen=True)
class Config:
    """The tiling of `triton_gemm`.

    Attributes:
        block_m, block_n: the rows and columns of the result in one tile.
        block_k: how much of K one iteration of the main loop covers.
        warps: the warps that multiply or widen. Warp specialisation adds more.
        stages: the depth of the pipeline, in iterations.
        resident: how many programs to launch for each SM.
        split_k: how many tiles share the K of one part of the result. It is a run-time argument,
            so changing it compiles nothing.
    """

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    resident: int = 1
    split_k: int = 1


# Rows of (block_m, block_n, block_k, warps, stages, resident), by the kind of GPU and what the MMA
# multiplies. A short tile is bound by memory, so it takes long steps along K. A tall one is bound
# by the MMA, so its registers go to accumulators. `_fitting` adapts them to the problem.
_TILES = {
    ("tcgen05", "fp4"): (
        (32, 128, 256, 4, 8),
        (128, 128, 256, 8, 5),
        (256, 128, 256, 8, 3),
    ),
    ("tcgen05", "fp8"): (
        (32, 128, 128, 4, 8),
        (64, 128, 128, 8, 8),
        (128, 128, 128, 8, 6),
        (256, 128, 128, 8, 4),
    ),
    ("tcgen05", "bfloat16"): ((32, 128, 128, 8, 8), (64, 128, 128, 8, 8), (128, 128, 128, 8, 5)),
    ("tcgen05", "all_fp8"): ((128, 128, 128, 8, 6), (256, 128, 128, 8, 4)),
    ("tma", "all_fp8"): ((128, 128, 64, 8, 5),),
    ("mma", "all_fp8"): ((64, 128, 128, 8, 4), (128, 128, 128, 8, 3)),
    ("mfma", "all_fp8"): ((128, 128, 128, 8, 3, 2), (256, 128, 128, 8, 3)),
    ("tma", "fp4"): ((128, 128, 128, 8, 5),),
    ("tma", "bfloat16"): ((32, 128, 128, 8, 4), (64, 128, 128, 8, 4), (128, 128, 128, 8, 4)),
    ("mma", "fp4"): ((128, 128, 128, 8, 3),),
    ("mma", "bfloat16"): ((16, 64, 256, 4, 3, 4), (64, 64, 128, 4, 3, 4), (128, 128, 64, 8, 3)),
    ("mfma", "fp4"): (
        (16, 64, 256, 4, 3, 4),
        (64, 128, 256, 4, 3, 2),
        (128, 128, 256, 8, 3),
        (256, 128, 256, 8, 3),
    ),
    ("mfma", "fp8"): ((16, 64, 256, 4, 3, 4), (64, 128, 256, 4, 3), (128, 128, 256, 8, 3)),
    ("mfma", "bfloat16"): ((16, 64, 128, 4, 3, 4), (64, 64, 128, 4, 3, 2), (128, 128, 64, 8, 3, 2)),
    # These GPUs have enough registers only for a small BLOCK_K.
    ("wmma", "bfloat16"): ((16, 64, 128, 4, 2, 4), (64, 128, 64, 8, 2, 4)),
    ("wmma", "fp4"): ((16, 64, 256, 4, 3, 4), (128, 128, 256, 8, 3)),
    ("wmma", "fp8"): ((16, 64, 256, 4, 3, 4), (128, 128, 128, 8, 3)),
    ("fma", "bfloat16"): ((16, 64, 32, 4, 1, 4), (64, 64, 32, 8, 1, 4)),
}
# Keyed by the start of an AMD GPU's name, so that gfx1101 gets the same entry as gfx1100.
_AMD_MMAS = {
    "gfx90a": "mfma2",
    "gfx942": "mfma3",
    "gfx950": "mfma4",
    "gfx110": "wmma1",
    "gfx115": "wmma1",
    "gfx120": "wmma2",
    "gfx125": "wmma3",
}
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_SHORTEST_SPLIT = 512  # A shorter range of K saves less than adding partial sums costs.
_WORTH_TIMING = 4
_MIN_STAGES = 3
# The shared memory that barriers and transposing the result take, with and without tcgen05.
_EPILOGUE_BYTES = {True: 9 * 1024, False: 18 * 1024}
# Every column tile quantises its rows again, which beats a separate launch only if they are few.
_MAX_ROWS_QUANTIZED_INSIDE = 16
_MAX_STREAMED_ROWS = 16  # Up to here, the CUDA kernels keep up with memory even on a B200.

# The vector instructions that it takes to widen one weight and pass it to the MMA. "cuda" and
# "rocm" are for GPUs with an FP4 conversion instruction.
_WIDENING = {"cuda": 2.5, "rocm": 7, "software": 10}
_OF_PEAK_FMA = {"tcgen05": 0.65, "other": 0.6}


def mma_kind(target: Target) -> str | None:
    """What multiplies bfloat16, as device/fragments.py names it, or None if that is unknown."""
    if target.platform == "cuda":
        return "mma" if target.has(Feature.MMA_SYNC) else "fma"
    return _AMD_MMAS.get(target.name[:6])


def scale_block(p: Matmul) -> int:
    """How many weights share a block scale. FP8 weights have none, so any number will do."""
    return p.b.format.block_size if p.b.is_fp4 else 32


def is_native(p: Matmul, target: Target) -> bool:
    """Whether the block-scaled instruction multiplies these two operands."""
    if not (target.has(Feature.SCALED_MMA) and p.b.is_fp4):
        return False
    if target.platform == "rocm":
        return p.b.dtype == "mxfp4" and p.a_values in ("mxfp4", "fp8")
    if p.a_values == "fp8":
        # TMA spreads FP4 codes out for this instruction, but only in runs of 128. Triton has no
        # such instruction for sm_120.
        is_aligned = p.k % 128 == 0 and p.b.layout != "aiter"
        return target.has(Feature.TCGEN05) and p.b.dtype == "mxfp4" and is_aligned
    return p.a_values == p.b.dtype


def uses_tma(p: Matmul, target: Target) -> bool:
    """Whether TMA can read the codes, which needs rows of a multiple of 16 bytes."""
    operands = (p.a, p.b) if is_native(p, target) else (p.b,)
    is_aligned = p.b.buffers("b", 1, 1, p.k)[0].shape[-1] % 16 == 0
    if not (target.has(Feature.TMA) and is_aligned) or any(x.layout == "aiter" for x in operands):
        return False
    return bool(_fitting(p, target, "tcgen05" if target.has(Feature.TCGEN05) else "tma"))


def specialization(target: Target) -> str | None:
    """The kernel's SPECIALIZE when it uses TMA. Triton cannot specialise its warps for `wgmma`."""
    if target.has(Feature.WGMMA):
        return None
    return "tcgen05" if target.has(Feature.TCGEN05) else "mma.sync"


def must_copy_scales(p: Matmul, target: Target) -> bool:
    """Whether a launch must first put the weights' scales in blocked tiles for TMA.

    The block-scaled instruction reads whole tiles, so it cannot skip padding, which may be NaN.
    """
    is_padded = ceil_div(p.k, scale_block(p)) % 4 != 0
    return p.b.is_fp4 and (p.b.layout != "blocked" or (is_padded and is_native(p, target)))


def activation_form(p: Matmul, target: Target, config: Config) -> str:
    """The kernel's A_FORM."""
    form = _operand_form(p, target)
    has_simple_rule = p.quantize_a is not None and p.quantize_a.rule in CARRY
    is_short = config.block_m <= _MAX_ROWS_QUANTIZED_INSIDE
    # A prologue is a launch of its own, which quantises as well.
    is_inside = form == "fp4" and has_simple_rule and is_short and p.prologue is None
    return "quantize" if is_inside else form


def _operand_form(p: Matmul, target: Target) -> str:
    if not p.b.is_fp4:
        return "all_fp8"
    if not is_native(p, target):
        return "bfloat16"
    return "fp8" if p.a_values == "fp8" else "fp4"


def _gpu_kind(p: Matmul, target: Target) -> str:
    if uses_tma(p, target):
        return "tcgen05" if target.has(Feature.TCGEN05) else "tma"
    return (mma_kind(target) or "fma").rstrip("1234")


def _sides(p: Matmul) -> int:
    """How many tiles of weights a program multiplies at once."""
    function = p.epilogue.function
    return 2 if function and function.pairing == "halves" else 1


def _activation_bytes(p: Matmul, form: str) -> float:
    """What the main loop reads for each activation."""
    if form == "fp4":
        return estimate.bytes_per_element(p.b)
    return 1 if "fp8" in form else 2 * product.terms(p)


def _max_stages(target: Target, stage_bytes: float, is_tma: bool) -> int:
    # A flattened loop's epilogue cannot reuse the pipeline's shared memory.
    reserved = is_tma * _EPILOGUE_BYTES[target.has(Feature.TCGEN05)]
    buffers = int((target.shared_bytes - reserved) // stage_bytes)
    if target.platform == "rocm":  # Only gfx950 copies to shared memory asynchronously.
        return buffers if target.has(Feature.SCALED_MMA) else 2
    # Warps that load for their own `mma.sync` hold one more stage in registers.
    return buffers + (not (is_tma or target.has(Feature.WGMMA)))


def _fitting(p: Matmul, target: Target, kind: str) -> list[Config]:
    """The tiles that suit the problem and fit the GPU, in order of `block_m`."""
    form, block = _operand_form(p, target), scale_block(p)
    is_tma = kind in ("tcgen05", "tma")
    tiles = [Config(*row) for row in _TILES[kind, form]]
    # A second tile of weights or term of activations leaves too few registers for the tallest tile.
    for _ in range(_sides(p) - 1 + (product.terms(p) - 1 if form == "bfloat16" else 0)):
        tiles = tiles[:-1] or tiles
    found = []
    for tile in tiles:
        if (kind, form) == ("tcgen05", "fp4") and tile.block_m < 128:
            # The activations' scales stay plain, and TMA reads 16 bytes of each row.
            if ceil_div(p.k, block) % 16 or quantized_operand(p, "plain").layout != "plain":
                continue
            if p.parts and _sides(p) == 1:  # With a loop for each result, this tile would spill.
                continue
            tile = replace(tile, block_k=16 * block)
        if kind in ("tma", "mma") and form == "fp4":  # Registers hold only 128 columns in all.
            tile = replace(tile, block_n=tile.block_n // _sides(p))
        if kind in ("mma", "mfma") and form == "bfloat16" and product.terms(p) == 2:
            tile = replace(tile, block_k=tile.block_k // 2)
        # With FP8 activations, tcgen05 needs each FP4 code padded to a byte.
        weight_bytes = estimate.bytes_per_element(p.b) + 0.5 * ((kind, form) == ("tcgen05", "fp8"))
        weights = _sides(p) * tile.block_n * weight_bytes
        stage = tile.block_k * (weights + tile.block_m * _activation_bytes(p, form))
        stages = min(tile.stages, _max_stages(target, stage, is_tma))
        if stages >= _MIN_STAGES or not is_tma:
            found.append(replace(tile, stages=stages))
    return found


def all_tiles(p: Matmul, target: Target) -> list[Config]:
    return _fitting(p, target, _gpu_kind(p, target))


def configs(p: Matmul, target: Target) -> list[Config]:
    """The tiles with the least predicted time, each with its best split of K."""
    found = []
    for tile in all_tiles(p, target):
        steps, most = ceil_div(p.k, tile.block_k), 1 if p.grouped else p.k // _SHORTEST_SPLIT
        # Round each split so that no tile is left with an empty range of K.
        splits = {ceil_div(steps, ceil_div(steps, n)) for n in _SPLITS if n <= max(most, 1)}
        options = (replace(tile, split_k=n) for n in sorted(splits))
        found += sorted(options, key=lambda c: _clocks(p, target, c))[:2]
    return sorted(found, key=lambda c: _clocks(p, target, c))[:_WORTH_TIMING]


def _clocks(p: Matmul, target: Target, c: Config) -> float:
    kind, form = _gpu_kind(p, target), activation_form(p, target, c)
    fitted, lanes = kind if kind == "tcgen05" else "other", estimate.vector_lanes(target)
    rate = lanes / 2 if kind == "fma" else target.fma_per_clock
    multiplying = c.block_m / (_OF_PEAK_FMA[fitted] * rate)
    if form == "bfloat16":
        multiplying *= product.terms(p)
        widening = (
            _WIDENING[target.platform if target.has(Feature.CVT_E2M1) else "software"] / lanes
        )
        # With warp specialisation, widening runs beside the MMA.
        each = max(multiplying, widening) if kind == "tcgen05" else multiplying + widening
        launches = product.staging_launches(p)
    else:
        each = multiplying / (2 if "fp8" in form else 4)
        launches = int(p.quantize_a is not None and form != "quantize")
    # Operands come from L2, which bounds small tiles even when their MMAs are fast.
    read = estimate.bytes_per_element(p.b) + _activation_bytes(p, form) * c.block_m / c.block_n
    each = max(each, read / estimate.L2_BYTES_PER_CLOCK)
    copies = kind in ("tcgen05", "tma") and must_copy_scales(p, target)
    in_flight = max(c.stages - 1, 1)
    work = estimate.Work(
        c.block_m, c.block_n, c.block_k, c.warps, c.split_k, each, c.resident, in_flight
    )
    clocks = estimate.clocks(p, target, work, launches + p.grouped)
    return clocks + copies * estimate.pass_clocks(2 * p.batch * p.n * p.k / scale_block(p), target)


def cost(p: Matmul, target: Target, config: Config) -> float:
    """The predicted time, with a penalty for problems on which the CUDA kernels are faster."""
    penalty = estimate.widening_penalty(target)
    if _operand_form(p, target) != "bfloat16" or _gpu_kind(p, target) == "tcgen05":
        rows = p.m / p.matrices_read if p.grouped else p.m
        penalty = min(penalty, 2) if rows <= _MAX_STREAMED_ROWS else 1
    return penalty * _clocks(p, target, config)


def vendor_cost(p: Matmul, target: Target, config: None) -> float:
    """Slightly more than `triton_gemm`'s cost, so that a vendor's kernel wins only by a timing."""
    return 1.01 * cost(p, target, configs(p, target)[0])
