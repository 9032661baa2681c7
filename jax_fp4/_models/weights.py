"""The weights of a whole model, whether it is a plain pytree or holds swapped NNX layers."""

import collections
from collections.abc import Callable
from typing import Any

import jax
from tabulate import tabulate

from jax_fp4._arrays.adapted import Adapted, DenseWeight
from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.graph import Graph, is_nnx
from jax_fp4._arrays.transformed import Transformed
from jax_fp4._arrays.weights import WEIGHTS, base_of
from jax_fp4._models.layer import Layer, kernel_path
from jax_fp4._models.tree import is_dense


def map_weights(function: Callable[[str, Any], Any], params: Any, prefix: str = "") -> Any:
    """A copy of `params` with `function(path, x)` for each packed weight, `Layer` or other leaf."""
    graph = Graph(params, *WEIGHTS, Layer)
    mapped: dict[int, Any] = {}

    def once(name: str, x: Any) -> Any:  # A layer that is used in two places stays one layer.
        if not isinstance(x, Layer) or id(x) not in mapped:
            mapped[id(x)] = function("/".join(filter(None, (prefix, name))), x)
        return mapped[id(x)]

    return graph.unflatten(map(once, graph.paths, graph.leaves))


def with_stand_ins(params: Any) -> Any:
    """Swaps the dense layers that have adapters, in an NNX model that has swapped layers."""
    if not is_nnx(params):
        return params
    from jax_fp4._models import nnx_graph

    return nnx_graph.swap_adapted(params)


def usual_axis(params: Any) -> int:
    """-1 if most FP4 weights of `params` are `[..., N, K]`, and otherwise -2."""
    bases = map(base_of, named_weights(params).values())
    counts = collections.Counter(w.axis == -1 for w in bases if isinstance(w, FP4Array))
    return -1 if counts[True] > counts[False] else -2


def named_weights(params: Any) -> dict[str, Any]:
    """Every packed weight and dense array, by path."""
    found: dict[str, Any] = {}

    def record(path: str, x: Any) -> Any:
        if isinstance(x, Layer):
            found[kernel_path(path)] = x._weight()
            map_weights(record, x._others(), path)
        elif isinstance(x, WEIGHTS) or is_dense(x):
            found[path] = x
        return x

    map_weights(record, params)
    return found


def summary(params: Any) -> str:
    """A table of each weight's shape, format, block axis and bytes, and of what is dense.

    Args:
        params: a pytree or an NNX model. Dense arrays with fewer than two axes share one row.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> params = {"embed": jnp.ones((10, 64)), "up": jnp.ones((64, 8)), "bias": jnp.ones(8)}
        >>> print(jax_fp4.summary(jax_fp4.quantize_tree(params, "mxfp4", include="up")))
        weight                   shape     format         axis      bytes
        -----------------------  --------  -------------  ------  -------
        embed                    [10, 64]  dense float32            2,560
        up                       [64, 8]   mxfp4          -2          272
        vectors and scalars (1)            dense                       32
        total                              9% in FP4                2,864
    """
    rows: list[tuple[str, Any, str, Any, int]] = []
    small, packed = [], 0
    for name, x in named_weights(params).items():
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(x))
        base = base_of(x)
        if isinstance(base, FP4Array) or (isinstance(base, DenseWeight) and is_dense(base.values)):
            rows.append((name, list(x.shape), _described(x), base.axis, size))
            packed += base.nbytes * isinstance(base, FP4Array)
        elif isinstance(x, Adapted):  # `partition` has taken its base away.
            rows.append((name, "", _described(x), "", size))
        elif len(x.shape) >= 2:
            rows.append((name, list(x.shape), f"dense {x.dtype}", "", size))
        else:
            small.append(size)
    if small:
        rows.append((f"vectors and scalars ({len(small)})", "", "dense", "", sum(small)))
    total = sum(row[-1] for row in rows)
    rows.append(("total", "", f"{packed / max(total, 1):.0%} in FP4", "", total))
    table = [(*map(str, row[:-1]), f"{row[-1]:,}") for row in rows]
    headers = "weight", "shape", "format", "axis", "bytes"
    return tabulate(table, headers, disable_numparse=True, colalign=[*["left"] * 4, "right"])


def _described(w: Any) -> str:
    """The format of a weight, with its transform and adapter."""
    if isinstance(w, Transformed):
        rotation = [] if w.rotation is None else [f"rotation of {w.rotation.shape[-1]}"]
        smoothing = [] if w.input_scale is None else ["input scale"]
        offset = [] if w.input_offset is None else ["input offset"]
        return " + ".join([_described(w.base), *offset, *smoothing, *rotation])
    if isinstance(w, DenseWeight):
        return "" if w.values is None else w.format
    if not isinstance(w, Adapted):
        return w.format
    factor = "" if w.lora_a is None else f"LoRA of rank {w.lora_a.shape[-1]}"
    return " + ".join(filter(None, (None if w.base is None else _described(w.base), factor)))
