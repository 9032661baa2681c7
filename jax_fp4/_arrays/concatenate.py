"""`concatenate`: fuses quantised layers without requantising them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_fp4._arrays.array import FP4Array, assemble, block_axes, stored_shape, with_layout
from jax_fp4._arrays.parts import extend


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
    if isinstance(arrays, FP4Array):
        raise TypeError(
            f"concatenate: `arrays` must be a sequence; got {arrays}. Pass a list, as in [q, k, v]."
        )
    arrays = list(arrays)
    axis = _checked_axis(arrays, axis)
    first = arrays[0]
    blocked = block_axes(first)
    stored_axis = first.ndim + axis - len(blocked) * (axis > blocked[0])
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


def _joined_global_scale(arrays: list[FP4Array], stored_axis: int) -> jax.Array | None:
    if all(w.global_scale is None for w in arrays):
        return None
    scales = [jnp.float32(1) if w.global_scale is None else w.global_scale for w in arrays]
    rank = max(stored_axis + 1, *(scale.ndim for scale in scales))
    extended = [extend(s, stored_shape(w)[:rank]) for s, w in zip(scales, arrays, strict=True)]
    return jnp.concatenate(extended, stored_axis)


def _checked_axis(arrays: list[FP4Array], axis: int) -> int:
    """`axis` counted from the end."""
    if not arrays or not all(isinstance(w, FP4Array) for w in arrays):
        raise TypeError(
            "concatenate: `arrays` must be one or more FP4Arrays; got "
            f"{[type(w).__name__ for w in arrays]}. Quantize the dense ones first."
        )
    first = arrays[0]
    if any((w.format, w.axis, w.ndim) != (first.format, first.axis, first.ndim) for w in arrays):
        raise ValueError(
            f"concatenate: `arrays` must share a format, a block axis and a rank; got {arrays}. "
            "Quantize them alike."
        )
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
