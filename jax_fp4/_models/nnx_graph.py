"""Finding and replacing the layers and variables of a Flax NNX model, in place."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from jax_fp4._arrays import paths
from jax_fp4._arrays.array import FP4Array, block_axes
from jax_fp4._models.nnx_layers import DENSE, contracted_axes, stand_in, why_not_swapped


def nodes(model: Any, kinds: Any) -> dict[str, Any]:
    """The layers or variables of these `kinds`, by path. A shared one is listed once."""
    found = nnx.iter_graph(model)
    return {"/".join(map(str, path)): node for path, node in found if isinstance(node, kinds)}


def swap(model: Any, replacements: Mapping[int, Any]) -> Any:
    """`model` with each layer whose `id` is in `replacements` replaced, wherever it is used."""
    for parent in nodes(model, nnx.Pytree).values():
        for name, value in list(vars(parent).items()):
            children, structure = jax.tree.flatten(value, lambda x: isinstance(x, nnx.Pytree))
            if any(id(child) in replacements for child in children):
                swapped = [replacements.get(id(child), child) for child in children]
                setattr(parent, name, jax.tree.unflatten(structure, swapped))
    return replacements.get(id(model), model)


def params(model: Any) -> dict[str, Any]:
    return {path: param.get_value() for path, param in nodes(model, nnx.Param).items()}


def set_params(model: Any, arrays: Mapping[str, Any]) -> Any:
    """Sets parameters by path. A layer that is given an FP4 kernel is swapped, if it can be."""
    variables = nodes(model, nnx.Param)
    values = {id(variables[path]): array for path, array in arrays.items()}
    replacements = {}
    for path, dense in nodes(model, DENSE).items():
        w = values.get(id(dense.kernel))
        if not isinstance(w, FP4Array) or why_not_swapped(dense):
            continue
        with paths.naming("assign", path):
            if block_axes(w) != contracted_axes(dense):
                raise ValueError(
                    f"the layer sums over axes {contracted_axes(dense)} of its kernel; got {w}. "
                    "To transpose it, give (name, lambda w: w.T) in `names`."
                )
            replacements[id(dense)] = stand_in(dense, w, None)
    for path, array in arrays.items():
        variables[path].set_value(array)
    return swap(model, replacements)
