"""The methods that `FP4Array` and the weights built on it have in common."""

import math
import numbers
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_fp4._arrays.pytrees import Pytree, unlabelled

# The functions behind the methods are built on the containers, which therefore cannot import them.
# `jax_fp4._methods` fills this in when the package is imported.
operations = types.SimpleNamespace()

_NOT_DENSE = (
    "an FP4Array is not a dense array. Multiply with `x @ w`, jax_fp4.matmul or jax_fp4.einsum, "
    "get its values with `w.dequantize()`, or call the whole model through jax_fp4.intercept"
)


def frozen_weight_error() -> TypeError:
    """The error for a derivative or an optimiser's update of an FP4 weight's own leaves."""
    return TypeError(
        "An FP4 weight is frozen and has no gradient, and an optimiser's weight decay would "
        "corrupt it. Split the model with `trainable, frozen = jax_fp4.partition(model)`, "
        "differentiate and update `trainable` alone, and call jax_fp4.combine inside the loss. To "
        "keep jax.tree.map away from the leaves, pass "
        "is_leaf=lambda x: isinstance(x, jax_fp4.FP4Array)."
    )


@jax.custom_jvp
def frozen(x: jax.Array) -> jax.Array:
    """`x`, which refuses to be differentiated."""
    return x


def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    if not isinstance(tangents[0], jax.custom_derivatives.SymbolicZero):
        raise frozen_weight_error()
    return primals[0], tangents[0]


frozen.defjvp(_refuse_derivative, symbolic_zeros=True)


def refuse_derivatives(floats: Any) -> None:
    """Raises if these leaves, which a filter has parted from their bytes, are being differentiated.

    Equinox does that to every weight. If the loss does not use one, no product can refuse it, and
    the optimiser's weight decay would shrink it.
    """
    for x in jax.tree.leaves(floats):
        if isinstance(x, jax.core.Tracer):
            frozen(x)


class WeightMethods(Pytree):
    """A pytree that stands for a dense array of `shape`, which products sum along `axis`."""

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[int, ...]: ...

        @property
        def axis(self) -> int | tuple[int, ...]: ...

    @property
    def ndim(self) -> int:
        """The number of axes of the dense array."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements of the dense array."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the leaves take, padding included."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def T(self) -> Self:
        """The transpose of a matrix. It copies no packed data."""
        if self.ndim > 2:
            raise ValueError(
                f"FP4Array.T needs at most two axes; got shape {self.shape}. "
                "Use .mT to swap the last two."
            )
        return self if self.ndim == 1 else self.mT

    @property
    def mT(self) -> Self:
        """The array with its last two axes swapped. It copies no packed data."""
        if self.axis not in (-1, -2) or self.ndim < 2:
            raise ValueError(
                f"FP4Array.mT needs two axes or more, with blocks along one of the last two; got "
                f"{self}. jax_fp4.einsum takes the axes in any order."
            )
        return self._swapped()

    def _swapped(self) -> Self:
        """`mT`, once it is known to be possible."""
        raise NotImplementedError

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The values, as a dense array of `shape` in float32 (the default), bfloat16 or float16.

        Example:
            >>> import jax.numpy as jnp, jax_fp4
            >>> jax_fp4.quantize(jnp.array([6.0, 2.7, -0.4]), "mxfp4").dequantize().tolist()
            [6.0, 3.0, -0.5]
        """
        return operations.dequantize(self, dtype)

    def transpose(self, *axes: Any) -> Self:
        """As `jax.Array.transpose`. Axes that are blocked as one must keep their order.

        Nothing is copied unless the axes that are not blocked change their order.
        """
        if len(axes) == 1 and not isinstance(axes[0], numbers.Integral):
            axes = () if axes[0] is None else tuple(axes[0])
        return operations.transpose(self, axes or range(self.ndim)[::-1])

    def reshape(self, *shape: Any, out_sharding: Any = None) -> Self:
        """As `jax.Array.reshape`. It raises if a block would be cut.

        Example:
            >>> import jax.numpy as jnp, jax_fp4
            >>> jax_fp4.quantize(jnp.ones((64, 24)), "nvfp4", axis=0).reshape(4, 16, 3, -1)
            FP4Array(nvfp4[4, 16, 3, 8], axis=(-4, -3))
        """
        return operations.reshape(self, shape[0] if len(shape) == 1 else shape, out_sharding)

    @property
    def at(self) -> Any:
        """`w.at[key].get(...)` is `w[key]` with JAX's options, such as `out_sharding`."""
        return operations.indexer(self)

    def block_until_ready(self) -> Self:
        """Waits until the leaves have been computed."""
        jax.block_until_ready(jax.tree.leaves(self))
        return self

    def __matmul__(self, other: "ArrayLike | WeightMethods") -> jax.Array:
        return operations.plain_matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        return operations.plain_matmul(other, self)

    def __getitem__(self, key: Any) -> Self:
        """Indexes the axes that are not blocked, as `jax.numpy` does."""
        return operations.take(self, key)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        # Without this, iteration would never end, as JAX clamps an index that is out of range.
        return (self[i] for i in range(len(self)))

    __array_ufunc__ = None  # Makes NumPy's `@` defer to __rmatmul__.

    def _not_dense(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self}: {_NOT_DENSE}.")

    __array__ = __bool__ = __float__ = __neg__ = __abs__ = __pow__ = _not_dense
    __add__ = __sub__ = __mul__ = __truediv__ = _not_dense
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _not_dense

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            # A pytree key is an attribute's name. JAX probes for other names in every `x @ w`.
            if ":" in name and (child := unlabelled(name)) != name:
                return getattr(self, child)
            if name[0] == "_":
                raise AttributeError(name)
            advice = f": {_NOT_DENSE}." if hasattr(jax.Array, name) else ""
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{advice}")


def block_axes(w: WeightMethods) -> tuple[int, ...]:
    """`w.axis` as a tuple."""
    return w.axis if isinstance(w.axis, tuple) else (w.axis,)


def outer_axes(w: WeightMethods) -> tuple[int, ...]:
    """The axes that are not blocked, counted from 0. The leaves store them first, in this order."""
    rank = w.ndim
    return tuple(i for i in range(rank) if i - rank not in block_axes(w))


def row_rank(w: WeightMethods) -> int:
    """How many of the outer axes hold the rows of one matrix. Those before them are batch axes."""
    blocked = block_axes(w)
    return min(max(-1 - blocked[-1], 1), w.ndim - len(blocked))


def as_axis(axes: tuple[int, ...]) -> int | tuple[int, ...]:
    """Undoes `block_axes`."""
    return axes if len(axes) > 1 else axes[0]
