"""The tensors that no weight was made of. Any that may change a layer's values is not let pass."""

import re
from collections.abc import Container

from jax_fp4._checkpoints.scaled_weight import is_fp8
from jax_fp4._checkpoints.stored import Entry, Stored

# With one of these left over, a weight is not what it seems.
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
# A quantised layer's other tensors are suspect, apart from biases, records of shape and the scales
# for quantising its activations.
_HARMLESS = re.compile(
    r"(bias|_shape|comfy_quant|scale_input|act_per_tensor_scale|\._amax"
    r"|[._](input|output|[qkv]|prob)_((global_)?scale(_2)?|amax|zero_point))$"
)


def account_for(
    weights: list[Entry], tensors: dict[str, Stored], context: str | None, *, declared: bool
) -> list[Entry]:
    """`weights`, and the rest of `tensors` as dense entries, each with its errors and cautions.

    These go to the layer's weight too, so that leaving a tensor out of a load hides nothing.

    Args:
        context: why a part of a weight was not understood; None if every tensor states its type.
        declared: whether a configuration says that the checkpoint is quantised.
    """
    used = {part.name for weight in weights for part in weight.parts}
    left = [tensor for name, tensor in tensors.items() if name not in used]
    entries = [*weights, *map(Entry.dense, left)]
    layers = {
        entry.name.removesuffix(".weight"): i
        for i, entry in enumerate(entries)
        if i < len(weights) or entry.name.endswith(".weight")
    }
    for i, tensor in enumerate(left, len(weights)):
        layer = _layer_of(tensor.name, layers)
        owner = i if layer is None else layers[layer]
        if context and _is_part(tensor, tensors, declared):
            error = tensor.fault(
                f"({tensor.describe()}) is part of a quantised weight, but {context}. Either the "
                "weight's other tensors are missing, or its scheme is not one that jax_fp4 reads. "
                "If the checkpoint has shards, load their folder; or `exclude` this layer."
            )
            entries[i], entries[owner] = entries[i].refused(error), entries[owner].refused(error)
        elif is_fp8(tensor) and len(tensor.shape) >= 2:
            entries[i] = entries[i].cautioned(
                "is FP8 with no scale, and comes as stored. If its scale is in another shard, "
                "load their folder."
            )
        elif TRANSFORM.search(tensor.name) or (
            owner < len(weights) and not _HARMLESS.search(tensor.name)
        ):
            part = tensor.name[len(layer) + 1 :] if layer else tensor.name.rpartition(".")[2]
            entries[owner] = entries[owner].cautioned(_unapplied(part))
    return entries


def _layer_of(name: str, layers: Container[str]) -> str | None:
    """The longest of `layers` that `name` continues."""
    for boundary in reversed(list(re.finditer(r"\.|_(?=weight_|input_|output_|bias)", name))):
        if name[: boundary.start()] in layers:
            return name[: boundary.start()]
    return None


def _is_part(tensor: Stored, tensors: dict[str, Stored], declared: bool) -> bool:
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


def _unapplied(part: str) -> str:
    if part.endswith("pre_quant_scale"):
        advice = "Compute the layer as (x * pre_quant_scale) @ w.T."
    elif "svdquant_lora" in part:
        advice = "Add (x @ svdquant_lora_a.T) @ svdquant_lora_b.T, after any pre_quant_scale."
    else:
        advice = "Apply it as the checkpoint's writer does, or the layer's result may be wrong."
    return f"comes with {part!r}, which is handed back and not applied. {advice}"
