"""DeepSeek: FP8 with a scale for each tile, and in V4 MXFP4 experts typed as int8."""

from jax_fp4._checkpoints import fp4_weight, scaled_weight
from jax_fp4._checkpoints.checkpoint import Checkpoint, Reader, expect, tile
from jax_fp4._checkpoints.stored import Entry, Stored

TITLE = "DeepSeek"


def matches(checkpoint: Checkpoint) -> bool:
    return checkpoint.method == "fp8"


def inherited(checkpoint: Checkpoint, data: Stored) -> Entry | None:
    """A layer that another writer copied from an FP8 original, such as a draft layer."""
    scales = checkpoint.find(f"{data.name}_scale_inv") if scaled_weight.is_fp8(data) else None
    return scaled_weight.entry(data.name, data, scales, [(128, 128)]) if scales else None


def reader(checkpoint: Checkpoint) -> Reader:
    expect(checkpoint.config, expert_dtype=("fp4", "mxfp4", "nvfp4", "fp8", None))
    sizes = checkpoint.config.get("weight_block_size")
    tiles = [scaled_weight.MX_TILE, *([tile("weight_block_size", sizes)] if sizes else [])]

    def read(data: Stored) -> Entry | None:
        layer = data.name.removesuffix("weight")
        names = f"{layer}scale", f"{data.name}_scale_inv", f"{data.name}_scale"
        scales = checkpoint.find(*names) if layer != data.name else None
        if scales is None and scaled_weight.is_fp8(data):  # transformers' stacked experts.
            scales = checkpoint.find(f"{data.name}_scale_inv")
        if scales is None or f"{data.name}_scale_2" in checkpoint.tensors:  # That is ModelOpt's.
            return None
        if scaled_weight.is_fp8(data):
            return scaled_weight.entry(data.name, data, scales, tiles)
        if data.dtype.name in ("int8", "uint8"):
            return fp4_weight.entry(data.name, "mxfp4", data.as_bytes(), scales)
        return None

    return read
