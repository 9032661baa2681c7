"""How the axes of an operation's operands and results correspond, and how they may be sharded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.sharding import PartitionSpec

# One name per axis. Axes with the same name are sharded alike, and None is never sharded.
Labels = tuple[str | None, ...]
# The mesh axes along which each label is sharded.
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
            common divisor of its axes. A padded axis is a single piece.
        first: a label that has the first claim to any mesh axis that shards it in an operand.
    """

    operands: tuple[Labels, ...]
    results: tuple[Result, ...]
    pieces: Mapping[str, int] = field(default_factory=dict)
    first: str | None = None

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
        """The split that is closest to the given shardings and leaves every piece whole.

        A mesh axis can shard only one label. If several claim it, they rank as follows:

        1. `first`, or a reduced label that all its operands shard alike (a row-parallel layer).
        2. A label that a result and an operand shard alike (a column-parallel layer).
        3. A kept label, in the order of the operands (FSDP: the batch wins, weights are gathered).
        4. Any other label of an operand, then of a result.
        """
        pieces, reduced = self._pieces(shapes), self.reduced
        held = _claims(self.operands, specs)
        wished = _claims([result.labels for result in self.results], result_specs)

        def rank(claim: tuple[str, tuple[str, ...]]) -> int:
            if claim[0] == self.first:
                return 1
            if claim[0] in reduced:
                users = sum(claim[0] in labels for labels in self.operands)
                return 1 if held.count(claim) == users else 4
            return 2 if claim in wished else 3

        split: dict[str, tuple[str, ...]] = {}
        for label, wanted in sorted(held, key=rank) + wished:
            taken = {axis for axes in split.values() for axis in axes}
            axes = tuple(axis for axis in wanted if axis not in taken)
            while axes and pieces[label] % math.prod(mesh_shape[axis] for axis in axes):
                axes = axes[:-1]
            if axes and label not in split:
                split[label] = axes
        return split

    def _pieces(self, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
        pieces = common_pieces(self.pieces, {})
        tensors = [*zip(self.operands, shapes, strict=True)]
        for labels, shape in tensors + [(r.labels, r.shape) for r in self.results]:
            for label, size in zip(labels, shape, strict=True):
                if label is not None:
                    pieces[label] = math.gcd(pieces.get(label, 0), _count(size))
        return pieces


def _claims(
    tensors: Sequence[Labels], specs: Sequence[PartitionSpec]
) -> list[tuple[str, tuple[str, ...]]]:
    return [
        (label, axes)
        for labels, spec in zip(tensors, specs, strict=False)
        for label, axes in zip(labels, mesh_axes_of(spec, len(labels)), strict=True)
        if label is not None and axes
    ]


def mesh_axes_of(spec: PartitionSpec, rank: int) -> list[tuple[str, ...]]:
    """The mesh axes that each axis of an array is sharded along."""
    entries = [*spec, *[None] * rank][:rank]
    return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]


def spec_of(labels: Labels, split: Split) -> PartitionSpec:
    return PartitionSpec(*(None if label is None else split.get(label) for label in labels))


def common_pieces(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    """The numbers of pieces that both mappings allow, by label."""
    return {
        label: math.gcd(*(_count(side[label]) for side in (first, second) if label in side))
        for label in (*first, *second)
    }


def _count(size: Any) -> int:
    """`size` as a number of pieces. A symbolic size has no known divisor, so it counts as one."""
    return size if isinstance(size, int) else 1
