"""The optional operands that a product adds to its result, such as the bias, as one value.

Each has a name, which is also that of its kernel buffer and of its field in `Epilogue`, and a label
for each axis. The rules for sharding, `vmap` and derivatives treat them all alike.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

Names = tuple[str, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Extras:
    """A pytree whose leaves are the optional operands that were given.

    Attributes:
        labels: the labels of each array's axes. They are empty until `labelled` sets them.
    """

    arrays: tuple[Any, ...] = ()
    names: Names = dataclasses.field(default=(), metadata={"static": True})
    labels: tuple[Names, ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def of(cls, **given: Any) -> "Extras":
        """Collects the operands that are not None."""
        present = {name: x for name, x in given.items() if x is not None}
        return cls(tuple(present.values()), tuple(present))

    def __bool__(self) -> bool:
        return bool(self.arrays)

    def __iter__(self) -> Iterator[tuple[str, Any, Names]]:
        """The name, array and labels of each operand."""
        return zip(self.names, self.arrays, self.labels, strict=True)

    @property
    def buffers(self) -> dict[str, Any]:
        return dict(zip(self.names, self.arrays, strict=True))

    @property
    def dtypes(self) -> dict[str, Any]:
        """The name of each operand's dtype, as the kernels' problems describe it."""
        return {name: x.dtype.name for name, x in self.buffers.items()}

    def labelled(self, caller: str, labels: Names, sizes: Mapping[str, int]) -> "Extras":
        """Matches the axes of each operand with the last of `labels`, and checks their sizes."""
        found = tuple(labels[max(len(labels) - x.ndim, 0) :] for x in self.arrays)
        labelled = dataclasses.replace(self, labels=found)
        for name, x, own in labelled:
            if x.shape != tuple(sizes[label] for label in own):
                raise ValueError(
                    f"{caller}: `{name}` must have the shape of the last axes of the result, which "
                    f"is {tuple(sizes[label] for label in labels)}; got {x.shape}."
                )
        return labelled

    def mapped(self, dims: "Extras", label: str) -> "Extras":
        """Moves the axis that `vmap` maps to the front, as `label`. A dim of -1 means none."""
        arrays, labels = list(self.arrays), list(self.labels)
        for i, dim in enumerate(dims.arrays):
            if dim >= 0:
                arrays[i], labels[i] = jnp.moveaxis(arrays[i], dim, 0), (label, *labels[i])
        return Extras(tuple(arrays), self.names, tuple(labels))


NO_EXTRAS = Extras()
