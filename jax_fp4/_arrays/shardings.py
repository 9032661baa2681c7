"""Where the leaves of an `FP4Array` go when its dense weight is sharded."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jax_fp4._arrays import paths, tiles
from jax_fp4._arrays.adapted import DenseWeight
from jax_fp4._arrays.array import FP4Array, block_axes, outer_axes, stored_shape
from jax_fp4._arrays.weights import WEIGHTS, base_of, rotation_size
from jax_fp4._arrays.wrapper import Wrapper


def shardings(w: Any, spec: Any) -> Any:
    """Turns the sharding of a dense weight into those of `w`'s leaves.

    Args:
        w: an FP4 weight or any pytree of weights, which may come from `jax.eval_shape`. A dense
            array keeps its sharding, and an adapter without its base is replicated.
        spec: a `Sharding` or `PartitionSpec` for an array of `w.shape`. For a pytree, a tree of
            them as for the dense model, or a prefix of one.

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
    if isinstance(w, WEIGHTS):
        return _of_weight(w, spec)

    def of_subtree(outer: Any, spec: Any, subtree: Any) -> Any:
        def of_leaf(inner: Any, x: Any) -> Any:
            with paths.naming("shardings", paths.joined(outer + inner)):
                return _of_weight(x, spec) if isinstance(x, WEIGHTS) and spec is not None else spec

        return jax.tree.map_with_path(of_leaf, subtree, is_leaf=lambda x: isinstance(x, WEIGHTS))

    return jax.tree.map_with_path(of_subtree, spec, w, is_leaf=lambda x: x is None)


def _of_weight(w: Any, spec: Any) -> Any:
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
    """A label for each axis of each leaf, given the outer axes' and K's. A tile's is None."""
    whole, tiled = (*outer, k), (*outer, k, None)
    found = [tiled if w.layout == "aiter" else whole, whole if w.layout == "plain" else tiled]
    return found if w.global_scale is None else [*found, outer[: w.global_scale.ndim]]


def leaf_pieces(w: FP4Array, outer: tuple[Any, ...], k: Any = "k") -> dict[Any, int]:
    """The most pieces into which K can be cut, and for a tiled layout the rows too, by label."""
    shape = stored_shape(w)
    row_multiple, k_multiple = tiles.granule(w.format, w.layout)
    pieces = {k: 1 if w._k else shape[-1] // k_multiple}
    if w.layout != "plain":
        pieces[outer[-1]] = 1 if w._rows else shape[-2] // row_multiple
    return pieces


def axis_labels(w: Any) -> list[tuple[int | None, ...]]:
    """The dense axis that each axis of each leaf runs along. K counts as the first block axis."""
    if isinstance(w, Wrapper):
        return [*axis_labels(w.base), *w.part_axes().values()]
    if isinstance(w, DenseWeight):
        return [tuple(range(w.ndim))]
    return leaf_labels(w, outer_axes(w), block_axes(w)[0] + w.ndim)


def mesh_axes(entry: Any) -> tuple[Any, ...]:
    """The names in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else entry if isinstance(entry, tuple) else ()


def dense_sharding(w: Any) -> NamedSharding:
    """The explicit sharding of the dense array that `w` stands for."""
    sharding = jax.typeof(jax.tree.leaves(w)[0]).sharding
    entries = dict(zip(axis_labels(base_of(w))[0], sharding.spec, strict=True))
    return sharding.update(spec=PartitionSpec(*map(entries.get, range(w.ndim))))


def leaf_specs(w: Any, spec: Any, mesh_shape: Any, strict: bool = False) -> Any:
    """`w` with a `PartitionSpec` for each leaf.

    An axis that cannot be cut as `spec` asks raises if `strict`, and otherwise stays whole.
    """
    base = base_of(w)
    if not jax.tree.leaves(base):
        return jax.tree.map(lambda _: PartitionSpec(), w)
    if len(spec) > w.ndim:
        raise ValueError(f"shardings: `spec` {spec} has more entries than {w} has axes.")
    if isinstance(base, DenseWeight):
        return specs_by_labels(w, axis_labels(w), spec)
    entries = [*spec, *[None] * (w.ndim - len(spec))]
    first, *inner = (axis + w.ndim for axis in block_axes(base))
    pieces = leaf_pieces(base, outer_axes(base), first) | dict.fromkeys(inner, 1)
    pieces[first] = math.gcd(pieces[first], stored_shape(base)[-1] // rotation_size(w))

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
                    + _what_works(w, axis, limit, first, inner)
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

    JAX does not infer the explicit sharding of a gather or a reshape, so the function runs with
    automatic axes and only its results are placed.
    """
    if isinstance(sharding, PartitionSpec):
        sharding = NamedSharding(jax.sharding.get_abstract_mesh(), sharding)
    mesh = sharding.mesh.abstract_mesh
    unsharded = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
    placed = specs(jax.eval_shape(function, *unsharded), sharding.spec, mesh.shape)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=placed)
        return jax.jit(automatic)(*operands)


def _what_works(w: Any, axis: int, limit: int, first: int, inner: list[int]) -> str:
    if axis in inner:
        return f"Of the axes that are blocked as one, only the first, {first}, can be sharded."
    rows, k = tiles.granule(w.format, base_of(w).layout)
    multiple = math.lcm(k, rotation_size(w)) if axis == first else rows
    counts = [n for n in range(1, min(limit, 512) + 1) if limit % n == 0]
    return (
        f"Shards must be equal and unpadded, and in this format and layout hold a multiple of "
        f"{multiple} {'elements of K' if axis == first else 'rows'}, so the numbers of shards "
        f"that work are {counts}. Shard another axis, or add zeros with jax_fp4.pad."
    )
