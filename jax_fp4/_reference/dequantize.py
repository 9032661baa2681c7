"""Dequantisation in plain XLA."""

from collections.abc import Mapping

import jax

from jax_fp4._arrays.operand import decode
from jax_fp4_kernels.core.problem import Dequantize


def reference(problem: Dequantize, inputs: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    values = decode(problem.q, inputs, "q", problem.rows, problem.k, apply_global=True)
    return {"out": values.astype(problem.out_dtype)}
