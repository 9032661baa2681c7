"""DeepSeek: FP8 with a scale for each tile, and in V4 MXFP4 experts typed as int8."""

import re
from dataclasses import replace

from jax_fp4._checkpoints import fp4_weight, scaled_weight
from jax_fp4._checkpoints.checkpoint import Checkpoint, Reader, dig, expect, tile
from jax_fp4._checkpoints.stored import Entry, Stored
from jax_fp4_kernels.core.problem import ceil_div

TITLE = "DeepSeek"

_TABLE_SHARD = re.compile(r"(?P<table>.+)\.shard_\d+\.weight")


def matches(checkpoint: Checkpoint) -> bool:
    return checkpoint.method == "fp8"


def inherited(checkpoint: Checkpoint, data: Stored) -> Entry | None:
    """A layer that another writer copied from an FP8 original, such as a draft layer."""
    scales = checkpoint.find(f"{data.name}_scale_inv") if scaled_weight.is_fp8(data) else None
    return _tiled(checkpoint, data, scales, [(128, 128)]) if scales else None


def table_shard(checkpoint: Checkpoint, data: Stored) -> Entry | None:
    """A piece of an FP8 table that is stored as `T.shard_{i}.weight`, with one `T.weight_scale`."""
    name = _TABLE_SHARD.fullmatch(data.name)
    scale = name and checkpoint.find(f"{name['table']}.weight_scale")
    if not scale or not scaled_weight.is_fp8(data) or scale.nbytes != scale.dtype.itemsize:
        return None
    return scaled_weight.entry(data.name, data, scale)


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
            return _tiled(checkpoint, data, scales, tiles)
        if data.dtype.name in ("int8", "uint8"):
            return fp4_weight.entry(data.name, "mxfp4", data.as_bytes(), scales)
        return None

    return read


def _tiled(
    checkpoint: Checkpoint, data: Stored, scales: Stored, tiles: list[tuple[int, int]]
) -> Entry:
    """An FP8 weight whose tiles may restart for each key head.

    MiMo's `qkv_proj` is a run of q, k and v rows for each key head. Each run was quantised by
    itself, so it may end in a partial tile. The runs are decoded as a stack of matrices.
    """
    config = checkpoint.model_config
    if data.name.endswith("qkv_proj.weight") and len(data.shape) == len(scales.shape) == 2:
        (n, k), (down, across), rows = data.shape, scales.shape, tiles[-1][0]
        may_restart = "mimo" in str(config.get("model_type")) or down != ceil_div(n, rows)
        for key in ("num_key_value_heads", "swa_num_key_value_heads") if may_restart else ():
            runs = config.get(key) or dig(config, "text_config", key)
            divides = type(runs) is int and runs > 0 and n % runs == 0
            if divides and down == runs * ceil_div(n // runs, rows):
                stack = scaled_weight.entry(
                    data.name,
                    replace(data, shape=(runs, n // runs, k)),
                    replace(scales, shape=(runs, down // runs, across)),
                    tiles[-1:],
                )
                return replace(stack, shape=(n, k), read=lambda: stack.read().reshape(n, k))  # noqa: B023
    return scaled_weight.entry(data.name, data, scales, tiles)
