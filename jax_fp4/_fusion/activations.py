"""Turns the activation of `mlp` and `moe` into the epilogue of their first product."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fp4._fusion import expressions
from jax_fp4_kernels.core.expression import Function


def as_epilogue(
    activation: Callable[[jax.Array], jax.Array], rows: int, columns: int
) -> tuple[Function, list[jax.Array]] | None:
    """`activation` of float32 `[rows, columns]` as a function for kernels, with its inputs.

    The inputs are the arrays that it closes over. None means that it has to run in XLA.
    """
    traced = jax.make_jaxpr(activation)(jax.ShapeDtypeStruct((rows, columns), jnp.float32))
    jaxpr, constants = traced.jaxpr, dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
    definitions = {v: eqn for eqn in jaxpr.eqns for v in eqn.outvars}
    if not all(map(expressions.is_known, jaxpr.eqns)):
        return None
    try:
        function, operands = expressions.epilogue(
            jaxpr.outvars[0], rows, jaxpr.invars, definitions.keys(), definitions
        )
    except expressions.Unfusable:
        return None
    width = columns // 2 if function.pairing else columns
    described = zip(operands, function.expression.inputs, strict=True)
    return function, [jnp.reshape(constants[v], x.shape(rows, width)) for v, x in described]
