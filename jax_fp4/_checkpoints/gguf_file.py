"""GGUF files: FP4 blocks are repacked here, and the `gguf` package decodes the other types."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jax_fp4._arrays.array import FP4Array
from jax_fp4._checkpoints import files, fp4_weight, gguf_header, leftovers
from jax_fp4._checkpoints.safetensors_file import DTYPES
from jax_fp4._checkpoints.stored import Entry, Stored, aligned_empty, fault
from jax_fp4_kernels.core.format import FORMATS

# GGUF stores this many blocks together: first their scales, then their data. In a block of B
# elements, byte j has element j in its low nibble and element j + B/2 in its high one.
_BLOCKS_IN_A_RECORD = {"mxfp4": 1, "nvfp4": 4}


def is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(4) == b"GGUF"


def entries(path: Path) -> list[Entry]:
    """The arrays of a file, or of all the parts of a split one."""
    try:
        import gguf
    except ImportError as error:
        raise ImportError(f"{path} is a GGUF file. To read it, run `pip install gguf`.") from error
    parts = files.numbered_parts(path)
    files.require(parts)
    found: list[Entry] = []
    for file in parts:
        settings, records = gguf_header.read(file)
        if (count := settings.get("split.count", 0)) not in (0, len(parts)):
            raise ValueError(
                f"{file} is one of {count} parts. Keep them together, under their "
                "original names, which end like -00001-of-00002.gguf."
            )
        found += [_entry(gguf, file, record) for record in records]
    tensors: dict[str, Stored] = {}
    files.merge(tensors, (entry.parts[0] for entry in found))
    # A weight that was cast to floats from NVFP4 keeps its scale, which is then left over.
    weights = [
        _scaled(entry, _factor(entry, tensors))
        for entry in found
        if entry.kind != entry.parts[0].dtype.name or _factor(entry, tensors)
    ]
    return leftovers.account_for(weights, tensors, None)


def _entry(gguf: Any, file: Path, record: gguf_header.Record) -> Entry:
    name, shape = record.name, record.shape
    try:
        kind = gguf.GGMLQuantizationType(record.kind)
        in_bytes = gguf.quants.quant_shape_to_byte_shape(shape, kind)
    except (ValueError, KeyError) as error:
        raise fault(file, name, f"has a type or shape that `gguf` rejects: {error}.") from None
    raw = Stored(file, name, np.dtype(np.uint8), in_bytes, record.offset)
    if not raw.nbytes or raw.offset + raw.nbytes > file.stat().st_size:
        raise raw.fault("is empty or cut off: the file is truncated or damaged. Download it again.")
    if kind.name in DTYPES:
        return Entry.dense(replace(raw, dtype=DTYPES[kind.name], shape=shape))
    if (format := kind.name.lower()) in FORMATS:
        return Entry(raw.name, (raw,), shape, format, lambda: _repack(raw, shape, format))

    def dequantize() -> np.ndarray:
        values = aligned_empty((math.prod(shape[:-1]), shape[-1]), np.float32)
        try:
            for rows, chunk in raw.chunks():
                values[rows] = gguf.quants.dequantize(chunk, kind)
        except NotImplementedError:
            raise raw.fault(f"is {kind.name}, which `gguf` cannot decode.") from None
        return values.reshape(shape)

    return Entry(raw.name, (raw,), shape, "float32", dequantize)


def _factor(entry: Entry, tensors: dict[str, Stored]) -> Stored | None:
    """NVFP4's global scale is a tensor of its own."""
    names = f"{entry.name.removesuffix('.weight')}.scale", f"{entry.name}.scale"
    return next((tensors[name] for name in names if name in tensors), None)


def _scaled(entry: Entry, factor: Stored | None) -> Entry:
    if entry.kind != "nvfp4" or factor is None:
        return entry
    try:
        fp4_weight.check_global_scale(factor, entry.name, entry.shape)
    except ValueError as error:
        return entry.refused(error)
    raw = entry.parts[0]
    return replace(
        entry,
        parts=(raw, factor),
        read=lambda: fp4_weight.with_global_scale(_repack(raw, entry.shape, "nvfp4"), factor),
    )


def _repack(raw: Stored, shape: tuple[int, ...], format: str) -> FP4Array:
    blocks, half = _BLOCKS_IN_A_RECORD[format], FORMATS[format].block_size // 2
    count = math.prod(shape) // (blocks * FORMATS[format].block_size)
    data, scales = aligned_empty((count, blocks, 2, half // 2)), aligned_empty((count, blocks))
    for span, chunk in replace(raw, shape=(count, blocks * (1 + half))).chunks():
        scales[span] = chunk[:, :blocks]
        codes = chunk[:, blocks:].reshape(-1, blocks, half)
        even, odd = codes[..., 0::2], codes[..., 1::2]
        data[span, :, 0] = (even & 0x0F) | (odd << 4)
        data[span, :, 1] = (even >> 4) | (odd & 0xF0)
    if format == "nvfp4":
        scales[scales == FORMATS[format].nan_scale] = 0  # GGUF reads E4M3's NaN as zero.
    *rows, k = shape
    return fp4_weight.host_array(
        data.reshape(*rows, k // 2), scales.reshape(*rows, k // FORMATS[format].block_size), format
    )
