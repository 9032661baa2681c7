"""`Adapted`: a weight with a low-rank update."""

import dataclasses
import functools
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fp4._arrays import pytrees
from jax_fp4._arrays.methods import WeightMethods, block_axes
from jax_fp4._arrays.wrapper import Wrapper, pattern_axes


@pytrees.register("jax_fp4.lora.DenseWeight")
@dataclasses.dataclass(frozen=True, eq=False)
class DenseWeight(WeightMethods):
    """The base of an adapter on a layer that stayed dense.

    Attributes:
        values: the dense array.
        axis: the axis or axes that products sum over, counted from the end.
    """

    values: jax.Array
    axis: int | tuple[int, ...] = pytrees.static(-2)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def format(self) -> str:
        return f"dense {self.values.dtype}"

    def _swapped(self) -> Self:
        return type(self)(self.values.mT, -1 if self.axis == -2 else -2)

    def _key(self, child: str) -> str:
        return f"values:axis={''.join(map(str, block_axes(self)))}"

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        return jnp.asarray(self.values, dtype)


@pytrees.register("jax_fp4.lora.Adapted", version=None)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Adapted(Wrapper):
    """A pytree that stands for `base + scale * lora_a @ lora_b`. Every product takes one.

    `lora.add` and `lora.load` make it. The factors have the same shapes whether the weight is
    `[K, N]` or `[N, K]`. Each matrix of a stack, such as each expert, has factors of its own.

    `vmap` and `scan` slice the base and both factors along one axis, which must therefore index a
    stack. For any other axis JAX reports that their sizes differ. Put such a `vmap` inside a
    function that `jax_fp4.intercept` wraps, where any axis but the block axis can be mapped.

    Attributes:
        base: the weight, such as `[..., K, N]` or `[..., N, K]`. It is an `FP4Array`, a
            `Transformed` weight, or for a dense layer a holder whose `values` are the dense array.
        lora_a: `[..., K, rank]`.
        lora_b: `[..., rank, N]`.
        scale: `alpha / rank`, which multiplies the update.

    Example:
        >>> import jax, jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((64, 8)), "mxfp4", axis=0)
        >>> w = jax_fp4.lora.add(w, rank=4, key=jax.random.key(0))
        >>> w.lora_a.shape, w.lora_b.shape, (jnp.ones(64) @ w).shape
        ((64, 4), (4, 8), (8,))
    """

    PATTERNS: ClassVar = {"lora_a": ("batch", "k", None), "lora_b": ("batch", None, "rows")}

    base: Any
    lora_a: jax.Array
    lora_b: jax.Array
    scale: float = pytrees.static(1.0)

    @property
    def batch_rank(self) -> int:
        a, b = self.lora_a.shape, self.lora_b.shape
        if self.base is not None:
            return len(a) - len(block_axes(self.base)) - 1
        # `partition` has taken the base away. In `lora_b`, the rank follows the batch axes.
        possible = range(min(len(a), len(b)) - 1)
        return max(i for i in possible if a[:i] == b[:i] and b[i] == a[-1])

    def _key(self, child: str) -> str:
        return child if child == "base" else factor_key(child, self.scale)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The dense weight, with the update added."""
        return self._merged(jnp.dtype(dtype))

    @functools.partial(jax.jit, static_argnums=1, inline=True)
    def _merged(self, dtype: DTypeLike) -> jax.Array:
        base = self.base.dequantize()
        a_axes, b_axes = self.factor_axes(range(self.ndim), self.ndim)
        sharding = jax.typeof(base).sharding
        update = jnp.einsum(
            *(self.lora_a, a_axes, self.lora_b, b_axes, range(self.ndim)),
            precision="highest",
            preferred_element_type=jnp.float32,
            out_sharding=sharding if any(sharding.spec) else None,
        )
        return (base + self.scale * update).astype(dtype)

    def factor_axes(self, labels: Any, rank: Any) -> tuple[tuple[Any, ...], ...]:
        """The sizes or names of the factors' axes, given those of the weight's and the rank's."""
        return factor_axes(self.base, labels, rank, self.batch_rank)


def factor_axes(
    w: WeightMethods, labels: Any, rank: Any, batch_rank: int
) -> tuple[tuple[Any, ...], ...]:
    """As `Adapted.factor_axes`, for a weight that has no factors yet."""
    return tuple(
        tuple(rank if i is None else labels[i] for i in pattern_axes(w, pattern, batch_rank))
        for pattern in Adapted.PATTERNS.values()
    )


def factor_key(name: str, scale: float) -> str:
    """The labelled key of "lora_a" or "lora_b". It has no dot, since Orbax joins keys with dots."""
    return f"{name}:scale={scale:.6g}".replace(".", "_")
