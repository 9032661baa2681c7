"""The optional operands of a product's epilogue, such as the bias, as one value.

Each operand that is added to the result has a name, which is also that of its kernel buffer and of
its field in `Epilogue`, and a label for each axis. The rules for sharding, `vmap` and derivatives
treat them all alike.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_fp4_kernels.core.expression import Function
from jax_fp4_kernels.core.problem import Epilogue

Names = tuple[str, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Extras:
    """A pytree whose leaves are the optional operands that were given.

    Attributes:
        arrays: the operands that are added to the result.
        labels: the labels of each array's axes. They are empty until `labelled` sets them.
        function: is applied after the additions, to the result and `function_inputs`. Only lowering
            rules set it, because a product with one cannot be sharded, mapped or differentiated.
    """

    arrays: tuple[Any, ...] = ()
    names: Names = dataclasses.field(default=(), metadata={"static": True})
    labels: tuple[Names, ...] = dataclasses.field(default=(), metadata={"static": True})
    function: Function | None = dataclasses.field(default=None, metadata={"static": True})
    function_inputs: tuple[Any, ...] = ()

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
        """Every operand, by the name of its buffer."""
        inputs = {f"epilogue{i}": x for i, x in enumerate(self.function_inputs)}
        return dict(zip(self.names, self.arrays, strict=True)) | inputs

    @property
    def epilogue(self) -> Epilogue:
        dtypes = {name: x.dtype.name for name, x in zip(self.names, self.arrays, strict=True)}
        return Epilogue(**dtypes, function=self.function)

    @property
    def leaf_labels(self) -> list[tuple[str | None, ...]]:
        return [*self.labels, *[(None, None)] * len(self.function_inputs)]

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
        return dataclasses.replace(self, arrays=tuple(arrays), labels=tuple(labels))


NO_EXTRAS = Extras()
