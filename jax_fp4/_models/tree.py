"""Quantising a pytree of parameters, and training what is left of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jax_fp4._arrays import paths
from jax_fp4._arrays.formats import check_format
from jax_fp4._arrays.graph import Graph
from jax_fp4._arrays.paths import Filter
from jax_fp4._arrays.shardings import shardings
from jax_fp4._arrays.weights import FROZEN, WEIGHTS
from jax_fp4._ops.quantize.quantize import quantize

Axis = int | Sequence[int]


def quantize_tree(
    params: Any,
    format: str,
    *,
    include: Filter = None,
    exclude: Filter = None,
    axis: Axis | Mapping[str, Axis] = -2,
    scale_rule: str | None = None,
    global_scale: Any = None,
) -> Any:
    """A copy of `params` whose chosen weights are `FP4Array`s, sharded as they were.

    A weight is a floating-point array with two axes or more. Its path joins its keys with "/".

    Args:
        params: any pytree.
        format, scale_rule, global_scale: as in `quantize`.
        include, exclude: a regular expression to search the path for, a list of them, or a function
            of the path. By default all weights are chosen, embeddings and stacked biases too.
        axis: the block axis: -2 for weights `[..., K, N]`, -1 for `[..., N, K]`. Or a dict from
            patterns to axes, in which the first match wins and other weights get -2.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> params = {"embed": jnp.ones((10, 32)), "mlp": {"kernel": jnp.ones((32, 8))}}
        >>> jax_fp4.quantize_tree(params, "nvfp4", exclude="embed")["mlp"]
        {'kernel': FP4Array(nvfp4[32, 8], axis=-2)}
    """
    caller, what = "quantize_tree", "dense weights with two axes or more"
    check_format(caller, format)
    graph = Graph(params, *WEIGHTS)
    names, leaves = graph.paths, list(graph.leaves)
    weights = [n for n, x in zip(names, leaves, strict=True) if is_float(x) and x.ndim >= 2]
    chosen = paths.choose(caller, what, weights, include, exclude)
    axes: dict[str, Axis] = dict.fromkeys(chosen, -2 if isinstance(axis, Mapping) else axis)
    for pattern, value in reversed(list(axis.items())) if isinstance(axis, Mapping) else ():
        axes |= dict.fromkeys(paths.matching(caller, "axis", what, weights, pattern), value)

    for i, name in enumerate(names):
        if name in chosen:
            with paths.naming(caller, name):
                options = {"scale_rule": scale_rule, "global_scale": global_scale}
                w = quantize(leaves[i], format, axis=axes[name], **options)
                leaves[i] = placed_as(w, leaves[i])
    return graph.unflatten(leaves)


def placed_as(w: Any, dense: Any) -> Any:
    """`w`, sharded as `dense` is. It waits, so that the temporaries of many calls never pile up."""
    if isinstance(jax.tree.leaves(w)[0], jax.core.Tracer):
        return w
    if isinstance(getattr(dense, "sharding", None), NamedSharding):
        w = jax.device_put(w, shardings(w, dense.sharding))
    return w.block_until_ready()


def partition(params: Any, *, include: Filter = None, exclude: Filter = None) -> tuple[Any, Any]:
    """Splits `params` into `(trainable, frozen)`, each with None where the other has a leaf.

    `jax.grad` and optimisers take the first. FP4 weights, and leaves that are not floating-point
    arrays, are always frozen. `include` and `exclude` choose among the rest, as in
    `quantize_tree`.

    Example:
        >>> import jax, jax.numpy as jnp, jax_fp4
        >>> params = jax_fp4.quantize_tree({"w": jnp.ones((32, 2)), "b": jnp.ones(2)}, "mxfp4")
        >>> trainable, frozen = jax_fp4.partition(params)
        >>> def loss(trainable, frozen):
        ...     p = jax_fp4.combine(trainable, frozen)
        ...     return (jnp.ones(32) @ p["w"] + p["b"]).sum()
        >>> jax.grad(loss)(trainable, frozen)
        {'b': Array([1., 1.], dtype=float32), 'w': None}
    """
    names, leaves, structure = paths.flatten(params, *FROZEN)
    pairs = list(zip(names, leaves, strict=True))
    floats = [name for name, leaf in pairs if is_float(leaf)]
    chosen = paths.choose("partition", "floating-point arrays", floats, include, exclude)
    first_paths = set(Graph(params, *FROZEN).paths)
    shared = {id(leaf) for name, leaf in pairs if name not in first_paths}
    if tied := [name for name, leaf in pairs if name in chosen and id(leaf) in shared]:
        raise ValueError(
            f"partition: the NNX model uses {tied[0]!r} in several places, and training would "
            "separate them. Partition the state from `graph, state = nnx.split(model)`, and call "
            "nnx.merge(graph, jax_fp4.combine(trainable, frozen)) inside the loss."
        )
    return (
        structure.unflatten([leaf if name in chosen else None for name, leaf in pairs]),
        structure.unflatten([None if name in chosen else leaf for name, leaf in pairs]),
    )


def combine(trainable: Any, frozen: Any) -> Any:
    """Undoes `partition`.

    Example:
        >>> import jax_fp4
        >>> jax_fp4.combine({"a": 1.0, "b": None}, {"a": None, "b": 2.0})
        {'a': 1.0, 'b': 2.0}
    """
    return jax.tree.map(
        lambda first, second: second if first is None else first,
        trainable,
        frozen,
        is_leaf=lambda x: x is None or isinstance(x, FROZEN),
    )


def is_dense(x: Any) -> bool:
    """Whether a leaf is an array or stands for one. A dtype, which a model may hold, is not."""
    return hasattr(x, "dtype") and hasattr(x, "ndim") and not isinstance(x, type)


def is_float(x: Any) -> bool:
    return is_dense(x) and jnp.issubdtype(x.dtype, jnp.floating)
