"""`concatenate`, `stack` and `pad`, which make larger arrays without requantising."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fp4._arrays import compiled, weights
from jax_fp4._arrays.adapted import Adapted
from jax_fp4._arrays.array import FP4Array, assemble, stored_shape, with_layout
from jax_fp4._arrays.formats import pack
from jax_fp4._arrays.methods import block_axes, outer_axes, row_rank
from jax_fp4._arrays.parts import extend
from jax_fp4._arrays.transformed import Transformed
from jax_fp4._arrays.weights import FROZEN, base_of
from jax_fp4._arrays.wrapper import Wrapper
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import ceil_div

_Widths = tuple[tuple[int, ...], ...]

_ADAPT_LATER = "Do this before jax_fp4.lora.add."
_JOINED_AT_ONCE = 32  # XLA's compile time grows faster than the number of operands.


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Joins arrays along an axis that is not blocked. No value changes.

    For example, `[K, N1]` and `[K, N2]` give `[K, N1 + N2]` with `axis=-1`. The arrays must have
    one format, and each keeps its own global scale. The result has their layout, or the plain one
    if they differ. `Transformed` weights can be joined along N only if they share a transform.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> q, k = (jax_fp4.quantize(jnp.full((32, 4), v), "nvfp4", axis=0) for v in (1.0, 9.0))
        >>> jax_fp4.concatenate([q, k], axis=1)
        FP4Array(nvfp4[32, 8], axis=-2)
    """
    return _join(_concatenate, _listed("concatenate", arrays), axis)


def _join(function: Callable[..., Any], arrays: list[Any], axis: int) -> Any:
    # Wrappers are joined step by step, because their parts may have to be compared by value.
    if len(arrays) <= _JOINED_AT_ONCE and all(isinstance(w, FP4Array) for w in arrays):
        return compiled.call(function, axis, *arrays)
    return function(axis, *arrays)


def _concatenate(axis: int, *given: Any) -> Any:
    arrays = _alike("concatenate", given)
    return _concatenated(arrays, _checked_axis(arrays, axis))


def _concatenated(arrays: list[Any], axis: int) -> Any:
    first = arrays[0]
    stored_axis = outer_axes(first).index(first.ndim + axis)
    if any(isinstance(w, Wrapper) for w in arrays):
        counts_matrices = stored_axis < len(outer_axes(first)) - row_rank(first)
        arrays = _same_wrappers("concatenate", arrays, (stored_axis + 1) * counts_matrices)
        parts = {}
        for name, own in arrays[0].part_axes().items():
            each = [getattr(w, name) for w in arrays]
            if first.ndim + axis in own:
                parts[name] = jnp.concatenate(each, own.index(first.ndim + axis))
            elif not all(_known_equal(x, each[0]) for x in each[1:]):
                raise ValueError(
                    f"concatenate: rows can be joined only if the weights share their `{name}`; "
                    f"got {arrays}. Join them outside jit, or multiply by each in turn."
                )
        return arrays[0].with_parts(_concatenated([w.base for w in arrays], axis), **parts)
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


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Joins arrays of one shape along a new axis, as layers are for `scan`. No value changes.

    For example, `L` weights `[K, N]` give `[L, K, N]`.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> jax_fp4.stack([jax_fp4.quantize(jnp.ones((32, 4)), "nvfp4", axis=0)] * 3)
        FP4Array(nvfp4[3, 32, 4], axis=-2)
    """
    return _join(_stack, _listed("stack", arrays), axis)


def _stack(axis: int, *given: Any) -> Any:
    arrays = _alike("stack", given)
    rank = arrays[0].ndim + 1
    if not -rank <= axis < rank:
        raise ValueError(f"stack: `axis` {axis} is out of range for a result with {rank} axes.")
    if len({w.shape for w in arrays}) > 1:
        raise ValueError(f"stack: `arrays` must share a shape; got {arrays}.")
    return weights.moved_from_front(_stacked(arrays), axis)


def _stacked(arrays: list[Any]) -> Any:
    """The stack along a new first axis."""
    if any(isinstance(w, Wrapper) for w in arrays):
        arrays = _same_wrappers("stack", arrays, 0)
        parts = {n: stack_dense([getattr(w, n) for w in arrays]) for n in arrays[0].parts()}
        return arrays[0].with_parts(_stacked([w.base for w in arrays]), **parts)
    if len({w.layout for w in arrays}) > 1:
        arrays = [with_layout(w, "plain") for w in arrays]
    ranks = {None if w.global_scale is None else w.global_scale.ndim for w in arrays}
    scales = [w.global_scale for w in arrays]
    if len(ranks) > 1:
        scales = _global_scales(arrays, 0)
    return dataclasses.replace(
        arrays[0],
        data=stack_dense([w.data for w in arrays]),
        scales=stack_dense([w.scales for w in arrays]),
        global_scale=None if scales[0] is None else stack_dense(scales),
    )


def stack_dense(arrays: Sequence[Any]) -> jax.Array:
    """`jnp.stack`, in a time that stays linear for thousands of arrays."""
    starts = range(0, len(arrays), _JOINED_AT_ONCE)
    return jnp.concatenate([_stack_few(arrays[i : i + _JOINED_AT_ONCE]) for i in starts])


_stack_few = jax.jit(jnp.stack, inline=True)


def pad(w: Any, pad_width: Any) -> Any:
    """Surrounds `w` with zeros, as `jax.numpy.pad` does. No value changes.

    A block axis takes any number of zeros at its end, and whole blocks at its start. For example,
    `((0, 0), (0, 3))` makes `[K, N]` into `[K, N + 3]`.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((2880, 8)), "mxfp4", axis=0)
        >>> jax_fp4.pad(w, ((0, 192), (0, 0)))  # Now 8 shards of K hold whole blocks.
        FP4Array(mxfp4[3072, 8], axis=-2)
    """
    widths = _checked_widths(w, pad_width)
    return compiled.call(_pad, w, tuple(map(tuple, widths)))


def _pad(w: Any, widths: _Widths) -> Any:
    size = weights.rotation_size(w)
    if any(n * math.prod(base_of(w)._inner) % size for n in widths[block_axes(w)[0]]):
        raise ValueError(
            f"pad: `pad_width` {widths} would cut a rotation of {w}. Pad K by multiples of {size}."
        )
    return _padded(w, widths)


def _padded(w: Any, widths: _Widths) -> Any:
    if isinstance(w, Wrapper):
        parts = {
            name: jnp.pad(getattr(w, name), [(0, 0) if i is None else widths[i] for i in own])
            for name, own in w.part_axes().items()
        }
        # The constructor computes `offset_product` for the new K.
        return dataclasses.replace(w.with_parts(_padded(w.base, widths), **parts))  # type: ignore[type-var]
    shape = tuple(size + sum(pair) for size, pair in zip(w.shape, widths, strict=True))
    block, k = FORMATS[w.format].block_size, stored_shape(w)[-1]
    first, *inner = (widths[axis] for axis in block_axes(w))
    before, after = (n * math.prod(w._inner) for n in first)
    if before % block or any(map(any, inner)):
        raise ValueError(
            f"pad: `pad_width` {widths} would cut the blocks of {w}. Pad only its first block "
            f"axis: at the end, or by a multiple of {block} at the start."
        )
    plain = with_layout(w, "plain")
    data, scale, outer = plain.data, w.global_scale, [widths[i] for i in outer_axes(w)]
    if k % block:  # The last block's padding becomes part of the array, so it is cleared.
        kept = pack(jnp.where(jnp.arange(2 * data.shape[-1]) < k, 15, 0).astype(jnp.uint8))
        data &= jax.lax.broadcast_to_rank(kept, data.ndim)
    start, end = before // block, ceil_div(k + after, block) - ceil_div(k, block)
    data = jnp.pad(data, [*outer, (start * block // 2, end * block // 2)])
    # New blocks get a scale of 1, since an extreme scale could send a product down a slower path.
    one = np.ones((), jnp.dtype(FORMATS[w.format].scale_dtype)).view(np.uint8)
    scales = jnp.pad(plain.scales, [*outer, (start, end)], constant_values=one)
    if scale is not None and scale.ndim:
        scale = jnp.pad(scale, outer[: scale.ndim], constant_values=1)
    return with_layout(assemble(data, scales, scale, w.format, shape, w.axis), w.layout)


def _checked_widths(w: Any, pad_width: Any) -> list[list[int]]:
    if not isinstance(w, FROZEN):
        fix = _ADAPT_LATER if isinstance(w, Adapted) else "Use jnp.pad."
        raise TypeError(f"pad: `w` must be an FP4Array; got {type(w).__name__}. {fix}")
    try:
        widths = np.asarray(pad_width)
        if widths.shape != (w.ndim, 2):
            widths = np.broadcast_to(widths, (w.ndim, 2))
        if widths.dtype.kind in "iu" and min(widths.flat) >= 0:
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
    return jnp.concatenate(_global_scales(arrays, stored_axis + 1), stored_axis)


def _global_scales(arrays: list[FP4Array], least_rank: int) -> list[Any]:
    """The arrays' global scales, all with the same number of axes."""
    scales = [jnp.float32(1) if w.global_scale is None else w.global_scale for w in arrays]
    rank = max(least_rank, *(scale.ndim for scale in scales))
    return [extend(s, stored_shape(w)[:rank]) for s, w in zip(scales, arrays, strict=True)]


def _same_wrappers(caller: str, arrays: list[Any], least_batch_rank: int) -> list[Any]:
    """The weights with the same parts and batch rank. A missing transform becomes the identity."""
    if any(isinstance(w, Transformed) for w in arrays):
        arrays = _same_transforms(arrays)
    if (
        len({(type(w), isinstance(w, Adapted) and (w.scale, w.lora_a.shape[-1])) for w in arrays})
        > 1
    ):
        raise ValueError(
            f"{caller}: all or none of `arrays` must have a low-rank correction, of one rank and "
            f"scale; got {arrays}. Keep these weights apart."
        )
    rank = max(least_batch_rank, *(w.batch_rank for w in arrays))
    return [w if w.batch_rank == rank else weights.with_batch_rank(w, rank) for w in arrays]


def _same_transforms(arrays: list[Any]) -> list[Transformed]:
    transformed = [w for w in arrays if isinstance(w, Transformed)]
    names = {name for w in transformed for name in w.parts()}
    size = math.lcm(*map(weights.rotation_size, transformed))

    def filled(w: Any) -> Transformed:
        base, parts = w, {}
        batch: tuple[int, ...] = ()
        if isinstance(w, Transformed):
            if set(w.parts()) == names and weights.rotation_size(w) == size and not w.is_cut:
                return w
            base, parts = w.base, w.given_parts()
            batch = tuple(w.shape[i] for i in outer_axes(w)[: w.batch_rank])
        for name, neutral in ("input_scale", 1.0), ("input_offset", 0.0):
            if name in names and name not in parts:
                extents = (w.shape[i] for i in block_axes(w))
                parts[name] = jnp.full((*batch, *extents), neutral, jnp.float32)
        if "rotation" in names and (own := weights.rotation_size(w)) != size:
            copies = jnp.eye(size // own).reshape(*[1] * len(batch), size // own, size // own)
            parts["rotation"] = jnp.kron(copies, parts.get("rotation", jnp.ones((*batch, 1, 1))))
        return Transformed(base, **parts)

    return list(map(filled, arrays))


def _known_equal(x: Any, y: Any) -> bool:
    traced = isinstance(x, jax.core.Tracer) or isinstance(y, jax.core.Tracer)
    if x is y or traced:
        return x is y
    with jax.ensure_compile_time_eval():
        return bool(jnp.array_equal(x, y))


def _listed(caller: str, arrays: Sequence[Any]) -> list[Any]:
    if isinstance(arrays, FROZEN):
        raise TypeError(
            f"{caller}: `arrays` must be a sequence; got {arrays}. Pass a list, as in [q, k, v]."
        )
    return list(arrays)


def _alike(caller: str, given: Sequence[Any]) -> list[Any]:
    arrays = list(given)
    if not arrays or not all(isinstance(w, FROZEN) for w in arrays):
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
