"""NVIDIA ModelOpt: `weight`, `weight_scale` and, for NVFP4, `weight_scale_2`, which multiplies."""

import numpy as np

from jax_fp4._checkpoints import fp4_weight, layout, scaled_weight
from jax_fp4._checkpoints.checkpoint import Checkpoint, Reader, dig, expect, sections, tile
from jax_fp4._checkpoints.stored import Entry, Stored

TITLE = "ModelOpt"

_NVFP4 = ("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ", "NVFP4_SVD")
_MXFP4 = ("MXFP4", "mxfp4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")
_TILED_FP8 = ("FP8_BLOCK_SCALES", "FP8_PB_WO", "fp8_pb_wo")
_ALGORITHMS = (*_NVFP4, *_MXFP4, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", *_TILED_FP8)
_UNPROVEN = (
    "is NVFP4 in a layout that nothing in the file records. ModelOpt, its diffusion export and "
    "ComfyUI use the same names and shapes for different byte orders. Say which wrote it, with "
    "layout='modelopt', 'modelopt_swizzled' or 'comfyui'."
)


def matches(checkpoint: Checkpoint) -> bool:
    if not checkpoint.config:
        return checkpoint.has("weight_scale_2")
    return checkpoint.method in ("modelopt", "modelopt_fp4") or "quant_algo" in checkpoint.config


def reader(checkpoint: Checkpoint) -> Reader:
    algorithms, tiles = _check_settings(checkpoint) if checkpoint.config else (set(), [])
    swizzled, high_first = layout.resolve(checkpoint)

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
        if None in (swizzled, high_first) and len(data.shape) == 2:
            raise data.fault(_UNPROVEN)
        factor = checkpoint.companion(data, f"{stem}_scale_2")
        order = {"swizzled": bool(swizzled), "high_first": bool(high_first), "transposed": fused}
        return fp4_weight.entry(data.name, "nvfp4", data, scales, factor, **order)

    return read


def _check_settings(checkpoint: Checkpoint) -> tuple[set[str], list[tuple[int, int]]]:
    """The algorithms that are declared, and the tiles that FP8 layers may have."""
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
