"""Runs the steps of a plan on buffers in host memory."""

import ctypes
import struct
import threading

import ml_dtypes  # noqa: F401 (gives NumPy "bfloat16")
import numpy as np

from harness import blaslt
from harness.emulator import build
from jax_fp4_kernels.core.plan import BlasMatmul, Memset, Scalar, TensorMap

_MARGIN = 1 << 16  # An access this near to a buffer is reported as an access to that buffer.
_UNINITIALISED = 0x7B  # A large value in every floating-point type.
_one_launch_at_a_time = threading.Lock()


class EmulationError(Exception):
    """A kernel did what a GPU would trap or hang on, or left its buffers."""


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("start", ctypes.c_void_p),
        ("nbytes", ctypes.c_uint64),
        ("is_writable", ctypes.c_bool),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("sizes", ctypes.POINTER(ctypes.c_uint)),
        ("grid", ctypes.c_uint * 3),
        ("cluster", ctypes.c_uint),
        ("threads", ctypes.c_uint),
        ("shared_bytes", ctypes.c_uint),
        ("buffers", ctypes.POINTER(_Buffer)),
        ("buffer_count", ctypes.c_uint),
        ("margin", ctypes.c_uint),
    )


def run(plan, problem, inputs):
    """The outputs of `plan` by name, from the problem's inputs by name."""
    sizes = {b.name: b.nbytes for b in (*problem.inputs, *problem.outputs)}
    memory = _allocate(sizes | {"scratch": plan.scratch_bytes})
    for b in problem.inputs:
        value = np.ascontiguousarray(inputs[b.name], b.dtype).reshape(b.shape)
        memory[b.name][:] = value.view(np.uint8).ravel()
        memory[b.name].flags.writeable = False
    for step in plan.steps:
        if isinstance(step, BlasMatmul):
            blaslt.matmul(step, memory)
        elif isinstance(step, Memset):
            memory[step.start.buffer][step.start.offset :][: step.nbytes] = step.byte
        else:
            _launch(step, memory)
    return {b.name: memory[b.name].view(b.dtype).reshape(b.shape) for b in problem.outputs}


def _allocate(sizes, margin=_MARGIN):
    """Each buffer's bytes, aligned, in one array and with a margin on both sides."""
    rest = np.full(sum(size + 2 * margin + 256 for size in sizes.values()), _UNINITIALISED, "u1")
    memory = {}
    for name, size in sizes.items():
        rest = rest[margin + -rest.ctypes.data % 256 :]
        memory[name], rest = rest[:size], rest[size + margin :]
    return memory


def _encode(argument, memory):
    """An argument's bytes. A tensor map becomes the `TensorMap` of instructions.cc."""
    if isinstance(argument, Scalar):
        return argument.value
    if isinstance(argument, TensorMap):
        strides, shape, box = (
            [*values, 0, 0, 0, 0][:5]
            for values in ((argument.itemsize, *argument.strides), argument.shape, argument.box)
        )
        fields = argument.itemsize, argument.swizzle, *strides, *shape, *box
        return (_encode(argument.base, memory) + struct.pack("<7Q10I", *fields)).ljust(128, b"\0")
    start = memory[argument.buffer].ctypes.data if argument.buffer else 0
    return (start + argument.offset).to_bytes(8, "little")


def _launch(step, memory):
    def array(kind, values):
        return (kind * len(values))(*values)

    assert step.cluster[1:] == (1, 1), "clusters are emulated only along x"
    encoded = [_encode(argument, memory) for argument in step.arguments]
    values = _allocate(dict(enumerate(map(len, encoded))), margin=0).values()
    for value, content in zip(values, encoded, strict=True):
        value[:] = list(content)
    buffers = [
        _Buffer(name.encode(), raw.ctypes.data, raw.size, raw.flags.writeable)
        for name, raw in memory.items()
    ]
    launch = _Launch(
        ctypes.cast(build.entry_point(step.binary, step.symbol), ctypes.c_void_p),
        array(ctypes.c_void_p, [value.ctypes.data for value in values]),
        array(ctypes.c_uint, [*map(len, values), 0]),
        step.grid,
        step.cluster[0],
        step.threads,
        step.shared_bytes,
        array(_Buffer, buffers),
        len(buffers),
        _MARGIN,
    )
    start = build.runtime().emulator_launch
    start.restype = ctypes.c_char_p
    with _one_launch_at_a_time:
        if failure := start(ctypes.byref(launch)):
            raise EmulationError(f"{step.symbol}, {failure.decode()}")
