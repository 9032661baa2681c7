"""Teaches `flax.serialization` to save and restore the weights.

Flax keeps a registry of its own and does not use JAX's pytrees. A weight's state has its labelled
pytree keys, so a target with another format or block axis is refused.
"""

import sys
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from jax_fp4._arrays.adapted import DenseWeight
from jax_fp4._arrays.pytrees import Pytree
from jax_fp4._arrays.weights import WEIGHTS

_MODULE = "flax.serialization"


def register_when_imported() -> None:
    """Registers the weights now or as soon as the program imports Flax, which is optional."""
    if module := sys.modules.get(_MODULE):
        _register(module)
    else:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    """Finds Flax's module as usual, and registers the weights once it has been loaded."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path, target) if name == _MODULE else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _MODULE:  # The modules of a zip file share their loader.
                    _register(module)

            spec.loader.exec_module = execute_and_register
        return spec


def _register(serialization: ModuleType) -> None:
    def to_state(w: Pytree) -> dict[str, Any]:
        return {key: serialization.to_state_dict(x) for key, x in w._by_key().items()}

    def from_state(target: Pytree, state: Any) -> Pytree:
        children = target._by_key()
        if not isinstance(state, dict) or state.keys() != children.keys():
            found = f"the keys {sorted(state)}" if isinstance(state, dict) else "a plain array"
            raise ValueError(
                f"The target at {serialization.current_path()} is {target}, with the keys "
                f"{sorted(children)}, but the saved state has {found}. Build the target just as "
                "the saved tree was built."
            )
        restored = [serialization.from_state_dict(x, state[k], k) for k, x in children.items()]
        return target._unflatten(target._flattened[1], restored)

    for kind in (*WEIGHTS, DenseWeight):
        serialization.register_serialization_state(kind, to_state, from_state)
