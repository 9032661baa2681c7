"""Tells apart the NVFP4 layouts that share ModelOpt's tensor names.

ModelOpt's LLM export, its diffusion export and ComfyUI use the same names. The shapes are the same
too when N is a multiple of 128 and K a multiple of 64, so only settings can then tell them apart.
"""

from typing import NamedTuple

from jax_fp4._checkpoints import fp4_weight
from jax_fp4._checkpoints.checkpoint import Checkpoint, expect
from jax_fp4._checkpoints.stored import Stored

COMFYUI_HEADER_KEY = "_quantization_metadata"
UNSCALED_FP8 = "unscaled_fp8"  # The `layout` that says that FP8 weights have no scales.


class Layout(NamedTuple):
    """How NVFP4 bytes are ordered. A field is None if it is not known.

    Attributes:
        swizzled: whether the scales are in cuBLAS's tiles.
        high_first: whether a byte's even element is in its high nibble.
    """

    swizzled: bool | None
    high_first: bool | None


LAYOUTS = {
    "modelopt": Layout(swizzled=False, high_first=False),
    "modelopt_swizzled": Layout(swizzled=True, high_first=False),
    "comfyui": Layout(swizzled=True, high_first=True),
}


def has_comfyui_marks(checkpoint: Checkpoint) -> bool:
    # ModelOpt's diffusion export writes the same header key, but always beside its own settings.
    header = checkpoint.metadata
    in_header = COMFYUI_HEADER_KEY in header and "quantization_config" not in header
    return in_header or checkpoint.has(".comfy_quant", ".scale_weight")


def resolve(checkpoint: Checkpoint) -> Layout:
    """What the file proves, completed by `load`'s argument. Raises if the two disagree."""
    proven = _proven(checkpoint)
    given = LAYOUTS.get(checkpoint.layout or "")
    if given is None:
        return proven
    if not _agree(proven, given):
        possible = [name for name, layout in LAYOUTS.items() if _agree(proven, layout)]
        shown = " or ".join(map(repr, possible)) or "another layout"
        raise ValueError(
            f"layout={checkpoint.layout!r} contradicts the checkpoint in {checkpoint.folder}, "
            f"whose settings or shapes show {shown}. Leave `layout` out."
        )
    return given


def _agree(proven: Layout, layout: Layout) -> bool:
    return all(known in (None, value) for known, value in zip(proven, layout, strict=True))


def _proven(checkpoint: Checkpoint) -> Layout:
    if has_comfyui_marks(checkpoint):
        return LAYOUTS["comfyui"]
    config = checkpoint.config
    if not config:
        swizzled = _swizzled_by_shape(checkpoint)
        return LAYOUTS["modelopt"] if swizzled is False else Layout(swizzled, None)
    # SGLang adds these two to a diffusion model's settings.
    expect(config, swap_weight_nibbles=(False, True, None))
    expect(config, checkpoint_weight_scale_layout=("linear", "swizzled", None))
    high_first = bool(config.get("swap_weight_nibbles"))
    if recorded := config.get("checkpoint_weight_scale_layout"):
        return Layout(recorded == "swizzled", high_first)
    # Only the diffusion export, which puts its settings in the header, may swizzle unannounced.
    is_diffusion_export = "quantization_config" in checkpoint.metadata
    return Layout(_swizzled_by_shape(checkpoint) if is_diffusion_export else False, high_first)


def _swizzled_by_shape(checkpoint: Checkpoint) -> bool | None:
    """Swizzled scales are padded to whole tiles, so a partial tile reveals the layout."""
    for name, data in checkpoint.tensors.items():
        scales = checkpoint.find(f"{name}_scale")
        if scales and f"{name}_scale_2" in checkpoint.tensors and len(scales.shape) == 2:
            if scales.shape != fp4_weight.swizzled_shape(scales.shape):
                return False
            if _is_padded(data, scales):
                return True
    return None


def _is_padded(data: Stored, scales: Stored) -> bool:
    if len(data.shape) != 2:
        return False
    plain = data.shape[0], data.shape[1] // 8
    return plain != scales.shape == fp4_weight.swizzled_shape(plain)
