"""Plans for Triton's dequantiser, and for the conversions that prepare a product's operands."""

from dataclasses import dataclass

from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import NULL, Launch, LaunchPlan, Pointer
from jax_fp4_kernels.core.problem import Dequantize, ceil_div
from jax_fp4_kernels.core.staging import terms
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.triton.arguments import (
    block_count,
    global_scale,
    row_length,
    why_too_large,
)
from jax_fp4_kernels.triton.compiler import Size, Typed, Value, launch

Shape = tuple[int, int, int]  # Matrices, rows, K.

_TILE = {"BLOCK_ROWS": 8, "BLOCK_K": 256}
_SCALES_BLOCK_K = 64


@dataclass(frozen=True)
class Config:
    """Conversions have nothing to tune."""


def _programs(matrices: int, rows: int, k: int) -> int:
    return matrices * ceil_div(rows, _TILE["BLOCK_ROWS"]) * ceil_div(k, _TILE["BLOCK_K"])


def to_bfloat16(target: Target, shape: Shape, x: Typed, out: Pointer, out_k: int) -> Launch:
    """Converts E4M3 or copies bfloat16. Float16 and float32 become two terms that add up to `x`."""
    matrices, rows, k = shape
    arguments: dict[str, Value] = {
        "out": Typed(out, "bfloat16"),
        "x": x,
        "matrices": matrices,
        "rows": rows,
        "k": row_length(k),
        "out_k": row_length(out_k),
    }
    constants = {"TERMS": terms(x.dtype, "bfloat16"), **_TILE}
    programs = _programs(matrices, rows, out_k)
    return launch("convert.to_bfloat16", target, programs, arguments, constants)


@dataclass(frozen=True)
class ScaleRows:
    """`rows` rows of `blocks` scales, from row `offset` of each stored matrix of `stored_rows`."""

    start: Pointer
    layout: str
    rows: int
    stored_rows: int
    offset: int
    blocks: int


def block_scales(
    target: Target,
    source: ScaleRows,
    out: Pointer,
    strips: int,
    schedule: Pointer = NULL,
    group_strips: int = 0,
) -> Launch:
    """Writes `strips` strips of 128 rows in the blocked layout, padded with zeros.

    With a `schedule`, each of its row tiles gets `group_strips` of them.
    """
    arguments: dict[str, Value] = {
        "out": Typed(out, "uint8"),
        "scales": Typed(source.start, "uint8"),
        "schedule": Typed(schedule, "int32"),
        "rows": source.rows,
        "stored_rows": source.stored_rows,
        "offset": source.offset,
        "blocks": Size(source.blocks, 16 if source.blocks % 16 == 0 else 4),
    }
    constants = {"LAYOUT": source.layout, "GROUP_STRIPS": group_strips, "BLOCK_K": _SCALES_BLOCK_K}
    programs = strips * ceil_div(source.blocks, _SCALES_BLOCK_K)
    return launch("convert.block_scales", target, programs, arguments, constants)


def plan_dequantize(p: Dequantize, target: Target, config: Config | None = None) -> LaunchPlan:
    arguments: dict[str, Value] = {
        "out": Typed(Pointer("out"), p.out_dtype),
        "data": Typed(Pointer("q"), "uint8"),
        "scales": Typed(Pointer("q_scales"), "uint8"),
        "global_scale": global_scale(p.q, "q", p.rows),
        "rows": p.rows,
        "k": row_length(p.k),
        "blocks": block_count(p.k, p.q.dtype),
    }
    constants = {"SCALE_BLOCK": p.q.format.block_size, "LAYOUT": p.q.layout, **_TILE}
    programs = _programs(p.batch, p.rows, p.k)
    return LaunchPlan((launch("convert.dequantize", target, programs, arguments, constants),))


DEQUANTIZE = Kernel(
    name="triton_dequantize",
    family="triton",
    solves=Dequantize,
    why_not=lambda problem, target: why_too_large(problem),
    configs=lambda problem, target: [Config()],
    plan=plan_dequantize,
    ran_on=frozenset({"sm_90"}),
)
