"""Rows in groups, one for each expert, in plain XLA."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4_kernels.core.problem import ceil_div

_LEAST_TILE = 128  # Rows. Below this, decoding an expert costs more than multiplying by it.


def group_ends(group_sizes: jax.Array, rows: int) -> jax.Array:
    """The row after each group's last, with sizes clamped to zero and to the rows left."""
    sizes = jnp.clip(group_sizes, 0, rows)
    # A sum that saturates, where a plain one could overflow.
    return lax.associative_scan(lambda x, y: x + jnp.minimum(y, rows - x), sizes)


def of_expert(stack: jax.Array, expert: jax.Array) -> jax.Array:
    """One entry of `stack`, as a stack of one. A stack of one serves every expert."""
    return stack if stack.shape[0] == 1 else lax.dynamic_slice_in_dim(stack, expert, 1)


def by_expert(
    function: Callable[..., jax.Array],
    group_sizes: jax.Array,
    rows: list[jax.Array],
    out: jax.Array,
    skip: jax.Array | int = 0,
) -> jax.Array:
    """`out`, with each group's rows set to `function(expert, *those rows of each array)`.

    The first group starts at row `skip`.

    It works on tiles of a fixed height, so only one expert is ever dense, and the work does not
    grow with the product of rows and experts, as that of XLA's `ragged_dot` does.
    """
    m, experts = out.shape[0], group_sizes.shape[0]
    height = jax.core.min_dim(m, jax.core.max_dim(_LEAST_TILE, ceil_div(m, experts)))
    ends = group_ends(group_sizes, m)
    starts = jnp.concatenate([jnp.zeros(1, ends.dtype), ends[:-1]])
    starts, ends = starts + skip, ends + skip
    counts = -((starts - ends) // height)
    last_steps = jnp.cumsum(counts, dtype=jnp.int32)

    def step(i: jax.Array, out: jax.Array) -> jax.Array:
        # Steps past the last tile fall to the last expert, beyond its end, and write nothing.
        expert = jnp.minimum(jnp.sum(last_steps <= i, dtype=jnp.int32), experts - 1)
        tile = jnp.minimum(i - last_steps[expert] + counts[expert], counts[expert])
        first = starts[expert] + tile * height
        top = jnp.minimum(first, m - height)
        index = top + jnp.arange(height, dtype=jnp.int32)
        mine = (index >= first) & (index < ends[expert])
        new = function(expert, *(lax.dynamic_slice_in_dim(x, top, height) for x in rows))
        old = lax.dynamic_slice_in_dim(out, top, height)
        return lax.dynamic_update_slice_in_dim(out, jnp.where(mine[:, None], new, old), top, 0)

    steps = jnp.arange(jax.core.min_dim(m, experts + (m - 1) // height), dtype=jnp.int32)
    return lax.scan(lambda out, i: (step(i, out), None), out, steps)[0]
