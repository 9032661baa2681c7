"""`Adapted`: an FP4 weight with a low-rank update."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_fp4._arrays import axes
from jax_fp4._arrays.array import FP4Array, block_axes, outer_axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Adapted:
    """A pytree that stands for an FP4 weight plus a low-rank update. Every product takes one.

    The factors are in the order of the weight's leaves, wherever its block axes lie. Each matrix
    of a stack, such as each expert, has factors of its own.

    Attributes:
        base: the frozen weight, such as `[..., K, N]` or `[..., N, K]`.
        lora_a: `[..., K, rank]`.
        lora_b: `[..., rank, N]`.
        scale: `alpha / rank`, which multiplies the update.
    """

    base: FP4Array
    lora_a: jax.Array
    lora_b: jax.Array
    scale: float = dataclasses.field(default=1.0, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def ndim(self) -> int:
        return self.base.ndim

    @property
    def T(self) -> "Adapted":
        return dataclasses.replace(self, base=self.base.T)

    @property
    def mT(self) -> "Adapted":
        return dataclasses.replace(self, base=self.base.mT)

    __array_ufunc__ = None  # Makes NumPy's `@` defer to __rmatmul__.

    def __rmatmul__(self, x: ArrayLike) -> jax.Array:
        from jax_fp4._ops.matmul.dense import matmul

        return matmul(x, self)

    def __matmul__(self, x: ArrayLike) -> jax.Array:
        from jax_fp4._ops.matmul.dense import matmul

        return matmul(self, x)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The dense weight, with the update added."""
        base = self.base.dequantize()
        return (base + update(self, jax.typeof(base).sharding)).astype(dtype)

    @property
    def batch_rank(self) -> int:
        """How many leading axes of the factors count matrices."""
        return self.lora_a.ndim - len(block_axes(self.base)) - 1

    def factor_axes(self, labels: Any, rank: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The sizes or names of the factors' axes, given those of the weight's and the rank's."""
        return factor_axes(self.base, labels, rank, self.batch_rank)


jax.export.register_pytree_node_serialization(
    Adapted,
    serialized_name="jax_fp4.lora.Adapted",
    serialize_auxdata=lambda static: json.dumps([float(*static)]).encode(),
    deserialize_auxdata=lambda serialized: tuple(json.loads(serialized)),
    from_children=lambda static, children: Adapted(*children, *static),
)


def base_of(w: FP4Array | Adapted) -> FP4Array:
    """`w` without its update, if it has one."""
    return w.base if isinstance(w, Adapted) else w


def factor_axes(
    w: FP4Array, labels: Any, rank: Any, batch_rank: int
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    outer = [labels[i] for i in outer_axes(w)]
    batch, rows = outer[:batch_rank], outer[batch_rank:]
    return (*batch, *(labels[i] for i in block_axes(w)), rank), (*batch, rank, *rows)


def update(w: Adapted, sharding: jax.NamedSharding) -> jax.Array:
    """The dense update, in float32. `sharding` matters only on an explicit mesh."""
    a_axes, b_axes = w.factor_axes(range(w.ndim), w.ndim)
    product = jnp.einsum(
        *(w.lora_a, a_axes, w.lora_b, b_axes, range(w.ndim)),
        precision="highest",
        preferred_element_type=jnp.float32,
        out_sharding=sharding if any(sharding.spec) else None,
    )
    return w.scale * product


def transpose(w: Adapted, permutation: Sequence[int]) -> Adapted:
    base = axes.transpose(w.base, permutation)
    old = w.factor_axes(range(w.ndim), "rank")
    new = factor_axes(base, permutation, "rank", w.batch_rank)
    if set(old[0]) != set(new[0]):
        raise ValueError("it mixes rows with matrices, each of which has its own adapter")
    a, b = (
        x.transpose([before.index(axis) for axis in after])
        for x, before, after in zip((w.lora_a, w.lora_b), old, new, strict=True)
    )
    return Adapted(base, a, b, w.scale)


def reshape(w: Adapted, shape: Sequence[int]) -> Adapted:
    base, rank = axes.reshape(w.base, shape), w.lora_a.shape[-1]
    for batch_rank in range(len(outer_axes(base)) + 1):
        a_shape, b_shape = factor_axes(base, base.shape, rank, batch_rank)
        same_matrices = math.prod(a_shape[:batch_rank]) == math.prod(w.lora_a.shape[: w.batch_rank])
        if same_matrices and math.prod(a_shape) == w.lora_a.size:
            return Adapted(base, w.lora_a.reshape(a_shape), w.lora_b.reshape(b_shape), w.scale)
    raise ValueError("it joins or splits matrices, each of which has its own adapter")


def along(w: Adapted, axis: int, function: axes.AxisFunction) -> Adapted:
    a, b = (
        function(x, labels.index(axis)) if axis in labels else x
        for x, labels in zip((w.lora_a, w.lora_b), w.factor_axes(range(w.ndim), None), strict=True)
    )
    return Adapted(axes.along(w.base, axis, function), a, b, w.scale)
