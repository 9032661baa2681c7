"""New low-rank adapters."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fp4._arrays.adapted import Adapted, factor_axes
from jax_fp4._arrays.array import FP4Array, block_axes, outer_axes, row_rank


def scale_of(caller: str, rank: int, alpha: float | None) -> float:
    """What the product of the factors is multiplied by."""
    if not isinstance(rank, int) or rank < 1:
        raise ValueError(f"{caller}: `rank` must be a positive integer; got {rank!r}.")
    return 1.0 if alpha is None else alpha / rank


def initial(
    w: FP4Array,
    rank: int,
    scale: float,
    key: jax.Array,
    dtype: DTypeLike,
    batch_rank: int | None = None,
) -> Adapted:
    """`lora_a` keeps the variance of its input. `lora_b` is zero, so training starts from `w`."""
    count = len(outer_axes(w))
    if not count:
        raise ValueError(f"{w} has no rows, so it is no matrix. Leave it out with `exclude`.")
    batch_rank = count - row_rank(w) if batch_rank is None else batch_rank
    if batch_rank not in range(count):
        raise ValueError(f"`batch_rank` must be from 0 to {count - 1} for {w}; got {batch_rank!r}.")
    a_shape, b_shape = factor_axes(w, w.shape, rank, batch_rank)
    k = math.prod(w.shape[i] for i in block_axes(w))
    a = jax.random.normal(key, a_shape, dtype) * max(k, 1) ** -0.5
    return Adapted(w, a, jnp.zeros(b_shape, dtype), scale)
