"""GGUF files: the `gguf` package reads the header, and FP4 blocks are repacked here."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jax_fp4._arrays.array import FP4Array
from jax_fp4._checkpoints import files, fp4_weight, leftovers
from jax_fp4._checkpoints.safetensors_file import DTYPES
from jax_fp4._checkpoints.stored import Entry, Stored, aligned_empty
from jax_fp4_kernels.core.format import FORMATS

# A record has this many blocks: all their scales, then their data. In a block of B elements, byte j
# has element j low and j + B/2 high.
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
    tensors: dict[str, Stored] = {}
    files.merge(tensors, (entry.parts[0] for entry in found))
    # A weight that was cast to floats from NVFP4 keeps its scale, which is then warned of.
    weights = [
        _scaled(entry, _factor(entry, tensors))
        for entry in found
        if entry.kind != entry.parts[0].dtype.name or _factor(entry, tensors)
    ]
    return leftovers.account_for(weights, tensors, None, declared=False)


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
        scales[scales == 0x7F] = 0  # E4M3's NaN is zero to GGUF.
    *rows, k = shape
    return fp4_weight.host_array(
        data.reshape(*rows, k // 2), scales.reshape(*rows, k // FORMATS[format].block_size), format
    )
