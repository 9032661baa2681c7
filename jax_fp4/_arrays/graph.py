"""Flattens a model as a pytree, but keeps what a Flax NNX model shares and notices its changes.

As a plain pytree, an NNX model gets a separate copy of a variable at each place that refers to it,
and a model whose class says `pytree=False` is one opaque leaf.
"""

import copy
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jax_fp4._arrays import paths

_Build = Callable[[list[Any], dict[int, Any]], Any]
# New values, by the index of an NNX object and the name of its attribute. A variable's value has
# the name "". The value `...` deletes the attribute.
Changes = Mapping[tuple[int, str], Any]


def is_nnx(x: Any, *kinds: str) -> bool:
    """Whether `x` is an `nnx.Module`, or of the NNX classes named. This does not import Flax."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and any(isinstance(x, getattr(nnx, k)) for k in kinds or ["Module"])


@dataclasses.dataclass(frozen=True)
class _Reference:
    """A leaf that stands for the NNX object with this index in a `Graph`."""

    index: int


class Graph:
    """The leaves of a tree. Those of a shared NNX object appear once, under its first path.

    Attributes:
        keys: the pytree key path of each leaf.
        leaves: arrays, instances of `leaf_types`, and any other leaves.
        state: the indices of the leaves that NNX holds as caches or statistics.
    """

    def __init__(self, tree: Any, *leaf_types: type) -> None:
        self.keys: list[tuple[Any, ...]] = []
        self.leaves: list[Any] = []
        self.state: set[int] = set()
        self._leaf_types = leaf_types
        self._objects: list[Any] = []
        self._builders: dict[int, _Build] = {}
        self._build = self._visit(tree, ())

    @property
    def paths(self) -> list[str]:
        return list(map(paths.joined, self.keys))

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """A copy of the tree with these leaves."""
        return self._build(list(leaves), {})

    def watched(self, leaves: Iterable[Any]) -> tuple[Any, Callable[[Any], tuple[Any, Changes]]]:
        """`unflatten`, and a function that reports what a call has done to the copy.

        That function pairs the call's result with the changes to the copy's NNX objects. Where
        either holds such an object, it puts a reference to the original. `update` takes the pair.
        """
        copies: dict[int, Any] = {}
        tree = self._build(list(leaves), copies)
        before = {i: self._contents(x) for i, x in copies.items()}
        references = {id(x): _Reference(i) for i, x in copies.items()}

        def report(result: Any) -> tuple[Any, Changes]:
            found: dict[tuple[int, str], Any] = {}
            for i, old in before.items():
                new = self._contents(copies[i])
                found |= {(i, name): ... for name in old.keys() - new.keys()}
                for name, (value, flat) in new.items():
                    if name not in old or not _same(flat, old[name][1]):
                        found[i, name] = value
            return jax.tree.map(
                lambda x: references.get(id(x), x),
                (result, found),
                is_leaf=lambda x: id(x) in references,
            )

        return tree, report

    def update(self, reported: tuple[Any, Changes]) -> Any:
        """Makes the changes that `watched` reported to the originals, and returns the result."""
        result, changes = jax.tree.map(
            lambda x: self._objects[x.index] if isinstance(x, _Reference) else x,
            reported,
            is_leaf=lambda x: isinstance(x, self._leaf_types),
        )
        for (i, name), value in changes.items():
            if not name:
                self._objects[i].set_raw_value(value)
            elif value is ...:
                delattr(self._objects[i], name)
            else:
                setattr(self._objects[i], name, value)
        return result

    def _is_whole(self, x: Any) -> bool:
        return isinstance(x, self._leaf_types) or is_nnx(x, "Variable", "Pytree")

    def _visit(self, tree: Any, prefix: tuple[Any, ...]) -> _Build:
        pairs, structure = jax.tree.flatten_with_path(tree, self._is_whole)
        builders = [self._visit_leaf(x, prefix + keys) for keys, x in pairs]
        return lambda *state: jax.tree.unflatten(structure, [build(*state) for build in builders])

    def _visit_leaf(self, x: Any, keys: tuple[Any, ...]) -> _Build:
        if isinstance(x, self._leaf_types) or not self._is_whole(x):
            place = len(self.leaves)
            self.keys.append(keys)
            self.leaves.append(x)
            return lambda leaves, _: leaves[place]
        if id(x) in self._builders:
            return self._builders[id(x)]
        index = len(self._objects)
        self._objects.append(x)
        children, rebuild = _one_level(x)
        start = len(self.leaves)
        builders = [self._visit(child, keys + key) for key, child in children]
        if is_nnx(x, "Cache", "BatchStat", "Intermediate"):
            self.state.update(range(start, len(self.leaves)))

        def build(leaves: list[Any], copies: dict[int, Any]) -> Any:
            if index not in copies:
                copies[index] = rebuild([build(leaves, copies) for build in builders])
            return copies[index]

        self._builders[id(x)] = build
        return build

    def _contents(self, x: Any) -> dict[str, tuple[Any, Any]]:
        """Each attribute of an NNX object, with its leaves and structure as they are now."""
        if is_nnx(x, "Variable"):
            values, data = {"": x.get_raw_value()}, {""}
        else:
            values = {name: v for name, v in vars(x).items() if not name.startswith("_pytree__")}
            data = {paths.joined(key) for key, _ in _one_level(x)[0]}
        return {
            name: (v, jax.tree.flatten(v, self._is_whole) if name in data else ([v], None))
            for name, v in values.items()
        }


def _one_level(x: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The children of an NNX object with their key paths, and what makes a copy with new ones."""
    children, structure = jax.tree.flatten_with_path(x, lambda child: child is not x)
    if not (children and children[0][1] is x):
        return children, functools.partial(jax.tree.unflatten, structure)
    attributes = vars(x)  # Its class says `pytree=False`.

    def rebuild(values: list[Any]) -> Any:
        copied = copy.copy(x)
        vars(copied).update(zip(attributes, values, strict=True))
        return copied

    return [((jax.tree_util.GetAttrKey(name),), v) for name, v in attributes.items()], rebuild


def _same(new: Any, old: Any) -> bool:
    """Whether two flattened trees have one structure and the very same leaves."""
    return new[1] == old[1] and all(map(operator.is_, new[0], old[0]))
