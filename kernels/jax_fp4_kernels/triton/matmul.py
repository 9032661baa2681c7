"""Plans for the portable GEMM, which takes every product on every GPU.

Two FP4 operands use the block-scaled instruction where there is one. Otherwise weights are decoded
to bfloat16 in registers, which is exact, and activations of any other type are first written to
scratch as bfloat16: FP4 and FP8 as one matrix, float16 and float32 as two that add up to them.
"""

from dataclasses import dataclass

from jax_fp4_kernels.core.kernel import Kernel, last_resort
from jax_fp4_kernels.core.plan import NULL, Launch, LaunchPlan, Pointer, Scratch
from jax_fp4_kernels.core.problem import BLOCK, Matmul, ceil_div, round_up
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.triton import convert
from jax_fp4_kernels.triton.arguments import (
    CARRY,
    NO_GLOBAL_SCALE,
    block_count,
    global_scale,
    row_length,
    why_too_large,
)
from jax_fp4_kernels.triton.compiler import Size, Typed, Value, launch
from jax_fp4_kernels.triton.tiles import Config, configs, is_native

_BIAS_KIND = {None: 0, "bfloat16": 1, "float16": 2, "float32": 3}
_MOST_GROUPS = 4095  # Every program holds all the sizes in registers.
# Every column tile quantises its rows anew, which beats another launch only when they are few.
_MOST_ROWS_FUSED = 16
_SUM_TILE = 512


@dataclass(frozen=True)
class _Activations:
    """`a` as the GEMM reads it, and the launches that make it so. `form` is its A_FORM."""

    form: str
    data: Typed
    k: int
    scales: Pointer = NULL
    layout: str = "plain"
    steps: tuple[Launch, ...] = ()


def why_not(p: Matmul, target: Target) -> str | None:
    if p.quantize_a is not None:
        if target.name != "gfx950" or not is_native(p, target):
            return "quantises activations itself only on gfx950, to MXFP4 for MXFP4 weights"
        if p.quantize_a.rule not in CARRY:
            return f"does not quantise activations by the rule {p.quantize_a.rule!r}"
    if p.grouped and p.batch > _MOST_GROUPS:
        return f"takes at most {_MOST_GROUPS} groups, got {p.batch}"
    return why_too_large(p)


def plan(p: Matmul, target: Target, config: Config) -> LaunchPlan:
    scratch = Scratch()
    a = _activations(p, target, config, scratch)
    out = Typed(Pointer("out"), p.out_dtype)
    if config.splits == 1:
        return LaunchPlan(
            (*a.steps, _gemm(p, target, config, a, out, _epilogue(p))), scratch.nbytes
        )

    parts = Typed(scratch.take(4 * config.splits * p.batch * p.m * p.n), "float32")
    arguments: dict[str, Value] = {"out": out, "parts": parts, **_epilogue(p)}
    arguments |= {"batches": p.batch, "m": p.m, "n": Size(p.n, 8), "splits": config.splits}
    programs = p.batch * p.m * ceil_div(p.n, _SUM_TILE)
    steps = (
        _gemm(p, target, config, a, parts, _epilogue(None)),
        launch("gemm.sum_splits", target, programs, arguments, {"TILE": _SUM_TILE}),
    )
    return LaunchPlan((*a.steps, *steps), scratch.nbytes)


def _activations(p: Matmul, target: Target, config: Config, scratch: Scratch) -> _Activations:
    matrices = p.batch if p.a.batched else 1
    shape, rows = (matrices, p.m, p.k), matrices * p.m
    given = Typed(Pointer("a"), p.inputs[0].dtype)
    k = round_up(p.k, 8)
    if p.quantize_a is not None:
        if config.tile_m <= _MOST_ROWS_FUSED:
            return _Activations("quantize", given, p.k)
        blocks = ceil_div(p.k, 32)
        data, scales = scratch.take(16 * rows * blocks), scratch.take(rows * blocks)
        places = (data, "plain"), (scales, "plain")
        step = convert.quantize(target, shape, given, "mxfp4", p.quantize_a.rule, *places)
        return _Activations("fp4", Typed(data, "uint8"), k, scales, steps=(step,))
    if is_native(p, target):
        return _Activations("fp4", given, k, Pointer("a_scales"), p.a.layout)
    if p.a.dtype == "bfloat16" and k == p.k:
        return _Activations("bfloat16", given, k)

    pair = p.a.dtype in ("float16", "float32")
    wide = Typed(scratch.take((4 if pair else 2) * rows * k), "bfloat16")
    if p.a.is_fp4:
        step = convert.dequantize(target, (matrices, p.m, k), p.a, "a", wide)
    else:
        step = convert.to_bfloat16(target, shape, given, wide.pointer, k)
    return _Activations("pair" if pair else "bfloat16", wide, k, steps=(step,))


def _epilogue(p: Matmul | None) -> dict[str, Value]:
    """The global scales and the bias of `p`. Partial sums take none."""
    bias_dtype = p.epilogue.bias if p else None
    return {
        "a_global": global_scale(p.a, "a", p.m) if p else NO_GLOBAL_SCALE,
        "b_global": global_scale(p.b, "b", p.n) if p else NO_GLOBAL_SCALE,
        "bias": (Typed(Pointer("bias") if bias_dtype else NULL, "float32"), _BIAS_KIND[bias_dtype]),
    }


def _gemm(
    p: Matmul,
    target: Target,
    config: Config,
    a: _Activations,
    out: Typed,
    epilogue: dict[str, Value],
) -> Launch:
    row_tiles, planes = ceil_div(p.m, config.tile_m), p.batch * config.splits
    if p.grouped:  # Each group, and the rows left over, may end in a partial tile.
        row_tiles, planes = min(p.m, row_tiles + p.batch), 1
    arguments: dict[str, Value] = {
        "out": out,
        "a": a.data,
        "a_scales": Typed(a.scales, "uint8"),
        "b": Typed(Pointer("b"), "uint8"),
        "b_scales": Typed(Pointer("b_scales"), "uint8"),
        "group_sizes": Typed(Pointer("group_sizes") if p.grouped else NULL, "int32"),
        **epilogue,
        "batches": p.batch,
        "m": p.m,
        "n": Size(p.n, 8),
        "k": row_length(a.k),
        "blocks": block_count(p.k, p.b.dtype),
        "a_batched": int(p.a.batched),
        "b_batched": int(p.b.batched),
        "row_tiles": row_tiles,
        "steps_per_split": ceil_div(ceil_div(p.k, config.tile_k), config.splits),
        "carry": CARRY[str(p.quantize_a.rule)] if p.quantize_a else 0,
    }
    constants = {
        "A_FORM": a.form,
        "A_LAYOUT": a.layout,
        "B_LAYOUT": p.b.layout,
        "BLOCK": BLOCK[p.b.dtype],
        "GROUPS": max(256, 1 << p.batch.bit_length()) if p.grouped else 0,
        "HAS_BFLOAT16": target.platform == "cuda",
        "TILE_M": config.tile_m,
        "TILE_N": config.tile_n,
        "TILE_K": config.tile_k,
    }
    programs = planes * row_tiles * ceil_div(p.n, config.tile_n)
    return launch(
        "gemm.gemm",
        target,
        programs,
        arguments,
        constants,
        warps=config.warps,
        stages=config.stages,
    )


GEMM = Kernel(
    name="triton_gemm",
    family="triton",
    solves=Matmul,
    why_not=why_not,
    configs=configs,
    plan=plan,
    ran_on=frozenset({"sm_90"}),
    fuses=frozenset({"bias"}),
    cost=last_resort,
)
