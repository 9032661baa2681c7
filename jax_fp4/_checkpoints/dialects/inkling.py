"""Inkling: ModelOpt's NVFP4 experts as `X`, `X.scale` and `X.scale2`."""

import numpy as np

from jax_fp4._checkpoints import fp4_weight
from jax_fp4._checkpoints.checkpoint import Checkpoint, Reader
from jax_fp4._checkpoints.stored import Entry, Stored

TITLE = "Inkling"


def matches(checkpoint: Checkpoint) -> bool:
    return "quant_algo" in checkpoint.config or not checkpoint.config


def reader(checkpoint: Checkpoint) -> Reader:
    def read(data: Stored) -> Entry | None:
        names = f"{data.name}.scale", f"{data.name}.scale2"
        if data.dtype != np.uint8 or checkpoint.find(*names) is None:
            return None
        scales, factor = (checkpoint.companion(data, name) for name in names)
        return fp4_weight.entry(data.name, "nvfp4", data, scales, factor)

    return read
