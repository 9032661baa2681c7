"""`FP4Array`: packed codes and scales, with the shape that they stand for."""

import dataclasses
import functools
import json
import math
import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_fp4._arrays import parts, tiles
from jax_fp4_kernels.core.format import FORMATS

if TYPE_CHECKING:
    from jax_fp4._arrays.indexing import Indexer

_NOT_DENSE = (
    "an FP4Array is not a dense array. Multiply with `x @ w`, jax_fp4.matmul or jax_fp4.einsum, "
    "or get its values with `w.dequantize()`"
)
_EXPORT_VERSION = 1


def _static(default: Any = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FP4Array:
    """An immutable pytree of 4-bit floats that share a scale in blocks along one axis.

    Make one with `jax_fp4.quantize`, `jax_fp4.load` or `FP4Array.from_parts`. The leaves store the
    block axis last, whatever its place in `shape`.

    Attributes:
        data: uint8 `[..., rows, K/2]`, low nibble first.
        scales: uint8 `[..., rows, K/block]`: E8M0 (MXFP4) or E4M3 (NVFP4) bit patterns.
        global_scale: None, or a float32 factor whose shape is a prefix of `[..., rows]`.
        format: "mxfp4" or "nvfp4".
        layout: "plain", or "blocked" or "aiter", whose leaves have axes of tiles.
        axis: the block axis counted from the end, or a rising tuple of axes blocked as one.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((64, 8)), "mxfp4", axis=0)
        >>> w, w.data.shape, w.nbytes
        (FP4Array(mxfp4[64, 8], axis=-2), (8, 32), 272)
    """

    data: jax.Array
    scales: jax.Array
    global_scale: jax.Array | None
    format: str = _static()
    layout: str = _static("plain")
    axis: int | tuple[int, ...] = _static(-1)
    # The shape comes from the leaves, so that transformations may slice them. These hold only what
    # leaves cannot tell: the true extent of a padded axis, and of every block axis but the first.
    _rows: int | None = _static(None)
    _k: int | None = _static(None)
    _inner: tuple[int, ...] = _static(())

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
        """
        data, scales, stored = parts.leaves_from_parts(data, scales, format, layout)
        if global_scale is not None:
            global_scale = parts.given_global_scale(
                "from_parts", global_scale, format, stored[:-1], max(len(stored) - 2, 0)
            )
        return assemble(data, scales, global_scale, format, stored, layout=layout)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        *outer, k = stored_shape(self)
        rank, extents = (
            len(outer) + 1 + len(self._inner),
            (k // math.prod(self._inner), *self._inner),
        )
        for axis, extent in zip(block_axes(self), extents, strict=True):
            outer.insert(rank + axis, extent)
        return tuple(outer)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the leaves take, padding included."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def T(self) -> "FP4Array":
        """The transpose of a matrix. Copies nothing."""
        if self.ndim > 2:
            raise ValueError(
                f"FP4Array.T needs at most two axes; got shape {self.shape}. "
                "Use .mT to swap the last two."
            )
        return self if self.ndim == 1 else self.mT

    @property
    def mT(self) -> "FP4Array":
        """The array with its last two axes swapped. Copies nothing."""
        if self.ndim < 2 or self.axis not in (-1, -2):
            raise ValueError(
                f"FP4Array.mT needs two axes or more, with blocks along one of the last two; got "
                f"{self}. jax_fp4.einsum takes the axes in any order."
            )
        return dataclasses.replace(self, axis=-1 if self.axis == -2 else -2)

    # The operations below are built on this class, so their modules are imported on use.

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The values, as a dense array of bfloat16, float16 or float32."""
        from jax_fp4._ops.quantize.dequantize import dequantize

        return dequantize(self, dtype)

    def transpose(self, *axes: Any) -> "FP4Array":
        """As `jax.Array.transpose`. Axes that are blocked as one must keep their order.

        Nothing is copied unless the other axes change theirs.
        """
        from jax_fp4._arrays.axes import scannable, transpose

        if len(axes) == 1 and not isinstance(axes[0], numbers.Integral):
            axes = () if axes[0] is None else tuple(axes[0])
        return scannable(transpose(self, axes or range(self.ndim)[::-1]))

    def reshape(self, *shape: Any, out_sharding: Any = None) -> "FP4Array":
        """As `jax.Array.reshape`. Raises if a block would be cut.

        Example:
            >>> import jax.numpy as jnp, jax_fp4
            >>> jax_fp4.quantize(jnp.ones((64, 24)), "nvfp4", axis=0).reshape(4, 16, 3, -1)
            FP4Array(nvfp4[4, 16, 3, 8], axis=(-4, -3))
        """
        from jax_fp4._arrays.axes import reshape, scannable
        from jax_fp4._arrays.shardings import with_result_sharding

        def run(w: FP4Array) -> FP4Array:
            return scannable(reshape(w, shape[0] if len(shape) == 1 else shape))

        return (
            run(self) if out_sharding is None else with_result_sharding(run, (self,), out_sharding)
        )

    @property
    def at(self) -> "Indexer":
        """`w.at[key].get(...)` is `w[key]` with JAX's options, such as `out_sharding`."""
        from jax_fp4._arrays.indexing import Indexer

        return Indexer(self)

    def block_until_ready(self) -> "FP4Array":
        """Waits until the leaves have been computed."""
        jax.block_until_ready(jax.tree.leaves(self))
        return self

    def __matmul__(self, other: "ArrayLike | FP4Array") -> jax.Array:
        from jax_fp4._ops.matmul.dense import matmul

        return matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        from jax_fp4._ops.matmul.dense import matmul

        return matmul(other, self)

    def __getitem__(self, key: Any) -> "FP4Array":
        """Indexes the axes that are not blocked, as `jax.numpy` does."""
        from jax_fp4._arrays.indexing import take

        return take(self, key)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["FP4Array"]:
        # Without this, iteration would never end: JAX clamps an index that is out of range.
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        layout = "" if self.layout == "plain" else f", layout={self.layout!r}"
        try:
            shape, leaves = list(self.shape), ""
        except (AttributeError, TypeError, ValueError):  # A leaf may be a sharding or a label.
            shape, leaves = None, f", leaves={jax.tree.leaves(self)}"
        return f"FP4Array({self.format}{shape or ''}, axis={self.axis}{layout}{leaves})"

    __array_ufunc__ = None  # Makes NumPy's `@` defer to __rmatmul__.

    def _not_dense(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self}: {_NOT_DENSE}.")

    __array__ = __bool__ = __float__ = __neg__ = __abs__ = __pow__ = _not_dense
    __add__ = __sub__ = __mul__ = __truediv__ = _not_dense
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _not_dense

    def __getattr__(self, name: str) -> NoReturn:
        advice = f": {_NOT_DENSE}." if name[0] != "_" and hasattr(jax.Array, name) else ""
        raise AttributeError(f"FP4Array has no attribute {name!r}{advice}")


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
        axes if len(axes) > 1 else axes[0],
        outer[-1] if layout != "plain" and outer[-1] % row_multiple else None,
        k if k % k_multiple else None,
        extents[1:],
    )


def block_axes(w: FP4Array) -> tuple[int, ...]:
    """`w.axis` as a tuple."""
    return w.axis if isinstance(w.axis, tuple) else (w.axis,)


def outer_axes(w: FP4Array) -> tuple[int, ...]:
    """The axes that are not blocked, counted from 0. The leaves store them first, in this order."""
    rank = w.ndim
    return tuple(i for i in range(rank) if i - rank not in block_axes(w))


def row_rank(w: FP4Array) -> int:
    """How many stored axes hold the rows of one matrix. Those before them are batch axes."""
    return min(max(-1 - block_axes(w)[-1], 1), len(stored_shape(w)) - 1)


def with_layout(w: FP4Array, layout: str) -> FP4Array:
    """The same values in another layout."""
    if w.layout == layout:
        return w
    *_, rows, k = stored_shape(w)
    data, scales = tiles.convert(w.data, w.scales, w.format, w.layout, layout, rows, k)
    return assemble(data, scales, w.global_scale, w.format, w.shape, w.axis, layout)


def stored_shape(w: FP4Array) -> tuple[int, ...]:
    """`[..., rows, K]`: the shape with the block axes merged and last. Checks the leaves."""
    _check_dtypes(w)
    data_rank = {"plain": 1, "blocked": 2, "aiter": 3}[w.layout]
    following = -block_axes(w)[0] - len(block_axes(w))
    if w.data.ndim < data_rank + max(following - (w.layout != "plain"), 0):
        raise ValueError(
            f"FP4Array: `data` of shape {w.data.shape} has too few axes for axis={w.axis} and "
            f"layout={w.layout!r}. vmap and scan can slice only the batch axes, which come before "
            "the block axis and the rows. Move another to the front with w.transpose(...), or "
            "call the function through jax_fp4.intercept, where every axis is the dense one's."
        )
    batch = w.data.shape[:-data_rank]
    if w.layout == "aiter":
        rows, k = 16 * w.data.shape[-3], 32 * w.data.shape[-2]
    else:
        rows, k = 1 if w.layout == "plain" else w.data.shape[-2], 2 * w.data.shape[-1]
    rows, k = w._rows or rows, w._k or k
    data_shape, scales_shape = tiles.leaf_shapes(w.format, w.layout, rows, k)
    if w.layout == "plain":
        outer, expected = batch, ((*batch, data_shape[-1]), (*batch, scales_shape[-1]))
    else:
        outer, expected = (*batch, rows), (batch + data_shape, batch + scales_shape)

    row_multiple, k_multiple = tiles.granule(w.format, w.layout)
    whole = (w._rows or rows % row_multiple == 0) and (w._k or k % k_multiple == 0)
    k_multiple = math.lcm(k_multiple, math.prod(w._inner))
    if (w.data.shape, w.scales.shape) != expected or not whole or k % math.prod(w._inner):
        padded = [f"{name} = {size}" for name, size in (("rows", w._rows), ("K", w._k)) if size]
        raise ValueError(
            f"FP4Array: `data` {w.data.shape} and `scales` {w.scales.shape} are not a whole "
            f"{w.format} array in the {w.layout!r} layout, with a scale for each "
            f"{FORMATS[w.format].block_size} elements. Slice or shard all leaves alike "
            f"(jax_fp4.shardings does), at multiples of {row_multiple} in rows and "
            f"{k_multiple} in K."
            + (f" A padded axis ({', '.join(padded)}) cannot be split." if padded else "")
        )
    if w.global_scale is not None and w.global_scale.shape != outer[: w.global_scale.ndim]:
        raise ValueError(
            f"FP4Array: the shape of `global_scale` must be a prefix of {outer}; got "
            f"{w.global_scale.shape}. Slice or shard all leaves alike (jax_fp4.shardings does)."
        )
    return (*outer, k)


def _check_dtypes(w: FP4Array) -> None:
    expected = [("data", w.data, "uint8"), ("scales", w.scales, "uint8")]
    if w.global_scale is not None:
        expected.append(("global_scale", w.global_scale, "float32"))
    for name, leaf, dtype in expected:
        found = getattr(leaf, "dtype", type(leaf).__name__)
        if found == jax.dtypes.float0:
            raise TypeError(
                "An FP4Array has no gradient: its bytes are frozen. Train the other parameters "
                "(see jax_fp4.partition), or keep dense weights and pass `quantize_b` to matmul."
            )
        if not hasattr(leaf, "dtype") or found != dtype:
            raise TypeError(
                f"FP4Array: `{name}` must be an array of {dtype}; got {found}. To keep "
                "jax.tree.map away from the leaves, pass "
                "is_leaf=lambda x: isinstance(x, jax_fp4.FP4Array)."
            )


def _serialize(static: tuple[Any, ...]) -> bytes:
    return json.dumps([_EXPORT_VERSION, *static]).encode()


def _deserialize(serialized: bytes) -> tuple[Any, ...]:
    version, *static = json.loads(serialized)
    if version != _EXPORT_VERSION:
        raise ValueError(
            f"This exported function holds an FP4Array of version {version}, and this jax_fp4 "
            f"reads version {_EXPORT_VERSION}. Upgrade jax_fp4."
        )
    return tuple(tuple(field) if isinstance(field, list) else field for field in static)


jax.export.register_pytree_node_serialization(
    FP4Array,
    serialized_name="jax_fp4.FP4Array",
    serialize_auxdata=_serialize,
    deserialize_auxdata=_deserialize,
    from_children=lambda static, leaves: FP4Array(*leaves, *static),
)
