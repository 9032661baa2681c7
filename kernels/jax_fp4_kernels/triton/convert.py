"""Plans for Triton's quantisers and dequantiser, which also prepare the activations of GEMMs."""

from dataclasses import dataclass

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import Launch, LaunchPlan, Pointer, Scratch
from jax_fp4_kernels.core.problem import BLOCK, Dequantize, Operand, Quantize, ceil_div, round_up
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.triton.arguments import (
    CARRY,
    NO_GLOBAL_SCALE,
    GlobalScale,
    block_count,
    global_scale,
    row_length,
    why_too_large,
)
from jax_fp4_kernels.triton.compiler import Size, Typed, Value, launch

Shape = tuple[int, int, int]  # Matrices, rows, K.

_TILE = {"TILE_ROWS": 8, "TILE_K": 256}
_ROW_TILE = {"TILE_K": 2048}


@dataclass(frozen=True)
class Config:
    """Conversions have nothing to tune."""


def _programs(matrices: int, rows: int, k: int) -> int:
    return matrices * ceil_div(rows, _TILE["TILE_ROWS"]) * ceil_div(k, _TILE["TILE_K"])


def to_bfloat16(target: Target, shape: Shape, x: Typed, out: Pointer, out_k: int) -> Launch:
    """Widens E4M3 bytes, copies bfloat16, and makes two matrices of each wider one."""
    matrices, rows, k = shape
    arguments: dict[str, Value] = {
        "out": Typed(out, "bfloat16"),
        "x": x,
        "rows": rows,
        "k": row_length(k),
        "out_k": row_length(out_k),
    }
    constants = {"PAIR": x.dtype in ("float16", "float32"), **_TILE}
    programs = _programs(matrices, rows, out_k)
    return launch("convert.to_bfloat16", target, programs, arguments, constants)


def dequantize(
    target: Target,
    shape: Shape,
    q: Operand,
    name: str,
    out: Typed,
    scale: GlobalScale = NO_GLOBAL_SCALE,
) -> Launch:
    """Decodes the buffers of the operand called `name`."""
    _, rows, k = shape
    arguments: dict[str, Value] = {
        "out": out,
        "data": Typed(Pointer(name), "uint8"),
        "scales": Typed(Pointer(f"{name}_scales"), "uint8"),
        "global_scale": scale,
        "rows": rows,
        "k": row_length(k),
        "blocks": block_count(k, q.dtype),
    }
    constants = {"BLOCK": BLOCK[q.dtype], "LAYOUT": q.layout, **_TILE}
    return launch("convert.dequantize", target, _programs(*shape), arguments, constants)


def quantize(
    target: Target,
    shape: Shape,
    x: Typed,
    format: str,
    rule: str | None,
    data: tuple[Pointer, str],
    scales: tuple[Pointer, str],
    scale: GlobalScale = NO_GLOBAL_SCALE,
) -> Launch:
    """Quantises `x` to FP4. `data` and `scales` each name a place and the layout to write there."""
    matrices, rows, k = shape
    block, blocks = BLOCK[format], block_count(k, format)
    data_rows, data_bytes = rows, blocks.value * block // 2
    if data[1] == "aiter":
        data_rows, data_bytes = round_up(rows, 16), round_up(data_bytes, 32)
    down, across = {"plain": (1, 1), "blocked": (128, 4), "aiter": (256, 8)}[scales[1]]
    scale_rows, scale_columns = round_up(rows, down), round_up(blocks.value, across)
    arguments: dict[str, Value] = {
        "data": Typed(data[0], "uint8"),
        "scales": Typed(scales[0], "uint8"),
        "x": x,
        "global_scale": scale,
        "rows": rows,
        "k": row_length(k),
        "blocks": blocks,
        "carry": CARRY[str(rule)] if format == "mxfp4" else 0,
        "data_rows": data_rows,
        "data_bytes": Size(data_bytes, 8),
        "scale_rows": scale_rows,
        "scale_columns": scale_columns,
    }
    constants = {"BLOCK": block, "DATA_LAYOUT": data[1], "SCALE_LAYOUT": scales[1], **_TILE}
    programs = _programs(matrices, scale_rows, scale_columns * block)
    return launch("convert.quantize", target, programs, arguments, constants)


def _why_not_quantize(p: Quantize, target: Target) -> str | None:
    if p.stochastic or p.rule == "mse":
        return "does not round stochastically or search for scales"
    if not p.is_rowwise:
        return "does not transpose, apply the Hadamard transform or make square blocks"
    if p.q.dtype == "fp8" and (p.q.global_scale != "row" or p.global_given):
        return "computes FP8's scales itself, one per row"
    if p.q.dtype == "mxfp4" and p.q.global_scale is not None:
        return "has no global scale for MXFP4"
    if p.q.layout == "aiter" and p.q.dtype != "mxfp4":
        return "writes aiter's layout for MXFP4 only"
    return why_too_large(p)


def _find_global_scale(p: Quantize, target: Target, scratch: Scratch) -> list[Launch]:
    def reduce(out: Pointer, x: Typed, rows: int, k: int, final: bool) -> Launch:
        arguments: dict[str, Value] = {"out": Typed(out, "float32"), "x": x, "k": row_length(k)}
        return launch("convert.find_scales", target, rows, arguments, {"FINAL": final, **_ROW_TILE})

    x, out, rows = Typed(Pointer("x"), p.dtype), Pointer("q_global"), p.batch * p.rows
    if p.q.global_scale == "row":
        return [reduce(out, x, rows, p.k, final=True)]
    maxima, count = scratch.take(4 * rows), p.batch if p.q.global_scale == "matrix" else 1
    return [
        reduce(maxima, x, rows, p.k, final=False),
        reduce(out, Typed(maxima, "float32"), count, rows // count, final=True),
    ]


def _plan_quantize(p: Quantize, target: Target, config: Config) -> LaunchPlan:
    x, q, scratch = Typed(Pointer("x"), p.dtype), p.q, Scratch()
    if q.dtype == "fp8":
        arguments: dict[str, Value] = {
            "out": Typed(Pointer("q"), "uint8"),
            "scales": Typed(Pointer("q_global"), "float32"),
            "x": x,
            "rows": p.batch * p.rows,
            "k": row_length(p.k),
        }
        step = launch("convert.quantize_fp8", target, p.batch * p.rows, arguments, _ROW_TILE)
        return LaunchPlan((step,))
    steps = _find_global_scale(p, target, scratch) if q.global_scale and not p.global_given else []
    places = (Pointer("q"), q.layout), (Pointer("q_scales"), q.layout)
    shape, scale = (p.batch, p.rows, p.k), global_scale(q, "q", p.rows)
    steps.append(quantize(target, shape, x, q.dtype, p.rule, *places, scale))
    return LaunchPlan(tuple(steps), scratch.nbytes)


def _plan_dequantize(p: Dequantize, target: Target, config: Config) -> LaunchPlan:
    out, scale = Typed(Pointer("out"), p.out_dtype), global_scale(p.q, "q", p.rows)
    return LaunchPlan((dequantize(target, (p.batch, p.rows, p.k), p.q, "q", out, scale),))


QUANTIZE = Kernel(
    name="triton_quantize",
    family="triton",
    solves=Quantize,
    why_not=_why_not_quantize,
    configs=lambda problem, target: [Config()],
    plan=_plan_quantize,
    ran_on=frozenset({"sm_90"}),
)
DEQUANTIZE = Kernel(
    name="triton_dequantize",
    family="triton",
    solves=Dequantize,
    why_not=lambda problem, target: why_too_large(problem),
    configs=lambda problem, target: [Config()],
    plan=_plan_dequantize,
    ran_on=frozenset({"sm_90"}),
)
