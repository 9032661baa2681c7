"""Indexing of the axes of an `FP4Array` that are not blocked."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_fp4._arrays import weights
from jax_fp4._arrays.array import FP4Array, assemble, block_axes, stored_shape, with_layout
from jax_fp4._arrays.axes import scannable
from jax_fp4._arrays.parts import extend
from jax_fp4._arrays.shardings import dense_sharding, mesh_axes, with_result_sharding


@dataclasses.dataclass(frozen=True)
class Indexer:
    """`w.at`, and `w.at[key]`."""

    w: Any
    key: Any = ()

    def __getitem__(self, key: Any) -> "Indexer":
        return Indexer(self.w, key)

    def get(
        self,
        *,
        out_sharding: NamedSharding | PartitionSpec | None = None,
        fill_value: float | None = None,
        **options: Any,
    ) -> Any:
        """`w[key]`, with the options of `jax.Array.at`. `fill_value` may be NaN or 0."""
        if fill_value is not None and fill_value != 0 and not np.isnan(fill_value):
            raise ValueError(
                f"FP4Array.at: `fill_value` must be NaN or 0; got {fill_value!r}. Use jnp.where "
                "on the dequantised result."
            )
        # JAX fills bytes with 255 by default, which is a NaN scale in both formats.
        fill = 0 if fill_value == 0 else None
        return take(self.w, self.key, out_sharding, fill_value=fill, **options)


def take(w: Any, key: Any, out_sharding: Any = None, **options: Any) -> Any:
    """`w[key]`. Indexing the rows of a tiled array gives a plain one."""
    entries = _one_entry_per_axis(key, w)
    places = [i for i, entry in enumerate(entries) if entry is not None]
    blocked = tuple(places[axis] for axis in block_axes(w))
    if not all(_is_whole(entries[i]) for i in blocked):
        raise IndexError(
            f"The block axis of {w} can only be indexed with `:`; got {key!r}. Index the other "
            "axes, or w.dequantize()."
        )
    arrays = {i: x for i, x in enumerate(entries) if isinstance(x, jax.Array | np.ndarray)}
    # Slices become tuples, since they cannot be hashed before Python 3.12.
    fixed = tuple(
        None if i in arrays else (x.start, x.stop, x.step) if isinstance(x, slice) else x
        for i, x in enumerate(entries)
    )
    # A look-up is one compiled call. Each integer would compile its own, so those run step by step.
    indexed = _compiled if arrays and not any(map(_picks_one, fixed)) else _indexed
    run = functools.partial(indexed, fixed, blocked, tuple(options.items()))
    if out_sharding is None:
        out_sharding = _natural_sharding(w, entries, places)
    if out_sharding is None:
        return run(w, arrays)
    return with_result_sharding(run, (w, arrays), out_sharding)


def _indexed(fixed: Any, blocked: Any, options: Any, w: Any, arrays: dict[int, Any]) -> Any:
    entries = [arrays.get(i, slice(*x) if isinstance(x, tuple) else x) for i, x in enumerate(fixed)]
    if isinstance(w, FP4Array):
        return _take(w, entries, blocked, dict(options))
    return _take_wrapped(w, entries, dict(options))


_compiled = jax.jit(_indexed, static_argnums=(0, 1, 2), inline=True)


def _take_wrapped(w: Any, entries: list[Any], options: dict[str, Any]) -> Any:
    """Indexes an adapted or transformed weight one axis at a time, starting from the last."""
    if _moves(entries) or sum(_picks(entry) and np.ndim(entry) > 0 for entry in entries) > 1:
        raise IndexError(f"{w} takes only one array of indices at a time. Index it in steps.")
    shape = jax.eval_shape(lambda: jnp.zeros(w.shape, bool)[tuple(entries)]).shape
    for axis, entry in reversed(list(enumerate(x for x in entries if x is not None))):

        def pick(leaf: jax.Array, at: int, entry: Any = entry) -> jax.Array:
            return jnp.asarray(leaf).at[(*[slice(None)] * at, entry)].get(**options)

        if not _is_whole(entry):
            w = weights.along(w, axis, pick)
    return weights.scannable(weights.reshape(w, shape))


def _take(w: FP4Array, entries: list[Any], blocked: Any, options: dict[str, Any]) -> FP4Array:
    outer, extents = stored_shape(w)[:-1], [w.shape[axis] for axis in block_axes(w)]
    # A new axis takes each block axis's place in the key. Index arrays on both sides of it are then
    # not adjacent, as in the dense array, so NumPy's rules order the result's axes alike.
    leaf_key = tuple(None if i in blocked else entry for i, entry in enumerate(entries))
    positions = tuple(_position(entries, i) for i in blocked)
    shape = list(jax.eval_shape(lambda: jnp.zeros(outer, bool)[leaf_key]).shape)
    for position, extent in zip(positions, extents, strict=True):
        shape[position] = extent

    def get(leaf: jax.Array, key: Any, fill: Any) -> jax.Array:
        if not options:
            return leaf[key]
        return jnp.asarray(leaf).at[key].get(**options | {"fill_value": fill})

    def pick(leaf: jax.Array, fill: Any) -> jax.Array:
        return get(leaf, leaf_key, fill).squeeze(positions)

    stored_key = [entry for i, entry in enumerate(entries) if i not in blocked]
    if w.layout != "plain" and (_moves(entries) or not _is_whole(stored_key[-1])):
        w = with_layout(w, "plain")
    scale = w.global_scale
    if scale is not None and scale.ndim:  # It is filled with 1, to stay positive and finite.
        split = [i for i, entry in enumerate(stored_key) if entry is not None][scale.ndim - 1] + 1
        if _moves(entries) or any(np.ndim(entry) for entry in stored_key[split:] if _picks(entry)):
            scale = pick(extend(scale, outer), 1)
        else:
            scale = get(scale, tuple(stored_key[:split]), 1)
    axes = tuple(position - len(shape) for position in positions)
    data, scales = (pick(leaf, options.get("fill_value")) for leaf in (w.data, w.scales))
    return scannable(assemble(data, scales, scale, w.format, tuple(shape), axes, w.layout))


def _natural_sharding(w: Any, entries: list[Any], places: list[int]) -> NamedSharding | None:
    """On an explicit mesh, a look-up is sharded as its indices are, and then as the array is."""
    given = [jax.typeof(entry).sharding for entry in entries if _picks(entry) and np.ndim(entry)]
    if not given:
        return None
    own = dense_sharding(w)
    meshes = [sharding.mesh for sharding in (own, *given) if any(sharding.spec)]
    if not meshes:
        return None
    looked_up = max(given, key=lambda sharding: (len(sharding.spec), any(sharding.spec))).spec
    used = {name for entry in looked_up for name in mesh_axes(entry)}
    spec: list[Any] = []
    for i, entry in enumerate(entries):
        if not _picks(entry):
            kept = own.spec[places.index(i)] if _is_whole(entry) else None
            spec.append(None if used & set(mesh_axes(kept)) else kept)
    start = 0 if _moves(entries) else next(i for i, entry in enumerate(entries) if _picks(entry))
    return NamedSharding(meshes[0], PartitionSpec(*spec[:start], *looked_up, *spec[start:]))


def _one_entry_per_axis(key: Any, w: Any) -> list[Any]:
    """`key` without an ellipsis, and with a slice for each axis that it leaves out."""
    given = key if isinstance(key, tuple) else (key,)
    entries = [np.asarray(entry) if isinstance(entry, list) else entry for entry in given]
    if any(_picks(entry) and jnp.result_type(entry) == jnp.bool_ for entry in entries):
        raise IndexError("An FP4Array takes no boolean index. Use jnp.flatnonzero(mask).")
    dots = [i for i, entry in enumerate(entries) if entry is ...]
    missing = w.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(dots) > 1:
        raise IndexError(f"Too many indices for {w}: {key!r}.")
    start = dots[0] if dots else len(entries)
    return [*entries[:start], *[slice(None)] * missing, *entries[start + 1 :]]


def _is_whole(entry: Any) -> bool:
    return isinstance(entry, slice) and entry == slice(None)


def _picks(entry: Any) -> bool:
    """Whether `entry` is an integer or an array of them."""
    return not (entry is None or entry is ... or isinstance(entry, slice))


def _picks_one(entry: Any) -> bool:
    return isinstance(entry, int | np.integer)


def _moves(entries: list[Any]) -> bool:
    """Whether the axes of index arrays move to the front, as they do when not adjacent."""
    picks = [i for i, entry in enumerate(entries) if _picks(entry)]
    return any(np.ndim(entries[i]) for i in picks) and picks[-1] - picks[0] >= len(picks)


def _position(entries: list[Any], i: int) -> int:
    """The axis of the result that the slice `entries[i]` becomes."""
    picked_before = sum(map(_picks, entries[:i]))
    rank = max((np.ndim(entry) for entry in entries if _picks(entry)), default=0)
    return i - picked_before + (rank if picked_before or _moves(entries) else 0)
