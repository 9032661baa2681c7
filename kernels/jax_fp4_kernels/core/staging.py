"""Staging: the conversions that bring a product's activations into the form that a kernel reads.

This module decides what each conversion computes, takes its scratch memory and tracks where the
operand lies. A backend passes in the function that makes the launches.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.plan import NULL, Pointer, Scratch, Step
from jax_fp4_kernels.core.problem import Dequantize, Matmul, Operand, Quantize, round_up

Steps = tuple[Step, ...]
Buffers = Mapping[str, Pointer]  # Where each buffer of a conversion's problem lies.


@dataclass(frozen=True)
class Staged:
    """An operand, and where its parts lie once `steps` have run.

    Attributes:
        k: the elements stored in each row, padding included.
        terms: how many stacks of matrices lie one after another at `data`. The values are their
            sum.
    """

    operand: Operand
    k: int
    data: Pointer
    scales: Pointer = NULL
    global_scale: Pointer = NULL
    steps: Steps = ()
    terms: int = 1


def given(p: Matmul, name: str) -> Staged:
    """Operand "a" or "b" as it lies in the problem's own buffers."""
    operand = p.a if name == "a" else p.b
    at = {buffer.name: Pointer(buffer.name) for buffer in p.inputs}
    scales, global_scale = at.get(f"{name}_scales", NULL), at.get(f"{name}_global", NULL)
    return Staged(operand, _stored_k(operand, p.k), at[name], scales, global_scale)


def quantized_operand(p: Matmul, layout: str) -> Operand:
    """Operand `a` as it enters the product. If `quantize_a` makes it, it has this `layout`."""
    request = p.quantize_a
    if request is None:
        return p.a
    has_global_scale = request.format == "fp8" or FORMATS[request.format].has_global_scale
    extent = (request.global_scale or "row") if has_global_scale else None
    return Operand(request.format, layout, p.a.batched, extent)


def quantized(
    p: Matmul,
    layout: str,
    scratch: Scratch,
    quantize: Callable[[Quantize, Buffers], Steps],
    dense: Staged | None = None,
) -> Staged:
    """Operand `a`, quantised into `layout` if the problem has `quantize_a`.

    Args:
        dense: the values of `a`, if earlier steps have computed them.
    """
    a, q = dense or given(p, "a"), quantized_operand(p, layout)
    if p.quantize_a is None:
        return a
    is_given = p.quantize_a.global_scale is not None
    problem = Quantize(
        p.a_matrices,
        p.m,
        p.k,
        p.a.dtype,
        replace(q, batched=True),
        p.quantize_a.rule,
        global_given=is_given,
    )
    at = {"x": a.data, "q_scales": NULL, "q_global": Pointer("a_global") if is_given else NULL}
    at |= {buffer.name: scratch.take(buffer.nbytes) for buffer in problem.outputs}
    steps = a.steps + quantize(problem, at)
    return Staged(q, _stored_k(q, p.k), at["q"], at["q_scales"], at["q_global"], steps)


def dequantized(
    a: Staged, p: Matmul, scratch: Scratch, dequantize: Callable[[Dequantize, Buffers], Steps]
) -> Staged:
    """FP4 activations in bfloat16. That is exact, because the epilogue applies the global scale."""
    codes = replace(a.operand, batched=True, global_scale=None)
    problem = Dequantize(p.a_matrices, p.m, a.k, codes, "bfloat16")
    out = scratch.take(problem.outputs[0].nbytes)
    steps = dequantize(problem, {"q": a.data, "q_scales": a.scales, "out": out})
    dense = replace(a.operand, dtype="bfloat16", layout="plain")
    return replace(a, operand=dense, data=out, scales=NULL, steps=a.steps + steps)


def terms(source: str, dtype: str) -> int:
    """How many values of the 16-bit `dtype` are summed to represent one of the type `source`.

    Two bfloat16 terms hold all the bits of a float16, and 16 bits of a float32.
    """
    return 2 if source in ("float16", "float32") and source != dtype else 1


def widened(
    a: Staged,
    p: Matmul,
    scratch: Scratch,
    dtype: str,
    k_multiple: int,
    widen: Callable[[Staged, Staged], Step],
) -> Staged:
    """Dense or FP8 activations in a 16-bit `dtype`, zero-padded to a multiple of `k_multiple`.

    `widen(source, result)` makes the launch.
    """
    k, count = round_up(a.k, k_multiple), terms(a.operand.dtype, dtype)
    out = scratch.take(2 * count * p.a_matrices * p.m * k)
    result = replace(a, operand=replace(a.operand, dtype=dtype), k=k, data=out, terms=count)
    return replace(result, steps=(*a.steps, widen(a, result)))


def _stored_k(operand: Operand, k: int) -> int:
    if operand.is_fp4:
        return round_up(k, operand.format.block_size)
    return round_up(k, 128) if operand.layout == "interleaved" else k
