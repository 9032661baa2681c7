"""Where the leaves of an `FP4Array` go when its dense weight is sharded."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jax_fp4._arrays import tiles
from jax_fp4._arrays.adapted import Adapted, base_of
from jax_fp4._arrays.array import FP4Array, block_axes, outer_axes, stored_shape


def shardings(w: FP4Array | Adapted, spec: Sharding | PartitionSpec) -> Any:
    """Turns the sharding of a dense weight into those of `w`'s leaves.

    Args:
        w: an `FP4Array` or a `lora.Adapted`, or its stand-in from `jax.eval_shape`.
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
    if not isinstance(w, FP4Array | Adapted):
        raise TypeError(
            f"shardings: `w` must be an FP4Array; got {type(w).__name__}. "
            "A dense array takes the sharding as it is."
        )
    if isinstance(spec, NamedSharding):
        specs = leaf_specs(w, spec.spec, spec.mesh.shape, strict=True)
        return jax.tree.map(lambda leaf: spec.update(spec=leaf), specs)
    if isinstance(spec, PartitionSpec):
        return leaf_specs(w, spec, jax.sharding.get_abstract_mesh().shape, strict=True)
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


def axis_labels(w: FP4Array | Adapted) -> list[tuple[int | None, ...]]:
    """The logical axis that each axis of each leaf runs along. K's is the first block axis."""
    if isinstance(w, Adapted):
        return [*axis_labels(w.base), *w.factor_axes(range(w.ndim), None)]
    return leaf_labels(w, outer_axes(w), block_axes(w)[0] + w.ndim)


def mesh_axes(entry: Any) -> tuple[Any, ...]:
    """The names in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else entry if isinstance(entry, tuple) else ()


def dense_sharding(w: FP4Array) -> NamedSharding:
    """The explicit sharding of the dense array that `w` stands for."""
    sharding = jax.typeof(w.data).sharding
    entries = dict(zip(axis_labels(w)[0], sharding.spec, strict=True))
    return sharding.update(spec=PartitionSpec(*map(entries.get, range(w.ndim))))


def leaf_specs(w: FP4Array | Adapted, spec: Any, mesh_shape: Any, strict: bool = False) -> Any:
    """`w` with a `PartitionSpec` for each leaf. Unless `strict`, what cannot be cut is not."""
    if len(spec) > w.ndim:
        raise ValueError(f"shardings: `spec` {spec} has more entries than {w} has axes.")
    base = base_of(w)
    entries = [*spec, *[None] * (w.ndim - len(spec))]
    first, *inner = (axis + w.ndim for axis in block_axes(base))
    pieces = leaf_pieces(base, outer_axes(base), first) | dict.fromkeys(inner, 1)

    for axis, entry in enumerate(entries):
        names = mesh_axes(entry)
        known = all(name in mesh_shape for name in names)
        count = math.prod(mesh_shape[name] for name in names) if known else None
        limit = math.gcd(pieces.get(axis, 0), w.shape[axis])
        if (limit == 1) if count is None else limit % count:
            if strict:
                raise ValueError(
                    f"shardings: axis {axis} of {base} cannot be cut along {entry!r}"
                    f"{'' if count is None else f' into {count} shards'}. "
                    + _what_works(base, axis, limit, first, inner)
                )
            entries[axis] = None
    return specs_by_labels(w, axis_labels(w), entries)


def specs_by_labels(tree: Any, labels: Sequence[Sequence[int | None]], spec: Any) -> Any:
    """`tree` with a `PartitionSpec` for each leaf, whose axes run along those in `labels`."""
    entries = dict(enumerate(spec))
    leaves = [PartitionSpec(*map(entries.get, own)) for own in labels]  # type: ignore[arg-type]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def with_result_sharding(
    function: Callable[..., Any],
    operands: Sequence[Any],
    sharding: NamedSharding | PartitionSpec,
    specs: Callable[..., Any] = leaf_specs,
) -> Any:
    """`function(*operands)`, whose result stands for a dense array with an explicit `sharding`.

    JAX refuses to guess how a gather or a reshape of each leaf is sharded, so XLA is left to.
    """
    if isinstance(sharding, PartitionSpec):
        sharding = NamedSharding(jax.sharding.get_abstract_mesh(), sharding)
    mesh = sharding.mesh.abstract_mesh
    unsharded = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    placed = specs(jax.eval_shape(function, *unsharded), sharding.spec, mesh.shape)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=placed)
        return jax.jit(automatic)(*operands)


def _what_works(w: FP4Array, axis: int, limit: int, first: int, inner: list[int]) -> str:
    if axis in inner:
        return f"Of the axes that are blocked as one, only the first, {first}, can be sharded."
    multiple = tiles.granule(w.format, w.layout)[axis == first]
    counts = [n for n in range(1, min(limit, 512) + 1) if limit % n == 0]
    return (
        f"Shards must be equal and unpadded, and in this format and layout hold a multiple of "
        f"{multiple} {'elements of K' if axis == first else 'rows'}, so the numbers of shards "
        f"that work are {counts}. Shard another axis, or add zeros with jax_fp4.pad."
    )
