"""The steps of an `Epilogue` in plain XLA, for the reference and for kernels that lack one."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jax_fp4._reference import expression
from jax_fp4._reference.groups import expert_of_rows
from jax_fp4_kernels.core.problem import Matmul


def apply(problem: Matmul, scaled: jax.Array, inputs: Mapping[str, jax.Array]) -> jax.Array:
    """The output of `problem`, from its product times the global scales, in float32."""
    epilogue = problem.epilogue
    if epilogue.bias is not None:
        bias = inputs["bias"].astype(jnp.float32)
        if problem.grouped:
            expert = expert_of_rows(inputs["group_sizes"], problem.m)
            bias = bias.at[expert].get(mode="fill", fill_value=0)
        scaled += bias[None]
    if (function := epilogue.function) is not None:
        given = [inputs[buffer.name] for buffer in problem.epilogue_inputs]
        rows = expression.apply_function(function, jax.lax.collapse(scaled, 0, 2), given)
        scaled = rows.reshape(*scaled.shape[:2], rows.shape[1])
    return scaled.astype(problem.out_dtype)
