"""What the plans of both Triton products share.

A plan first stages the activations, which includes any prologue. One launch then multiplies them by
all the weights. With split-K, that launch writes float32 partial sums and another adds them.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from jax_fp4_kernels.core import staging
from jax_fp4_kernels.core.kernel import Unavailable
from jax_fp4_kernels.core.plan import NULL, BlasMatmul, Launch, LaunchPlan, Pointer, Scratch, Step
from jax_fp4_kernels.core.problem import ITEMSIZE, Matmul, Quantize, ceil_div
from jax_fp4_kernels.core.staging import Staged
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.quantize.quantize import quantize_steps as cuda_quantize_steps
from jax_fp4_kernels.triton import convert, expression, prologue, quantize
from jax_fp4_kernels.triton.arguments import NO_GLOBAL_SCALE, why_too_large
from jax_fp4_kernels.triton.compiler import Size, Typed, Unaligned, Value, launch
from jax_fp4_kernels.triton.expression import Program

FUSES = frozenset({"bias", "function", "prologue", "saved", "rotation", "parts"})

_BIAS_KIND = {None: 0, "bfloat16": 1, "float16": 2, "float32": 3}
_NO_BIAS = (Unaligned(NULL, "int16"), 0, 0, 0)
_NO_FUNCTION: Program = (("known", 0),)
_MAX_GROUPS = 4095  # A program holds all the group sizes in registers.
_SUM_BLOCK_N = 512


@dataclass(frozen=True)
class Side:
    """The columns of one array of weights that feed a result. A gated result has two sides.

    Attributes:
        part: the suffix of the array's buffers.
        stored_n: the columns of the whole array.
        first, stride: column j of the result uses column `first + j * stride` of the array.
    """

    part: str
    stored_n: int
    first: int = 0
    stride: int = 1


@dataclass(frozen=True)
class Output:
    """One result of a product: `n` columns, computed from the columns of `sides`.

    Attributes:
        is_final: false for split-K's partial sums, which get no epilogue.
    """

    out: Typed
    n: int
    sides: tuple[Side, ...]
    is_final: bool = True


Multiply = Callable[[Sequence[Output]], Sequence[Step]]  # Makes the launch that writes them all.
# A result's address, its columns, its epilogue, and the weights or sums that it is computed from.
Part = tuple[Value, Size, Value, Value]


def why_not(p: Matmul, target: Target) -> str | None:
    if p.grouped and p.batch > _MAX_GROUPS:
        return f"takes at most {_MAX_GROUPS} groups, got {p.batch}"
    return prologue.why_not(p, target) or why_too_large(p)


def terms(p: Matmul) -> int:
    """How many bfloat16 matrices add up to the activations, if the weights are widened."""
    return staging.terms(p.a_values, "bfloat16")


def staging_launches(p: Matmul) -> int:
    """How many launches turn the activations into aligned rows of bfloat16."""
    is_ready = p.a_values == "bfloat16" and p.k % 8 == 0
    return (p.quantize_a is not None) + (not is_ready)


def row_tiles(p: Matmul, block_m: int) -> int:
    """The number of row tiles. For groups, it is a bound that allows each a partial tile."""
    tiles = ceil_div(p.m, block_m)
    return min(p.m, tiles + p.batch) if p.grouped else tiles


def group_slots(p: Matmul) -> int:
    """A kernel's GROUPS: 0, or a power of two above the number of groups."""
    return max(64, 1 << p.batch.bit_length()) if p.grouped else 0


def quantized(
    p: Matmul, layout: str, target: Target, scratch: Scratch, fnuz: bool = False
) -> Staged:
    """The activations after any prologue, quantised into `layout` if the problem has `quantize_a`.

    With `fnuz`, FP8 has no -0, which an MI300 would read as NaN.
    """
    if p.prologue is not None and p.quantize_a is None:
        rows = scratch.take(p.a_matrices * p.m * p.k * ITEMSIZE[p.a.dtype])
        return Staged(p.a, p.k, rows, steps=(prologue.dense(p, target, rows),))

    def quantize_steps(problem: Quantize, at: staging.Buffers) -> staging.Steps:
        if p.prologue is not None:
            return (prologue.quantized(p.prologue, problem, target, at, fnuz),)
        if target.platform == "cuda":  # The CUDA quantiser is faster, and gives the same bits.
            with contextlib.suppress(Unavailable):
                return cuda_quantize_steps(problem, target, at, scratch)
        return quantize.steps(problem, target, at, scratch, fnuz)

    never_stored = Staged(p.a, p.k, NULL) if p.prologue else None
    return staging.quantized(p, layout, scratch, quantize_steps, never_stored)


def as_bfloat16(p: Matmul, target: Target, scratch: Scratch) -> Staged:
    """The activations as bfloat16, in rows of a multiple of 16 bytes."""
    a = quantized(p, "plain", target, scratch)
    if a.operand.is_fp4:
        return staging.dequantized(
            a, p, scratch, lambda q, at: convert.plan_dequantize(q, target).moved(at).steps
        )
    if a.operand.dtype == "bfloat16" and a.k % 8 == 0:
        return a

    def widen(source: Staged, result: Staged) -> Launch:
        x = Typed(source.data, source.operand.buffers("", 1, 1, 1)[0].dtype)
        return convert.to_bfloat16(target, (p.a_matrices, p.m, source.k), x, result.data, result.k)

    return staging.widened(a, p, scratch, "bfloat16", 8, widen)


def plan(
    p: Matmul, target: Target, scratch: Scratch, a: Staged, split_k: int, multiply: Multiply
) -> LaunchPlan:
    """The whole plan, given the staged activations."""
    outputs = _outputs(p)
    if split_k == 1:
        steps = multiply(outputs)
    else:
        steps = _in_splits(p, target, a, outputs, split_k, scratch, multiply)
    return LaunchPlan((*a.steps, *steps), scratch.nbytes)


def parts(each: Sequence[Part], block_n: int) -> tuple[Value, int]:
    """A kernel's arguments `parts` and `column_tiles`. See `device.schedule.find_part`."""
    *firsts, total = accumulate((ceil_div(part[1].value, block_n) for part in each), initial=0)
    return tuple(zip(firsts, each, strict=True)), total


def _outputs(p: Matmul) -> list[Output]:
    arrays = tuple(Side(part, stored_n) for part, stored_n in p.part_columns.items())
    pairing, n = p.epilogue.function and p.epilogue.function.pairing, p.out_columns
    if not pairing:
        return [
            Output(Typed(Pointer(f"out{x.part}"), p.out_dtype), x.stored_n, (x,)) for x in arrays
        ]
    if not p.parts:
        arrays = tuple(Side("", p.n, *expression.side_columns(pairing, i, n)) for i in (0, 1))
    return [Output(Typed(Pointer("out"), p.out_dtype), n, arrays)]


def epilogue(p: Matmul, a: Staged, output: Output) -> Value:
    """A kernel's argument `epilogue`, which `device.epilogue` describes."""
    if not output.is_final:
        return (), ((NO_GLOBAL_SCALE, _NO_BIAS),), ()
    a_global: Value = ()
    inputs: Value = ()
    if a.global_scale != NULL:
        a_global = Unaligned(a.global_scale, "float32"), 1, *a.operand.global_strides(p.m)
    if f := p.epilogue.function:
        inputs = expression.inputs(f.expression, "epilogue", p.out_columns, f.pairing)
    return a_global, tuple(_scale_and_bias(p, side) for side in output.sides), inputs


def function(p: Matmul, output: Output) -> Program:
    """A kernel's constant FUNCTION."""
    if (f := p.epilogue.function) and output.is_final:
        return expression.program(f.expression, f.expression.result, f.pairing)
    return _NO_FUNCTION


def _scale_and_bias(p: Matmul, side: Side) -> Value:
    scale: Value = NO_GLOBAL_SCALE
    bias: Value = _NO_BIAS
    if p.b.global_scale is not None:
        by_matrix, by_column = p.b.global_strides(side.stored_n)
        start = Pointer(f"b{side.part}_global", 4 * side.first * by_column)
        scale = Unaligned(start, "float32"), 1, by_matrix, by_column * side.stride
    if dtype := p.epilogue.bias:
        start = Pointer(f"bias{side.part}", ITEMSIZE[dtype] * side.first)
        bias = Unaligned(start, "int16"), _BIAS_KIND[dtype], side.stored_n * p.grouped, side.stride
    return scale, bias


def _in_splits(
    p: Matmul,
    target: Target,
    a: Staged,
    outputs: Sequence[Output],
    split_k: int,
    scratch: Scratch,
    multiply: Multiply,
) -> list[Step]:
    """Writes the partial sums of every array of weights, then adds and finishes them."""
    arrays = p.part_columns.items()
    starts = {part: scratch.take(4 * split_k * p.batch * p.m * n) for part, n in arrays}
    sums = [Output(Typed(starts[i], "float32"), n, (Side(i, n),), False) for i, n in arrays]

    def partial_sums(side: Side) -> Value:
        return _aligned(starts[side.part] + 4 * side.first, "float32"), Size(side.stored_n, 8)

    each = [
        (x.out, Size(x.n, 8), epilogue(p, a, x), (Size(x.n, 8), tuple(map(partial_sums, x.sides))))
        for x in outputs
    ]
    program, stride = function(p, outputs[0]), outputs[0].sides[0].stride
    return [*multiply(sums), _sum(target, each, p.batch, p.m, split_k, program, stride)]


def finish(
    p: Matmul, target: Target, call: BlasMatmul, a: Staged, b: Staged, bias: Pointer, out: Pointer
) -> Launch:
    """Scales the result of one library `call`, adds the bias and rounds."""

    def scale(x: Staged) -> Value:
        by_row = int(x.operand.global_scale == "row")
        return Unaligned(x.global_scale, "float32"), int(x.global_scale != NULL), 0, by_row

    column_bias = Unaligned(bias, "int16"), _BIAS_KIND[p.epilogue.bias], 0, 1
    steps = scale(a), ((scale(b), column_bias),), ()
    sums = _aligned(call.out.start, call.out_dtype), Size(call.out_pitch or call.n, 8)
    result = _aligned(out, p.out_dtype), Size(call.n, 8), steps, (Size(p.n, 8), (sums,))
    return _sum(target, [result], 1, p.m, 1, _NO_FUNCTION, 1)


def _aligned(pointer: Pointer, dtype: str) -> Value:
    return Unaligned(pointer, dtype) if pointer.offset % 16 else Typed(pointer, dtype)


def _sum(
    target: Target,
    each: Sequence[Part],
    batch: int,
    m: int,
    split_k: int,
    program: Program,
    stride: int,
) -> Launch:
    numbered, column_tiles = parts(each, _SUM_BLOCK_N)
    arguments: dict[str, Value] = {
        "parts": numbered,
        "column_tiles": column_tiles,
        "batches": batch,
        "m": m,
        "split_k": split_k,
    }
    constants = {"FUNCTION": program, "STEP": stride, "BLOCK_N": _SUM_BLOCK_N}
    return launch("epilogue.sum_splits", target, batch * m * column_tiles, arguments, constants)
