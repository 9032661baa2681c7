"""Indexing of the axes of an `FP4Array` that are not blocked."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fp4._arrays.array import FP4Array, assemble, block_axes, stored_shape, with_layout
from jax_fp4._arrays.parts import extend


def take(w: FP4Array, key: Any) -> FP4Array:
    """`w[key]`. Indexing the rows of a tiled array gives a plain one."""
    shape, axes, outer = w.shape, block_axes(w), stored_shape(w)[:-1]
    entries = _one_entry_per_axis(key, w)
    places = [i for i, entry in enumerate(entries) if entry is not None]
    first, last = places[axes[0]], places[axes[-1]]
    if not all(map(_is_whole, entries[first : last + 1])):
        raise IndexError(
            f"The block axis of {w} can only be indexed with `:`; got {key!r}. Index the other "
            "axes, or w.dequantize()."
        )
    before, after = entries[:first], entries[last + 1 :]

    # A new axis stands in for the block axes, so that index arrays on both sides of them stay
    # apart. NumPy's rules then put it after all axes from `before`, and after moved index axes.
    leaf_key = (*before, None, *after)
    result = jax.eval_shape(lambda: jnp.zeros(outer, bool)[leaf_key]).shape
    following = _axes_after(before, after)
    position = len(result) - 1 - following
    new_shape = (*result[:position], *(shape[i] for i in axes), *result[position + 1 :])
    new_axes = tuple(range(-following - len(axes), -following))

    stored_key = [*before, *after]
    keeps_tiles = w.layout != "plain" and _is_whole(stored_key[-1]) and not _moves(before, after)
    if not keeps_tiles:
        w = with_layout(w, "plain")
    data, scales = (leaf[leaf_key].squeeze(position) for leaf in (w.data, w.scales))

    scale = w.global_scale
    if scale is not None and scale.ndim:
        split = [i for i, entry in enumerate(stored_key) if entry is not None][scale.ndim - 1] + 1
        rest = stored_key[split:]
        if _moves(before, after) or any(np.ndim(entry) for entry in rest if _picks(entry)):
            scale = extend(scale, outer)[leaf_key].squeeze(position)
        else:
            scale = scale[tuple(stored_key[:split])]
    batch_rank = len(result) - 1 - max(following, 1)
    if scale is not None and scale.ndim < batch_rank:  # So that `scan` can slice new batch axes.
        scale = extend(scale, new_shape[:batch_rank])
    return assemble(data, scales, scale, w.format, new_shape, new_axes, w.layout)


def _one_entry_per_axis(key: Any, w: FP4Array) -> list[Any]:
    """`key` without an ellipsis, and with a slice for each axis that it leaves out."""
    given = key if isinstance(key, tuple) else (key,)
    entries = [np.asarray(entry) if isinstance(entry, list) else entry for entry in given]
    if any(_picks(entry) and jnp.result_type(entry) == jnp.bool_ for entry in entries):
        raise IndexError("An FP4Array takes no boolean index. Use jnp.flatnonzero(mask).")
    dots = [i for i, entry in enumerate(entries) if entry is ...]
    missing = w.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0 or len(dots) > 1:
        raise IndexError(f"Too many indices for {w}: {key!r}.")
    start = dots[0] if dots else len(entries)
    return [*entries[:start], *[slice(None)] * missing, *entries[start + 1 :]]


def _is_whole(entry: Any) -> bool:
    return isinstance(entry, slice) and entry == slice(None)


def _picks(entry: Any) -> bool:
    """Whether `entry` is an integer or an array of them."""
    return not (entry is None or entry is ... or isinstance(entry, slice))


def _moves(before: list[Any], after: list[Any]) -> bool:
    """Whether the axes of index arrays move to the front, as they do when the indices are apart."""
    entries: list[Any] = [*before, None, *after]
    picks = [i for i, entry in enumerate(entries) if _picks(entry)]
    return any(np.ndim(entries[i]) for i in picks) and picks[-1] - picks[0] >= len(picks)


def _axes_after(before: list[Any], after: list[Any]) -> int:
    """How many axes of the result follow the block axes."""
    ranks = [np.ndim(entry) for entry in after if _picks(entry)]
    return len(after) - len(ranks) + (0 if _moves(before, after) else max(ranks, default=0))
