"""AMD Quark: `weight` and `weight_scale`, with ModelOpt's `weight_scale_2` for NVFP4."""

from typing import Any

import numpy as np

from jax_fp4._checkpoints import fp4_weight, scaled_weight
from jax_fp4._checkpoints.checkpoint import (
    Checkpoint,
    Reader,
    UnknownScheme,
    dig,
    expect,
    sections,
    tile,
)
from jax_fp4._checkpoints.stored import Entry, Stored
from jax_fp4._checkpoints.transforms import Rotation, RotationFinder
from jax_fp4_kernels.core.format import FORMATS

TITLE = "Quark"

_FP8 = ("fp8_e4m3", "fp8_e5m2")
_SHARED_ROTATION = "shared_input_rotation_"  # It is followed by the matrix's size.


def matches(checkpoint: Checkpoint) -> bool:
    return checkpoint.method == "quark"


def reader(checkpoint: Checkpoint) -> Reader:
    formats, tiles = _check_settings(checkpoint.config)

    def read(data: Stored) -> Entry | None:
        is_fp8 = scaled_weight.is_fp8(data)
        if not data.name.endswith("weight") or not (is_fp8 or (formats and data.dtype == np.uint8)):
            return None
        if is_fp8:
            scales = checkpoint.find(f"{data.name}_scale")
            return scaled_weight.entry(data.name, data, scales, tiles) if scales else None
        scales = checkpoint.companion(data, f"{data.name}_scale")
        format = fp4_weight.format_of(scales, formats)
        scaled = FORMATS[format].has_global_scale
        factor = checkpoint.companion(data, f"{data.name}_scale_2") if scaled else None
        return fp4_weight.entry(data.name, format, data, scales, factor)

    return read


def rotation_finder(checkpoint: Checkpoint) -> RotationFinder:
    """Finds online rotations. An offline one is folded into the weights, and needs nothing."""
    shared = {
        name.rpartition("_")[2]: name for name in checkpoint.tensors if _SHARED_ROTATION in name
    }
    sizes = _rotation_sizes(checkpoint)
    if shared and not sizes:
        raise UnknownScheme(
            f"online_rotation_layers does not say which layers use {_SHARED_ROTATION}*"
        )

    def find(weight: Entry) -> Rotation | None:
        layer = weight.name.removesuffix(".weight")
        names = [f"{layer}.input_rotation"]
        if layer not in sizes and checkpoint.find(*names) is None:
            return None
        names.append(shared.get(str(sizes.get(layer) or weight.shape[-1]), names[0]))
        matrix = checkpoint.companion(weight.parts[0], *names)
        return Rotation(matrix, is_signs=matrix.dtype == np.int8)  # A trained one is float64.

    return find


def _rotation_sizes(checkpoint: Checkpoint) -> dict[str, Any]:
    """The layers that the settings give an online rotation, with its size, or None for all of K."""
    sizes = {}
    algorithms = checkpoint.config.get("algo_config")
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        layers = dig(algorithm, "online_config", "online_rotation_layers") or []
        for layer in layers if isinstance(layers, list) else [layers]:
            if f"{layer}.weight" not in checkpoint.tensors and not checkpoint.is_one_shard:
                raise UnknownScheme(f"online_rotation_layers names {layer!r:.100}, which is absent")
            sizes[str(layer)] = dig(algorithm, "rotation_size")
    return sizes


def _check_settings(config: dict[str, Any]) -> tuple[list[str], list[tuple[int, int]]]:
    """The FP4 formats that are declared, and the tiles that FP8 layers may have."""
    layers = sections(config, "layer_quant_config") | sections(config, "layer_type_quant_config")
    layers[""] = config.get("global_quant_config")
    weights = {layer: w for layer, settings in layers.items() if (w := dig(settings, "weight"))}
    formats, tiles = [], []
    for layer, weight in (weights or {"": None}).items():
        if isinstance(weight, list) and len(weight) == 2:  # The second stage is for the scales.
            expect(weight[0], layer, dtype=("fp4",), group_size=(16,))
            expect(weight[1], layer, dtype=("fp8_e4m3",), is_scale_quant=(True,))
            formats.append("nvfp4")
            continue
        expect(weight, layer, dtype=("fp4", *_FP8, "bfloat16", "float16"))
        if dig(weight, "dtype") == "fp4":
            expect(weight, layer, group_size=(32,), scale_format=("e8m0",), ch_axis=(-1, 1, None))
            formats.append("mxfp4")
        elif dig(weight, "qscheme") == "per_block":
            tiles.append(tile("block_size", dig(weight, "block_size")))
        elif dig(weight, "qscheme") == "per_group":
            tiles.append(tile("group_size", [1, dig(weight, "group_size")]))
        elif dig(weight, "qscheme") == "per_channel":
            expect(weight, layer, ch_axis=(0, None))
    return formats, tiles
