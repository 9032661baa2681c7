"""`Transformed`: an FP4 weight that centres, scales and rotates its input."""

import dataclasses
import functools
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fp4._arrays import pytrees
from jax_fp4._arrays.adapted import Adapted
from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.methods import block_axes, frozen, operations, outer_axes, refuse_derivatives
from jax_fp4._arrays.wrapper import Wrapper


@pytrees.register("jax_fp4.Transformed")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Transformed(Wrapper):
    """A frozen FP4 weight that scales and rotates its input before the product.

    `x @ w` is `((x * input_scale) @ blockdiag(rotation)) @ base`. The transform evens out the
    input's outliers, so that less is lost when activations are quantised too. `calibrate` and
    `load` return such weights where they apply, and everything that takes an `FP4Array` takes one.
    `dequantize()` gives the dense weight with the transform folded in.

    A product that quantises `x` also centres it, as `(x - input_offset) @ w + input_offset @ w`.
    The second term is computed once, without rounding, when the weight is made. The transform is
    computed in float32, and its result is rounded to the input's dtype.

    A plain `scan` slices every leaf, so it needs a transform for each matrix, as `jax_fp4.stack`
    gives. A stack that shares one transform can be scanned inside `jax_fp4.intercept`.

    Attributes:
        base: an `FP4Array`, such as `[..., K, N]` or `[..., N, K]`. It may also be a `lora.Adapted`
            one, whose update is then frozen and sees the transformed input, as in SVDQuant.
        input_scale: None, or float32 `[..., K]`.
        rotation: None, or float32 `[..., R, R]`, where R divides K. It multiplies each run of R
            channels.
        input_offset: None, or float32 `[..., K]`. For a stack of matrices, these three arrays may
            have the stack's leading axes.
        offset_product: `input_offset @ w`, as float32 `[..., N]`, or None. It is not an argument.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> base = jax_fp4.quantize(jnp.ones((32, 2)), "mxfp4", axis=0)
        >>> w = jax_fp4.Transformed(base, input_scale=jnp.full(32, 0.5))
        >>> (jnp.ones(32) @ w).tolist()
        [16.0, 16.0]
    """

    PATTERNS: ClassVar = {
        "input_scale": ("batch", "k"),
        "rotation": ("batch", None, None),
        "input_offset": ("batch", "k"),
        "offset_product": ("batch", "rows"),
    }

    base: Any
    input_scale: Any = None
    rotation: Any = None
    input_offset: Any = None
    offset_product: Any = dataclasses.field(default=None, init=False)
    # Orbax skips a stored leaf where the target holds None, so the key of a lone part says that it
    # is alone. This is static because Orbax also puts objects of its own in the place of None.
    _alone: str | None = dataclasses.field(default=None, init=False, metadata={"static": True})
    # The K that `offset_product` was summed over. A slice or a shard of the weight can have less.
    _summed: int | None = dataclasses.field(default=None, init=False, metadata={"static": True})

    def __post_init__(self) -> None:
        inner = self.base.base if isinstance(self.base, Adapted) else self.base
        if not isinstance(inner, FP4Array):
            raise TypeError(
                f"Transformed: `base` must be an FP4Array; got {type(inner).__name__}. Fold the "
                "transform into a dense weight, or quantize the weight first."
            )
        if not self.parts():
            raise ValueError(
                "Transformed: give at least one of `input_scale`, `rotation` and `input_offset`."
            )
        for name, x in self.parts().items():
            if getattr(x, "dtype", None) != np.float32:
                as_array = jnp.asarray if isinstance(x, jax.Array) else np.asarray
                object.__setattr__(self, name, as_array(x, np.float32))
        first, *others = self.parts()  # A part with only an offset beside it counts as alone.
        object.__setattr__(self, "_alone", None if "rotation" in others else first)
        self.check_shapes()
        if self.input_offset is not None:
            vars(self).update(offset_product=self._times_offset(), _summed=self.k)

    @functools.cached_property
    def _flattened(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Without an offset, the offset's fields are no part of the tree or of a checkpoint."""
        children = self.base, self.input_scale, self.rotation
        if self._summed is None:
            return children, (self._alone,)
        return (*children, self.input_offset, self.offset_product), (self._alone, self._summed)

    def _key(self, child: str) -> str:
        if child == "offset_product":
            return f"{child}:k={self._summed}"
        return f"{child}:alone" if child == self._alone else child

    def _times_offset(self) -> jax.Array:
        rank, ndim = self.batch_rank, self.input_offset.ndim
        summed = tuple(range(rank, ndim)), tuple(axis + self.ndim for axis in block_axes(self))
        batch = tuple(range(rank)), tuple(outer_axes(self)[:rank])
        w = self.base
        if self.input_scale is not None or self.rotation is not None:
            w = Transformed(w, self.input_scale, self.rotation)
        return operations.dot_general(self.input_offset, w, (summed, batch), "highest")

    def given_parts(self) -> dict[str, jax.Array]:
        """The parts that the constructor takes."""
        return {name: x for name, x in self.parts().items() if name != "offset_product"}

    @property
    def is_cut(self) -> bool:
        """Whether K has changed since `offset_product` was computed, so that it no longer holds."""
        return self._summed not in (None, self.k)

    @classmethod
    def _unflatten(cls, statics: Any, children: Any) -> Self:
        w = super()._unflatten((*statics, None)[:2], (*children, None, None)[:5])
        inner = w.base.base if isinstance(w.base, Adapted) else w.base
        if isinstance(inner, FP4Array) and inner.data is None:
            refuse_derivatives(w._flattened[0])
        return w

    def check_shapes(self) -> None:
        """Raises unless the transform fits the base. A transformation may have cut them apart."""
        extents = tuple(self.shape[i] for i in block_axes(self))
        outer = tuple(self.shape[i] for i in outer_axes(self))
        batch = outer[: max(self.batch_rank, 0)]
        for name in "input_scale", "input_offset":
            if (x := getattr(self, name)) is not None and x.shape != batch + extents:
                raise ValueError(
                    f"Transformed: `{name}` must have shape {batch + extents}, one for each input "
                    f"channel of {self.base}; got {x.shape}."
                )
        if self.rotation is None:
            return
        size, k = (self.rotation.shape or (0,))[-1], math.prod(extents)
        if self.rotation.shape != (*batch, size, size):
            raise ValueError(
                f"Transformed: `rotation` must be a square matrix for each matrix of {self.base}, "
                f"of shape {(*batch, size, size)}; got {self.rotation.shape}."
            )
        if not size or k % size:
            raise ValueError(
                f"Transformed: the size of `rotation`, {size}, must divide K = {k} of {self.base}. "
                f"Use a smaller rotation, such as one of size {math.gcd(size, k)}."
            )

    @property
    def batch_rank(self) -> int:
        name, x = next(iter(self.parts().items()))
        return x.ndim - (2 if name == "rotation" else len(block_axes(self)))

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The dense weight, with the transform folded in."""
        self.check_shapes()
        w = self.with_frozen_parts()
        base = w.base.dequantize()
        sharding = jax.typeof(base).sharding
        if not any(sharding.spec):
            return w._folded(base).astype(dtype)
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            fold = jax.sharding.auto_axes(Transformed._folded, out_sharding=sharding.spec)
            return jax.jit(fold)(w, base).astype(dtype)

    def with_frozen_parts(self) -> Self:
        """The same weight, whose transform and correction refuse to be differentiated."""
        base = self.base
        if isinstance(base, Adapted):
            base = base.with_parts(base.base, **jax.tree.map(frozen, base.parts()))
        return self.with_parts(base, **jax.tree.map(frozen, self.parts()))

    def _folded(self, base: jax.Array) -> jax.Array:
        """The dense weight, given the dense values of the base."""
        scale, rotation = self.input_scale, self.rotation
        outer, batch_rank = outer_axes(self), self.batch_rank
        order = (*outer, *(axis + self.ndim for axis in block_axes(self)))
        stored = base.transpose(order)
        count = math.prod(stored.shape[:batch_rank])
        rows, k = math.prod(stored.shape[batch_rank : len(outer)]), self.k
        w = stored.reshape(count, rows, k)
        if rotation is not None:
            size = rotation.shape[-1]
            runs = w.reshape(count, rows * k // size, size)
            w = jnp.matmul(runs, rotation.reshape(count, size, size).mT, precision="highest")
        if scale is not None:
            w = w.reshape(count, rows, k) * scale.reshape(count, 1, k)
        return w.reshape(stored.shape).transpose([order.index(i) for i in range(self.ndim)])

    @property
    def k(self) -> int:
        """The number of input channels."""
        return math.prod(self.shape[i] for i in block_axes(self))
