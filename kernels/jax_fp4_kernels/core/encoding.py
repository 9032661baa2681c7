"""Writes a plan as the bytes that the launcher reads (`ffi/gpu/plan.cc`).

Exported programs hold these bytes, so a released version never changes: a new field or kind of
step takes a new version, and the launcher goes on reading the old ones. In version 1 a number is
an unsigned little-endian 64-bit word, and a text or a list starts with its length:

    plan       "JFP4PLAN" version binary_count [input buffer] [output buffer] [step]
    buffer     name bytes alignment
    pointer    buffer offset                 0 is null, then the inputs, then the outputs
    step       0 binary symbol grid*3 cluster*3 threads shared dependent block [argument]
             | 1 pointer bytes value
             | 2 batch m n k dtype out_dtype (pointer stride)*6 pointer workspace_bytes
    argument   offset 0 | offset 1 pointer
             | offset 2 pointer itemsize swizzle l2_promotion [extent] [stride] [box]

Version 2 adds float16 and float32 operands to step 2, and ends that step with
`b_transposed alpha_per_column out_pitch bias`. In version 1, `b` is transposed exactly when it is
bfloat16. Version 3 adds argument kind 3, which is kind 2 with `padded_fp4`, and MXFP4 operands
to step 2. Version 4 ends step 2 with the pointer `groups`. A plan is written in the oldest version
that can hold it.

`block` is the argument block with its scalars filled in. Binaries are separate attributes, so that
calls with different plans share one copy of a binary.
"""

import functools
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from jax_fp4_kernels.core.plan import (
    NULL,
    BlasMatmul,
    Launch,
    LaunchPlan,
    Memset,
    Pointer,
    Scalar,
    Step,
    TensorMap,
)
from jax_fp4_kernels.core.problem import Buffer, round_up

_ALIGNMENT = 16
_CUBLAS_DTYPES = ("nvfp4", "fp8", "bfloat16", "float16", "float32", "mxfp4")
_CUBLAS_OUT_DTYPES = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Encoded:
    """A plan's bytes, the images that they index, and the results to ask XLA for."""

    plan: bytes
    images: tuple[bytes, ...]
    results: tuple[Buffer, ...]


def encode(plan: LaunchPlan, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Encoded:
    """`plan` for a call with these buffers. Scratch, if there is any, is one more result."""
    results = tuple(outputs)
    if plan.scratch_bytes:
        results += (Buffer("scratch", "uint8", (plan.scratch_bytes,)),)
    images = tuple(dict.fromkeys(s.binary.image for s in plan.steps if isinstance(s, Launch)))

    out = _Writer([buffer.name for buffer in (*inputs, *results)])
    version = max(map(_version, plan.steps), default=1)
    out.words(version, len(images))
    for buffers in (inputs, results):
        out.words(len(buffers))
        for buffer in buffers:
            out.text(buffer.name.encode())
            out.words(buffer.nbytes, _ALIGNMENT)
    out.words(len(plan.steps))
    for step in plan.steps:
        if isinstance(step, Launch):
            _write_launch(out, step, images.index(step.binary.image))
        elif isinstance(step, Memset):
            out.words(1)
            out.pointer(step.start)
            out.words(step.nbytes, step.byte)
        else:
            _write_blas(out, step, version)
    return Encoded(bytes(out.data), images, results)


class _Writer:
    def __init__(self, names: Sequence[str]) -> None:
        self.data = bytearray(b"JFP4PLAN")
        self.names = [None, *names]

    def words(self, *values: int) -> None:
        if min(values) < 0:
            raise ValueError(f"The plan has a negative size or offset among {values}.")
        self.data += struct.pack(f"<{len(values)}Q", *values)

    def text(self, value: bytes) -> None:
        self.words(len(value))
        self.data += value

    def pointer(self, pointer: Pointer) -> None:
        if pointer.buffer not in self.names:
            raise ValueError(
                f"The plan points into {pointer.buffer!r}, but the call's buffers are "
                f"{self.names[1:]}. Scratch exists only if `LaunchPlan.scratch_bytes` asks for it."
            )
        self.words(self.names.index(pointer.buffer), pointer.offset)


def _write_launch(out: _Writer, launch: Launch, binary: int) -> None:
    layout = launch.layout()
    sizes = tuple(size for _, size in layout)
    declared = _ptx_parameter_sizes(launch.binary.assembly, launch.symbol)
    if declared is not None and declared != sizes:
        # The driver reads as many arguments as the kernel declares, whatever it was given.
        raise ValueError(
            f"{launch.symbol} takes arguments of {declared} bytes, but its plan passes {sizes}."
        )
    block = bytearray(round_up(sum(layout[-1]) if layout else 0, max(8, launch.slot_bytes)))
    for argument, (offset, size) in zip(launch.arguments, layout, strict=True):
        if isinstance(argument, Scalar):
            block[offset : offset + size] = argument.value

    out.words(0, binary)
    out.text(launch.symbol.encode())
    out.words(*launch.grid, *launch.cluster, launch.threads, launch.shared_bytes, launch.dependent)
    out.text(bytes(block))
    out.words(len(layout))
    for argument, (offset, _) in zip(launch.arguments, layout, strict=True):
        if isinstance(argument, TensorMap):
            out.words(offset, 3 if argument.padded_fp4 else 2)
            out.pointer(argument.base)
            out.words(argument.itemsize, argument.swizzle, argument.l2_promotion)
            for values in (argument.shape, argument.strides, argument.box):
                out.words(len(values), *values)
        elif isinstance(argument, Pointer):
            out.words(offset, 1)
            out.pointer(argument)
        else:
            out.words(offset, 0)


def _version(step: Step) -> int:
    if isinstance(step, Launch):
        return 3 if any(isinstance(a, TensorMap) and a.padded_fp4 for a in step.arguments) else 1
    if isinstance(step, Memset):
        return 1
    if step.groups != NULL:
        return 4
    if step.dtype == "mxfp4":
        return 3
    is_old = step.dtype == "bfloat16" if step.b_transposed else step.dtype in ("nvfp4", "fp8")
    has_extras = step.alpha_per_column or step.out_pitch is not None or step.bias != NULL
    return 1 if is_old and not has_extras else 2


def _write_blas(out: _Writer, step: BlasMatmul, version: int) -> None:
    out.words(2, step.batch, step.m, step.n, step.k)
    out.words(_CUBLAS_DTYPES.index(step.dtype), _CUBLAS_OUT_DTYPES.index(step.out_dtype))
    for strided in (step.a, step.b, step.out, step.a_scales, step.b_scales, step.alpha):
        out.pointer(strided.start)
        out.words(strided.stride)
    out.pointer(step.workspace)
    out.words(step.workspace_bytes)
    if version > 1:
        out.words(step.b_transposed, step.alpha_per_column, step.out_pitch or step.n)
        out.pointer(step.bias)
    if version > 3:
        out.pointer(step.groups)


@functools.lru_cache(maxsize=256)
def _ptx_parameter_sizes(assembly: str, symbol: str) -> tuple[int, ...] | None:
    """The size of each parameter of `symbol`, or None if `assembly` is not PTX."""
    entries = dict(re.findall(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)", assembly))
    if not entries:
        return None
    if symbol not in entries:
        raise ValueError(f"The plan launches {symbol}, but its binary holds {list(entries)}.")
    sizes = []
    for parameter in entries[symbol].split(".param")[1:]:
        bits = re.findall(r"\.[bfsu](\d+)\b", parameter)[0]
        count = re.search(r"\[(\d+)\]", parameter)
        sizes.append(int(bits) // 8 * (int(count[1]) if count else 1))
    return tuple(sizes)
