"""`concatenate`, `stack` and `pad`, which make larger arrays without requantising."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fp4._arrays.adapted import Adapted
from jax_fp4._arrays.array import (
    FP4Array,
    assemble,
    block_axes,
    outer_axes,
    stored_shape,
    with_layout,
)
from jax_fp4._arrays.formats import pack
from jax_fp4._arrays.parts import extend
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import ceil_div

# Padding is scaled by 1, since an extreme scale could send a product down a slower path.
_UNIT_SCALE = {"mxfp4": 0x7F, "nvfp4": 0x38}
_ADAPT_LATER = "Do this before jax_fp4.lora.add."


def concatenate(arrays: Sequence[FP4Array], axis: int = 0) -> FP4Array:
    """Joins arrays along an axis that is not blocked. No value changes.

    Joining rows gives a global scale per row, so each part keeps its own. The result has the
    arrays' layout, or the plain one if they differ.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> q, k = (jax_fp4.quantize(jnp.full((32, 4), v), "nvfp4", axis=0) for v in (1.0, 9.0))
        >>> jax_fp4.concatenate([q, k], axis=1)
        FP4Array(nvfp4[32, 8], axis=-2)
    """
    arrays = _alike("concatenate", arrays)
    axis = _checked_axis(arrays, axis)
    first = arrays[0]
    stored_axis = outer_axes(first).index(first.ndim + axis)
    plain = [with_layout(w, "plain") for w in arrays]
    shape = list(first.shape)
    shape[axis] = sum(w.shape[axis] for w in arrays)
    joined = assemble(
        jnp.concatenate([w.data for w in plain], stored_axis),
        jnp.concatenate([w.scales for w in plain], stored_axis),
        _joined_global_scale(plain, stored_axis),
        first.format,
        tuple(shape),
        first.axis,
    )
    same_layout = all(w.layout == first.layout for w in arrays)
    return with_layout(joined, first.layout) if same_layout else joined


def stack(arrays: Sequence[FP4Array], axis: int = 0) -> FP4Array:
    """Joins arrays of one shape along a new axis, as layers are for `scan`. No value changes.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> jax_fp4.stack([jax_fp4.quantize(jnp.ones((32, 4)), "nvfp4", axis=0)] * 3)
        FP4Array(nvfp4[3, 32, 4], axis=-2)
    """
    arrays = _alike("stack", arrays)
    rank = arrays[0].ndim + 1
    if not -rank <= axis < rank:
        raise ValueError(f"stack: `axis` {axis} is out of range for a result with {rank} axes.")
    if len({w.shape for w in arrays}) > 1:
        raise ValueError(f"stack: `arrays` must share a shape; got {arrays}.")
    return concatenate([w[(*[slice(None)] * (axis % rank), None)] for w in arrays], axis)


def pad(w: FP4Array, pad_width: Any) -> FP4Array:
    """Surrounds `w` with zeros, as `jax.numpy.pad` does. No value changes.

    A block axis takes any number of zeros at its end, and whole blocks at its start.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((2880, 8)), "mxfp4", axis=0)
        >>> jax_fp4.pad(w, ((0, 192), (0, 0)))  # Now 8 shards of K hold whole blocks.
        FP4Array(mxfp4[3072, 8], axis=-2)
    """
    widths = _checked_widths(w, pad_width)
    shape = tuple(size + sum(pair) for size, pair in zip(w.shape, widths, strict=True))
    block, k = FORMATS[w.format].block_size, stored_shape(w)[-1]
    first, *inner = (widths[axis] for axis in block_axes(w))
    before, after = (n * math.prod(w._inner) for n in first)
    if before % block or any(map(any, inner)):
        raise ValueError(
            f"pad: `pad_width` {pad_width!r} would cut the blocks of {w}. Pad only its first block "
            f"axis: at the end, or by a multiple of {block} at the start."
        )
    plain = with_layout(w, "plain")
    data, scale, outer = plain.data, w.global_scale, [widths[i] for i in outer_axes(w)]
    if k % block:  # The rest of the last block becomes visible.
        kept = pack(jnp.where(jnp.arange(2 * data.shape[-1]) < k, 15, 0).astype(jnp.uint8))
        data &= jax.lax.broadcast_to_rank(kept, data.ndim)
    start, end = before // block, ceil_div(k + after, block) - ceil_div(k, block)
    data = jnp.pad(data, [*outer, (start * block // 2, end * block // 2)])
    scales = jnp.pad(plain.scales, [*outer, (start, end)], constant_values=_UNIT_SCALE[w.format])
    if scale is not None and scale.ndim:
        scale = jnp.pad(scale, outer[: scale.ndim], constant_values=1)
    return with_layout(assemble(data, scales, scale, w.format, shape, w.axis), w.layout)


def _checked_widths(w: FP4Array, pad_width: Any) -> list[list[int]]:
    if not isinstance(w, FP4Array):
        fix = _ADAPT_LATER if isinstance(w, Adapted) else "Use jnp.pad."
        raise TypeError(f"pad: `w` must be an FP4Array; got {type(w).__name__}. {fix}")
    try:
        widths = np.broadcast_to(pad_width, (w.ndim, 2))
        if np.issubdtype(widths.dtype, np.integer) and (widths >= 0).all():
            return widths.tolist()
    except ValueError:
        pass
    raise ValueError(
        f"pad: `pad_width` must be a pair (before, after) of integers that are not negative, or "
        f"one for each axis of {w}; got {pad_width!r}."
    )


def _joined_global_scale(arrays: list[FP4Array], stored_axis: int) -> jax.Array | None:
    if all(w.global_scale is None for w in arrays):
        return None
    scales = [jnp.float32(1) if w.global_scale is None else w.global_scale for w in arrays]
    rank = max(stored_axis + 1, *(scale.ndim for scale in scales))
    extended = [extend(s, stored_shape(w)[:rank]) for s, w in zip(scales, arrays, strict=True)]
    return jnp.concatenate(extended, stored_axis)


def _alike(caller: str, arrays: Sequence[FP4Array]) -> list[FP4Array]:
    if isinstance(arrays, FP4Array):
        raise TypeError(
            f"{caller}: `arrays` must be a sequence; got {arrays}. Pass a list, as in [q, k, v]."
        )
    arrays = list(arrays)
    if not arrays or not all(isinstance(w, FP4Array) for w in arrays):
        kinds = [type(w).__name__ for w in arrays]
        is_adapted = any(isinstance(w, Adapted) for w in arrays)
        raise TypeError(
            f"{caller}: `arrays` must be one or more FP4Arrays; got {kinds}. "
            + (_ADAPT_LATER if is_adapted else "Quantize the dense ones first.")
        )
    first = arrays[0]
    if any((w.format, w.axis, w.ndim) != (first.format, first.axis, first.ndim) for w in arrays):
        raise ValueError(
            f"{caller}: `arrays` must share a format, a block axis and a rank; got {arrays}. "
            "Quantize them alike."
        )
    return arrays


def _checked_axis(arrays: list[FP4Array], axis: int) -> int:
    """`axis` counted from the end."""
    first = arrays[0]
    if not -first.ndim <= axis < first.ndim:
        raise ValueError(f"concatenate: `axis` {axis} is out of range for {first}.")
    axis = axis % first.ndim - first.ndim
    if axis in block_axes(first):
        raise ValueError(
            f"concatenate: `axis` {axis} is the block axis of {first}. Join the dense arrays "
            "along it, then quantize."
        )
    if len({w.shape[:axis] + w.shape[first.ndim + axis + 1 :] for w in arrays}) > 1:
        raise ValueError(f"concatenate: shapes may differ only along axis {axis}; got {arrays}.")
    return axis
