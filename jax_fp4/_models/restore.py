"""`restore_old`, for checkpoints that were written before the keys of weights had labels."""

from collections.abc import Callable
from typing import Any

import jax

from jax_fp4._arrays.adapted import Adapted
from jax_fp4._arrays.array import FP4Array, block_axes
from jax_fp4._arrays.pytrees import unlabelled


def restore_old(restore: Callable[[Any], Any], target: Any, *, labelled: bool = False) -> Any:
    """Restores a checkpoint that jax_fp4 0.2.0 or earlier wrote, with Orbax or the like.

    Those releases stored a weight's leaves under plain keys such as "data". Today's keys also hold
    the block axis and LoRA's scale, so that a wrong target is refused. An old checkpoint cannot be
    checked in that way unless it is `labelled`, so make `target` just as the saved tree was made.

    Args:
        restore: a function from a target to the restored tree, such as
            `functools.partial(checkpointer.restore, path)`. It is given the old tree.
        target: today's tree or NNX state, of arrays or `jax.ShapeDtypeStruct`s.
        labelled: whether the checkpoint was saved through `with_labels`.

    Returns:
        The restored arrays, in the structure of `target`.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> target = {"w": jax_fp4.quantize(jnp.ones((8, 32)), "mxfp4")}
        >>> def restore(old):
        ...     print(list(old["w"]))
        ...     return old
        >>> jax_fp4.restore_old(restore, target)
        ['data', 'scales', 'global_scale']
        {'w': FP4Array(mxfp4[8, 32], axis=-1)}
    """
    old, to_new = _as_stored(target, labelled)
    return to_new(restore(old))


def _as_stored(node: Any, labelled: bool) -> tuple[Any, Callable[[Any], Any]]:
    """The old form of a tree, and the function that turns such a form into today's."""
    if labelled and isinstance(node, FP4Array | Adapted):
        label, (old, inner) = _old_label(node), _as_stored(node, False)
        return {label: old}, lambda restored: inner(restored[label])
    pairs, structure = _children(node)
    if not pairs or pairs[0][1] is node:
        return node, lambda restored: restored
    olds, converters = zip(*(_as_stored(child, labelled) for _, child in pairs), strict=True)
    keys = [jax.tree_util.keystr(key, simple=True) for key, _ in pairs]
    names = list(map(unlabelled, keys))

    def to_new(restored: Any) -> Any:
        if names == keys:
            children = [child for _, child in _children(restored)[0]]
        else:
            children = [restored[name] for name in names]
        return structure.unflatten([f(x) for f, x in zip(converters, children, strict=True)])

    old = structure.unflatten(olds) if names == keys else dict(zip(names, olds, strict=True))
    return old, to_new


def _children(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten_with_path(node, lambda child: child is not node)


def _old_label(w: FP4Array | Adapted) -> str:
    """The key under which `with_labels` put a weight."""
    if isinstance(w, Adapted):
        return f"{_old_label(w.base)},lora_scale={w.scale:.6g}".replace(".", "_")
    shape, axes = "x".join(map(str, w.shape)), "".join(map(str, block_axes(w)))
    return f"jax_fp4,{w.format},{w.layout},{shape},axis={axes}"
