"""Calls the CPU handler in `ffi/cpu`."""

import os
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jax_fp4._arrays.tiles import LAYOUTS
from jax_fp4._backend import native
from jax_fp4_kernels.core.problem import Matmul

FUSES = frozenset({"bias"})

_VERSION = 1  # Of the attributes and buffers; `ffi/cpu/handler.cc` refuses any other.


def why_not(problem: Matmul) -> str | None:
    if problem.quantize_a is not None:
        return "needs `a` to be quantised beforehand"
    for operand in problem.a, problem.b:
        if operand.layout not in LAYOUTS:
            return f"cannot read the layout {operand.layout!r}"
    return None


def requested_isa() -> str:
    """The instruction set that JAX_FP4_CPU_ISA names, or "auto": the best where the call runs."""
    name = os.environ.get("JAX_FP4_CPU_ISA") or "auto"
    known = ["auto", *native.module.cpu_variants()]
    if name not in known:
        raise ValueError(
            f"JAX_FP4_CPU_ISA is {name!r}, which this processor cannot run. Unset it, or set it "
            f"to one of {', '.join(map(repr, known))}."
        )
    return name


def attributes(problem: Matmul) -> dict[str, object]:
    sizes = {"batch": problem.batch, "m": problem.m, "n": problem.n, "k": problem.k}
    found: dict[str, object] = {name: np.int64(size) for name, size in sizes.items()}
    for name, operand in ("a", problem.a), ("b", problem.b):
        found[f"{name}_dtype"] = operand.dtype
        found[f"{name}_layout"] = operand.layout
        found[f"{name}_batched"] = operand.batched
        found[f"{name}_global"] = operand.global_scale or "none"
    return found | {
        "version": np.int64(_VERSION),
        "isa": requested_isa(),
        "has_bias": problem.epilogue.bias is not None,
        "grouped": problem.grouped,
    }


def matmul(problem: Matmul, inputs: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Emits one custom call. Arrays are keyed and shaped as `problem.inputs` and `.outputs`."""
    if refusal := why_not(problem):
        raise ValueError(f"The CPU kernel {refusal}.")
    (out,) = problem.outputs
    call = jax.ffi.ffi_call(
        native.CPU_MATMUL, jax.ShapeDtypeStruct(out.shape, jnp.dtype(out.dtype))
    )
    return {out.name: call(*(inputs[each.name] for each in problem.inputs), **attributes(problem))}
