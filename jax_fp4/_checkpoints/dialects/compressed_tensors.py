"""compressed-tensors: `weight_packed`, `weight_scale` and `weight_global_scale`, which divides."""

from typing import Any

from jax_fp4._checkpoints import fp4_weight, scaled_weight
from jax_fp4._checkpoints.checkpoint import (
    Checkpoint,
    Reader,
    dig,
    expect,
    sections,
    tile,
)
from jax_fp4._checkpoints.dialects import compressed_rotations
from jax_fp4._checkpoints.stored import Entry, Stored
from jax_fp4_kernels.core.format import FORMATS

TITLE = "compressed-tensors"
STORED_FORMATS = {"nvfp4": "nvfp4-pack-quantized", "mxfp4": "mxfp4-pack-quantized"}

_FP8_FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized")

rotation_finder = compressed_rotations.finder


def matches(checkpoint: Checkpoint) -> bool:
    if not checkpoint.config:  # Without settings, its MXFP4 cannot be told from its INT4.
        return checkpoint.has("weight_global_scale")
    return checkpoint.method in ("compressed-tensors", "compressed_tensors")


def reader(checkpoint: Checkpoint) -> Reader:
    formats, tiles = _check_settings(checkpoint.config) if checkpoint.config else (["nvfp4"], [])
    return tensor_reader(checkpoint, formats, tiles)


def tensor_reader(
    checkpoint: Checkpoint, formats: list[str], tiles: list[tuple[int, int]]
) -> Reader:
    """Reads FP4 layers in one of `formats`, and FP8 layers scaled by tensor, row or `tiles`."""

    def read(data: Stored) -> Entry | None:
        name = data.name.removesuffix("_packed")
        if not name.endswith("weight"):
            return None
        if name == data.name:
            scales = checkpoint.find(f"{name}_scale") if scaled_weight.is_fp8(data) else None
            return scaled_weight.entry(name, data, scales, tiles) if scales else None
        if not formats:
            return None
        scales = checkpoint.companion(data, f"{name}_scale")
        format = fp4_weight.format_of(scales, formats)
        scaled = FORMATS[format].has_global_scale
        factor = checkpoint.companion(data, f"{name}_global_scale") if scaled else None
        return fp4_weight.entry(name, format, data, scales, factor, divides=True)

    return read


def _check_settings(config: dict[str, Any]) -> tuple[list[str], list[tuple[int, int]]]:
    """The FP4 formats that are declared, and the tiles that FP8 layers may have."""
    expect(config.get("sparsity_config"), format=("dense", None))
    groups = [
        group for group in sections(config, "config_groups").values() if dig(group, "weights")
    ]
    fp4_formats = {stored: format for format, stored in STORED_FORMATS.items()}
    formats, tiles = [], []
    for group in groups or [config]:
        section, weights = group if group.get("format") else config, group.get("weights")
        stored = section.get("format")
        # A group of a mixed checkpoint that names no format is known by its bits.
        if stored == "mixed-precision" and dig(weights, "num_bits") in (4, 8):
            by_block = "nvfp4" if weights.get("group_size") == 16 else "mxfp4"
            stored = _FP8_FORMATS[0] if weights["num_bits"] == 8 else STORED_FORMATS[by_block]
        expect({"format": stored}, format=(*fp4_formats, *_FP8_FORMATS))
        expect(weights, type=("float", None), symmetric=(True, None))
        if stored in _FP8_FORMATS:
            expect(weights, num_bits=(8, None))
            if sizes := dig(weights, "block_structure"):
                tiles.append(tile("block_structure", sizes))
            elif dig(weights, "strategy") == "group":
                tiles.append(tile("group_size", [1, dig(weights, "group_size")]))
        else:
            formats.append(fp4_formats[str(stored)])
            expect(weights, num_bits=(4, None), group_size=(FORMATS[formats[-1]].block_size, None))
    return formats, tiles
