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
from jax_fp4_kernels.core.format import FORMATS

TITLE = "Quark"

_FP8 = ("fp8_e4m3", "fp8_e5m2")


def matches(checkpoint: Checkpoint) -> bool:
    return checkpoint.method == "quark"


def reader(checkpoint: Checkpoint) -> Reader:
    _refuse_online_rotation(checkpoint)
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


def _refuse_online_rotation(checkpoint: Checkpoint) -> None:
    """An offline rotation is folded into the weights, and leaves neither tensors nor layers."""
    setting = "an online rotation turns the inputs of layers"
    for name in checkpoint.tensors:
        layer, _, part = name.rpartition(".")
        if "input_rotation" in part:
            raise UnknownScheme(f"{setting} by {name!r}", layer)
    algorithms = checkpoint.config.get("algo_config")
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if layers := dig(algorithm, "online_config", "online_rotation_layers"):
            raise UnknownScheme(f"{setting} {layers!r:.100}")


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
