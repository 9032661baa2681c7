"""What the interpreter holds in place of a weight, or of a transposed, reshaped or sliced one."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol, Self

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_fp4._arrays import axes, weights
from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.methods import block_axes
from jax_fp4._arrays.pytrees import static
from jax_fp4._arrays.shardings import axis_labels, leaf_specs, specs_by_labels
from jax_fp4._primitive.rules import place_like

Shape = tuple[int, ...]
# The quantisers that apply to a weight, as keys of `Context.quantizers`.
Options = tuple[tuple[str, int], ...]


class View(Protocol):
    """Follows the axes of a weight. A method raises `ValueError` where it cannot."""

    def transpose(self, permutation: Sequence[int]) -> Self: ...

    def reshape(self, old: Shape, new: Shape) -> Self: ...

    def along(self, axis: int, sizes: Shape, function: axes.AxisFunction) -> Self:
        """The view after `function` has replaced `axis` with axes of these `sizes`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Marks:
    """Small arrays that are transposed, reshaped and sliced along with a weight.

    Under `intercept` they hold a static input scale for each matrix. Under `calibrate` they tell
    which matrices and columns of a dense weight a product is given.

    Attributes:
        arrays: any number, each of which is constant along the axes that it lacks.
        own_axes: for each array, the axes of the view that it has.
    """

    arrays: tuple[Any, ...] = ()
    own_axes: tuple[tuple[int, ...], ...] = static(())

    def transpose(self, permutation: Sequence[int]) -> "Marks":
        moved = tuple(tuple(permutation.index(axis) for axis in own) for own in self.own_axes)
        return Marks(self.arrays, moved)

    def reshape(self, old: Shape, new: Shape) -> "Marks":
        arrays, own_axes = [], []
        for x, own in zip(self.arrays, self.own_axes, strict=True):
            touched = [group for group in axes.reshape_groups(old, new) if set(group[0]) & set(own)]
            before, after = (tuple(i for group in touched for i in group[side]) for side in (0, 1))
            arrays.append(spread(x, own, before, old).reshape([new[i] for i in after]))
            own_axes.append(after)
        return Marks(tuple(arrays), tuple(own_axes))

    def along(self, axis: int, sizes: Shape, function: axes.AxisFunction) -> "Marks":
        return Marks(
            tuple(
                function(x, own.index(axis)) if axis in own else x
                for x, own in zip(self.arrays, self.own_axes, strict=True)
            ),
            tuple(_replaced(own, axis, len(sizes)) for own in self.own_axes),
        )

    def labels(self) -> list[tuple[int | None, ...]]:
        return list(self.own_axes)

    def specs(self, spec: Any, mesh_shape: Any, strict: bool = False) -> "Marks":
        return specs_by_labels(self, self.own_axes, spec)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Stands for `array.transpose(order)`. The transpose is lazy, as products take any order.

    Attributes:
        array: an `FP4Array`, or an adapted or transformed weight.
        marks: arrays that follow the view's axes beside it.
    """

    array: Any
    order: tuple[int, ...] = static()
    marks: Marks = Marks()

    @property
    def block_axes(self) -> tuple[int, ...]:
        return tuple(self.order.index(axis + len(self.order)) for axis in block_axes(self.array))

    def in_order(self) -> Any:
        return weights.transpose(self.array, self.order)

    def stored(self, labels: Sequence[Any]) -> list[Any]:
        """The labels of the view's axes, in the order of `array`'s."""
        return [labels[self.order.index(axis)] for axis in range(len(self.order))]

    def transpose(self, permutation: Sequence[int]) -> "Packed":
        order = tuple(self.order[i] for i in permutation)
        return Packed(self.array, order, self.marks.transpose(permutation))

    def reshape(self, old: Shape, new: Shape) -> "Packed":
        if old == new:
            return self
        array = weights.reshape(self.in_order(), new)
        return Packed(array, tuple(range(len(new))), self.marks.reshape(old, new))

    def along(self, axis: int, sizes: Shape, function: axes.AxisFunction) -> "Packed":
        own = self.order[axis]
        array = weights.along(self.array, own, function)
        order = _replaced(self.order, own, len(sizes))
        return Packed(array, order, self.marks.along(axis, sizes, function))

    def labels(self) -> list[tuple[int | None, ...]]:
        """The axis of the view that each axis of each leaf runs along."""
        of_array = [
            tuple(None if axis is None else self.order.index(axis) for axis in own)
            for own in axis_labels(self.array)
        ]
        return of_array + self.marks.labels()

    def specs(self, spec: Any, mesh_shape: Any, strict: bool = False) -> "Packed":
        stored = self.stored([*spec, *[None] * len(self.order)])
        specs = leaf_specs(self.array, stored, mesh_shape, strict=strict)
        return Packed(specs, self.order, self.marks.specs(spec, mesh_shape))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """The value of a jaxpr variable that is a weight, or part of one.

    Attributes:
        view: `Packed` for an FP4 or adapted weight, or `Marks` for a dense one.
        dense: the values of a dense weight, else None.
        name: its path, for messages.
        aval: the type that the model's code sees.
        options: the quantisers that apply to its products.
        whole: whether it is still the argument as it was given, but for the order of its axes.
        looked_up: whether it came from a gather. Dequantising it then needs no warning.
    """

    view: Packed | Marks
    dense: jax.Array | None
    name: str = dataclasses.field(metadata={"static": True})
    aval: Any = dataclasses.field(metadata={"static": True})
    options: tuple[tuple[str, int], ...] = static(())
    whole: bool = static(True)
    looked_up: bool = static(False)

    @property
    def marks(self) -> Marks:
        return self.view.marks if isinstance(self.view, Packed) else self.view

    @property
    def is_fp4(self) -> bool:
        view = self.view
        return isinstance(view, Packed) and isinstance(weights.base_of(view.array), FP4Array)

    def values(self) -> jax.Array:
        """The dense array."""
        if isinstance(self.view, Marks):
            return self.dense  # type: ignore[return-value]
        return conformed(self.view.array.dequantize().transpose(self.view.order), self.aval)

    def specs(self, spec: PartitionSpec, mesh_shape: Any, strict: bool = False) -> "Weight":
        """A `PartitionSpec` for each leaf. Unless `strict`, a cut inside a block is not made."""
        view = self.view.specs(spec, mesh_shape, strict)
        return dataclasses.replace(self, view=view, dense=None if self.dense is None else spec)  # type: ignore[arg-type]


def shardings_of(x: Any, target: Any) -> Any:
    """The shardings of the leaves of an array or a `Weight`, given that of the dense array."""
    if not isinstance(x, Weight) or not isinstance(target, NamedSharding):
        return target
    specs = x.specs(target.spec, target.mesh.shape)
    return jax.tree.map(lambda spec: target.update(spec=spec), specs)


def constrained(x: Any, sharding: Any) -> Any:
    """`x` under a sharding constraint, if `sharding` names mesh axes."""
    if not isinstance(sharding, NamedSharding):
        return x
    place = (
        jax.sharding.reshard
        if sharding.mesh.are_all_axes_explicit
        else lax.with_sharding_constraint
    )
    return place(x, shardings_of(x, sharding))


def conformed(x: jax.Array, aval: Any) -> jax.Array:
    """`x` with the dtype, explicit sharding and varying mesh axes of `aval`."""
    return place_like(x.astype(aval.dtype), aval)


def spread(x: jax.Array, own: Sequence[int], wanted: Sequence[int], shape: Shape) -> jax.Array:
    """`x`, which has the axes `own` of `shape`, broadcast to the axes `wanted`."""
    x = lax.squeeze(x, [i for i, axis in enumerate(own) if axis not in wanted])
    places = [wanted.index(axis) for axis in own if axis in wanted]
    x = x.transpose(sorted(range(x.ndim), key=places.__getitem__))
    return lax.broadcast_in_dim(x, [shape[axis] for axis in wanted], sorted(places))


def _replaced(labels: Sequence[int], axis: int, count: int) -> tuple[int, ...]:
    """`labels` once `axis` has become `count` axes."""
    return tuple(
        new
        for old in labels
        for new in (
            range(axis, axis + count) if old == axis else [old + (count - 1) * (old > axis)]
        )
    )
