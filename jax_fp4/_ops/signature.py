"""How the axes of an operation's operands and results correspond, and how they may be sharded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.sharding import PartitionSpec

# One name per axis. Axes with the same name are cut into shards together; None is never cut.
Labels = tuple[str | None, ...]
# The mesh axes along which each label is cut.
Split = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class Result:
    shape: tuple[int, ...]
    dtype: Any
    labels: Labels


@dataclass(frozen=True)
class Signature:
    """An operation's axes, in the manner of an einsum.

    Axes that share a label may differ in size, as K does in activations, packed bytes and scales.

    Attributes:
        operands: the labels of each operand.
        results: the type and labels of each result.
        pieces: the number of indivisible pieces along a label, where that is not the greatest
            common divisor of its axes. A padded axis has one.
        priority: the operands in the order in which their shardings win a conflict. By default,
            the order of `operands`.
    """

    operands: tuple[Labels, ...]
    results: tuple[Result, ...]
    pieces: Mapping[str, int] = field(default_factory=dict)
    priority: tuple[int, ...] | None = None

    @property
    def reduced(self) -> tuple[str, ...]:
        """The labels that no result has."""
        kept = {label for result in self.results for label in result.labels}
        found = (label for labels in self.operands for label in labels if label is not None)
        return tuple(dict.fromkeys(label for label in found if label not in kept))

    def split(
        self,
        shapes: Sequence[tuple[int, ...]],
        specs: Sequence[PartitionSpec],
        mesh_shape: Mapping[str, int],
        result_specs: Sequence[PartitionSpec] = (),
    ) -> Split:
        """The cut that is closest to the given shardings and leaves every piece whole.

        Kept labels claim mesh axes before reduced ones, so weights that are sharded along K over
        the same axis as the batch (FSDP) are gathered, and the result is never summed for it.
        """
        pieces = self._pieces(shapes)
        wishes = [(r.labels, spec) for r, spec in zip(self.results, result_specs, strict=False)]
        wishes += [(self.operands[i], specs[i]) for i in self.priority or range(len(specs))]
        claims = [
            (label, (entry,) if isinstance(entry, str) else tuple(entry))
            for labels, spec in wishes
            for label, entry in zip(labels, spec, strict=False)
            if label is not None and entry
        ]
        split: dict[str, tuple[str, ...]] = {}
        for label, wanted in sorted(claims, key=lambda claim: claim[0] in self.reduced):
            taken = {axis for axes in split.values() for axis in axes}
            axes = tuple(axis for axis in wanted if axis not in taken)
            while axes and pieces[label] % math.prod(mesh_shape[axis] for axis in axes):
                axes = axes[:-1]
            if axes and label not in split:
                split[label] = axes
        return split

    def _pieces(self, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
        pieces = dict(self.pieces)
        tensors = [*zip(self.operands, shapes, strict=True)]
        for labels, shape in tensors + [(r.labels, r.shape) for r in self.results]:
            for label, size in zip(labels, shape, strict=True):
                if label is not None:
                    size = size if isinstance(size, int) else 1
                    pieces[label] = math.gcd(pieces.get(label, 0), size)
        return pieces


def spec_of(labels: Labels, split: Split) -> PartitionSpec:
    return PartitionSpec(*(None if label is None else split.get(label) for label in labels))
