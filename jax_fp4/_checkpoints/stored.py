"""Tensors that are still on disk, and the arrays that they will be read as."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

_ALIGNMENT = 64  # XLA's CPU client adopts a buffer aligned like this, and copies any other.
CHUNK = 1 << 18  # Elements worked on at once, so that temporaries are small and stay in cache.


def fault(file: Path, tensor: str, problem: str) -> ValueError:
    return ValueError(f"{file}: tensor {tensor!r} {problem}")


def aligned_empty(shape: tuple[int, ...], dtype: Any = np.uint8) -> np.ndarray:
    """An uninitialised array that becomes a CPU array without a copy."""
    count = math.prod(shape) * np.dtype(dtype).itemsize
    spare = np.empty(count + _ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % _ALIGNMENT
    return spare[start : start + count].view(dtype).reshape(shape)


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

    def describe(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    def as_bytes(self) -> "Stored":
        """The same rows, as uint8."""
        last = math.prod(self.shape[-1:]) * self.dtype.itemsize
        return replace(self, dtype=np.dtype(np.uint8), shape=(*self.shape[:-1], last))

    def at(self, index: int) -> "Stored":
        """One entry of the first axis."""
        size = self.nbytes // self.shape[0]
        return replace(self, shape=self.shape[1:], offset=self.offset + index * size)

    def chunks(self, elements: int = CHUNK) -> Iterator[tuple[slice, np.ndarray]]:
        """Reads a few rows at a time, with all the axes but the last merged."""
        rows, width = math.prod(self.shape[:-1]), self.shape[-1]
        step = max(elements // max(width, 1), 1)
        for start in range(0, rows if width else 0, step):
            count = min(step, rows - start)
            offset = self.offset + start * width * self.dtype.itemsize
            chunk = replace(self, shape=(count, width), offset=offset)
            yield slice(start, start + count), chunk.read()

    def read(self) -> np.ndarray:
        # A memory map's pages would stay resident, and it would crash if the file shrank.
        buffer = aligned_empty((self.nbytes,))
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
        kind: its FP4 format, or the name of its dtype.
        read: reads it from the disk, as a NumPy array or a weight with NumPy leaves.
        unapplied: the names of its layer's other tensors, which may change the layer's result.
            It loads only if the user excludes them.
        error: why it cannot be loaded. This is raised only if the array is asked for.
        experts: the entries that it stacks, if any.
    """

    name: str
    parts: tuple[Stored, ...]
    shape: tuple[int, ...]
    kind: str
    read: Callable[[], Any]
    unapplied: tuple[str, ...] = ()
    error: ValueError | None = None
    experts: tuple["Entry", ...] = ()

    @classmethod
    def dense(cls, tensor: Stored) -> "Entry":
        return cls(tensor.name, (tensor,), tensor.shape, tensor.dtype.name, tensor.read)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def refused(self, error: ValueError) -> "Entry":
        return replace(self, error=self.error or error)
