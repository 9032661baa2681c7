"""Finding and replacing the layers and variables of a Flax NNX model, in place."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_fp4._arrays import paths
from jax_fp4._arrays.adapted import Adapted, DenseWeight
from jax_fp4._arrays.methods import as_axis, block_axes
from jax_fp4._arrays.weights import FROZEN, WEIGHTS
from jax_fp4._models.layer import kernel_path
from jax_fp4._models.nnx_layers import DENSE, FP4Layer, contracted_axes, stand_in, why_not_swapped

_TRANSPOSE = "To transpose it, give (name, lambda w: w.T) in `names`."
_STORED = (nnx.Param, nnx.BatchStat)  # The variables that a checkpoint must hold.
_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


def _joined(keys: Any) -> str:
    return "/".join(map(str, keys))


def nodes(model: Any, kinds: Any) -> dict[str, Any]:
    """The layers or variables of these `kinds`, by path. A shared one is listed once."""
    found = nnx.iter_graph(model)
    return {_joined(path): node for path, node in found if isinstance(node, kinds)}


def dense_layers(model: Any) -> dict[str, Any]:
    """The layers that can be swapped, apart from those whose kernels a wrapper normalises."""
    wrappers = nodes(model, (nnx.SpectralNorm, nnx.WeightNorm)).values()
    wrapped = {id(layer) for wrapper in wrappers for layer in nodes(wrapper, DENSE).values()}
    return {path: layer for path, layer in nodes(model, DENSE).items() if id(layer) not in wrapped}


def swap(model: Any, replacements: Mapping[int, Any]) -> Any:
    """`model` with each layer whose `id` is in `replacements` replaced, wherever it is used."""
    for parent in nodes(model, nnx.Pytree).values():
        for name, value in list(vars(parent).items()):
            children, structure = jax.tree.flatten(value, lambda x: isinstance(x, nnx.Pytree))
            if any(id(child) in replacements for child in children):
                swapped = [replacements.get(id(child), child) for child in children]
                setattr(parent, name, jax.tree.unflatten(structure, swapped))
    return replacements.get(id(model), model)


def dense_stand_in(dense: Any, values: Any) -> FP4Layer:
    """A stand-in that keeps the layer's kernel dense, so that it can be given an adapter."""
    if reason := why_not_swapped(dense):
        raise ValueError(f"{reason}. Leave it without an adapter.")
    return stand_in(dense, DenseWeight(values, as_axis(contracted_axes(dense))), None)


def packed_stand_in(
    dense: Any, w: Any, quantize_a: Any = None, fix: str = "Call the model through intercept."
) -> FP4Layer:
    """A stand-in for a layer whose kernel `w` was quantised elsewhere, as by `calibrate`."""
    if reason := why_not_swapped(dense):
        raise ValueError(f"{reason}. {fix}")
    if block_axes(w) != contracted_axes(dense):
        raise ValueError(
            f"the layer sums over axes {contracted_axes(dense)} of its kernel; got {w}. {fix}"
        )
    return stand_in(dense, w, quantize_a)


def swap_adapted(model: Any) -> Any:
    """Swaps each dense layer whose kernel has an adapter, if the model runs without `intercept`."""
    replacements = {}
    for path, dense in dense_layers(model).items() if nodes(model, FP4Layer) else ():
        w = dense.kernel.get_value()
        if isinstance(w, Adapted) and isinstance(w.base, DenseWeight):
            with paths.naming("lora.load", path):
                dense.kernel.set_value(w.base.values)
                replacements[id(dense)] = layer = dense_stand_in(dense, w.base.values)
                if block_axes(w) != block_axes(layer.kernel):
                    raise ValueError(f"the adapter {w} does not fit the layer's summed axes.")
                layer._set_adapter(w)
    return swap(model, replacements)


def params(model: Any, offered: Callable[[str, tuple[int, ...]], Any]) -> dict[str, Any]:
    """The values that `assign` fills, by path.

    A swapped layer's kernel is among them if `offered(path, shape)` gives a weight for it. If that
    weight has an adapter, it also stands for the layer's factors.
    """
    kernels, covered = {}, set[int]()
    for path, layer in nodes(model, FP4Layer).items():
        w = offered(kernel_path(path), layer.kernel.shape)
        if isinstance(w, WEIGHTS):
            kernels[kernel_path(path)] = layer.kernel
        if isinstance(w, Adapted):
            covered |= {id(vars(layer)[name]) for name in layer._own_names()}
    variables = nodes(model, _STORED).items()
    return {path: x.get_value() for path, x in variables if id(x) not in covered} | kernels


def other_arrays(model: Any) -> dict[str, Any]:
    """The values, by path, of the plain arrays and of the variables that `params` leaves out."""
    layers = nodes(model, FP4Layer).values()
    of_kernels = {id(vars(layer)[name]) for layer in layers for name in layer._own_names()}
    values = {
        path: x.get_value() if isinstance(x, nnx.Variable) else x
        for path, x in nodes(model, (nnx.Variable, *_ARRAYS)).items()
        if not isinstance(x, (*_STORED, nnx.RngState)) and id(x) not in of_kernels
    }
    return {path: x for path, x in values.items() if isinstance(x, _ARRAYS)}


def set_params(model: Any, arrays: Mapping[str, Any]) -> Any:
    """Sets parameters by path. A layer that is given an FP4 kernel is swapped, if it can be."""
    variables = nodes(model, nnx.Variable)
    values = {id(variables[path]): array for path, array in arrays.items() if path in variables}
    replacements = {}
    swapped = {p: x for p, x in nodes(model, FP4Layer).items() if kernel_path(p) in arrays}
    for path, layer in swapped.items():
        if block_axes(w := arrays[kernel_path(path)]) != block_axes(layer.kernel):
            raise ValueError(
                f"assign: at {path!r}: the layer sums over axes {block_axes(layer.kernel)} of its "
                f"kernel; got {w}. {_TRANSPOSE}"
            )
    for path, dense in dense_layers(model).items():
        w = values.get(id(dense.kernel))
        if isinstance(w, FROZEN) and not why_not_swapped(dense):
            with paths.naming("assign", path):
                replacements[id(dense)] = packed_stand_in(dense, w, fix=_TRANSPOSE)
    for path in arrays.keys() & variables.keys():
        variables[path].set_value(arrays[path])
    plain = {key: _joined(key) for key, x in nnx.iter_graph(model) if isinstance(x, _ARRAYS)}
    given = {key: arrays[path] for key, path in plain.items() if path in arrays}
    nnx.update(model, nnx.from_flat_state(given))
    for path, layer in swapped.items():
        w, old = arrays[kernel_path(path)], layer._weight()
        keeps_adapter = isinstance(old, Adapted) and not isinstance(w, Adapted)
        replacements[id(layer)] = new = layer._with_weight(
            old.with_parts(w) if keeps_adapter else w
        )
        new.bias = layer.bias  # It may be shared with another layer.
    return swap(model, replacements)
