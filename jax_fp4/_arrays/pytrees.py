"""Registers the weights as pytrees whose keys describe them.

A checkpoint library such as Orbax stores only a tree's keys and leaves, and takes everything else
from the target of a restore. So a key such as "data" is followed by a label with the static fields
that the leaf's meaning depends on, as in "data:nvfp4,plain,axis=-2". A target with another block
axis then has other keys, and the library refuses it.
"""

import dataclasses
import functools
import json
import operator
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax

T = TypeVar("T", bound="Pytree")

_LABELLED = re.compile(
    r"(data|values|lora_[ab]|input_scale|rotation|input_offset|offset_product):"
    r"(.*(axis|scale)=.*|alone|k=\d+)"
)


def static(default: Any = dataclasses.MISSING) -> Any:
    """A dataclass field that belongs to the tree's structure and is not a child."""
    return dataclasses.field(default=default, metadata={"static": True})


def unlabelled(key: str) -> str:
    """`key` without its label. Any other key is returned as it is."""
    found = _LABELLED.fullmatch(key)
    return found[1] if found else key


class Pytree:
    """The base of the frozen dataclasses that `register` takes."""

    _children: tuple[str, ...]
    _statics: tuple[str, ...]

    @functools.cached_property
    def _flattened(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        # Every call of a jitted function flattens its arguments, so the result is cached.
        fields = vars(self)
        return tuple(map(fields.get, self._children)), tuple(map(fields.get, self._statics))

    def _key(self, child: str) -> str:
        """The pytree key of a child: its name, with a label if it has one."""
        return child

    def _by_key(self) -> dict[str, Any]:
        # A subclass's `_flattened` may leave out its last children.
        return dict(zip(map(self._key, self._children), self._flattened[0], strict=False))

    @classmethod
    def _unflatten(cls: type[T], statics: Any, children: Any) -> T:
        """Skips the constructor's checks, since transformations put any object in the leaves."""
        node = object.__new__(cls)
        vars(node).update(zip(cls._children + cls._statics, (*children, *statics), strict=True))
        return node

    @classmethod
    def _exported(cls, statics: Any) -> Any:
        """The static fields that an exported function stores."""
        return statics

    @classmethod
    def _from_exported(cls: type[T], statics: Any, children: Any) -> T:
        return cls._unflatten(statics, children)


def register(export_name: str, version: int | None = 1) -> Callable[[type[T]], type[T]]:
    """Registers a dataclass as a pytree, and for `jax.export` under `export_name`.

    Args:
        version: is stored in an exported function before the static fields, unless it is None.
    """
    header = [] if version is None else [version]

    def flatten_with_keys(node: Pytree) -> tuple[Any, Any]:
        children = [(jax.tree_util.GetAttrKey(key), x) for key, x in node._by_key().items()]
        return children, node._flattened[1]

    def decorate(cls: type[T]) -> type[T]:
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        cls._children = tuple(field.name for field in fields if not field.metadata)
        cls._statics = tuple(field.name for field in fields if field.metadata)
        jax.tree_util.register_pytree_with_keys(
            cls, flatten_with_keys, cls._unflatten, operator.attrgetter("_flattened")
        )
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=export_name,
            serialize_auxdata=lambda statics: json.dumps(
                [*header, *cls._exported(statics)], default=float
            ).encode(),
            deserialize_auxdata=functools.partial(_deserialize, export_name, header),
            from_children=cls._from_exported,  # type: ignore[arg-type]
        )
        return cls

    return decorate


def _deserialize(export_name: str, header: list[int], serialized: bytes) -> tuple[Any, ...]:
    fields = json.loads(serialized)
    if fields[: len(header)] != header:
        raise ValueError(
            f"This exported function holds a {export_name} of version {fields[0]}, and this "
            f"jax_fp4 reads version {header[0]}. Upgrade jax_fp4."
        )
    return tuple(tuple(x) if isinstance(x, list) else x for x in fields[len(header) :])
