"""Plans for the portable GEMM, which takes every product on every GPU.

It uses the block-scaled instruction where there is one for both operands. Otherwise weights are
decoded to bfloat16 in registers, which is exact.
"""

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import Launch, LaunchPlan, Pointer, Scratch
from jax_fp4_kernels.core.problem import Matmul, ceil_div, round_up
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.triton import estimate, product, quantize
from jax_fp4_kernels.triton.arguments import CARRY, block_count, row_length
from jax_fp4_kernels.triton.compiler import Size, Typed, launch
from jax_fp4_kernels.triton.product import Activations, Arguments
from jax_fp4_kernels.triton.tiles import Config, configs, is_native, mma_kind

# Every column tile quantises its rows anew, which beats another launch only when they are few.
_MOST_ROWS_FUSED = 16

_DECODING = 10  # The time to widen a weight and hand it to the MMA, in vector instructions.
_OF_PEAK_FMA = 0.6


def why_not(p: Matmul, target: Target) -> str | None:
    if p.quantize_a is not None:
        if (target.name, p.quantize_a.format, p.b.dtype) != ("gfx950", "mxfp4", "mxfp4"):
            return "quantises activations itself only on gfx950, to MXFP4 for MXFP4 weights"
        if p.quantize_a.rule not in CARRY:
            return f"does not quantise activations by the rule {p.quantize_a.rule!r}"
    return product.why_not(p)


def cost(p: Matmul, target: Target, c: Config) -> float:
    lanes = estimate.vector_lanes(target)
    has_mma = mma_kind(target) not in ("fma", None)
    each = c.block_m / (_OF_PEAK_FMA * (target.fma_per_clock if has_mma else lanes / 2))
    if is_native(p, target):
        each, penalty = each / (2 if p.a.dtype == "fp8" else 4), 1
        launches = p.quantize_a is not None and c.block_m > _MOST_ROWS_FUSED
    else:
        each = each * (2 if product.is_pair(p) else 1) + _DECODING / lanes
        penalty, launches = estimate.widening_penalty(target), not product.is_ready(p)
    # Its pipeline has `stages - 1` steps in flight, as if so many programs were.
    resident = (1 if c.block_m >= 128 else 4) * max(c.stages - 1, 1)
    work = estimate.Work(c.block_m, c.block_n, c.block_k, c.warps, c.split_k, each, resident)
    return penalty * estimate.clocks(p, target, work, launches)


def plan(p: Matmul, target: Target, config: Config) -> LaunchPlan:
    scratch = Scratch()
    a = _activations(p, target, config, scratch)

    def multiply(out: Typed, shared: Arguments) -> Launch:
        arguments: Arguments = {
            "out": out,
            "a": a.data,
            "a_scales": Typed(a.scales, "uint8"),
            "b": Typed(Pointer("b"), "uint8"),
            "b_scales": Typed(Pointer("b_scales"), "uint8"),
            **shared,
            "k": Size(a.k, 16) if a.form == "fp8" else row_length(a.k),
            "blocks": block_count(p.k, p.b.dtype),
            "a_batched": int(p.a.batched),
            "b_batched": int(p.b.batched),
            "row_tiles": product.row_tiles(p, config.block_m),
            "steps_per_split": ceil_div(ceil_div(p.k, config.block_k), config.split_k),
            "carry": CARRY[str(p.quantize_a.rule)] if p.quantize_a else 0,
        }
        constants = {
            "A_FORM": a.form,
            "A_LAYOUT": a.layout,
            "B_LAYOUT": p.b.layout,
            "SCALE_BLOCK": p.b.format.block_size,
            "GROUPS": product.group_slots(p),
            "HAS_BFLOAT16": target.platform == "cuda",
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "BLOCK_K": config.block_k,
        }
        programs = product.programs(p, config.block_m, config.block_n, config.split_k)
        warps, stages = config.warps, config.stages
        return launch(
            "gemm.gemm", target, programs, arguments, constants, warps=warps, stages=stages
        )

    steps = product.summed(p, target, config.split_k, scratch, multiply)
    return LaunchPlan((*a.steps, *steps), scratch.nbytes)


def _activations(p: Matmul, target: Target, config: Config, scratch: Scratch) -> Activations:
    rows = p.a_matrices * p.m
    given = Typed(Pointer("a"), p.inputs[0].dtype)
    k = round_up(p.k, 8)
    if p.quantize_a is not None:
        if config.block_m <= _MOST_ROWS_FUSED:
            return Activations("quantize", given, p.k)
        blocks = ceil_div(p.k, 32)
        data, scales = scratch.take(16 * rows * blocks), scratch.take(rows * blocks)
        step = quantize.mxfp4_activations(p, target, data, scales)
        return Activations("fp4", Typed(data, "uint8"), k, scales, steps=(step,))
    if is_native(p, target) and p.a.dtype == "fp8":
        return Activations("fp8", given, p.k)
    if is_native(p, target):
        return Activations("fp4", given, k, Pointer("a_scales"), p.a.layout)
    return product.as_bfloat16(p, target, scratch)


GEMM = Kernel(
    name="triton_gemm",
    family="triton",
    solves=Matmul,
    why_not=why_not,
    configs=configs,
    plan=plan,
    ran_on=frozenset({"sm_90"}),
    fuses=frozenset({"bias"}),
    cost=cost,
)
