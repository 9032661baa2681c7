"""`FP4Array`: packed codes and scales, with the shape that they stand for."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_fp4._arrays import compiled, parts, pytrees, tiles
from jax_fp4._arrays.formats import DENSE_DTYPES, check_format, unpack
from jax_fp4._arrays.methods import WeightMethods, as_axis, frozen_weight_error, refuse_derivatives
from jax_fp4._arrays.methods import block_axes as block_axes
from jax_fp4._arrays.methods import outer_axes as outer_axes
from jax_fp4._arrays.methods import row_rank as row_rank
from jax_fp4._arrays.pytrees import static
from jax_fp4_kernels.core.format import FORMATS

_UINT8, _FLOAT32 = jnp.dtype("uint8"), jnp.dtype("float32")
_FLOATS = frozenset(map(jnp.dtype, (*DENSE_DTYPES, "float64")))


@pytrees.register("jax_fp4.FP4Array")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FP4Array(WeightMethods):
    """An immutable pytree of 4-bit floats that share a scale in blocks along one axis.

    Make one with `jax_fp4.quantize`, `jax_fp4.load` or `FP4Array.from_parts`. The leaves store the
    block axis last, whatever its place in `shape`.

    `scan` slices every leaf, so it takes a stack of matrices. One NVFP4 matrix has a scalar global
    scale, on which `scan` raises an `IndexError`. To loop over its rows, scan `jnp.arange(len(w))`
    and use `w[i]`, or put the loop inside a function that `jax_fp4.intercept` wraps.

    Attributes:
        data: uint8 `[..., rows, K/2]`, low nibble first.
        scales: uint8 `[..., rows, K/block]`: E8M0 (MXFP4) or E4M3 (NVFP4) bit patterns.
        global_scale: None, or a float32 factor whose shape is a prefix of `[..., rows]`.
        format: "mxfp4" or "nvfp4".
        layout: "plain", or "blocked" or "aiter", whose leaves have axes of tiles.
        axis: the block axis counted from the end, or an increasing tuple of axes that are
            flattened into one block axis.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((64, 8)), "mxfp4", axis=0)
        >>> w, w.data.shape, w.nbytes
        (FP4Array(mxfp4[64, 8], axis=-2), (8, 32), 272)
    """

    data: jax.Array
    scales: jax.Array
    global_scale: jax.Array | None
    format: str = static()
    layout: str = static("plain")
    axis: int | tuple[int, ...] = static(-1)
    # The shape is read from the leaves, so that transformations may slice them. These fields hold
    # what the leaves cannot tell: the true size of a padded axis, and the sizes of all block axes
    # but the first.
    _rows: int | None = static(None)
    _k: int | None = static(None)
    _inner: tuple[int, ...] = static(())
    # Whether an NVFP4 array lacks its global scale. Orbax skips a stored leaf where the target
    # holds None, so the keys must tell. It is static, as Orbax replaces None by its own objects.
    _unscaled: bool = static(False)

    def __post_init__(self) -> None:
        # Other leaves, such as shardings, keep the old flag.
        if getattr(self.data, "dtype", None) == _UINT8:
            object.__setattr__(self, "_unscaled", self._lacks_global_scale())

    def _lacks_global_scale(self) -> bool:
        return self.global_scale is None and FORMATS[self.format].has_global_scale

    @classmethod
    def from_parts(
        cls,
        data: ArrayLike,
        scales: ArrayLike,
        format: str,
        *,
        global_scale: ArrayLike | None = None,
        layout: str = "plain",
    ) -> "FP4Array":
        """Wraps buffers that another tool made, as `[..., rows, K]` with `axis=-1`.

        Args:
            data: packed uint8 `[..., rows, K/2]`, or float4_e2m1fn `[..., rows, K]`.
            scales: uint8, or the format's float8 type. `[..., rows, K/block]` when plain.
            format: "mxfp4" or "nvfp4".
            global_scale: for NVFP4, a factor for the whole array, each matrix or each row.
            layout: "plain"; "blocked" for scales in NVIDIA's tiles (flat, a matrix per batch
                entry, or GPU MODE's 6-D view); "aiter" for shuffled data and scales.

        Example:
            >>> import jax.numpy as jnp, jax_fp4
            >>> data, scales = jnp.zeros((8, 32), jnp.uint8), jnp.full((8, 2), 127, jnp.uint8)
            >>> jax_fp4.FP4Array.from_parts(data, scales, "mxfp4")
            FP4Array(mxfp4[8, 64], axis=-1)
        """
        check_format("from_parts", format)
        if global_scale is not None:  # Its values can be checked only outside `jit`.
            parts.check_global_scale("from_parts", global_scale, format)
            global_scale = jnp.asarray(global_scale, jnp.float32)
        given = data, scales, global_scale, format, layout
        if getattr(data, "dtype", None) == _UINT8:  # Packed bytes rarely need any computation.
            return _from_parts(*given)
        return compiled.call(_from_parts, *given)

    def to_parts(self) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """The values, scales and global scale in JAX's own types. `from_parts` undoes it.

        Returns:
            float4_e2m1fn `[..., rows, K]`, with the block axis last wherever it is in `shape`; the
            format's float8 `[..., rows, K/block]`; and `global_scale`.

        Example:
            >>> import jax.numpy as jnp, jax_fp4
            >>> values, scales, _ = jax_fp4.quantize(jnp.ones((8, 64)), "mxfp4").to_parts()
            >>> values.dtype.name, values.shape, scales.dtype.name, scales.shape
            ('float4_e2m1fn', (8, 64), 'float8_e8m0fnu', (8, 2))
        """
        values, scales = compiled.call(_in_jax_types, self)
        return values, scales, self.global_scale

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense array."""
        *outer, k = stored_shape(self)
        rank = len(outer) + 1 + len(self._inner)
        extents = k // math.prod(self._inner), *self._inner
        for axis, extent in zip(block_axes(self), extents, strict=True):
            outer.insert(rank + axis, extent)
        return tuple(outer)

    def _swapped(self) -> Self:
        return dataclasses.replace(self, axis=-1 if self.axis == -2 else -2)

    def _key(self, child: str) -> str:
        if child != "data":
            return child
        sizes = {"rows": self._rows, "k": self._k, "inner": "x".join(map(str, self._inner))}
        extra = "".join(f",{name}={size}" for name, size in sizes.items() if size)
        extra += ",unscaled" * self._unscaled
        return f"data:{self.format},{self.layout},axis={''.join(map(str, block_axes(self)))}{extra}"

    @classmethod
    def _unflatten(cls, statics: Any, children: Any) -> Self:
        data, *_ = children = tuple(children)
        # An optimiser's update of the packed bytes is a float array, which it would add to them
        # and cast back. A scalar, such as a norm for a log, is harmless.
        if getattr(data, "dtype", None) in _FLOATS and data.ndim:
            raise frozen_weight_error()
        if data is None:
            refuse_derivatives(children)
        return super()._unflatten(statics, children)

    @classmethod
    def _exported(cls, statics: Any) -> Any:
        return statics[:-1]

    @classmethod
    def _from_exported(cls, statics: Any, children: Any) -> Self:
        w = cls._unflatten((*statics, False), children)
        return dataclasses.replace(w, _unscaled=w._lacks_global_scale())

    def __repr__(self) -> str:
        layout = "" if self.layout == "plain" else f", layout={self.layout!r}"
        try:
            shape, leaves = list(self.shape), ""
        except (AttributeError, TypeError, ValueError):  # A leaf may be a sharding or a label.
            shape, leaves = None, f", leaves={jax.tree.leaves(self)}"
        return f"FP4Array({self.format}{shape or ''}, axis={self.axis}{layout}{leaves})"


def _from_parts(data: Any, scales: Any, global_scale: Any, format: str, layout: str) -> FP4Array:
    data, scales, stored = parts.leaves_from_parts(data, scales, format, layout)
    if global_scale is not None:
        batch_rank = max(len(stored) - 2, 0)
        global_scale = parts.shaped_global_scale(
            "from_parts", global_scale, stored[:-1], batch_rank
        )
    return assemble(data, scales, global_scale, format, stored, layout=layout)


def _in_jax_types(w: FP4Array) -> tuple[jax.Array, jax.Array]:
    plain, format = with_layout(w, "plain"), FORMATS[w.format]
    codes = unpack(plain.data)[..., : stored_shape(w)[-1]].astype(jnp.uint4)
    # Our products ignore the sign bit of an E4M3 scale, and JAX's would not.
    scales = plain.scales & format.nan_scale
    return (
        lax.bitcast_convert_type(codes, jnp.float4_e2m1fn),
        lax.bitcast_convert_type(scales, jnp.dtype(format.scale_dtype)),
    )


def assemble(
    data: jax.Array,
    scales: jax.Array,
    global_scale: jax.Array | None,
    format: str,
    shape: tuple[int, ...],
    axis: int | tuple[int, ...] = -1,
    layout: str = "plain",
) -> FP4Array:
    """The array of logical `shape` that these leaves store. `axis` is counted from the end."""
    axes = (axis,) if isinstance(axis, int) else tuple(axis)
    extents = tuple(shape[i] for i in axes)
    outer = [size for i, size in enumerate(shape, -len(shape)) if i not in axes]
    row_multiple, k_multiple = tiles.granule(format, layout)
    k = math.prod(extents)
    return FP4Array(
        data,
        scales,
        global_scale,
        format,
        layout,
        as_axis(axes),
        outer[-1] if layout != "plain" and outer[-1] % row_multiple else None,
        k if k % k_multiple else None,
        extents[1:],
    )


def with_layout(w: FP4Array, layout: str) -> FP4Array:
    """The same values in another layout."""
    if w.layout == layout:
        return w
    *_, rows, k = stored_shape(w)
    data, scales = tiles.convert(w.data, w.scales, w.format, w.layout, layout, rows, k)
    return assemble(data, scales, w.global_scale, w.format, w.shape, w.axis, layout)


def stored_shape(w: FP4Array) -> tuple[int, ...]:
    """`[..., rows, K]`: the shape with the block axes merged and last. It checks the leaves."""
    _check_dtypes(w)
    global_shape = None if w.global_scale is None else w.global_scale.shape
    return _stored_shape(w.data.shape, w.scales.shape, global_shape, *w._flattened[1][:-1])


@functools.lru_cache(maxsize=4096)
def _stored_shape(
    data: tuple[int, ...],
    scales: tuple[int, ...],
    global_scale: tuple[int, ...] | None,
    format: str,
    layout: str,
    axis: int | tuple[int, ...],
    true_rows: int | None,
    true_k: int | None,
    inner: tuple[int, ...],
) -> tuple[int, ...]:
    """`stored_shape`, from the shapes of the leaves and the static fields."""
    data_rank = {"plain": 1, "blocked": 2, "aiter": 3}[layout]
    following = -(axis[0] if isinstance(axis, tuple) else axis) - 1 - len(inner)
    if len(data) < data_rank + max(following - (layout != "plain"), 0):
        raise ValueError(
            f"FP4Array: `data` of shape {data} has too few axes for axis={axis} and "
            f"layout={layout!r}. scan can slice only a batch axis, which comes before the block "
            "axis and the rows. Move another axis to the front with w.transpose(...), or call the "
            "function through jax_fp4.intercept, which can scan any axis that is not blocked."
        )
    batch = data[:-data_rank]
    if layout == "aiter":
        rows, k = 16 * data[-3], 32 * data[-2]
    else:
        rows, k = 1 if layout == "plain" else data[-2], 2 * data[-1]
    rows, k = true_rows or rows, true_k or k
    data_shape, scales_shape = tiles.leaf_shapes(format, layout, rows, k)
    if layout == "plain":
        outer, expected = batch, ((*batch, data_shape[-1]), (*batch, scales_shape[-1]))
    else:
        outer, expected = (*batch, rows), (batch + data_shape, batch + scales_shape)

    row_multiple, k_multiple = tiles.granule(format, layout)
    whole = (true_rows or rows % row_multiple == 0) and (true_k or k % k_multiple == 0)
    k_multiple = math.lcm(k_multiple, math.prod(inner))
    if (data, scales) != expected or not whole or k % math.prod(inner):
        padded = [f"{name} = {n}" for name, n in (("rows", true_rows), ("K", true_k)) if n]
        raise ValueError(
            f"FP4Array: `data` {data} and `scales` {scales} are not a whole "
            f"{format} array in the {layout!r} layout, with a scale for each "
            f"{FORMATS[format].block_size} elements. Slice or shard all leaves alike "
            f"(jax_fp4.shardings does), at multiples of {row_multiple} in rows and "
            f"{k_multiple} in K."
            + (f" A padded axis ({', '.join(padded)}) cannot be split." if padded else "")
        )
    if global_scale is not None and global_scale != outer[: len(global_scale)]:
        raise ValueError(
            f"FP4Array: the shape of `global_scale` must be a prefix of {outer}; got "
            f"{global_scale}. Slice or shard all leaves alike (jax_fp4.shardings does)."
        )
    return (*outer, k)


def _check_dtypes(w: FP4Array) -> None:
    expected: list[tuple[str, Any, Any]] = [("data", w.data, _UINT8), ("scales", w.scales, _UINT8)]
    if w.global_scale is not None:
        expected.append(("global_scale", w.global_scale, _FLOAT32))
    for name, leaf, dtype in expected:
        found = getattr(leaf, "dtype", None)
        if found is not None and found == dtype:
            continue
        if found == jax.dtypes.float0:
            raise frozen_weight_error()
        raise TypeError(
            f"FP4Array: `{name}` must be an array of {dtype}; got "
            f"{type(leaf).__name__ if found is None else found}. To keep jax.tree.map away from "
            "the leaves, pass is_leaf=lambda x: isinstance(x, jax_fp4.FP4Array)."
        )
