"""Sums the Hessians of a model's products while it runs, on the device.

The Hessians lie in pools, one for each K. A table gives each matrix of each weight a slot in its
pool, or none. Tables are arguments, so one program serves every pass over the batches.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4._models.intercept.api import observing
from jax_fp4._models.intercept.uses import Blocking
from jax_fp4._primitive.partitioning import reshard
from jax_fp4._reference.groups import expert_of_rows, group_bounds
from jax_fp4_kernels.core.problem import ceil_div

NO_SLOT = -1
_LEAST_TILE = 256  # Rows. With fewer, reading and writing the Hessian takes most of the time.


class Pool(NamedTuple):
    """For each slot: the sum of `x.T @ x`, the rows that were not zero, and the largest input."""

    hessians: Any
    tokens: Any
    largest: Any

    @classmethod
    def empty(cls, slots: int, k: int) -> "Pool":
        return cls(*(jnp.zeros(shape, jnp.float32) for shape in ((slots, k, k), slots, slots)))


def accumulate(
    f: Callable[..., Any],
    chosen: Mapping[str, Blocking],
    pools: Mapping[int, Pool],
    tables: Mapping[str, jax.Array],
    args: Sequence[Any],
) -> dict[int, Pool]:
    """`pools`, with the inputs that `f(*args)` gives the matrices that have slots. Use `jit`."""
    refs = jax.tree.map(jax.new_ref, dict(pools))

    def observe(path: str, x: Any, matrices: Any, columns: Any, sizes: Any) -> None:
        table, k = tables[path], chosen[path].size(chosen[path].axes)
        x, matrices, columns, sizes = jax.tree.map(
            lambda y: reshard(lax.stop_gradient(y), jax.P()), (x, matrices, columns, sizes)
        )
        if x.size == 0:
            return
        if sizes is None:
            x, sizes = lax.collapse(x, 0, 2), jnp.full(len(x), x.shape[1], jnp.int32)
        x = jnp.zeros_like(x, shape=(len(x), k)).at[:, columns].set(x)
        slots = table.at[matrices].get(mode="fill", fill_value=NO_SLOT)
        slots = jnp.append(slots, NO_SLOT)[expert_of_rows(sizes, len(x))]
        if axes := jax.sharding.get_abstract_mesh().manual_axes:
            x, slots = (_from_all_shards(y, axes) for y in (x, slots))
        matrices_met = min(len(sizes), len(table))
        _add(refs[k], x, slots, max(ceil_div(len(x), matrices_met), min(len(x), _LEAST_TILE)))

    observing(f, chosen, observe)(*args)
    return jax.tree.map(jax.freeze, refs)


def _from_all_shards(x: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Inside `shard_map`, every shard's rows, so that the pools stay the same on all of them."""
    whole = jnp.zeros_like(x, shape=(lax.axis_size(axes), *x.shape))
    return lax.collapse(lax.psum(whole.at[lax.axis_index(axes)].set(x), axes), 0, 2)


def _add(pool: Pool, x: jax.Array, slots: jax.Array, height: int) -> None:
    """Adds each row of `x` to its slot, in tiles of rows that share one."""
    count = pool.tokens.shape[0]
    slots = jnp.where(slots == NO_SLOT, count, slots)
    order, sizes = jnp.argsort(slots), jnp.bincount(slots, length=count).astype(jnp.int32)
    starts, ends = group_bounds(sizes, len(x))
    tile_ends = jnp.cumsum(-(-sizes // height))

    def add_tile(tile: jax.Array, _: None) -> None:
        slot = (tile_ends <= tile).sum()
        rows = starts[slot] + (tile_ends[slot] - 1 - tile) * height + jnp.arange(height)
        own = jnp.where((rows < ends[slot])[:, None], x[order[rows]], 0)
        sizes = jnp.abs(own).max(1).astype(jnp.float32)
        pool.hessians[slot] += jnp.matmul(own.T, own, preferred_element_type=jnp.float32)
        pool.tokens[slot] += (sizes > 0).sum(dtype=jnp.float32)
        pool.largest[slot] = jnp.maximum(pool.largest[slot], sizes.max())

    lax.fori_loop(jnp.zeros_like(tile_ends[-1]), tile_ends[-1], add_tile, None)
