"""A plan: the steps that compute a problem, as data that the generic launcher runs."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jax_fp4_kernels.core.problem import round_up


@dataclass(frozen=True)
class Binary:
    """A cubin or an AMD code object, with its PTX or AMDGCN text and the compiler that made it.

    `metadata` is what a plan needs to know from the compiler, such as a symbol or a count of
    shared bytes. It is cached with the image.
    """

    image: bytes = field(repr=False)
    assembly: str = field(repr=False)
    compiler: str
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Pointer:
    """An address `offset` bytes into a buffer of the problem, or into "scratch". None is null."""

    buffer: str | None
    offset: int = 0

    def __add__(self, nbytes: int) -> "Pointer":
        """The address `nbytes` further on. A null pointer stays null."""
        return Pointer(self.buffer, self.offset + nbytes) if self.buffer else self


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
    """The fields of a tiled TMA descriptor, passed by value. Elements out of bounds read as zero.

    Attributes:
        base: where the tensor starts.
        itemsize: 1, 2 or 4; elements are moved as unsigned integers.
        shape: extents, innermost first.
        strides: in bytes, for every axis but the innermost.
        box: the extents of one copy, innermost first.
        swizzle: 0, 32, 64 or 128 bytes.
        l2_promotion: 0, 64, 128 or 256 bytes.
        padded_fp4: the bytes are pairs of FP4 codes, and the copy leaves a gap of 8 bytes after
            every 8, as Blackwell needs beside an FP8 operand. The innermost extent of `shape`
            still counts bytes, and that of `box` counts codes.
    """

    base: Pointer
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 0
    l2_promotion: int = 128
    padded_fp4: bool = False


Argument = Pointer | Scalar | TensorMap


@dataclass(frozen=True)
class Launch:
    """One kernel launch.

    Attributes:
        grid: blocks along each axis, a multiple of `cluster`.
        threads: threads in a block.
        dependent: allow the kernel to start before the one ahead of it ends. It must then run
            `griddepcontrol.wait` before it touches a buffer that an unfinished kernel may use. A
            plan's last launch must never run `griddepcontrol.launch_dependents`: XLA's next kernel
            may be a dependent launch too, and its read-only loads may be hoisted above its wait.
        slot_bytes: every argument starts at a multiple of this, for AMD code objects that take
            one padded struct.
    """

    binary: Binary
    symbol: str
    grid: tuple[int, int, int]
    threads: int
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0
    cluster: tuple[int, int, int] = (1, 1, 1)
    dependent: bool = False
    slot_bytes: int = 1

    def layout(self) -> tuple[tuple[int, int], ...]:
        """Each argument's offset and size in the argument block. The gaps hold zeros."""
        places, end = [], 0
        for argument in self.arguments:
            if isinstance(argument, Scalar):
                size = len(argument.value)
            else:
                size = 8 if isinstance(argument, Pointer) else 128
            start = round_up(end, max(size, self.slot_bytes))
            places.append((start, size))
            end = start + size
        return tuple(places)

    def moved(self, places: Mapping[str, Pointer]) -> "Launch":
        """The same launch with these buffers at other addresses."""

        def move(argument: Any) -> Any:
            if isinstance(argument, TensorMap):
                return replace(argument, base=move(argument.base))
            if isinstance(argument, Pointer) and argument.buffer and argument.buffer in places:
                return places[argument.buffer] + argument.offset
            return argument

        return replace(self, arguments=tuple(map(move, self.arguments)))


@dataclass(frozen=True)
class Memset:
    start: Pointer
    nbytes: int
    byte: int = 0


@dataclass(frozen=True)
class Strided:
    """An address for each batch entry, `stride` bytes apart. With 0 they share one."""

    start: Pointer = NULL
    stride: int = 0


@dataclass(frozen=True)
class BlasMatmul:
    """`out[l] = alpha[l] * a[l] @ b[l].T + bias`, summed in float32 in a fixed order, by cuBLASLt
    or, on an AMD GPU, hipBLASLt.

    `a [m, k]`, `b [n, k]` and `out [m, n]` are row-major. Each of their rows starts at a multiple
    of 16 bytes, and so does each batch entry of the operands, the scales and the result.

    Attributes:
        dtype: of both operands: "nvfp4" (Blackwell), "mxfp4" (gfx950), "fp8" (E4M3, NVIDIA), or,
            without scales, "bfloat16", "float16" or "float32" (multiplied as TF32).
        out_dtype: "bfloat16", "float16" or "float32".
        workspace_bytes: at least 512, because the launcher reserves the first 512 for itself.
        a_scales, b_scales: for "nvfp4", E4M3 in the blocked layout, with finite padding. For
            "mxfp4", E8M0 in the plain layout. For "fp8", both null, or both a float32 for each
            row (Hopper only).
        alpha: float32 on the device, or null for 1.
        alpha_per_column: whether `alpha` holds `n` factors, as hipBLASLt requires, or one.
        b_transposed: a dense `b` is given as `[k, n]`.
        out_pitch: elements from one row of `out` to the next, if more than `n`.
        bias: null, or `[n]` of `out_dtype`.
        groups: null, or for a grouped NVFP4 product a table that an earlier launch has written.
            `batch` then counts the groups, and `m` the rows of them all. The table has ten arrays,
            each with an entry for every group and padded to a multiple of 4 entries. Seven hold the
            64-bit addresses of `a`, `b`, `out`, `a_scales`, `b_scales`, `alpha` and a float32 zero.
            Three hold `m`, `n` and `k` as int32. The other fields only name the whole buffers.
    """

    batch: int
    m: int
    n: int
    k: int
    dtype: str
    out_dtype: str
    a: Strided
    b: Strided
    out: Strided
    workspace: Pointer
    workspace_bytes: int
    a_scales: Strided = Strided()
    b_scales: Strided = Strided()
    alpha: Strided = Strided()
    alpha_per_column: bool = False
    b_transposed: bool = False
    out_pitch: int | None = None
    bias: Pointer = NULL
    groups: Pointer = NULL

    @staticmethod
    def table_bytes(groups: int) -> int:
        return round_up(groups, 4) * (7 * 8 + 3 * 4)


Step = Launch | Memset | BlasMatmul


@dataclass(frozen=True)
class LaunchPlan:
    """Steps that run in order on one stream. Scratch comes from XLA, uninitialised."""

    steps: tuple[Step, ...]
    scratch_bytes: int = 0

    def moved(self, places: Mapping[str, Pointer]) -> "LaunchPlan":
        """The same plan with these buffers at other addresses. All its steps must be launches."""
        launches = [step.moved(places) for step in self.steps if isinstance(step, Launch)]
        assert len(launches) == len(self.steps)
        return replace(self, steps=tuple(launches))


class Scratch:
    """Hands out regions of a plan's scratch buffer."""

    def __init__(self) -> None:
        self.nbytes = 0

    def take(self, nbytes: int) -> Pointer:
        start = round_up(self.nbytes, 256)
        self.nbytes = start + nbytes
        return Pointer("scratch", start)
