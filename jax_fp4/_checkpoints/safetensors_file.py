"""The safetensors container: eight bytes of length, a JSON header, then the tensors' bytes.

The `safetensors` package is not used, because it cannot give float8 tensors to NumPy, does not say
which tensor is at fault, and writes only when every tensor is in host memory at once.
"""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax
import ml_dtypes
import numpy as np

from jax_fp4._checkpoints.stored import Stored, fault

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
METADATA = "__metadata__"

_LARGEST_HEADER = 100_000_000  # The format's own limit.
_MOST_AXES = 32
_OTHER_FILES = {
    b"version https://": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    b"PK\x03\x04": "a zip or PyTorch archive. Nothing is unpickled here: save it as safetensors",
}


def read_header(file: Path) -> tuple[dict[str, Stored], dict[str, Any]]:
    """A file's tensors, in the order of their bytes, and its metadata."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        opening = stream.read(16)
        length = int.from_bytes(opening[:8], "little")
        if length > _LARGEST_HEADER or 8 + length > size:
            kinds = (kind for magic, kind in _OTHER_FILES.items() if opening.startswith(magic))
            kind = next(kinds, "not a safetensors file, or is truncated within its header")
            raise ValueError(f"{file} is {kind}.")
        stream.seek(8)
        try:
            header = json.loads(stream.read(length).decode())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file} has a damaged safetensors header: {error}") from None
    if not isinstance(header, dict):
        raise ValueError(f"{file} has a damaged safetensors header: it is not a JSON object.")
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise ValueError(f"{file} has a damaged safetensors header: {METADATA} is not an object.")

    end = 8 + length
    tensors = [_locate(file, name, record, end) for name, record in header.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    for tensor in tensors:
        if tensor.offset != end:
            raise tensor.fault(f"starts at byte {tensor.offset}, not {end}: the header is damaged.")
        end += tensor.nbytes
        if end > size:
            raise tensor.fault(
                f"ends at byte {end}, but the file is truncated at {size}. Download it again."
            )
    if end != size:
        raise ValueError(f"{file} has {size - end} bytes after its last tensor: it is damaged.")
    return {tensor.name: tensor for tensor in tensors}, metadata


def are_sizes(values: Any) -> bool:
    """Whether a JSON value is a list of counts."""
    return isinstance(values, list) and all(type(n) is int and n >= 0 for n in values)


def _locate(file: Path, name: str, record: Any, base: int) -> Stored:
    match record:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [start, end]} if (
            are_sizes(shape)
            and are_sizes([start, end])
            and len(shape) <= _MOST_AXES
            and math.prod(filter(None, shape))
            < 2**56  # The file's size does not limit an empty one.
        ):
            if dtype not in DTYPES:
                raise fault(file, name, f"has dtype {dtype!r}; those read are {', '.join(DTYPES)}.")
            tensor = Stored(file, name, DTYPES[dtype], tuple(shape), base + start)
            if tensor.nbytes != end - start:
                raise tensor.fault(f"takes {end - start} bytes, which is not {dtype} {shape}.")
            return tensor
    raise fault(file, name, f"has a damaged header record: {record!r:.200}")


def write(
    stream: BinaryIO,
    likes: Mapping[str, Any],
    tensors: Iterable[tuple[str, np.ndarray | jax.Array]],
    metadata: Mapping[str, str],
) -> None:
    """Writes the tensors in the order that they come, bringing one at a time to the host.

    Args:
        likes: for each name, something with the tensor's shape and dtype.
    """
    # The widest elements go first, which leaves every tensor aligned to its own.
    header: dict[str, Any] = {METADATA: dict(metadata)}
    end = 0
    for name, like in sorted(likes.items(), key=lambda pair: (-pair[1].dtype.itemsize, pair[0])):
        start, end = end, end + math.prod(like.shape) * like.dtype.itemsize
        header[name] = {
            "dtype": DTYPE_NAMES[like.dtype],
            "shape": like.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for name, tensor in tensors:
        stream.seek(8 + len(text) + header[name]["data_offsets"][0])
        stream.write(np.ascontiguousarray(to_host(tensor)).reshape(-1).view(np.uint8).data)
        del tensor  # Before the next is made.


def to_host(tensor: Any) -> np.ndarray:
    # A JAX array caches its host copy for as long as it lives, so convert a temporary copy instead.
    copy = jax.device_put(tensor, may_alias=False) if isinstance(tensor, jax.Array) else tensor
    return np.asarray(copy)
