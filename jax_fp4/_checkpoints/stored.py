"""Tensors that are still on disk: where they lie, and what they will become."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jax_fp4._arrays.array import FP4Array, assemble

_ALIGNMENT = 64  # XLA's CPU client adopts a buffer aligned like this, and copies any other.


def fault(file: Path, tensor: str, problem: str) -> ValueError:
    return ValueError(f"{file}: tensor {tensor!r} {problem}")


def aligned_bytes(count: int) -> np.ndarray:
    """An uninitialised buffer that becomes a CPU array without a copy."""
    spare = np.empty(count + _ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % _ALIGNMENT
    return spare[start : start + count]


@dataclass(frozen=True)
class Stored:
    """A row-major, little-endian tensor at a byte offset in a file."""

    file: Path
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def fault(self, problem: str) -> ValueError:
        return fault(self.file, self.name, problem)

    def read(self) -> np.ndarray:
        # Not a memory map: its pages would stay resident, and a file that shrinks would be a crash.
        buffer = aligned_bytes(self.nbytes)
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            if stream.readinto(buffer.data) != self.nbytes:
                raise self.fault("is cut off: the file is truncated. Download it again.")
        return buffer.view(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Entry:
    """One array of a checkpoint, checked as far as the headers allow.

    Attributes:
        name: its key in the result.
        parts: the stored tensors that it is made of, the largest first.
        read: makes it, with NumPy leaves.
    """

    name: str
    parts: tuple[Stored, ...]
    read: Callable[[], np.ndarray | FP4Array]

    @classmethod
    def dense(cls, tensor: Stored) -> "Entry":
        return cls(tensor.name, (tensor,), tensor.read)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


def read_global_scale(tensor: Stored, *, divides: bool = False) -> np.ndarray:
    """The float32 factor that multiplies."""
    stored = tensor.read()
    with np.errstate(all="ignore"):
        factor = stored.astype(np.float32)
        factor = np.asarray(1 / factor if divides else factor)
    bad = ~(np.isfinite(factor) & (factor > 0))
    if bad.any():
        raise tensor.fault(f"must be positive and finite; got {stored[bad][0]}.")
    return factor


def host_array(data: Any, scales: Any, global_scale: Any, format: str) -> FP4Array:
    """`[..., N, K]` from NumPy leaves, which `FP4Array.from_parts` would move to a device."""
    return assemble(data, scales, global_scale, format, (*data.shape[:-1], 2 * data.shape[-1]))
