"""Sends tokens to their experts and sums what comes back, in plain XLA, with no atomics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# Up to this many rows, comparing every pair takes fewer launches than a sort and a scatter.
_FEW_ROWS = 512


class Route(NamedTuple):
    """A row for each choice of each token, sorted by expert. Ids out of range come last.

    Attributes:
        order: the choice in each row.
        position: the row of each choice.
        group_sizes: the number of rows of each expert.
        is_known: `[tokens, choices]`, whether each id is in range.
    """

    order: jax.Array
    position: jax.Array
    group_sizes: jax.Array
    is_known: jax.Array


def route(experts: jax.Array, count: int) -> Route:
    """The route for int32 ids `[tokens, choices]` among `count` experts."""
    is_known = (experts >= 0) & (experts < count)
    ids = jnp.where(is_known, experts, count).ravel()
    index = jnp.arange(ids.size, dtype=jnp.int32)
    if isinstance(ids.size, int) and ids.size <= _FEW_ROWS and count < 2**31 // _FEW_ROWS:
        keys = ids * ids.size + index
        position = (keys[None] < keys[:, None]).sum(1, dtype=jnp.int32)
        order = jnp.where(position[None] == index[:, None], index[None], 0).sum(1, dtype=jnp.int32)
    else:
        order = jnp.argsort(ids, stable=True).astype(jnp.int32)
        position = jnp.zeros_like(ids).at[order].set(index, unique_indices=True)
    sizes = (jnp.arange(count, dtype=jnp.int32)[:, None] == ids[None]).sum(1, dtype=jnp.int32)
    return Route(order, position, sizes, is_known)


def dispatch(x: jax.Array, route: Route) -> jax.Array:
    """The sorted rows, from tokens `[tokens, K]`."""
    # The round trip through float32 makes the backward pass sum a token's choices in float32.
    copies = jnp.repeat(x.astype(jnp.float32), route.is_known.shape[1], 0).astype(x.dtype)
    return _permute(copies, route.order, route.position)


def combine(rows: jax.Array, weights: jax.Array, route: Route) -> jax.Array:
    """Each token's sum of its float32 rows times their weights, in the order of its choices."""
    tokens, choices = weights.shape
    rows = _permute(rows, route.position, route.order).reshape(tokens, choices, rows.shape[1])
    terms = rows * jnp.where(route.is_known, weights, 0).astype(jnp.float32)[..., None]
    return sum(jnp.unstack(terms, axis=1), jnp.zeros((tokens, rows.shape[2]), jnp.float32))


@jax.custom_jvp
def _permute(x: jax.Array, source: jax.Array, destination: jax.Array) -> jax.Array:
    """`x[source]`, where `destination` is the inverse permutation."""
    return x.at[source].get(mode="promise_in_bounds", unique_indices=True) if x.size else x


@_permute.defjvp
def _permute_jvp(primals: Any, tangents: Any) -> Any:
    out, moved = _permute(*primals), tangents[0]
    if out.size:  # This is a scatter so that its transpose, in the backward pass, is a gather.
        moved = (
            jnp.zeros_like(out)
            .at[primals[2]]
            .add(moved, mode="promise_in_bounds", unique_indices=True)
        )
    return out, moved
