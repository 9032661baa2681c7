"""torchao: `L._weight_qdata` and its siblings, described by JSON in the header under `L.weight`."""

import re

from jax_fp4._checkpoints import fp4_weight, scaled_weight
from jax_fp4._checkpoints.checkpoint import Checkpoint, Reader, dig, parse_json
from jax_fp4._checkpoints.stored import Entry, Stored

TITLE = "torchao"

_DATA = re.compile(r"(?P<layer>.*\.)_(?P<weight>[^.]+)_qdata")


def matches(checkpoint: Checkpoint) -> bool:
    return checkpoint.method == "torchao" or not checkpoint.config


def reader(checkpoint: Checkpoint) -> Reader:
    def read(data: Stored) -> Entry | None:
        if not (parsed := _DATA.fullmatch(data.name)):
            return None
        name, stem = parsed["layer"] + parsed["weight"], data.name.removesuffix("qdata")
        record = parse_json(checkpoint.metadata.get(name))
        kind, swizzled = dig(record, "_type"), bool(dig(record, "_data", "is_swizzled_scales"))
        element = dig(record, "_data", "elem_dtype", "_data") or dig(record, "_data", "elem_dtype")
        block = dig(record, "_data", "block_size")
        match kind, element, block:
            case "NVFP4Tensor", None, 16:
                parts = dig(record, "_tensor_data_names")
                scaled = isinstance(parts, list) and "per_tensor_scale" in parts
                factor = checkpoint.companion(data, f"{stem}per_tensor_scale") if scaled else None
                scales = checkpoint.companion(data, f"{stem}scale")
                return fp4_weight.entry(name, "nvfp4", data, scales, factor, swizzled=swizzled)
            case "MXTensor", "float4_e2m1fn_x2", 32:
                scales = checkpoint.companion(data, f"{stem}scale")
                return fp4_weight.entry(name, "mxfp4", data, scales, swizzled=swizzled)
            case "MXTensor", _, 32 if scaled_weight.is_fp8(data):
                tile = scaled_weight.MX_TILE
            case "Float8Tensor", None, [*_, int(rows), int(columns)] if rows > 0 and columns > 0:
                tile = rows, columns
            case None, _, _:
                raise data.fault(f"is torchao's, but no header describes {name!r}.")
            case _:
                raise data.fault(
                    f"is torchao's {kind!r:.60} with blocks of {block!r:.40}, which jax_fp4 does "
                    "not read. It reads NVFP4Tensor, MXTensor and Float8Tensor."
                )
        if not scaled_weight.is_fp8(data):
            raise data.fault(f"must be FP8 for a Float8Tensor; got {data.describe()}.")
        scales = checkpoint.companion(data, f"{stem}scale")
        return scaled_weight.entry(name, data, scales, [tile], swizzled=swizzled)

    return read
