"""`Wrapper`: a weight that is made of another weight and a few small dense arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jax_fp4._arrays.methods import WeightMethods, block_axes, outer_axes

# The axes of a part, in groups: "batch" for the axes that count matrices, "k" for the block axes,
# "rows" for the other axes of the weight, and None for one axis of the part's own.
Pattern = tuple[str | None, ...]
Labels = tuple[int | None, ...]


class Wrapper(WeightMethods):
    """The base class of `Adapted` and `Transformed`.

    A part's axes are in the order of its pattern, wherever the weight's block axes lie. Moving,
    indexing, joining and sharding are written once, in terms of these patterns.
    """

    PATTERNS: ClassVar[Mapping[str, Pattern]]
    base: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense weight."""
        return self.base.shape

    @property
    def axis(self) -> int | tuple[int, ...]:
        """The axis or axes that products sum over, counted from the end."""
        return self.base.axis

    @property
    def format(self) -> str:
        """The format of the packed weight inside."""
        return self.base.format

    @property
    def batch_rank(self) -> int:
        """How many leading axes of the parts count matrices, such as layers or experts."""
        raise NotImplementedError

    def _swapped(self) -> Self:
        return self.with_parts(self.base.mT)

    def parts(self) -> dict[str, jax.Array]:
        """The arrays beside `base` by name, in the order of the leaves."""
        return {name: x for name in self.PATTERNS if (x := getattr(self, name)) is not None}

    def part_axes(self) -> dict[str, Labels]:
        """For each part, the axis of the weight that each of its axes runs along."""
        rank = self.batch_rank
        return {name: pattern_axes(self, self.PATTERNS[name], rank) for name in self.parts()}

    def with_parts(self, base: Any, **parts: Any) -> Self:
        """A copy with another base and these parts. Nothing is checked."""
        names, given = self._children, {"base": base, **parts}
        children = [given.get(name, getattr(self, name)) for name in names]
        return self._unflatten(self._flattened[1], children)

    def __repr__(self) -> str:
        def short(x: Any) -> str:
            return f"{x.dtype}{list(x.shape)}" if isinstance(x, jax.Array | np.ndarray) else repr(x)

        fields = ((f.name, getattr(self, f.name)) for f in dataclasses.fields(self)[1:])  # type: ignore[arg-type]
        listed = "".join(
            f", {name}={short(x)}" for name, x in fields if x is not None and name[0] != "_"
        )
        return f"{type(self).__name__}({self.base!r}{listed})"


def pattern_axes(w: WeightMethods, pattern: Pattern, batch_rank: int) -> Labels:
    """The axes of `w`, counted from 0, that a part with this `pattern` has."""
    outer = outer_axes(w)
    groups: dict[str | None, Labels] = {
        "batch": outer[:batch_rank],
        "k": tuple(axis + w.ndim for axis in block_axes(w)),
        "rows": outer[batch_rank:],
        None: (None,),
    }
    return tuple(axis for group in pattern for axis in groups[group])
