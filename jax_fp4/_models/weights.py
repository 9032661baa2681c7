"""The weights of a whole model, whether it is a plain pytree or holds swapped NNX layers."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import jax
from tabulate import tabulate

from jax_fp4._arrays import paths
from jax_fp4._arrays.adapted import Adapted, base_of
from jax_fp4._arrays.array import FP4Array
from jax_fp4._models.tree import is_dense


class Layer:
    """A layer that keeps the leaves of its kernel apart. This base class needs no Flax."""

    def _weight(self) -> FP4Array | Adapted:
        raise NotImplementedError

    def _set_adapter(self, w: Adapted) -> None:
        raise NotImplementedError

    def _others(self) -> Any:
        """A pytree of its arrays that are no part of the kernel."""
        raise NotImplementedError

    def _merged(self, dtype: Any) -> Any:
        """The dense layer that it stands for."""
        raise NotImplementedError


def is_nnx(x: Any) -> bool:
    """Whether `x` is an `nnx.Module`. This does not import Flax."""
    return "flax.nnx" in sys.modules and isinstance(x, sys.modules["flax.nnx"].Module)


def map_weights(function: Callable[[str, Any], Any], params: Any, prefix: str = "") -> Any:
    """A copy of `params` with `function(path, x)` for each packed weight, `Layer` or leaf."""

    def mapped(name: str, x: Any) -> Any:
        path = "/".join(filter(None, (prefix, name)))
        if isinstance(x, Layer) or not is_nnx(x):
            return function(path, x)
        module = copy.copy(x)  # It is a leaf because its class says `pytree=False`.
        vars(module).update(map_weights(function, vars(x), path))
        return module

    names, leaves, structure = paths.flatten(params, FP4Array, Adapted, Layer)
    return structure.unflatten(map(mapped, names, leaves))


def kernel_path(layer_path: str) -> str:
    return f"{layer_path}/kernel".lstrip("/")


def named_weights(params: Any) -> dict[str, Any]:
    """Every packed weight and dense array, by path."""
    found: dict[str, Any] = {}

    def record(path: str, x: Any) -> Any:
        if isinstance(x, Layer):
            found[kernel_path(path)] = x._weight()
            map_weights(record, x._others(), path)
        elif isinstance(x, FP4Array | Adapted) or is_dense(x):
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
        if isinstance(x, FP4Array | Adapted):
            base = base_of(x)
            adapter = f" + LoRA of rank {x.lora_a.shape[-1]}" if isinstance(x, Adapted) else ""
            rows.append((name, list(x.shape), base.format + adapter, base.axis, size))
            packed += base.nbytes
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
