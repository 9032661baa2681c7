"""Low-rank adapters (LoRA) for the weights of a plain pytree.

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
from jax_fp4._arrays.adapted import Adapted, DenseWeight
from jax_fp4._arrays.graph import Graph
from jax_fp4._arrays.paths import Filter
from jax_fp4._arrays.weights import FROZEN, WEIGHTS
from jax_fp4._models import low_rank
from jax_fp4._models.layer import Layer
from jax_fp4._models.peft import load, save
from jax_fp4._models.tree import is_float
from jax_fp4._models.weights import map_weights, named_weights, usual_axis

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
    axis: int | None = None,
) -> Any:
    """A copy of `params` whose chosen weights are `Adapted`. No result changes until training.

    Args:
        rank: the inner size of each update.
        key: a PRNG key, to initialise the adapters.
        alpha: updates are scaled by `alpha / rank`; by 1 if None.
        include, exclude: as in `jax_fp4.quantize_tree`. By default every FP4 weight is chosen. To
            adapt a layer that stayed dense, give it a pattern that matches no FP4 weight, as in
            `include=["layers", "head"]`.
        dtype: of the adapters. They are cast to the activations' dtype in a product.
        batch_rank: the number of leading axes that index a stack of matrices, such as layers or
            experts. Each matrix gets its own factors. By default they are the axes before the block
            axis, or before the last two if the block axis is last.
        axis: the axis of a dense weight that its products sum over. By default -1 if most of the
            FP4 weights are `[..., N, K]`, and otherwise -2.

    Example:
        >>> import jax, jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((64, 8)), "mxfp4", axis=0)
        >>> jax_fp4.lora.add({"w": w}, rank=4, alpha=8, key=jax.random.key(0))["w"].scale
        2.0
    """
    scale = low_rank.scale_of("lora.add", rank, alpha)
    graph = Graph(params, *WEIGHTS)
    leaves = dict(zip(graph.paths, graph.leaves, strict=True))
    packed = [name for name, x in leaves.items() if isinstance(x, FROZEN)]
    dense = [name for name, x in leaves.items() if is_float(x) and x.ndim >= 2]
    what = "FP4Arrays without an adapter" if include is None else "weights without an adapter"
    chosen = low_rank.chosen("lora.add", what, packed, dense, include, exclude)
    axis = usual_axis(params) if axis is None else axis

    def adapted(number: int, name: str, w: Any) -> Any:
        if name not in chosen:
            return w
        with paths.naming("lora.add", name):
            if not isinstance(w, FROZEN):
                if not -w.ndim <= axis < w.ndim:
                    raise ValueError(f"`axis` {axis} is out of range for shape {w.shape}.")
                w = DenseWeight(w, axis % w.ndim - w.ndim)
            own_key = jax.random.fold_in(key, number)
            return low_rank.initial(w, rank, scale, own_key, dtype, batch_rank)

    return graph.unflatten(map(adapted, range(len(graph.leaves)), graph.paths, graph.leaves))


def merge(params: Any, dtype: DTypeLike = jnp.float32) -> Any:
    """A copy of a pytree or an NNX model in which each adapted weight is dense, with its update.

    A layer from `nnx.quantize_model` that has an adapter becomes the dense layer that it was.

    Example:
        >>> import jax, jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((64, 8)), "mxfp4", axis=0)
        >>> jax_fp4.lora.merge(jax_fp4.lora.add(w, rank=4, key=jax.random.key(0))).shape
        (64, 8)
    """
    weights = named_weights(params)
    foreign = [path for path in weights if "lora_a" in path]
    if foreign and not any(isinstance(w, Adapted) for w in weights.values()):
        raise ValueError(
            f"lora.merge: {foreign[0]!r} is not part of an adapted FP4 weight. Pass the NNX model "
            "itself, not its state, and merge another library's adapters with that library."
        )

    def merged(path: str, x: Any) -> Any:
        if isinstance(x, Layer):
            adapted = isinstance(x._weight(), Adapted)
            return x._merged(dtype) if adapted else jax.tree.map(lambda leaf: leaf, x)
        return x.dequantize(dtype) if isinstance(x, Adapted) else x

    return map_weights(merged, params)
