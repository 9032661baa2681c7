"""GGUF files: the `gguf` package reads the header, and MXFP4 blocks are repacked here."""

import functools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jax_fp4._arrays.array import FP4Array
from jax_fp4._checkpoints import files
from jax_fp4._checkpoints.safetensors_file import DTYPES
from jax_fp4._checkpoints.stored import Entry, Stored, aligned_bytes, fault, host_array

_BLOCK_BYTES = 17  # An E8M0 scale, then 16 bytes: byte j has element j low and j + 16 high.
_CHUNK_BLOCKS = 1 << 14  # Repacked at once, so that the temporaries stay in the CPU's cache.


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
    found = []
    for file in parts:
        reader = _open(gguf, file)
        if reader.byte_order != "I":
            raise ValueError(f"{file} is big-endian. Convert it with `gguf-convert-endian`.")
        split = reader.get_field("split.count")
        if split is not None and split.contents() not in (0, len(parts)):
            raise ValueError(
                f"{file} is one of {split.contents()} parts. Keep them together, under their "
                "original names, which end like -00001-of-00002.gguf."
            )
        found += [_entry(gguf, file, tensor) for tensor in reader.tensors]
    return found


def _open(gguf: Any, file: Path) -> Any:
    size = file.stat().st_size

    class Reader(gguf.GGUFReader):
        """Stops at the end of the file, where the base class reads on through empty arrays."""

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            if int(offset) + int(count) * np.dtype(dtype).itemsize > size:
                raise EOFError(f"the file is truncated at byte {size}")
            return super()._get(offset, dtype, count, override_order)

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            tensors = {}
            for field in fields:  # One at a time, to know which is at fault.
                try:
                    super()._build_tensors(start, [field])
                except (ValueError, EOFError) as error:
                    raise ValueError(f"tensor {field.name!r}: {error}") from None
                if field.name in tensors:
                    raise ValueError(f"tensor {field.name!r} appears twice")
                (tensors[field.name],) = self.tensors
            self.tensors: list[Any] = list(tensors.values())

    try:
        with np.errstate(over="raise"):
            return Reader(file)
    except (ValueError, EOFError, LookupError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"{file} cannot be read as GGUF: {error}") from None


def _entry(gguf: Any, file: Path, tensor: Any) -> Entry:
    kind = tensor.tensor_type
    shape = tuple(reversed(tensor.shape.tolist()))  # GGUF lists the fastest axis first.
    if kind.name in DTYPES:
        return Entry.dense(Stored(file, tensor.name, DTYPES[kind.name], shape, tensor.data_offset))
    raw = Stored(file, tensor.name, np.dtype(np.uint8), tensor.data.shape, tensor.data_offset)
    if kind.name == "MXFP4":
        return Entry(tensor.name, (raw,), functools.partial(_read_mxfp4, raw))

    def dequantize() -> np.ndarray:
        try:
            return gguf.quants.dequantize(raw.read(), kind)
        except NotImplementedError:
            raise fault(file, raw.name, f"is {kind.name}, which `gguf` cannot decode.") from None

    return Entry(tensor.name, (raw,), dequantize)


def _read_mxfp4(raw: Stored) -> FP4Array:
    *rows, blocks = *raw.shape[:-1], raw.shape[-1] // _BLOCK_BYTES
    count = math.prod(rows) * blocks
    data, scales = aligned_bytes(16 * count).reshape(count, 2, 8), aligned_bytes(count)
    for start in range(0, count, _CHUNK_BLOCKS):
        span = slice(start, min(start + _CHUNK_BLOCKS, count))
        chunk = replace(
            raw, shape=(span.stop - start, _BLOCK_BYTES), offset=raw.offset + start * _BLOCK_BYTES
        ).read()
        even, odd = chunk[:, 1::2], chunk[:, 2::2]
        scales[span] = chunk[:, 0]
        data[span, 0] = (even & 0x0F) | (odd << 4)
        data[span, 1] = (even >> 4) | (odd & 0xF0)
    return host_array(
        data.reshape(*rows, 16 * blocks), scales.reshape(*rows, blocks), None, "mxfp4"
    )
