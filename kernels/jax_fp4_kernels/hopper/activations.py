"""The steps that bring operand `a` into a form that a Hopper matmul kernel reads."""

from dataclasses import dataclass, replace

from jax_fp4_kernels import convert
from jax_fp4_kernels.nvrtc import compile_cuda
from jax_fp4_kernels.plan import NULL, Launch, Pointer, Scratch, Step, i32, i64
from jax_fp4_kernels.problem import (
    BLOCK,
    Dequantize,
    Matmul,
    Operand,
    Quantize,
    ceil_div,
    round_up,
)
from jax_fp4_kernels.target import Target


@dataclass(frozen=True)
class Activations:
    """Operand `a` as it stands after `steps`.

    Attributes:
        k: the elements stored in each row.
        terms: how many bfloat16 stacks, one after another, add up to the values.
    """

    operand: Operand
    k: int
    data: Pointer
    scales: Pointer
    global_scale: Pointer
    steps: tuple[Step, ...] = ()
    terms: int = 1

    @property
    def format(self) -> str:
        return "dense" if self.operand.dtype == "bfloat16" else self.operand.dtype


def value_dtype(p: Matmul) -> str:
    """The type of the values of `a` that enter the product."""
    return p.a.dtype if p.quantize_a is None else p.quantize_a.format


def terms(p: Matmul) -> int:
    return 2 if value_dtype(p) in ("float16", "float32") else 1


def stage(p: Matmul, target: Target, scratch: Scratch, as_stored: bool) -> Activations:
    """Quantises `a` if asked to and then, unless `as_stored`, makes it aligned bfloat16."""
    given = {buffer.name: Pointer(buffer.name) for buffer in p.inputs}
    a = Activations(p.a, p.k, given["a"], given.get("a_scales", NULL), given.get("a_global", NULL))
    matrices = p.batch if p.a.batched else 1
    if p.quantize_a is not None:
        a = _quantize(a, p, matrices, target, scratch, as_stored)
    if a.operand.is_fp4:
        a = replace(a, k=round_up(p.k, BLOCK[a.operand.dtype]))
    if as_stored or (a.operand.dtype == "bfloat16" and a.k % 8 == 0):
        return a

    k = round_up(a.k, 8)
    out = scratch.take(2 * terms(p) * matrices * p.m * k)
    if a.operand.is_fp4:
        # Without its global scale, which the epilogue applies, FP4 is exact in bfloat16.
        codes = replace(a.operand, batched=True, global_scale=None)
        pointers = {"q": a.data, "q_scales": a.scales, "out": out}
        problem = Dequantize(matrices, p.m, k, codes, "bfloat16")
        steps = convert.dequantize_steps(problem, target, pointers, scratch)
    else:
        macros = {"SOURCE": a.operand.dtype, "TERMS": terms(p)}
        binary = compile_cuda("hopper/widen.cu", target, macros)
        grid = (ceil_div(matrices * p.m * k // 8, 256), 1, 1)
        arguments = (a.data, out, i64(matrices * p.m), i32(a.k))
        steps = (Launch(binary, "hopper_widen", grid, 256, arguments, dependent=True),)
    dense = replace(a.operand, dtype="bfloat16", layout="plain")
    return Activations(dense, k, out, NULL, a.global_scale, a.steps + steps, terms(p))


def _quantize(
    a: Activations, p: Matmul, matrices: int, target: Target, scratch: Scratch, as_stored: bool
) -> Activations:
    request = p.quantize_a
    assert request is not None
    extent = None if request.format == "mxfp4" else request.global_scale or "row"
    interleaved = as_stored and request.format == "fp8"
    q = Operand(request.format, "interleaved" if interleaved else "plain", True, extent)
    is_given = request.global_scale is not None
    problem = Quantize(matrices, p.m, p.k, p.a.dtype, q, request.rule, global_given=is_given)
    pointers = {"x": a.data, "q_scales": NULL, "q_global": a.global_scale}
    pointers |= {buffer.name: scratch.take(buffer.nbytes) for buffer in problem.outputs}
    return Activations(
        replace(q, batched=p.a.batched),
        round_up(p.k, 128) if interleaved else p.k,
        pointers["q"],
        pointers["q_scales"],
        pointers["q_global"],
        convert.quantize_steps(problem, target, pointers, scratch),
    )
