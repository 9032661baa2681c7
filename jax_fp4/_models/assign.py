"""`assign`: from a checkpoint's flat dict of arrays into a model."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jax_fp4._arrays import paths
from jax_fp4._arrays.adapted import Adapted
from jax_fp4._arrays.axes import reshape_groups
from jax_fp4._arrays.graph import is_nnx
from jax_fp4._arrays.joining import stack, stack_dense
from jax_fp4._arrays.methods import block_axes
from jax_fp4._arrays.paths import Filter
from jax_fp4._arrays.shardings import shardings
from jax_fp4._arrays.weights import FROZEN, WEIGHTS
from jax_fp4._models.names import Names, listing, source, unboxed
from jax_fp4._models.tree import is_dense


def assign(
    model: Any, arrays: Mapping[str, Any], names: Names = None, *, ignore: Filter = None
) -> Any:
    r"""Puts the arrays that `load` gives into a pytree of parameters or an NNX model.

    The model may be abstract, from `jax.eval_shape`. An array takes its place's sharding, and if
    dense, its dtype. Axes are split or merged to fit, but never transposed unless you ask.

    Args:
        model: a pytree, or an NNX model, whose `nnx.Param`s and `nnx.BatchStat`s are set in
            place. Its other arrays, such as caches, are set only if `arrays` has the names that
            `save` gives them. A layer that `nnx.quantize_model` could swap is swapped if its kernel
            is FP4, and one that is swapped already is replaced if `arrays` has its kernel.
        arrays: by name.
        names: a dict from regular expressions for whole paths to templates of names, where the
            first match wins, or a function of the path. A path that matches none joins its keys
            with dots. `{}` in a name stands for the index of a leading axis, along which arrays
            are stacked. A pair `(name, function)` transforms each array first. None leaves the
            model's own array in place.
        ignore: the names that may be left over, as `include` is given in `quantize_tree`.

    Returns:
        The filled pytree, or the model.

    Raises:
        ValueError: if names are missing or left over, which it lists, or if an array does not fit.
            The model is then unchanged.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((8, 64)), "nvfp4")
        >>> arrays = {"h.0.up.weight": w, "h.1.up.weight": w}
        >>> names = {r"layers/(\w+)": (r"h.{}.\1.weight", lambda w: w.T)}
        >>> jax_fp4.assign({"layers": {"up": jnp.zeros((2, 64, 8))}}, arrays, names)
        {'layers': {'up': FP4Array(nvfp4[2, 64, 8], axis=-2)}}
    """
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"assign: `arrays` must be a dict, as jax_fp4.load gives; got {type(arrays).__name__}."
        )
    ignored: set[str] = set()
    if ignore is not None:
        ignored = paths.matching("assign", "ignore", "arrays", [*arrays], ignore)
    if is_nnx(model):
        from jax_fp4._models import nnx_graph

        def offered(path: str, shape: tuple[int, ...]) -> Any:
            found = source("assign", names, path)
            return found and arrays.get(next(iter(found.each(shape)), ""))

        given, others = arrays.keys() - ignored, nnx_graph.other_arrays(model)
        others = {path: x for path, x in others.items() if path.replace("/", ".") in given}
        fitted = _fitted(nnx_graph.params(model, offered) | others, arrays, names, ignored)
        return nnx_graph.set_params(model, fitted)
    # `load` gives an adapted weight as one entry. Otherwise its parts have names of their own.
    has_adapted = any(isinstance(x, Adapted) for x in arrays.values())
    own, leaves, structure = paths.flatten(model, *(WEIGHTS if has_adapted else FROZEN))
    own = list(map(unboxed(own).__getitem__, own))
    pairs = zip(own, leaves, strict=True)
    places = {path: x for path, x in pairs if isinstance(x, WEIGHTS) or is_dense(x)}
    fitted = _fitted(places, arrays, names, ignored)
    return structure.unflatten([fitted.get(path, x) for path, x in zip(own, leaves, strict=True)])


def _fitted(
    places: Mapping[str, Any], arrays: Mapping[str, Any], names: Names, ignored: set[str]
) -> dict[str, Any]:
    """The array for each path in `places` that has a name."""
    sources = {path: found for path in places if (found := source("assign", names, path))}
    wanted = {name: path for path, s in sources.items() for name in s.each(places[path].shape)}
    missing = [f"{name}, for {path}" for name, path in wanted.items() if name not in arrays]
    spare = [name for name in arrays if name not in wanted and name not in ignored]
    if missing or spare:
        raise ValueError(
            "assign: the model and the arrays do not match. Correct `names`, map a path to None to "
            "keep the model's own array, or pass `ignore`."
            + listing("Missing", missing)
            + listing("Left over", spare)
        )
    fitted = {}
    for path, found in sources.items():
        with paths.naming("assign", path):
            place, transform = places[path], found.transform or (lambda x: x)
            parts = [(name, transform(arrays[name])) for name in found.each(place.shape)]
            x = _gathered(parts, place.shape, found.stack_rank)
            # A weight may be square before its reshape or after it.
            for _, w in *parts, (path, x):
                _check_orientation(w, path, place)
            fitted[path] = _placed(x, place)
    return fitted


def _check_orientation(w: Any, path: str, place: Any) -> None:
    """Refuses a square weight that is the wrong way round, where its place shows that.

    `place` is the model's own array. It shows the order by being packed itself, or by the name
    "kernel", which Flax and Keras give to weights whose inputs come before their outputs. For any
    other place, `intercept` refuses the weight when it is used.
    """
    if not isinstance(w, WEIGHTS) or w.axis not in (-1, -2):
        return
    if w.ndim < 2 or w.shape[-1] != w.shape[-2]:
        return
    if isinstance(place, WEIGHTS):
        wants_k_last = -1 in block_axes(place)
    elif path.rpartition("/")[2] == "kernel":
        wants_k_last = False
    else:
        return
    if (w.axis == -1) != wants_k_last:
        raise ValueError(
            f"the square weight {w} is the wrong way round, since the model sums over its other "
            "axis. To transpose it, give (name, lambda w: w.T) in `names`."
        )


def _gathered(arrays: list[tuple[str, Any]], shape: tuple[int, ...], stack_rank: int) -> Any:
    parts = [_reshaped(name, x, shape[stack_rank:]) for name, x in arrays]
    if not stack_rank:
        return parts[0]
    packed = any(isinstance(x, WEIGHTS) for x in parts)
    return (stack(parts) if packed else stack_dense(parts)).reshape(shape)


def _reshaped(name: str, x: Any, shape: tuple[int, ...]) -> Any:
    if x.shape == shape:
        return x
    if x.size == jax.ShapeDtypeStruct(shape, bool).size and all(
        1 in map(len, group) for group in reshape_groups(x.shape, shape)
    ):
        return x.reshape(shape)
    raise ValueError(
        f"{name!r} has shape {x.shape}, and the model wants {shape}. To transpose it, give "
        "(name, lambda w: w.T) in `names`."
    )


def _placed(x: Any, place: Any) -> Any:
    packed = isinstance(x, WEIGHTS)
    if not packed and not isinstance(place, WEIGHTS):
        x = jnp.asarray(x, place.dtype)
    sharding = getattr(place, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return x
    # `eval_shape` gives abstract shardings while a mesh is set.
    if not isinstance(sharding.mesh, jax.sharding.Mesh):
        if jax.sharding.get_abstract_mesh().empty or not any(sharding.spec):
            return x
        return jax.device_put(x, shardings(x, sharding.spec) if packed else sharding.spec)
    return jax.device_put(x, shardings(x, sharding) if packed else sharding)
