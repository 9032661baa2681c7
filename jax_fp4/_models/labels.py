"""Puts what a weight's leaves cannot tell into the tree's keys, where Orbax checks it."""

from typing import Any

import jax

from jax_fp4._arrays.adapted import Adapted
from jax_fp4._arrays.array import FP4Array, block_axes

_PREFIX = "jax_fp4,"


def with_labels(params: Any) -> Any:
    """`params` with each FP4 or adapted weight in a dict, under a key that describes it.

    Orbax stores only leaves, and takes the block axis and LoRA's scale from the target on trust.
    Save this tree, and restore with the same of the target: a mismatch is then an error.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> jax_fp4.with_labels([jax_fp4.quantize(jnp.ones((32, 32)), "mxfp4")])
        [{'jax_fp4,mxfp4,plain,32x32,axis=-1': FP4Array(mxfp4[32, 32], axis=-1)}]
    """
    return jax.tree.map(
        lambda x: {_label(x): x} if _is_packed(x) else x,
        params,
        is_leaf=lambda x: _is_packed(x) or _is_labelled(x),
    )


def without_labels(params: Any) -> Any:
    """Undoes `with_labels`."""
    return jax.tree.map(
        lambda x: next(iter(x.values())) if _is_labelled(x) else x,
        params,
        is_leaf=lambda x: _is_packed(x) or _is_labelled(x),
    )


def _label(w: FP4Array | Adapted) -> str:
    if isinstance(w, Adapted):  # Orbax joins keys with dots.
        return f"{_label(w.base)},lora_scale={w.scale:.6g}".replace(".", "_")
    shape, axes = "x".join(map(str, w.shape)), "".join(map(str, block_axes(w)))
    return f"{_PREFIX}{w.format},{w.layout},{shape},axis={axes}"


def _is_packed(x: Any) -> bool:
    return isinstance(x, FP4Array | Adapted)


def _is_labelled(x: Any) -> bool:
    return isinstance(x, dict) and len(x) == 1 and str(next(iter(x))).startswith(_PREFIX)
