"""Accounts for the tensors that are not part of any weight that a dialect has read.

Most are plain dense arrays. One that could change a layer's values stops that layer from loading.
"""

import re
from collections.abc import Container
from dataclasses import replace

from jax_fp4._checkpoints.layout import UNSCALED_FP8
from jax_fp4._checkpoints.scaled_weight import is_fp8
from jax_fp4._checkpoints.stored import Entry, Stored

# If one of these is left over, its weight is in a scheme that was not recognised.
_WEIGHT_PART = re.compile(
    r"(weight_(packed|qdata|scale|scale_2|scale_inv|global_scale|per_tensor_scale|zero_point|g_idx)"
    r"|\.(qweight|qzeros))$"
)
_PACKED_NAME = re.compile(r"(weight|_proj|[._]blocks)$")
_SCALE_SUFFIXES = (".scale", ".scales", "_scale", "_scales", "_scale_inv")
# These change a layer's input or add to its output, whether or not its weight is quantised.
TRANSFORM = re.compile(
    r"(pre_quant_scale|\.scale_weight|svdquant_lora_[ab]|input_(prescale|rotation(_\d+)?))$"
)
# Records of a weight's shape or scheme, and the scales for quantising activations and KV caches.
BOOKKEEPING = re.compile(
    r"(_shape|comfy_quant|scale_input|act_per_tensor_scale|\._amax"
    r"|[._](input|output|[qkv]|prob)_((global_)?scale(_2)?|amax|zero_point))$"
)


def account_for(
    weights: list[Entry],
    tensors: dict[str, Stored],
    context: str | None,
    *,
    declared: bool = False,
    unscaled_fp8: bool = False,
) -> list[Entry]:
    """Returns `weights` and the rest of `tensors`, as dense entries.

    A problem with a leftover tensor is recorded on its layer's weight too, so that an `include`
    that happens to leave the tensor out does not hide it.

    Args:
        context: why a part of a weight was not understood; None if every tensor states its type.
        declared: whether a configuration says that the checkpoint is quantised.
        unscaled_fp8: whether the user has said that FP8 weights without scales are complete.
    """
    used = {part.name for weight in weights for part in weight.parts}
    left = [tensor for name, tensor in tensors.items() if name not in used]
    entries = [*weights, *map(Entry.dense, left)]
    layers = {
        entry.name.removesuffix(".weight"): i
        for i, entry in enumerate(entries)
        if i < len(weights) or entry.name.endswith(".weight")
    }
    quantized = {layer for layer, i in layers.items() if i < len(weights)}
    for i, tensor in enumerate(left, len(weights)):
        layer = _layer_of(tensor.name, layers)
        owner = i if layer is None else layers[layer]
        if owner >= len(weights) and (parent := _layer_of(tensor.name, quantized)):
            owner = layers[parent]  # It belongs to a module inside a quantised layer.
        is_harmless = tensor.name.endswith("bias") or BOOKKEEPING.search(tensor.name)
        if context and _is_part(tensor, tensors, declared):
            error = tensor.fault(
                f"({tensor.describe()}) is part of a quantised weight, but {context}. Either the "
                "weight's other tensors are missing, or its scheme is not one that jax_fp4 reads. "
                "If the checkpoint has shards, load their folder. To load the rest, leave this "
                "layer out with `exclude=`."
            )
            entries[i], entries[owner] = entries[i].refused(error), entries[owner].refused(error)
        elif is_fp8(tensor) and len(tensor.shape) >= 2 and not unscaled_fp8:
            entries[i] = entries[i].refused(
                tensor.fault(
                    "is FP8 with no scale. If its scale is in another shard, load their folder. "
                    f"If the model was cast to FP8 without scales, pass layout={UNSCALED_FP8!r}. "
                    "To load the rest, leave it out with `exclude=`."
                )
            )
        elif TRANSFORM.search(tensor.name) or (owner < len(weights) and not is_harmless):
            unapplied = (*entries[owner].unapplied, tensor.name)
            entries[owner] = replace(entries[owner], unapplied=unapplied)
    return entries


def _layer_of(name: str, layers: Container[str]) -> str | None:
    """The longest of `layers` that is a prefix of `name`."""
    for boundary in reversed(list(re.finditer(r"\.|_(?=weight_|input_|output_|bias)", name))):
        if name[: boundary.start()] in layers:
            return name[: boundary.start()]
    return None


def _is_part(tensor: Stored, tensors: dict[str, Stored], declared: bool) -> bool:
    """Whether `tensor` is the data or the scales of a quantised weight."""
    if _WEIGHT_PART.search(tensor.name):
        return True
    if len(tensor.shape) < 2:
        return False
    if tensor.dtype.itemsize == 1 and tensor.name.endswith(_SCALE_SUFFIXES):
        return True
    is_integer = tensor.dtype.kind in "iu" and tensor.dtype.itemsize <= 4
    if not is_integer and not is_fp8(tensor):
        return False
    stems = tensor.name, tensor.name.removesuffix(".weight")
    if any(stem + suffix in tensors for stem in stems for suffix in _SCALE_SUFFIXES):
        return True
    return (is_integer or declared) and _PACKED_NAME.search(tensor.name) is not None
