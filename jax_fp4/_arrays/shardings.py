"""Where the leaves of an `FP4Array` go when its dense weight is sharded."""

import math
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jax_fp4._arrays import tiles
from jax_fp4._arrays.array import FP4Array, block_axes, stored_shape


def shardings(w: FP4Array, spec: Sharding | PartitionSpec) -> Any:
    """Turns the sharding of a dense weight into those of `w`'s leaves.

    Args:
        w: an `FP4Array`, or its stand-in from `jax.eval_shape`.
        spec: a `Sharding` or `PartitionSpec` for an array of `w.shape`.

    Returns:
        A pytree like `w` whose leaves are of `spec`'s kind, for `jax.device_put`, `jax.jit` and
        `jax.shard_map`.

    Raises:
        ValueError: if a shard would end inside a block or tile, or a padded axis would be cut.

    Example:
        >>> import jax, jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((64, 8)), "mxfp4", axis=0)
        >>> tuple(jax_fp4.shardings(w, jax.P(None, "model")).data)
        ('model', None)
    """
    if not isinstance(w, FP4Array):
        raise TypeError(
            f"shardings: `w` must be an FP4Array; got {type(w).__name__}. "
            "A dense array takes the sharding as it is."
        )
    if isinstance(spec, NamedSharding):
        specs = _leaf_specs(w, spec.spec, spec.mesh.shape)
        return jax.tree.map(lambda leaf: spec.update(spec=leaf), specs)
    if isinstance(spec, PartitionSpec):
        return _leaf_specs(w, spec, jax.sharding.get_abstract_mesh().shape)
    if isinstance(spec, Sharding) and spec.is_fully_replicated:
        return jax.tree.map(lambda _: spec, w)
    raise TypeError(
        "shardings: `spec` must be a NamedSharding, a PartitionSpec or a single device's "
        f"sharding; got {spec!r}."
    )


def leaf_labels(w: FP4Array, outer: tuple[Any, ...], k: Any = "k") -> list[tuple[Any, ...]]:
    """What each axis of each leaf runs along, given that for the stored axes. A tile's is None."""
    whole, tiled = (*outer, k), (*outer, k, None)
    found = [tiled if w.layout == "aiter" else whole, whole if w.layout == "plain" else tiled]
    return found if w.global_scale is None else [*found, outer[: w.global_scale.ndim]]


def leaf_pieces(w: FP4Array, outer: tuple[Any, ...], k: Any = "k") -> dict[Any, int]:
    """Into how many pieces at most K, and the rows of a tiled layout, can be cut."""
    shape = stored_shape(w)
    row_multiple, k_multiple = tiles.granule(w.format, w.layout)
    pieces = {k: 1 if w._k else shape[-1] // k_multiple}
    if w.layout != "plain":
        pieces[outer[-1]] = 1 if w._rows else shape[-2] // row_multiple
    return pieces


def _leaf_specs(w: FP4Array, spec: PartitionSpec, mesh_shape: Any) -> Any:
    if len(spec) > w.ndim:
        raise ValueError(f"shardings: `spec` {spec} has more entries than {w} has axes.")
    entries = [*spec, *[None] * (w.ndim - len(spec))]
    first, *inner = (axis + w.ndim for axis in block_axes(w))
    outer = tuple(axis for axis in range(w.ndim) if axis != first and axis not in inner)
    pieces = leaf_pieces(w, outer, first) | dict.fromkeys(inner, 1)

    for axis, entry in enumerate(entries):
        names = (entry,) if isinstance(entry, str) else entry if isinstance(entry, tuple) else ()
        known = all(name in mesh_shape for name in names)
        count = math.prod(mesh_shape[name] for name in names) if known else None
        limit = math.gcd(pieces.get(axis, 0), w.shape[axis])
        if (limit == 1) if count is None else limit % count:
            raise ValueError(
                f"shardings: axis {axis} of {w} cannot be cut along {entry!r}"
                f"{'' if count is None else f' into {count} shards'}. "
                + _what_works(w, axis, limit, first, inner)
            )
    leaves = [
        PartitionSpec(*(None if axis is None else entries[axis] for axis in labels))
        for labels in leaf_labels(w, outer, first)
    ]
    return jax.tree.unflatten(jax.tree.structure(w), leaves)


def _what_works(w: FP4Array, axis: int, limit: int, first: int, inner: list[int]) -> str:
    if axis in inner:
        return f"Of the axes that are blocked as one, only the first, {first}, can be sharded."
    multiple = tiles.granule(w.format, w.layout)[axis == first]
    counts = [n for n in range(1, min(limit, 512) + 1) if limit % n == 0]
    return (
        f"Shards must be equal and unpadded, and in this format and layout hold a multiple of "
        f"{multiple} {'elements of K' if axis == first else 'rows'}, so the numbers of shards "
        f"that work are {counts}. Shard another axis, or pad the weights before quantising."
    )
