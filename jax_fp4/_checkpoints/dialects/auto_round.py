"""Intel AutoRound: the tensors of compressed-tensors, under settings of its own."""

import re

from jax_fp4._checkpoints import scaled_weight
from jax_fp4._checkpoints.checkpoint import Checkpoint, Reader, UnknownScheme, expect, sections
from jax_fp4._checkpoints.dialects import compressed_tensors
from jax_fp4_kernels.core.format import FORMATS

TITLE = "AutoRound"

# A suffix names the way in which the scales were chosen, which does not affect decoding.
_DATA_TYPE = re.compile(r"(?P<family>nv|mx)_fp[48]?(_rceil|_with_static_gs)?")
_TRANSFORM_SETTING = re.compile("rotation|hadamard|spinquant|transform")


def matches(checkpoint: Checkpoint) -> bool:
    return checkpoint.method in ("auto-round", "auto_round")


def reader(checkpoint: Checkpoint) -> Reader:
    for key, value in checkpoint.config.items():
        if value and _TRANSFORM_SETTING.search(key):
            raise UnknownScheme(f"{key} may transform the activations at run time")
    formats = set()
    for layer, own in [("", None), *sections(checkpoint.config, "extra_config").items()]:
        settings = checkpoint.config | (own if isinstance(own, dict) else {})
        if settings.get("bits") in (16, 32):  # The layer was left dense.
            continue
        data_type = _DATA_TYPE.fullmatch(str(settings.get("data_type")))
        if data_type is None:
            found = settings.get("data_type")
            raise UnknownScheme(f"data_type is {found!r:.100} and not 'nv_fp' or 'mx_fp'", layer)
        format = f"{data_type['family']}fp4"
        expect(settings, layer, bits=(4, 8, None), group_size=(FORMATS[format].block_size, None))
        formats.add(format)
    return compressed_tensors.tensor_reader(checkpoint, sorted(formats), [scaled_weight.MX_TILE])
