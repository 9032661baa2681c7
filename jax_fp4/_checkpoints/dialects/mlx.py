"""MLX: `weight` in uint32 words and `scales`, with `biases` for its affine integers."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from jax_fp4._checkpoints import fp4_weight, scaled_weight
from jax_fp4._checkpoints.checkpoint import Checkpoint, Reader, expect
from jax_fp4._checkpoints.stored import CHUNK, Entry, Stored, aligned_empty

TITLE = "MLX"

_MODES = ("affine", "mxfp4", "nvfp4", "mxfp8", None)
_MODE_BY_WORDS_IN_A_BLOCK = {2: "nvfp4", 4: "mxfp4", 8: "mxfp8"}


def matches(checkpoint: Checkpoint) -> bool:
    if not checkpoint.config:
        return checkpoint.metadata.get("format") == "mlx"
    is_its_own = checkpoint.method is None and "bits" in checkpoint.config
    return is_its_own or (checkpoint.method == "mxfp4" and checkpoint.has(".scales"))


def reader(checkpoint: Checkpoint) -> Reader:
    for layer, settings in (checkpoint.config | {"": checkpoint.config}).items():
        expect(settings, layer, mode=_MODES)

    def read(data: Stored) -> Entry | None:
        layer = data.name.removesuffix(".weight")
        if layer == data.name or data.dtype != np.uint32 or len(data.shape) < 2:
            return None
        scales = checkpoint.companion(data, f"{layer}.scales")
        if scales.dtype != np.uint8:
            own = checkpoint.config.get(layer)
            biases = checkpoint.companion(data, f"{layer}.biases")
            return _affine(
                data, scales, biases, own if isinstance(own, dict) else checkpoint.config
            )
        words = data.shape[-1] / max(math.prod(scales.shape[-1:]), 1)
        mode = _MODE_BY_WORDS_IN_A_BLOCK.get(words, "mxfp4")  # type: ignore[call-overload]
        if mode == "mxfp8":
            data = fp4_weight.as_e4m3(data.as_bytes())
            return scaled_weight.entry(data.name, data, scales, [scaled_weight.MX_TILE])
        factor = None
        if mode == "nvfp4":
            scales = fp4_weight.as_e4m3(scales)
            factor = checkpoint.find(f"{layer}.global_scale")  # It is the largest magnitude.
        return fp4_weight.entry(
            data.name, mode, data.as_bytes(), scales, factor, unit=fp4_weight.LARGEST_NVFP4
        )

    return read


def _affine(data: Stored, scales: Stored, biases: Stored, settings: dict[str, Any]) -> Entry:
    """`level * scale + bias`, where the levels are a little-endian stream of `bits` each."""
    bits, group = settings.get("bits"), settings.get("group_size")
    if settings.get("mode", "affine") != "affine" or bits is None or group is None:
        raise data.fault(
            "is MLX's affine integers, but no config.json gives their bits and groups."
        )
    known = bits in (2, 3, 4, 5, 6, 8) and group in (32, 64, 128)
    *rows, words = data.shape
    k = 32 * words // int(bits) if known else 0
    if not k or not scales.shape == biases.shape == (*rows, k / group) or k * bits != 32 * words:
        raise data.fault(
            f"({data.describe()}) with scales {list(scales.shape)} and biases {list(biases.shape)} "
            f"is not MLX's affine integers of {bits!r:.20} bits in groups of {group!r:.20}."
        )
    width, size = int(bits), int(group)

    def read() -> np.ndarray:
        steps, offsets = (part.read().reshape(-1, k // size, 1) for part in (scales, biases))
        values = aligned_empty((math.prod(rows), k // size, size), ml_dtypes.bfloat16)
        for span, chunk in data.as_bytes().chunks(CHUNK // 8):
            # Eight levels fill `width` bytes.
            eights = np.zeros((chunk.size // width, 8), np.uint8)
            eights[:, :width] = chunk.reshape(-1, width)
            levels = (eights.view("<i8") >> (width * np.arange(8))) & (2**width - 1)
            levels = levels.astype(np.float32).reshape(-1, k // size, size)
            values[span] = levels * steps[span].astype("f4") + offsets[span].astype("f4")
        return values.reshape(*rows, k)

    return Entry(data.name, (data, scales, biases), (*rows, k), "bfloat16", read)
