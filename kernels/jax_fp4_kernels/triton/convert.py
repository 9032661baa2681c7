"""Plans for Triton's dequantiser, and for the widening of a GEMM's activations."""

from dataclasses import dataclass

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import Launch, LaunchPlan, Pointer
from jax_fp4_kernels.core.problem import Dequantize, Operand, ceil_div
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.triton.arguments import (
    NO_GLOBAL_SCALE,
    GlobalScale,
    block_count,
    global_scale,
    row_length,
    why_too_large,
)
from jax_fp4_kernels.triton.compiler import Typed, Value, launch

Shape = tuple[int, int, int]  # Matrices, rows, K.

_TILE = {"BLOCK_ROWS": 8, "BLOCK_K": 256}


@dataclass(frozen=True)
class Config:
    """Conversions have nothing to tune."""


def _programs(matrices: int, rows: int, k: int) -> int:
    return matrices * ceil_div(rows, _TILE["BLOCK_ROWS"]) * ceil_div(k, _TILE["BLOCK_K"])


def to_bfloat16(target: Target, shape: Shape, x: Typed, out: Pointer, out_k: int) -> Launch:
    """Converts E4M3 or copies bfloat16. A wider matrix becomes two that add up to it."""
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
    constants = {"SCALE_BLOCK": q.format.block_size, "LAYOUT": q.layout, **_TILE}
    return launch("convert.dequantize", target, _programs(*shape), arguments, constants)


def _plan_dequantize(p: Dequantize, target: Target, config: Config) -> LaunchPlan:
    out, scale = Typed(Pointer("out"), p.out_dtype), global_scale(p.q, "q", p.rows)
    return LaunchPlan((dequantize(target, (p.batch, p.rows, p.k), p.q, "q", out, scale),))


DEQUANTIZE = Kernel(
    name="triton_dequantize",
    family="triton",
    solves=Dequantize,
    why_not=lambda problem, target: why_too_large(problem),
    configs=lambda problem, target: [Config()],
    plan=_plan_dequantize,
    ran_on=frozenset({"sm_90"}),
)
