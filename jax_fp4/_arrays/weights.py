"""Transposes, reshapes and slices of every kind of weight.

A wrapper's base is moved first, and its parts then follow the axes that they run along. Each
function raises `ValueError` where the result would not be a weight of the same kind.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax

from jax_fp4._arrays import axes
from jax_fp4._arrays.adapted import Adapted, DenseWeight
from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.methods import WeightMethods, as_axis, block_axes, outer_axes
from jax_fp4._arrays.transformed import Transformed
from jax_fp4._arrays.wrapper import Wrapper, pattern_axes

W = TypeVar("W", bound=WeightMethods)

FROZEN = (FP4Array, Transformed)  # No leaf of these is ever trained.
WEIGHTS = (*FROZEN, Adapted)


def base_of(w: Any) -> Any:
    """The `FP4Array` or `DenseWeight` inside any number of wrappers."""
    return base_of(w.base) if isinstance(w, Wrapper) else w


def map_base(function: Callable[[Any], Any], w: Any) -> Any:
    """`w` with `function` applied to `base_of(w)`."""
    return w.with_parts(map_base(function, w.base)) if isinstance(w, Wrapper) else function(w)


def rotation_size(w: Any) -> int:
    """How many adjacent channels a rotation of `w` mixes, so that K cannot be cut between them."""
    if isinstance(w, Transformed) and w.rotation is not None:
        return w.rotation.shape[-1]
    return rotation_size(w.base) if isinstance(w, Wrapper) else 1


def scannable(w: W) -> W:
    """`w` with a global scale that has every batch axis, so that `scan` can slice it."""
    return map_base(lambda base: axes.scannable(base) if isinstance(base, FP4Array) else base, w)


def transpose(w: Any, permutation: Sequence[int]) -> Any:
    if isinstance(w, FP4Array):
        return axes.transpose(w, permutation)
    permutation = [i % w.ndim for i in permutation]
    if isinstance(w, DenseWeight):
        blocked = axes.permuted_block_axes(w, permutation)
        return DenseWeight(w.values.transpose(permutation), as_axis(blocked))
    base, parts = transpose(w.base, permutation), {}
    for name, old in w.part_axes().items():
        new = pattern_axes(base, w.PATTERNS[name], w.batch_rank)
        new = tuple(None if i is None else permutation[i] for i in new)
        if set(old) != set(new):
            raise ValueError(f"it mixes rows with matrices, each of which has its own `{name}`")
        order = [place if i is None else old.index(i) for place, i in enumerate(new)]
        parts[name] = getattr(w, name).transpose(order)
    return w.with_parts(base, **parts)


def reshape(w: Any, shape: Sequence[int]) -> Any:
    if isinstance(w, FP4Array):
        return axes.reshape(w, shape)
    if isinstance(w, DenseWeight):
        values = w.values.reshape(shape)
        if (blocked := axes.same_block_axes(w, values.shape)) is None:
            raise ValueError("it mixes the adapter's inputs with its outputs")
        return DenseWeight(values, as_axis(blocked))
    base = reshape(w.base, shape)
    if base.shape == w.shape:
        return w

    def sizes(w: WeightMethods, batch_rank: int) -> list[int]:
        groups = outer_axes(w)[:batch_rank], block_axes(w)
        return [math.prod(w.shape[i] for i in group) for group in groups]

    ranks = range(len(outer_axes(base)) + 1)
    batch_rank = next((rank for rank in ranks if sizes(base, rank) == sizes(w, w.batch_rank)), None)
    if batch_rank is None:
        raise ValueError("it joins or splits matrices that have their own adapter or transform")
    parts = {}
    for name, old in w.part_axes().items():
        x, new = getattr(w, name), pattern_axes(base, w.PATTERNS[name], batch_rank)
        own = iter(size for size, i in zip(x.shape, old, strict=True) if i is None)
        parts[name] = x.reshape([next(own) if i is None else base.shape[i] for i in new])
    return w.with_parts(base, **parts)


def along(w: Any, axis: int, function: axes.AxisFunction) -> Any:
    """`w` with `function` applied to each leaf that runs along `axis` of the dense weight."""
    if isinstance(w, FP4Array):
        return axes.along(w, axis, function)
    is_blocked = axis - w.ndim in block_axes(w)
    if isinstance(w, DenseWeight):
        values = function(w.values, axis)
        added = values.ndim - w.ndim
        if is_blocked and added:
            raise ValueError("it indexes the adapter's inputs")
        blocked = tuple(i - added if i + w.ndim < axis else i for i in block_axes(w))
        return DenseWeight(values, as_axis(blocked))
    base = along(w.base, axis, function)
    if is_blocked and isinstance(w, Transformed) and w.rotation is not None:
        function(jnp.zeros(w.k // rotation_size(w), bool), 0)  # Raises if a rotation is cut.
    parts = {
        name: function(getattr(w, name), own.index(axis))
        for name, own in w.part_axes().items()
        if axis in own
    }
    return w.with_parts(base, **parts)


def moved_from_front(w: W, axis: int) -> W:
    """`w` with its first axis moved to `axis`."""
    order = list(range(1, w.ndim))
    order.insert(axis % w.ndim, 0)
    return scannable(transpose(w, order))


def with_batch_rank(w: Any, batch_rank: int) -> Any:
    """The wrapper `w` with its parts repeated for each index of more leading axes."""
    parts = {}
    for name, old in w.part_axes().items():
        x, new = getattr(w, name), pattern_axes(w, w.PATTERNS[name], batch_rank)
        own = iter(place for place, i in enumerate(new) if i is None)
        places = [next(own) if i is None else new.index(i) for i in old]
        sizes = dict(zip(places, x.shape, strict=True))
        shape = [sizes[place] if i is None else w.shape[i] for place, i in enumerate(new)]
        parts[name] = lax.broadcast_in_dim(x, shape, places)
    return w.with_parts(w.base, **parts)
