"""NVIDIA ModelOpt: `weight`, `weight_scale` and, for NVFP4, `weight_scale_2`, which multiplies."""

import numpy as np

from jax_fp4._checkpoints import fp4_weight, scaled_weight
from jax_fp4._checkpoints.checkpoint import Checkpoint, Reader, dig, expect, sections, tile
from jax_fp4._checkpoints.stored import Entry, Stored

TITLE = "ModelOpt"

_NVFP4 = ("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ", "NVFP4_SVD")
_MXFP4 = ("MXFP4", "mxfp4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")
_TILED_FP8 = ("FP8_BLOCK_SCALES", "FP8_PB_WO", "fp8_pb_wo")
_ALGORITHMS = (*_NVFP4, *_MXFP4, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", *_TILED_FP8)
_UNPROVEN = (
    "is read in ModelOpt's plain layout, but nothing in the file proves that: ComfyUI and "
    "ModelOpt's diffusion export use the same names and shapes for other layouts. Pass "
    "layout='modelopt', 'modelopt_swizzled' or 'comfyui' to say which it is."
)


def matches(checkpoint: Checkpoint) -> bool:
    if not checkpoint.config:
        return checkpoint.has("weight_scale_2")
    return checkpoint.method in ("modelopt", "modelopt_fp4") or "quant_algo" in checkpoint.config


def reader(checkpoint: Checkpoint) -> Reader:
    algorithms, tiles = _check_settings(checkpoint) if checkpoint.config else (set(), [])
    swizzled = _is_swizzled(checkpoint)
    high_first = checkpoint.layout is None and bool(checkpoint.config.get("swap_weight_nibbles"))

    def read(data: Stored) -> Entry | None:
        # Llama 4 and gpt-oss keep a layer's experts in one `[E, K, N]` tensor with no `.weight`.
        fused = (
            not data.name.endswith("weight") or f"{data.name}_weight_scale" in checkpoint.tensors
        )
        stem = f"{data.name}_weight" if fused else data.name
        names = f"{stem}_scale", f"{stem}_scale_inv"
        if data.name.endswith("_scale") or (fused and checkpoint.find(*names) is None):
            return None
        if scaled_weight.is_fp8(data) and (scales := checkpoint.find(*names)):
            if fused and max(scales.shape[1:], default=1) > 1:
                raise scales.fault("scales fused FP8 experts along an axis that is not recorded.")
            return scaled_weight.entry(data.name, data, scales, tiles)
        if data.dtype != np.uint8 or not (checkpoint.config or checkpoint.find(*names)):
            return None
        scales = checkpoint.companion(data, names[0])
        if algorithms & set(_MXFP4) and scales.dtype.name != "float8_e4m3fn" and not fused:
            return fp4_weight.entry(data.name, "mxfp4", data, scales)
        if not checkpoint.config and checkpoint.layout is None and _is_padded(data, scales):
            raise scales.fault(
                "is swizzled, and nothing says in which order the weight's nibbles are. Pass "
                "layout='comfyui' or 'modelopt_swizzled'."
            )
        factor = checkpoint.companion(data, f"{stem}_scale_2")
        order = {"swizzled": bool(swizzled), "high_first": high_first, "transposed": fused}
        weight = fp4_weight.entry(data.name, "nvfp4", data, scales, factor, **order)
        return weight.cautioned(_UNPROVEN) if swizzled is None and len(data.shape) == 2 else weight

    return read


def _check_settings(checkpoint: Checkpoint) -> tuple[set[str], list[tuple[int, int]]]:
    """The algorithms that are declared, and the tiles that FP8 layers may have."""
    # SGLang adds these two to a diffusion model's settings.
    expect(checkpoint.config, swap_weight_nibbles=(False, True, None))
    expect(checkpoint.config, checkpoint_weight_scale_layout=("linear", "swizzled", None))
    layers = {"": checkpoint.config}
    if checkpoint.config.get("quant_algo") == "MIXED_PRECISION":
        layers = sections(checkpoint.config, "quantized_layers")
    tiles = {(128, 128), scaled_weight.MX_TILE}
    for layer, settings in layers.items():
        # Some diffusion exports name no algorithm, nor does one that quantises only the KV cache.
        expect(settings, layer, quant_algo=(*_ALGORITHMS, None))
        algorithm, size = dig(settings, "quant_algo"), dig(settings, "group_size")
        if algorithm in _NVFP4 + _MXFP4:
            expect(settings, layer, group_size=(16 if algorithm in _NVFP4 else 32, None))
        elif algorithm in _TILED_FP8 and size is not None:
            tiles.add(tile("group_size", [size, size]))
    return {dig(settings, "quant_algo") for settings in layers.values()}, sorted(tiles)


def _is_swizzled(checkpoint: Checkpoint) -> bool | None:
    """None if that is not known. Only the export that writes settings in the header may not say."""
    if checkpoint.layout is not None:
        return checkpoint.layout == "modelopt_swizzled"
    if recorded := checkpoint.config.get("checkpoint_weight_scale_layout"):
        return recorded == "swizzled"
    if checkpoint.config and "quantization_config" not in checkpoint.metadata:
        return False
    for name, data in checkpoint.tensors.items():
        scales = checkpoint.find(f"{name}_scale")
        if scales and f"{name}_scale_2" in checkpoint.tensors and len(scales.shape) == 2:
            if scales.shape != fp4_weight.swizzled_shape(scales.shape):
                return False
            if checkpoint.config and _is_padded(data, scales):
                return True
    return None


def _is_padded(data: Stored, scales: Stored) -> bool:
    """Whether the scales have a shape that only swizzling gives."""
    if len(data.shape) != 2:
        return False
    plain = data.shape[0], data.shape[1] // 8
    return plain != scales.shape == fp4_weight.swizzled_shape(plain)
