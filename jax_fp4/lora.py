"""Low-rank adapters (LoRA) over the frozen FP4 weights of a plain pytree.

Every product, `mlp`, `moe` and `jax_fp4.intercept` take an adapted weight. For the layers that
`jax_fp4.nnx.quantize_model` swaps, see `jax_fp4.nnx.add_lora`.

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
from jax_fp4._models.peft import load, save
from jax_fp4._models.weights import Layer, map_weights, named_weights

__all__ = ["Adapted", "add", "load", "merge", "save"]


def add(
    params: Any,
    *,
    rank: int,
    key: jax.Array,
    alpha: float | None = None,
    include: Filter = None,
    exclude: Filter = None,
    dtype: DTypeLike = jnp.float32,
    batch_rank: int | None = None,
) -> Any:
    """A copy of `params` whose chosen `FP4Array`s are `Adapted`. No result changes until trained.

    Args:
        rank: the inner size of each update.
        key: a PRNG key, to initialise the adapters.
        alpha: updates are scaled by `alpha / rank`; by 1 if None.
        include, exclude: as in `jax_fp4.quantize_tree`.
        dtype: of the adapters. They are cast to the activations' dtype in a product.
        batch_rank: how many of the axes that are not blocked count matrices, each with factors of
            its own. By default those before the block axis, or before the last two.
    """
    scale = low_rank.scale_of("lora.add", rank, alpha)
    names, leaves, structure = paths.flatten(params, FP4Array, Adapted)
    weights = [name for name, x in zip(names, leaves, strict=True) if isinstance(x, FP4Array)]
    chosen = paths.choose("lora.add", "FP4Arrays without an adapter", weights, include, exclude)
    for i, (name, w) in enumerate(zip(names, leaves, strict=True)):
        if name in chosen:
            with paths.naming("lora.add", name):
                own_key = jax.random.fold_in(key, i)
                leaves[i] = low_rank.initial(w, rank, scale, own_key, dtype, batch_rank)
    return structure.unflatten(leaves)


def merge(params: Any, dtype: DTypeLike = jnp.float32) -> Any:
    """A copy of a pytree or an NNX model in which each adapted weight is dense, with its update.

    A layer from `nnx.quantize_model` that has an adapter becomes the dense layer that it was.
    """
    weights = named_weights(params)
    foreign = [path for path in weights if "lora_a" in path]
    if foreign and not any(isinstance(w, Adapted) for w in weights.values()):
        raise ValueError(
            f"lora.merge: {foreign[0]!r} is no part of an adapted FP4 weight. Pass the NNX model "
            "itself, not its state, and merge another library's adapters with that library."
        )

    def merged(path: str, x: Any) -> Any:
        if isinstance(x, Layer):
            adapted = isinstance(x._weight(), Adapted)
            return x._merged(dtype) if adapted else jax.tree.map(lambda leaf: leaf, x)
        return x.dequantize(dtype) if isinstance(x, Adapted) else x

    return map_weights(merged, params)
