"""Sums the Hessians of a model's products while it runs, on the device.

The Hessians lie in pools, one for each K. A table gives each matrix of each weight a slot in its
pool, or none. Tables are arguments, so one program serves every pass over the batches. It runs too
few times to repay XLA's autotuning.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fp4._backend.verify import NO_TUNING
from jax_fp4._models.intercept.api import observing
from jax_fp4._models.intercept.jaxprs import is_array
from jax_fp4._models.intercept.uses import Blocking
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


def accumulator(f: Callable[..., Any], chosen: Mapping[str, Blocking]) -> Callable[..., Any]:
    """The function of `(pools, tables, args)` that adds the inputs of `f(*args)` to the pools.

    It consumes `pools`. Arguments that are not arrays reach `f` as they are.
    """
    spilled: list[tuple[np.ndarray, np.ndarray, int]] = []
    statics: list[list[Any]] = []  # `jit` is given an index, since these need not be hashable.

    def spill(x: jax.Array, slots: jax.Array, height: int) -> None:
        if np.any(slots != NO_SLOT):
            spilled.append((np.array(x), np.array(slots), height))

    @functools.partial(jax.jit, static_argnums=(3, 4), donate_argnums=0, compiler_options=NO_TUNING)
    def compiled(pools: Any, tables: Any, arrays: Any, index: int, structure: Any) -> Any:
        leaves = [own if x is None else x for x, own in zip(arrays, statics[index], strict=True)]
        meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
        if mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None):
            pools = jax.sharding.reshard(pools, jax.NamedSharding(mesh, jax.P()))
        refs = jax.tree.map(jax.new_ref, pools)
        observe = _observer(chosen, refs, tables, spill)
        observing(f, chosen, observe)(*structure.unflatten(leaves))
        return jax.tree.map(jax.freeze, refs)

    def accumulate(pools: dict[int, Pool], tables: Any, args: Sequence[Any]) -> dict[int, Pool]:
        leaves, structure = jax.tree.flatten(args)
        arrays = [x if is_array(x) else None for x in leaves]
        others = [None if is_array(x) else x for x in leaves]
        if others not in statics:
            statics.append(others)
        pools = compiled(pools, tables, arrays, statics.index(others), structure)
        jax.block_until_ready(pools)
        jax.effects_barrier()
        # Shards report in any order, and the sums must not depend on it.
        spilled.sort(key=lambda entry: entry[0].tobytes())
        for x, slots, height in spilled:
            pools[x.shape[1]] = _added(pools[x.shape[1]], x, slots, height)
        spilled.clear()
        return pools

    return accumulate


def _observer(
    chosen: Mapping[str, Blocking],
    refs: Mapping[int, Pool],
    tables: Mapping[str, jax.Array],
    spill: Callable[..., None],
) -> Callable[..., None]:
    def observe(path: str, x: Any, matrices: Any, columns: Any, sizes: Any) -> None:
        table, k = tables[path], chosen[path].size(chosen[path].axes)
        if x.size == 0:
            return
        if sizes is None:
            x, sizes = lax.collapse(x, 0, 2), jnp.full(len(x), x.shape[1], jnp.int32)
        x = jnp.zeros_like(x, shape=(len(x), k)).at[:, columns].set(x)
        slots = table.at[matrices].get(mode="fill", fill_value=NO_SLOT)
        slots = jnp.append(slots, NO_SLOT)[expert_of_rows(sizes, len(x))]
        even_share = ceil_div(len(x), min(len(sizes), len(table)))
        height = max(even_share, min(len(x), _LEAST_TILE))
        if jax.sharding.get_abstract_mesh().manual_axes:  # `shard_map` cannot close over a ref.
            jax.debug.callback(functools.partial(spill, height=height), x, slots)
        else:
            _add(refs[k], x, slots, height)

    return observe


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _added(pool: Pool, x: jax.Array, slots: jax.Array, height: int) -> Pool:
    refs = jax.tree.map(jax.new_ref, pool)
    _add(refs, x, slots, height)
    return jax.tree.map(jax.freeze, refs)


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
