"""The steps around a Triton product kernel: staging the activations, and adding split-K's parts.

Activations of any type but bfloat16 are first written to scratch as bfloat16: FP4 and FP8 as one
matrix, float16 and float32 as two that add up to them.
"""

from collections.abc import Callable
from dataclasses import dataclass

from jax_fp4_kernels.core.plan import NULL, Launch, Pointer, Scratch
from jax_fp4_kernels.core.problem import Matmul, ceil_div, round_up
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.triton import convert
from jax_fp4_kernels.triton.arguments import NO_GLOBAL_SCALE, global_scale, why_too_large
from jax_fp4_kernels.triton.compiler import Size, Typed, Value, launch

Arguments = dict[str, Value]

_BIAS_KIND = {None: 0, "bfloat16": 1, "float16": 2, "float32": 3}
_MOST_GROUPS = 4095  # Every program holds all the sizes in registers.
_SUM_TILE = 512


@dataclass(frozen=True)
class Activations:
    """`a` as a kernel reads it, and the launches that make it so. `form` is the GEMM's A_FORM."""

    form: str
    data: Typed
    k: int
    scales: Pointer = NULL
    layout: str = "plain"
    steps: tuple[Launch, ...] = ()


def why_not(p: Matmul) -> str | None:
    if p.grouped and p.batch > _MOST_GROUPS:
        return f"takes at most {_MOST_GROUPS} groups, got {p.batch}"
    return why_too_large(p)


def is_pair(p: Matmul) -> bool:
    return p.a.dtype in ("float16", "float32")


def is_ready(p: Matmul) -> bool:
    """Whether the activations are bfloat16 already, in rows of whole 16-byte runs."""
    return p.a.dtype == "bfloat16" and p.k % 8 == 0


def as_bfloat16(p: Matmul, target: Target, scratch: Scratch) -> Activations:
    matrices, k = p.a_matrices, round_up(p.k, 8)
    given = Typed(Pointer("a"), p.inputs[0].dtype)
    if is_ready(p):
        return Activations("bfloat16", given, k)
    wide = Typed(scratch.take((4 if is_pair(p) else 2) * matrices * p.m * k), "bfloat16")
    if p.a.is_fp4:
        step = convert.dequantize(target, (matrices, p.m, k), p.a, "a", wide)
    else:
        step = convert.to_bfloat16(target, (matrices, p.m, p.k), given, wide.pointer, k)
    return Activations("pair" if is_pair(p) else "bfloat16", wide, k, steps=(step,))


def row_tiles(p: Matmul, block_m: int) -> int:
    """Each group, and the rows left over, may end in a partial tile."""
    tiles = ceil_div(p.m, block_m)
    return min(p.m, tiles + p.batch) if p.grouped else tiles


def programs(p: Matmul, block_m: int, block_n: int, splits: int) -> int:
    planes = 1 if p.grouped else p.batch * splits
    return planes * row_tiles(p, block_m) * ceil_div(p.n, block_n)


def group_slots(p: Matmul) -> int:
    """A kernel's GROUPS: 0, or a power of two above the count of groups."""
    return max(64, 1 << p.batch.bit_length()) if p.grouped else 0


def summed(
    p: Matmul,
    target: Target,
    splits: int,
    scratch: Scratch,
    multiply: Callable[[Typed, Arguments], Launch],
) -> tuple[Launch, ...]:
    """`multiply(out, arguments)`, and the sum of its parts if it splits K.

    Its `arguments` are the group sizes, the epilogue's and the sizes that precede K.
    """
    out = Typed(Pointer("out"), p.out_dtype)
    groups = {"group_sizes": Typed(Pointer("group_sizes") if p.grouped else NULL, "int32")}
    sizes: Arguments = {"batches": p.batch, "m": p.m, "n": Size(p.n, 8)}
    if splits == 1:
        return (multiply(out, {**groups, **_epilogue(p), **sizes}),)
    parts = Typed(scratch.take(4 * splits * p.batch * p.m * p.n), "float32")
    arguments: Arguments = {"out": out, "parts": parts, **_epilogue(p), **sizes, "splits": splits}
    count = p.batch * p.m * ceil_div(p.n, _SUM_TILE)
    return (
        multiply(parts, {**groups, **_epilogue(None), **sizes}),
        launch("product.sum_splits", target, count, arguments, {"TILE": _SUM_TILE}),
    )


def _epilogue(p: Matmul | None) -> Arguments:
    """The global scales and the bias of `p`. Partial sums take none."""
    bias_dtype = p.epilogue.bias if p else None
    return {
        "a_global": global_scale(p.a, "a", p.m) if p else NO_GLOBAL_SCALE,
        "b_global": global_scale(p.b, "b", p.n) if p else NO_GLOBAL_SCALE,
        "bias": (Typed(Pointer("bias") if bias_dtype else NULL, "float32"), _BIAS_KIND[bias_dtype]),
    }
