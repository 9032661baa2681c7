"""The activations of `mlp` and `moe`: the named ones, and how any becomes a fused epilogue."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_fp4._fusion.activations import as_epilogue
from jax_fp4_kernels.core.expression import Function

Activation = Callable[[jax.Array], jax.Array]

_GPT_OSS_LIMIT = 7.0
_GPT_OSS_ALPHA = 1.702


def _gated(gate_function: Activation, hidden: jax.Array) -> jax.Array:
    gate, up = jnp.split(hidden, 2, axis=-1)
    return gate_function(gate) * up


def _gpt_oss(hidden: jax.Array) -> jax.Array:
    pairs = hidden.reshape(*hidden.shape[:-1], -1, 2)
    gate = jnp.minimum(pairs[..., 0], _GPT_OSS_LIMIT)
    up = jnp.clip(pairs[..., 1], -_GPT_OSS_LIMIT, _GPT_OSS_LIMIT)
    return gate * jax.nn.sigmoid(_GPT_OSS_ALPHA * gate) * (up + 1)


NAMED: dict[str, Activation] = {
    "silu": functools.partial(_gated, jax.nn.silu),
    "gelu": functools.partial(_gated, jax.nn.gelu),
    "gpt_oss": _gpt_oss,
}


@functools.cache
def named_epilogue(name: str) -> Function:
    """The epilogue of a named activation. It has no inputs, so it serves every shape."""
    found = as_epilogue(NAMED[name], rows=2, columns=4)
    assert found is not None
    return found[0]


def call(caller: str, activation: Activation, width: int, hidden: jax.Array) -> jax.Array:
    """Applies a user's function to `hidden [rows, N]`, and checks that it gives `[rows, width]`."""
    out = activation(hidden)
    if not isinstance(out, jax.Array) or out.shape != (hidden.shape[0], width):
        got = f"shape {out.shape}" if isinstance(out, jax.Array) else f"a {type(out).__name__}"
        raise ValueError(
            f"{caller}: `activation` must map the columns of `gate_up`, [..., {hidden.shape[1]}], "
            f"to an array for the rows of `down`, [..., {width}]; got {got} from shape "
            f"{hidden.shape}. A gated activation splits its input, as jnp.split(h, 2, axis=-1) "
            "does."
        )
    return out


def epilogue(
    caller: str, activation: Activation, rows: int, columns: int, width: int
) -> tuple[Function, list[jax.Array]] | None:
    """A user's function as an epilogue with its inputs, or None if it has to run in XLA.

    No input varies by row, so the epilogue still holds when tokens are sharded or sorted.
    """
    if not all(isinstance(size, int) and size > 0 for size in (rows, columns, width)):
        return None
    found = as_epilogue(functools.partial(call, caller, activation, width), rows, columns)
    if found is None or any(x.varies_by_row for x in found[0].expression.inputs):
        return None
    return found
