"""The two factors of a low-rank update to an FP4 weight with any axes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fp4._arrays.array import FP4Array, block_axes, row_rank


def scale_of(caller: str, rank: int, alpha: float | None) -> float:
    """What the product of the factors is multiplied by."""
    if not isinstance(rank, int) or rank < 1:
        raise ValueError(f"{caller}: `rank` must be a positive integer; got {rank!r}.")
    return 1.0 if alpha is None else alpha / rank


def factor_axes(w: FP4Array, axes: Any, rank: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The sizes or names of the axes of `a [..., K, rank]` and `b [..., rank, rows]`.

    `axes` has those of `w`. Each matrix of `w` has its own factors.
    """
    blocked = [axes[i] for i in block_axes(w)]
    outer = [axis for i, axis in enumerate(axes, -w.ndim) if i not in block_axes(w)]
    batch_rank = len(outer) - row_rank(w)
    return (*outer[:batch_rank], *blocked, rank), (*outer[:batch_rank], rank, *outer[batch_rank:])


def initial_factors(
    w: FP4Array, rank: int, key: jax.Array, dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """`a` keeps the variance of its input. `b` is zero, so training starts from `w` itself."""
    a_shape, b_shape = factor_axes(w, w.shape, rank)
    k = math.prod(w.shape[i] for i in block_axes(w))
    return jax.random.normal(key, a_shape, dtype) * max(k, 1) ** -0.5, jnp.zeros(b_shape, dtype)
