"""ComfyUI: ModelOpt's names, but with the even element in the high nibble and swizzled scales."""

from typing import Any

import numpy as np

from jax_fp4._checkpoints import fp4_weight, layout, scaled_weight
from jax_fp4._checkpoints.checkpoint import Checkpoint, Reader, dig, parse_json
from jax_fp4._checkpoints.stored import Entry, Stored

TITLE = "ComfyUI"

_FORMATS = ("nvfp4", "mxfp8", "float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
_FORMAT_BY_DTYPE = {
    "uint8": "nvfp4",
    "float8_e4m3fn": "float8_e4m3fn",
    "float8_e5m2": "float8_e5m2",
}
_HARMLESS = {"format", "full_precision_matrix_mult", "group_size", "orig_dtype", "orig_shape"}


def matches(checkpoint: Checkpoint) -> bool:
    return checkpoint.layout == "comfyui" or layout.has_comfyui_marks(checkpoint)


def reader(checkpoint: Checkpoint) -> Reader:
    described = dig(parse_json(checkpoint.metadata.get(layout.COMFYUI_HEADER_KEY)), "layers")

    def settings_of(layer: str) -> Any:
        if marker := checkpoint.find(f"{layer}.comfy_quant"):
            return parse_json(marker.read().tobytes())
        words = layer.split(".")  # The header may leave out a prefix, such as "model.".
        found = (dig(described, ".".join(words[i:])) for i in range(len(words)))
        return next(filter(None, found), {})

    def read(data: Stored) -> Entry | None:
        layer = data.name.removesuffix(".weight")
        names = f"{data.name}_scale", f"{layer}.scale_weight"
        if layer == data.name or data.dtype.itemsize != 1:
            return None
        settings = settings_of(layer)
        if not settings and checkpoint.find(*names) is None:
            return None
        settings = settings if isinstance(settings, dict) else {"format": settings}
        format = settings.get("format") or _FORMAT_BY_DTYPE.get(data.dtype.name)
        unknown = sorted(key for key, value in settings.items() if value and key not in _HARMLESS)
        if format not in _FORMATS or unknown:
            raise data.fault(
                f"is in ComfyUI's scheme {settings!r:.200}, which jax_fp4 does not read. It reads "
                f"{', '.join(_FORMATS)}, without rotation or other options. To load the rest, "
                "leave this layer out with `exclude=`."
            )
        scales = checkpoint.companion(data, *names)
        if format == "nvfp4":
            scales = fp4_weight.as_e4m3(scales)
            factor = checkpoint.companion(data, f"{data.name}_scale_2")
            return fp4_weight.entry(
                data.name, format, data, scales, factor, swizzled=True, high_first=True
            )
        if scaled_weight.is_fp8(data) or (format, data.dtype) == ("int8_tensorwise", np.int8):
            return scaled_weight.entry(data.name, data, scales, swizzled=format == "mxfp8")
        raise data.fault(f"is {data.describe()}, which does not hold ComfyUI's {format}.")

    return read
