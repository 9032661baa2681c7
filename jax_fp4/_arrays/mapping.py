"""`vmap` over a weight, whose `in_axes` and `out_axes` count the axes of the dense array."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jax_fp4._arrays import weights
from jax_fp4._arrays.methods import block_axes
from jax_fp4._arrays.shardings import dense_sharding


def to_element(map_leaf: Callable[..., Any], _: Any, w: Any, axis: int | None) -> Any:
    """What the mapped function sees of `w`. `map_leaf(leaf, axis)` is that for an array."""
    if axis is None:
        return w
    if not _has_bytes(w):
        return jax.tree.map(lambda leaf: map_leaf(leaf, axis), w)
    if not -w.ndim <= axis < w.ndim or axis % w.ndim - w.ndim in block_axes(w):
        raise ValueError(
            f"vmap can map any axis of {w} but the block axis; got axis {axis}. Change `in_axes`, "
            "or map w.dequantize()."
        )
    return weights.scannable(weights.along(w, axis % w.ndim, map_leaf))


def from_element(stack_leaf: Callable[..., Any], size: int, w: Any, axis: int | None) -> Any:
    """The stack of the results `w`, with the new axis at `axis`."""
    if axis in (None, 0) or not _has_bytes(w):
        return jax.tree.map(lambda leaf: stack_leaf(size, leaf, axis), w)
    stacked = jax.tree.map(lambda leaf: stack_leaf(size, leaf, 0), w)
    if not -stacked.ndim <= axis < stacked.ndim:
        raise ValueError(f"vmap: `out_axes` {axis} is out of range for the result {stacked}.")
    return weights.moved_from_front(stacked, axis)


def dense_type(w: Any) -> ShapedArray:
    """The type from which `vmap` reads how its arguments are sharded along explicit mesh axes."""
    if not _has_bytes(w):
        return ShapedArray((), jnp.float4_e2m1fn)
    return ShapedArray(w.shape, jnp.float4_e2m1fn, sharding=dense_sharding(w))


def _has_bytes(w: Any) -> bool:
    """False for the placeholders that libraries make by filtering or differentiating a model."""
    return getattr(getattr(weights.base_of(w), "data", None), "dtype", None) == jnp.uint8
