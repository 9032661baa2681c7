"""How other tools store quantised weights in safetensors: one module for each.

A dialect has a `TITLE`; `matches(checkpoint)`, by its settings or, where there are none, by names
that only it uses; and `reader(checkpoint)`, which raises `UnknownScheme` for a setting that it
cannot honour. Several may match one checkpoint. Layers are told apart by their dtypes and sibling
tensors, because the layer names in settings overlap, name parents and have other prefixes.
"""

import dataclasses
import fnmatch
import functools
import re

from jax_fp4._checkpoints import leftovers
from jax_fp4._checkpoints.checkpoint import Checkpoint, Reader, UnknownScheme
from jax_fp4._checkpoints.dialects import (
    comfyui,
    compressed_tensors,
    deepseek,
    gpt_oss,
    inkling,
    mlx,
    modelopt,
    quark,
    torchao,
)
from jax_fp4._checkpoints.stored import Entry, Stored

# The first to know a tensor reads it. The last three take a packed `weight` for their own.
DIALECTS = (comfyui, torchao, mlx, gpt_oss, inkling, deepseek, compressed_tensors, modelopt, quark)
LAYOUTS = ("modelopt", "modelopt_swizzled", "comfyui")

_DATA_SUFFIX = re.compile(r"(_packed|[._]blocks)$")


def entries(checkpoint: Checkpoint) -> list[Entry]:
    """The arrays that a checkpoint's tensors make."""
    dialects = [dialect for dialect in DIALECTS if dialect.matches(checkpoint)]
    try:
        if checkpoint.config and not dialects:
            raise UnknownScheme(f"quant_method is {checkpoint.method!r:.100}")
        readers = [dialect.reader(checkpoint) for dialect in dialects]
    except UnknownScheme as setting:
        raise ValueError(
            f"{checkpoint.source}: {setting}, so {_example(checkpoint, setting.layer)} cannot be "
            f"decoded. jax_fp4 reads the FP4 and FP8 schemes of "
            f"{', '.join(dialect.TITLE for dialect in DIALECTS)} and GGUF."
        ) from None
    if checkpoint.config:
        readers.append(functools.partial(deepseek.inherited, checkpoint))
    weights = [w for tensor in checkpoint.tensors.values() if (w := _weight(tensor, readers))]
    context = f"no quantization_config in {checkpoint.folder / 'config.json'} says how to read it"
    if checkpoint.config:
        context = f"{checkpoint.source} declares the scheme of {dialects[-1].TITLE}"
    return leftovers.account_for(
        weights, checkpoint.tensors, context, declared=bool(checkpoint.config)
    )


def _weight(tensor: Stored, readers: list[Reader]) -> Entry | None:
    try:
        return next(filter(None, (read(tensor) for read in readers)), None)
    except ValueError as error:
        name = _DATA_SUFFIX.sub("", tensor.name)
        return dataclasses.replace(Entry.dense(tensor), name=name, error=error)


def _example(checkpoint: Checkpoint, layer: str) -> str:
    """A tensor that an unknown setting is for. Beside FP4, signed integers are the likeliest."""
    packed = [
        t for t in checkpoint.tensors.values() if t.dtype.kind in "iu" or t.dtype.itemsize == 1
    ]
    tensor = max(
        packed or checkpoint.tensors.values(),
        key=lambda t: (
            fnmatch.fnmatchcase(t.name, f"*{layer}*"),
            "weight" in t.name,
            t.dtype.kind == "i" and len(t.shape) > 1,
            t.nbytes,
        ),
    )
    return f"tensor {tensor.name!r} of {tensor.file.name}"
