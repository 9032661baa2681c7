"""The steps of an `Epilogue` in plain XLA, for the reference and for kernels that lack one."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jax_fp4._reference.groups import expert_of_rows
from jax_fp4_kernels.core.problem import Matmul

_GPT_OSS_LIMIT = 7.0
_GPT_OSS_ALPHA = 1.702


def gated(hidden: jax.Array, activation: str) -> jax.Array:
    """`[..., F]` from float32 `[..., 2 F]`, by one of `problem.ACTIVATIONS`."""
    if activation == "gpt_oss":
        pairs = hidden.reshape(*hidden.shape[:-1], hidden.shape[-1] // 2, 2)
        gate = jnp.minimum(pairs[..., 0], _GPT_OSS_LIMIT)
        up = jnp.clip(pairs[..., 1], -_GPT_OSS_LIMIT, _GPT_OSS_LIMIT)
        return gate * jax.nn.sigmoid(_GPT_OSS_ALPHA * gate) * (up + 1)
    gate, up = jnp.split(hidden, 2, axis=-1)
    return {"silu": jax.nn.silu, "gelu": jax.nn.gelu}[activation](gate) * up


def apply(problem: Matmul, scaled: jax.Array, inputs: Mapping[str, jax.Array]) -> jax.Array:
    """The output of `problem`, from its product times the global scales, in float32."""
    epilogue = problem.epilogue
    if epilogue.bias is not None:
        bias = inputs["bias"].astype(jnp.float32)
        if problem.grouped:
            expert = expert_of_rows(inputs["group_sizes"], problem.m)
            bias = bias.at[expert].get(mode="fill", fill_value=0)
        scaled += bias[None]
    if epilogue.activation is not None:
        scaled = gated(scaled, epilogue.activation)
    return scaled.astype(problem.out_dtype)
