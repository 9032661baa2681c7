"""Transposes and reshapes of an `FP4Array`, which move its leaves and change no value."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jax_fp4._arrays import tiles
from jax_fp4._arrays.array import (
    FP4Array,
    assemble,
    block_axes,
    outer_axes,
    row_rank,
    stored_shape,
    with_layout,
)
from jax_fp4._arrays.methods import WeightMethods, as_axis
from jax_fp4._arrays.parts import extend
from jax_fp4_kernels.core.format import FORMATS

# Takes a leaf and one of its axes, and replaces that axis with any number of others.
AxisFunction = Callable[[jax.Array, int], jax.Array]


def transpose(w: FP4Array, permutation: Sequence[int]) -> FP4Array:
    """The transposed array. Leaves are copied only if the outer axes change their order."""
    rank, outer = w.ndim, outer_axes(w)
    given = [operator.index(i) for i in permutation]
    permutation = [i + rank if i < 0 else i for i in given]
    if sorted(permutation) != list(range(rank)):
        raise ValueError(
            f"FP4Array.transpose: `axes` must name each axis of {w} once; got {given}."
        )
    axes = permuted_block_axes(w, permutation)
    order = [outer.index(i) for i in permutation if i in outer]
    if order == sorted(order):
        return dataclasses.replace(w, axis=as_axis(axes))

    shape = tuple(w.shape[i] for i in permutation)
    if order[-1] != len(order) - 1:
        w = with_layout(w, "plain")
    data, scales = (x.transpose(*order, *range(len(order), x.ndim)) for x in (w.data, w.scales))
    scale = w.global_scale
    if scale is not None and scale.ndim:
        places = [order.index(i) for i in range(scale.ndim)]
        covered = [stored_shape(w)[i] for i in order[: max(places) + 1]]
        in_order = scale.transpose([i for i in order if i < scale.ndim])
        scale = jax.lax.broadcast_in_dim(in_order, covered, sorted(places))
    return assemble(data, scales, scale, w.format, shape, axes, w.layout)


def permuted_block_axes(w: WeightMethods, permutation: list[int]) -> tuple[int, ...]:
    """Where the block axes of `w` lie after a transpose, counted from the end."""
    axes = tuple(permutation.index(i + w.ndim) - w.ndim for i in block_axes(w))
    if list(axes) != sorted(axes):
        raise ValueError(
            f"FP4Array.transpose: axes={permutation} would reorder the axes that {w} blocks as "
            "one, and so cut its blocks. jax_fp4.einsum takes the axes in any order."
        )
    return axes


def reshape(w: FP4Array, shape: Sequence[int]) -> FP4Array:
    """The reshaped array. Leaves are copied only if K changes, or if tiles would be cut."""
    shape = np.broadcast_to(0, w.shape).reshape(shape).shape
    if shape == w.shape:
        return w
    axes = same_block_axes(w, shape)
    if axes is None:
        w, axes = _regrouped(w, shape)
    *old, _ = stored_shape(w)
    new = tuple(size for i, size in enumerate(shape, -len(shape)) if i not in axes)

    leading, kept = new, len(old)
    if w.layout != "plain":
        multiple = tiles.granule(w.format, w.layout)[0]
        if w.size and new and (new[-1] == old[-1] or math.gcd(new[-1], old[-1]) % multiple == 0):
            leading = (*new[:-1], -1)  # The last axis of rows counts tiles.
        else:
            w = with_layout(w, "plain")
    data, scales = (x.reshape(*leading, *x.shape[kept:]) for x in (w.data, w.scales))
    scale = None if w.global_scale is None else _as_prefix(w.global_scale, new)
    return assemble(data, scales, scale, w.format, shape, axes, w.layout)


def along(w: FP4Array, axis: int, function: AxisFunction) -> FP4Array:
    """`w` with `function` applied to each leaf that runs along the logical `axis`.

    Along the block axis the leaves count bytes and blocks, not elements, and `function` must keep
    that axis.
    """
    shape, outer = w.shape, outer_axes(w)
    if axis not in outer[:-1]:
        w = with_layout(w, "plain")
    if axis not in outer and (axis - len(shape) != block_axes(w)[0] or w._k):
        raise ValueError(f"axis {axis} of {w} does not hold whole blocks")
    stored = outer.index(axis) if axis in outer else len(outer)
    data, scales, scale = function(w.data, stored), function(w.scales, stored), w.global_scale
    if scale is not None and stored < scale.ndim:
        scale = function(scale, stored)

    added = data.ndim - w.data.ndim
    sizes = data.shape[stored : stored + added + 1]
    if axis not in outer:
        sizes = (2 * sizes[0] // math.prod(w._inner),)
    axes = tuple(i - added if i + len(shape) < axis else i for i in block_axes(w))
    new_shape = (*shape[:axis], *sizes, *shape[axis + 1 :])
    return assemble(data, scales, scale, w.format, new_shape, axes, w.layout)


def scannable(w: FP4Array) -> FP4Array:
    """`w` with a global scale that has every batch axis, so that `scan` can slice it."""
    outer = stored_shape(w)[:-1]
    batch = outer[: len(outer) - row_rank(w)]
    if w.global_scale is None or w.global_scale.ndim >= len(batch):
        return w
    return dataclasses.replace(w, global_scale=extend(w.global_scale, batch))


def reshape_groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Pairs the smallest runs of old and new axes with the same elements, skipping size 1."""
    if 0 in old:
        raise ValueError("it is empty")
    left, right = ([i for i, size in enumerate(shape) if size != 1] for shape in (old, new))
    while left:
        before, after = [left.pop(0)], [right.pop(0)]
        while excess := math.prod(old[i] for i in before) - math.prod(new[i] for i in after):
            if excess > 0:
                after.append(right.pop(0))
            else:
                before.append(left.pop(0))
        yield before, after


def same_block_axes(w: WeightMethods, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes of `shape` that hold exactly the elements of the block axes of `w`, or None."""
    old = [(i in block_axes(w), size) for i, size in enumerate(w.shape, -w.ndim) if size != 1]
    new = iter((i, size) for i, size in enumerate(shape, -len(shape)) if size != 1)
    axes: list[int] = []
    for blocked, run in itertools.groupby(old, operator.itemgetter(0)):
        wanted, found, taken = math.prod(size for _, size in run), 1, []
        for i, size in new:
            found *= size
            taken.append(i)
            if found >= wanted:
                break
        if found != wanted:
            return None
        axes += taken * blocked
    return tuple(axes) or None


def _regrouped(w: FP4Array, shape: tuple[int, ...]) -> tuple[FP4Array, tuple[int, ...]]:
    """`w` as `[matrices, K, rows]` with another K, and the axes of `shape` that make up that K."""
    block = FORMATS[w.format].block_size
    first, last = block_axes(w)[0] + w.ndim, block_axes(w)[-1] + w.ndim
    count, rows = math.prod(w.shape[:first]), math.prod(w.shape[last + 1 :])
    stop = next((i for i in range(1, len(shape) + 1) if math.prod(shape[i:]) == rows), 0)
    start = next((i for i in range(stop)[::-1] if math.prod(shape[i:stop]) % block == 0), None)
    if start is None or not w.size or last - first != len(w._inner) or stored_shape(w)[-1] % block:
        raise ValueError(
            f"FP4Array.reshape: shape {shape} would cut the blocks of {w}. Reshape the dense "
            "array, then quantize it."
        )
    new_count, k = math.prod(shape[:start]), math.prod(shape[start:stop])
    scale = w.global_scale
    if scale is not None and scale.ndim:
        by_row = scale.ndim > first
        scale = (
            extend(scale, stored_shape(w)[:-1]).reshape(count, rows) if by_row else scale.ravel()
        )
        if new_count % len(scale):
            raise ValueError(
                f"FP4Array.reshape: shape {shape} would put parts of {w} with different global "
                "scales in one row. Reshape the dense array, then quantize it."
            )
        scale = scale.repeat(new_count // len(scale), axis=0)
    w = with_layout(w, "plain")
    data, scales = (
        x.reshape(count, rows, -1).mT.reshape(new_count, -1, rows).mT for x in (w.data, w.scales)
    )
    regrouped = assemble(data, scales, scale, w.format, (new_count, k, rows), -2)
    return regrouped, tuple(range(start - len(shape), stop - len(shape)))


def _as_prefix(scale: jax.Array, outer: tuple[int, ...]) -> jax.Array:
    """A global scale, reshaped and repeated to the shortest prefix of `outer` that can hold it."""
    if scale.shape == outer[: scale.ndim]:
        return scale
    if not scale.size:
        return scale.reshape(outer)
    prefix = next(outer[:i] for i in range(len(outer) + 1) if not math.prod(outer[:i]) % scale.size)
    return extend(scale, (*scale.shape, math.prod(prefix) // scale.size)).reshape(prefix)
