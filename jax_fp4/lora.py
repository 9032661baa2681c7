"""Low-rank adapters (LoRA) over the frozen FP4 weights of a plain pytree.

Model code that multiplies with `x @ w` or `x @ w.T` runs unchanged. For Flax NNX models, see
`jax_fp4.nnx.add_lora`.

Example:
    >>> import jax, jax.numpy as jnp, jax_fp4
    >>> params = jax_fp4.quantize_tree({"w": jnp.ones((64, 8))}, "mxfp4")
    >>> params = jax_fp4.lora.add(params, rank=4, key=jax.random.key(0))
    >>> adapters, frozen = jax_fp4.partition(params, include="lora_")
    >>> [x.shape for x in jax.tree.leaves(adapters)]
    [(64, 4), (4, 8)]
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fp4._arrays import paths
from jax_fp4._arrays.adapted import Adapted
from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.paths import Filter
from jax_fp4._models import low_rank

__all__ = ["Adapted", "add", "merge"]


def add(
    params: Any,
    *,
    rank: int,
    key: jax.Array,
    alpha: float | None = None,
    include: Filter = None,
    exclude: Filter = None,
    dtype: DTypeLike = jnp.float32,
) -> Any:
    """A copy of `params` whose chosen `FP4Array`s are `Adapted`. No result changes until trained.

    Args:
        rank: the inner size of each update.
        key: a PRNG key, to initialise the adapters.
        alpha: updates are scaled by `alpha / rank`; by 1 if None.
        include, exclude: as in `jax_fp4.quantize_tree`.
        dtype: of the adapters. They are cast to the activations' dtype in a product.
    """
    scale = low_rank.scale_of("lora.add", rank, alpha)
    names, leaves, structure = paths.flatten(params, FP4Array, Adapted)
    weights = [name for name, x in zip(names, leaves, strict=True) if isinstance(x, FP4Array)]
    chosen = paths.choose("lora.add", "FP4Arrays without an adapter", weights, include, exclude)
    for i, (name, w) in enumerate(zip(names, leaves, strict=True)):
        if name not in chosen:
            continue
        if w.ndim < 2 or w.axis not in (-1, -2):
            raise ValueError(
                f"lora.add: {name!r} is {w}, which `@` cannot multiply as a matrix. "
                "Leave it out with `exclude`."
            )
        a, b = low_rank.initial_factors(w, rank, jax.random.fold_in(key, i), dtype)
        leaves[i] = Adapted(w, a, b, scale)
    return structure.unflatten(leaves)


def merge(params: Any, dtype: DTypeLike = jnp.float32) -> Any:
    """A copy of `params` with a dense array in place of each `Adapted` weight."""
    return jax.tree.map(
        lambda x: x.dequantize(dtype) if isinstance(x, Adapted) else x,
        params,
        is_leaf=lambda x: isinstance(x, Adapted),
    )
