"""FP4 weights and LoRA for Flax NNX models. Needs the `flax` package.

Example:
    >>> import jax_fp4.nnx
    >>> from flax import nnx
    >>> model = nnx.Sequential(nnx.Linear(64, 8, rngs=nnx.Rngs(0)), nnx.relu)
    >>> jax_fp4.nnx.quantize_model(model, "nvfp4").layers[0].kernel
    FP4Array(nvfp4[64, 8], axis=-2)
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jax_fp4.nnx needs Flax: pip install flax", name=error.name
    ) from error

from jax_fp4._arrays import paths
from jax_fp4._arrays.formats import check_format
from jax_fp4._arrays.paths import Filter
from jax_fp4._models import low_rank
from jax_fp4._models.nnx_layers import FP4Einsum, FP4Layer, FP4Linear, FP4Param
from jax_fp4._models.tree import quantize_in_place_of
from jax_fp4._ops.quantize.quantize import Quantizer

__all__ = ["FP4Einsum", "FP4Linear", "FP4Param", "add_lora", "quantize_model"]

_Model = TypeVar("_Model", bound=nnx.Module)
_DENSE = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum)


def quantize_model(
    model: _Model,
    format: str,
    *,
    include: Filter = None,
    exclude: Filter = None,
    scale_rule: str | None = None,
    global_scale: Any = None,
    quantize_a: Quantizer | str | None = None,
) -> _Model:
    """Swaps the `Linear`, `LinearGeneral` and `Einsum` layers of `model` for FP4 ones, in place.

    Kernels are blocked along the axes that they contract, and keep their sharding and its
    annotations. Biases stay `nnx.Param`s. After an error the model is as it was.

    Args:
        format, scale_rule, global_scale: as in `jax_fp4.quantize`.
        include, exclude: as in `jax_fp4.quantize_tree`, on paths such as "blocks/0/attention/out".
        quantize_a: how each layer quantises its input, as in `jax_fp4.matmul`.

    Returns:
        `model`, or its replacement if it is such a layer itself.
    """
    caller = "quantize_model"
    check_format(caller, format)
    if quantize_a is not None and not isinstance(quantize_a, Quantizer):
        Quantizer(quantize_a)  # Refuses an unknown name now, while the model is whole.
    layers = _layers(caller, model, _DENSE)
    chosen = paths.choose(
        caller, "Linear, LinearGeneral or Einsum layers", [*layers], include, exclude
    )
    swaps = {}
    for path, dense in layers.items():
        if path in chosen:
            with paths.naming(caller, path):
                kernel = quantize_in_place_of(
                    dense.kernel[...],
                    format,
                    axis=_contracted_axes(dense),
                    scale_rule=scale_rule,
                    global_scale=global_scale,
                )
                kind = FP4Einsum if isinstance(dense, nnx.Einsum) else FP4Linear
                swaps[id(dense)] = kind(dense, kernel, quantize_a)

    for parent in [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Pytree)]:
        for name, value in list(vars(parent).items()):
            children, structure = jax.tree.flatten(value, lambda x: isinstance(x, nnx.Pytree))
            if any(id(child) in swaps for child in children):
                swapped = [swaps.get(id(child), child) for child in children]
                setattr(parent, name, jax.tree.unflatten(structure, swapped))
    return swaps.get(id(model), model)  # type: ignore[return-value]


def add_lora(
    model: _Model,
    *,
    rank: int,
    rngs: nnx.Rngs,
    alpha: float | None = None,
    include: Filter = None,
    exclude: Filter = None,
    dtype: DTypeLike = jnp.float32,
) -> _Model:
    """Gives the FP4 layers of `model` low-rank adapters, in place, and returns it.

    The adapters are `nnx.LoRAParam`s, so `wrt=nnx.LoRAParam` trains them alone. No result changes
    until they are trained. The options are those of `jax_fp4.lora.add`.
    """
    scale = low_rank.scale_of("add_lora", rank, alpha)
    layers = {p: x for p, x in _layers("add_lora", model, FP4Layer).items() if x.lora_a is None}
    what = "layers from quantize_model without an adapter"
    chosen = paths.choose("add_lora", what, [*layers], include, exclude)
    for path, layer in layers.items():
        if path in chosen:
            layer._add_lora(rank, scale, rngs.params(), dtype)
    return model


def _layers(caller: str, model: Any, kinds: Any) -> dict[str, Any]:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"{caller}: `model` must be an nnx.Module; got {type(model).__name__}. For a pytree of "
            "parameters, use jax_fp4.quantize_tree and jax_fp4.lora."
        )
    nodes = nnx.iter_graph(model)
    return {"/".join(map(str, path)): node for path, node in nodes if isinstance(node, kinds)}


def _contracted_axes(dense: Any) -> tuple[int, ...]:
    """The kernel's summed axes, counted from the end, since `nnx.vmap` may have stacked layers."""
    own_call = all(type(dense).__call__ is not kind.__call__ for kind in _DENSE)
    hooks = [getattr(dense, name, None) for name in ("dot_general", "dot_general_cls", "einsum_op")]
    if own_call or any(hook not in (None, jax.lax.dot_general, jnp.einsum) for hook in hooks):
        raise ValueError(
            f"this {type(dense).__name__} has its own `__call__` or product, which a swap would "
            "lose. Leave it out with `exclude`."
        )
    if isinstance(dense, nnx.Linear):
        return (-2,)
    if isinstance(dense, nnx.LinearGeneral):
        end = -len(dense.out_features)
        return tuple(range(end - len(dense.in_features), end))
    operands, out = dense.einsum_str.split("->")
    kernel = operands.split(",")[1]
    axes = [i for i, letter in enumerate(kernel, -len(kernel)) if letter not in out + "."]
    if not axes or axes != list(range(axes[0], axes[-1] + 1)) or "." in kernel[axes[0] :]:
        raise ValueError(
            f"{dense.einsum_str!r} must sum over adjacent axes of the kernel, with no '...' after "
            "them, to have blocks along them. Reorder the kernel, or leave it out with `exclude`."
        )
    return tuple(axes)
