"""Calls the CPU's handlers in `ffi/cpu`: products, their backward pass, and conversions."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fp4._backend import native
from jax_fp4_kernels.core.problem import (
    Buffer,
    Dequantize,
    Dgrad,
    Matmul,
    Operand,
    Problem,
    Quantize,
)

FUSES = frozenset({"bias"})

# The version of the calls' attributes and buffers. Exported programs carry it, so if it is ever
# raised, `ffi/cpu/handler.cc` must go on reading this one.
_VERSION = 1

_TARGETS = {Matmul: native.CPU_MATMUL, Dgrad: native.CPU_DGRAD, Dequantize: native.CPU_DEQUANTIZE}


def why_not(problem: Problem) -> str | None:
    """Why no handler computes `problem`, or None if one does."""
    if not isinstance(problem, Matmul | Dgrad | Quantize | Dequantize):
        return f"has no handler for a {type(problem).__name__}"
    if not all(isinstance(n, int) and n > 0 for buffer in problem.inputs for n in buffer.shape):
        return "needs sizes that are concrete and not zero"
    if isinstance(problem, Quantize):
        is_supported = problem.q.layout == "plain" and not problem.square_blocks
        return None if is_supported else "writes only the plain layout, without square blocks"
    if isinstance(problem, Matmul) and problem.quantize_a is not None:
        return "needs `a` to be quantised beforehand"
    return None


def requested_isa() -> str:
    """The instruction set that JAX_FP4_CPU_ISA names, or "auto" to choose at run time."""
    name = os.environ.get("JAX_FP4_CPU_ISA") or "auto"
    known = ["auto", *native.module.cpu_variants()]
    if name not in known:
        raise ValueError(
            f"JAX_FP4_CPU_ISA is {name!r}, which this processor cannot run. Unset it, or set it "
            f"to one of {', '.join(map(repr, known))}."
        )
    return name


def attributes(problem: Matmul | Dgrad | Quantize | Dequantize) -> dict[str, Any]:
    """The attributes of the call for `problem`."""
    found: dict[str, Any]
    if isinstance(problem, Quantize):
        sizes = {"batch": problem.batch, "rows": problem.rows, "k": problem.k}
        found = {
            "format": problem.q.dtype,
            "rule": problem.rule or "floor",  # Only MXFP4 and "mse" tell rules apart.
            "global": problem.q.global_scale or "tensor",
            "transposed": problem.transposed,
            "hadamard": problem.hadamard,
            "stochastic": problem.stochastic,
            "finds_global": False,
        }
    elif isinstance(problem, Dequantize):
        sizes = {"batch": problem.batch, "rows": problem.rows, "k": problem.k}
        found = _operand_attributes("q", problem.q) | {"transposed": False}
    else:
        sizes = {"batch": problem.batch, "m": problem.m, "n": problem.n, "k": problem.k}
        found = {"grouped": problem.grouped, "has_bias": False}
        if isinstance(problem, Matmul):
            a, found["has_bias"] = problem.a, problem.epilogue.bias is not None
        else:  # To the handler it is a product whose `a` is the cotangent, so N and K swap.
            a = Operand(problem.dtype, batched=not problem.grouped)
            sizes |= {"n": problem.k, "k": problem.n}
        found |= _operand_attributes("a", a) | _operand_attributes("b", problem.b)
    found |= {name: np.int64(size) for name, size in sizes.items()}
    return found | {"version": np.int64(_VERSION), "isa": requested_isa()}


def _operand_attributes(name: str, operand: Operand) -> dict[str, Any]:
    return {
        f"{name}_dtype": operand.dtype,
        f"{name}_layout": operand.layout,
        f"{name}_batched": operand.batched,
        f"{name}_global": operand.global_scale or "none",
    }


def run(problem: Any, inputs: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Emits the call. Arrays are keyed and shaped as `problem.inputs` and `.outputs`."""
    if refusal := why_not(problem):
        raise ValueError(f"The CPU kernel {refusal}.")
    if isinstance(problem, Quantize):
        return _quantize(problem, inputs)
    operands = [inputs[buffer.name] for buffer in problem.inputs]
    return _call(_TARGETS[type(problem)], problem.outputs, operands, attributes(problem))


def dequantize_transposed(problem: Dequantize, inputs: Mapping[str, jax.Array]) -> jax.Array:
    """The output of `problem` as `[batch, k, rows]`, with no transpose in XLA."""
    out = Buffer("out", problem.out_dtype, (problem.batch, problem.k, problem.rows))
    operands = [inputs[buffer.name] for buffer in problem.inputs]
    options = attributes(problem) | {"transposed": True}
    return _call(native.CPU_DEQUANTIZE, [out], operands, options)["out"]


def _quantize(problem: Quantize, inputs: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Emits the quantiser's call. Computing a global scale takes one more call before it."""
    q, options, operands, found = problem.q, attributes(problem), [inputs["x"]], {}
    if q.global_scale and not problem.global_given:
        first = options | {"finds_global": True}
        found = _call(native.CPU_QUANTIZE, problem.outputs[-1:], operands, first)
    if not q.is_fp4 or q.format.has_global_scale:
        operands.append({**inputs, **found}["q_global"] if q.global_scale else jnp.float32(1))
    if problem.stochastic:
        operands.append(inputs["seeds"])
    outputs = [buffer for buffer in problem.outputs if buffer.name not in found]
    return _call(native.CPU_QUANTIZE, outputs, operands, options) | found


def _call(
    target: str,
    outputs: Sequence[Buffer],
    operands: Sequence[jax.Array],
    options: Mapping[str, Any],
) -> dict[str, jax.Array]:
    types = [jax.ShapeDtypeStruct(buffer.shape, jnp.dtype(buffer.dtype)) for buffer in outputs]
    results = jax.ffi.ffi_call(target, types)(*operands, **options)
    return {buffer.name: result for buffer, result in zip(outputs, results, strict=True)}
