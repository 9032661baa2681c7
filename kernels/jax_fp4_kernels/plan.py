"""A plan: the steps that compute a problem, as data that the generic launcher runs."""

import struct
from dataclasses import dataclass, field

from jax_fp4_kernels.problem import round_up


@dataclass(frozen=True)
class Binary:
    """A cubin or an AMD code object, with its PTX or AMDGCN text and the compiler that made it."""

    image: bytes = field(repr=False)
    assembly: str = field(repr=False)
    compiler: str


@dataclass(frozen=True)
class Pointer:
    """An address `offset` bytes into a buffer of the problem, or into "scratch". None is null."""

    buffer: str | None
    offset: int = 0


NULL = Pointer(None)


@dataclass(frozen=True)
class Scalar:
    """An argument known when planning, as its little-endian bytes, aligned to its own size."""

    value: bytes


def i32(value: int) -> Scalar:
    return Scalar(struct.pack("<i", value))


def i64(value: int) -> Scalar:
    return Scalar(struct.pack("<q", value))


def f32(value: float) -> Scalar:
    return Scalar(struct.pack("<f", value))


@dataclass(frozen=True)
class TensorMap:
    """A recipe for a tiled TMA descriptor, passed by value. Elements out of bounds read as zero.

    Attributes:
        base: where the tensor starts.
        itemsize: 1, 2 or 4; elements are moved as unsigned integers.
        shape: extents, innermost first.
        strides: in bytes, for every axis but the innermost.
        box: the extents of one copy, innermost first.
        swizzle: 0, 32, 64 or 128 bytes.
        l2_promotion: 0, 64, 128 or 256 bytes.
    """

    base: Pointer
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 0
    l2_promotion: int = 128


Argument = Pointer | Scalar | TensorMap


@dataclass(frozen=True)
class Launch:
    """One kernel launch.

    Attributes:
        grid: blocks along each axis, a multiple of `cluster`.
        threads: threads in a block.
        dependent: allow the kernel to start before the one ahead of it ends. It must then run
            `griddepcontrol.wait` before it reads or writes any buffer.
    """

    binary: Binary
    symbol: str
    grid: tuple[int, int, int]
    threads: int
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0
    cluster: tuple[int, int, int] = (1, 1, 1)
    dependent: bool = False


@dataclass(frozen=True)
class Memset:
    start: Pointer
    nbytes: int
    byte: int = 0


Step = Launch | Memset


@dataclass(frozen=True)
class Plan:
    """Steps that run in order on one stream. Scratch comes from XLA, uninitialised."""

    steps: tuple[Step, ...]
    scratch_bytes: int = 0


class Scratch:
    """Hands out regions of a plan's scratch buffer."""

    def __init__(self) -> None:
        self.nbytes = 0

    def take(self, nbytes: int) -> Pointer:
        start = round_up(self.nbytes, 256)
        self.nbytes = start + nbytes
        return Pointer("scratch", start)
