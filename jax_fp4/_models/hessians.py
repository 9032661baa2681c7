"""Sums the Hessians of a model's products while it runs, on the device.

The Hessians lie in pools, one for each K. In each pass over the batches, a table gives each matrix
of each weight a slot in its pool, or none. Tables are arguments, so every pass runs the same
compiled programs.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fp4._models.intercept.observer import Observer
from jax_fp4._models.intercept.uses import Blocking
from jax_fp4._reference.groups import expert_of_rows, group_bounds
from jax_fp4_kernels.core.problem import ceil_div

NO_SLOT = -1
# The fewest rows to add at once. With fewer, reading and writing the Hessian dominates the time.
_LEAST_TILE = 256
# A row's priority is its number times this, modulo 2^32, which spreads the sample evenly.
_GOLDEN_RATIO = 0x9E3779B1


class Pool(NamedTuple):
    """What is known of the inputs `x` of some matrices. Each array's first axis counts slots.

    Attributes:
        hessians: `[K, K]`, the sum of `x.T @ x`.
        tokens: the number of rows that were not zero.
        sums: `[K]`, the sum of the rows.
        largest: `[K]`, the largest magnitude in each channel.
        sample: None, or `[rows, K]`: rows from all over the batches. Unused ones are zero.
        priorities: `[rows]`. The rows with the highest priorities so far are in the sample.
    """

    hessians: Any
    tokens: Any
    sums: Any
    largest: Any
    sample: Any = None
    priorities: Any = None


class Accumulator:
    """Adds the inputs of the weights with `blockings` to pools that have `slots[K]` slots.

    The pools lie on the devices that the model runs `batch` on.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        params: Any,
        blockings: Mapping[str, Blocking],
        slots: Mapping[int, int],
        sample_rows: int,
        batch: Sequence[Any],
    ) -> None:
        def pool(count: int, k: int) -> Pool:
            shapes = [(k, k), (), (k,), (k,)] + [(sample_rows, k), (sample_rows,)] * bool(
                sample_rows
            )
            return Pool(*(jax.new_ref(jnp.zeros((count, *s), "f4", device=where)) for s in shapes))

        self.pools: dict[int, Pool] = {}
        self._spilled: list[tuple[np.ndarray, np.ndarray, int]] = []
        observe = functools.partial(_observe, self.pools, self._spilled)
        self._observer = Observer(f, params, blockings, observe)
        where = self._observer.placement(batch)
        self.pools.update({k: pool(count, k) for k, count in slots.items()})

    def add(self, tables: Mapping[str, np.ndarray], batch: Sequence[Any]) -> None:
        """Runs the model on one batch. `tables` has the slot of each matrix of each weight."""
        self._observer(tables, batch)
        jax.block_until_ready([pool.tokens[...] for pool in self.pools.values()])
        jax.effects_barrier()
        # Shards report in any order, and the sums must not depend on it.
        self._spilled.sort(key=lambda entry: entry[0].tobytes())
        for x, slots, height in self._spilled:
            _add(self.pools[x.shape[1]], x, slots, height)
        self._spilled.clear()

    def clear(self) -> None:
        _clear(self.pools)


@jax.jit
def _clear(pools: Any) -> None:
    for ref in jax.tree.leaves(pools):
        ref[...] = jnp.zeros_like(ref[...])


def _observe(
    pools: Mapping[int, Pool],
    spilled: list[Any],
    k: int,
    x: Any,
    slots: Any,
    columns: Any,
    sizes: Any,
) -> None:
    if x.size == 0:
        return
    if sizes is None:
        x, sizes = lax.collapse(x, 0, 2), jnp.full(len(x), x.shape[1], jnp.int32)
    x = jnp.zeros_like(x, shape=(len(x), k)).at[:, columns].set(x)
    slots = jnp.append(slots, NO_SLOT)[expert_of_rows(sizes, len(x))]
    height = max(ceil_div(len(x), len(sizes)), min(len(x), _LEAST_TILE))

    def spill(x: jax.Array, slots: jax.Array) -> None:
        if np.any(slots >= 0):
            spilled.append((np.array(x), np.array(slots), height))

    if jax.sharding.get_abstract_mesh().manual_axes:  # `shard_map` cannot close over a ref.
        jax.debug.callback(spill, x, slots)
    else:
        _add(pools[k], x, slots, height)


@functools.partial(jax.jit, static_argnums=3, inline=True)
def _add(pool: Pool, x: jax.Array, slots: jax.Array, height: int) -> None:
    """Adds each row of `x` to its slot, in tiles of `height` rows that share one."""
    count = pool.tokens.shape[0]
    slots = jnp.where(slots < 0, count, slots)
    order, sizes = jnp.argsort(slots), jnp.bincount(slots, length=count).astype(jnp.int32)
    starts, ends = group_bounds(sizes, len(x))
    tile_ends = jnp.cumsum(-(-sizes // height))

    def add_tile(tile: jax.Array, _: None) -> None:
        slot = (tile_ends <= tile).sum()
        rows = starts[slot] + (tile_ends[slot] - 1 - tile) * height + jnp.arange(height)
        own = jnp.where((rows < ends[slot])[:, None], x[order[rows]], 0)
        sizes = jnp.abs(own).astype(jnp.float32)
        is_token, seen = sizes.max(1) > 0, pool.tokens[slot]
        pool.hessians[slot] += jnp.matmul(own.T, own, preferred_element_type=jnp.float32)
        pool.tokens[slot] = seen + is_token.sum(dtype=jnp.float32)
        pool.sums[slot] += own.sum(0, jnp.float32)
        pool.largest[slot] = jnp.maximum(pool.largest[slot], sizes.max(0))
        if pool.sample is not None:
            sample_rows = pool.sample.shape[1]
            numbers = seen.astype(jnp.uint32) + is_token.cumsum(dtype=jnp.uint32)
            new = jnp.where(is_token, numbers * np.uint32(_GOLDEN_RATIO), 0).astype(jnp.float32)
            best, kept = lax.top_k(jnp.concatenate([pool.priorities[slot], new]), sample_rows)
            pool.priorities[slot] = best
            pool.sample[slot] = jnp.concatenate([pool.sample[slot], own.astype(jnp.float32)])[kept]

    lax.fori_loop(jnp.zeros_like(tile_ends[-1]), tile_ends[-1], add_tile, None)
