"""gpt-oss: MXFP4 experts as `X_blocks [E, N, K/32, 16]` and `X_scales`, or `X.blocks` and so on."""

import dataclasses

import numpy as np

from jax_fp4._checkpoints import fp4_weight
from jax_fp4._checkpoints.checkpoint import Checkpoint, Reader
from jax_fp4._checkpoints.stored import Entry, Stored

TITLE = "gpt-oss"


def matches(checkpoint: Checkpoint) -> bool:
    return checkpoint.method == "mxfp4" or not checkpoint.config


def reader(checkpoint: Checkpoint) -> Reader:
    def read(data: Stored) -> Entry | None:
        packed = data.dtype == np.uint8 and len(data.shape) > 2 and data.shape[-1] == 16
        if not packed or not data.name.endswith(("_blocks", ".blocks")):
            return None
        stem = data.name.removesuffix("blocks")
        rows = dataclasses.replace(data, shape=(*data.shape[:-2], 16 * data.shape[-2]))
        return fp4_weight.entry(
            stem[:-1], "mxfp4", rows, checkpoint.companion(data, f"{stem}scales")
        )

    return read
