"""An operand of a product on its way to the kernel that multiplies it."""

from dataclasses import dataclass, replace

from jax_fp4_kernels.core.plan import NULL, Pointer, Scratch, Step
from jax_fp4_kernels.core.problem import Dequantize, Matmul, Operand, Quantize, round_up
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.quantize.dequantize import dequantize_steps
from jax_fp4_kernels.cuda.quantize.quantize import quantize_steps


@dataclass(frozen=True)
class Staged:
    """An operand, and where its parts lie once `steps` have run.

    Attributes:
        k: the elements stored in each row, padding included.
    """

    operand: Operand
    k: int
    data: Pointer
    scales: Pointer = NULL
    global_scale: Pointer = NULL
    steps: tuple[Step, ...] = ()


def given(p: Matmul, name: str) -> Staged:
    """Operand "a" or "b", in the problem's own buffers."""
    operand = p.a if name == "a" else p.b
    at = {buffer.name: Pointer(buffer.name) for buffer in p.inputs}
    scales, global_scale = at.get(f"{name}_scales", NULL), at.get(f"{name}_global", NULL)
    return Staged(operand, _stored_k(operand, p.k), at[name], scales, global_scale)


def quantized_operand(p: Matmul, layout: str) -> Operand:
    """Operand `a` as it enters the product: in `layout`, if `quantize_a` makes it."""
    request = p.quantize_a
    if request is None:
        return p.a
    extent = None if request.format == "mxfp4" else request.global_scale or "row"
    return Operand(request.format, layout, p.a.batched, extent)


def activations(p: Matmul, layout: str, target: Target, scratch: Scratch) -> Staged:
    """Operand `a`, quantised into `layout` if the problem has `quantize_a`."""
    a, q = given(p, "a"), quantized_operand(p, layout)
    if p.quantize_a is None:
        return a
    problem = Quantize(
        p.a_matrices,
        p.m,
        p.k,
        p.a.dtype,
        replace(q, batched=True),
        p.quantize_a.rule,
        global_given=a.global_scale != NULL,
    )
    at = {"x": a.data, "q_scales": NULL, "q_global": a.global_scale}
    at |= {buffer.name: scratch.take(buffer.nbytes) for buffer in problem.outputs}
    steps = quantize_steps(problem, target, at, scratch)
    return Staged(q, _stored_k(q, p.k), at["q"], at["q_scales"], at["q_global"], steps)


def dequantized(a: Staged, p: Matmul, target: Target, scratch: Scratch) -> Staged:
    """FP4 activations in bfloat16, which is exact as the global scale is left to the epilogue."""
    codes = replace(a.operand, batched=True, global_scale=None)
    problem = Dequantize(p.a_matrices, p.m, a.k, codes, "bfloat16")
    out = scratch.take(problem.outputs[0].nbytes)
    at = {"q": a.data, "q_scales": a.scales, "out": out}
    steps = dequantize_steps(problem, target, at, scratch)
    dense = replace(a.operand, dtype="bfloat16", layout="plain")
    return replace(a, operand=dense, data=out, scales=NULL, steps=a.steps + steps)


def _stored_k(operand: Operand, k: int) -> int:
    if operand.is_fp4:
        return round_up(k, operand.format.block_size)
    return round_up(k, 128) if operand.layout == "interleaved" else k
