"""Small plans and binaries for the launcher's tests."""

import ctypes
import struct
from dataclasses import dataclass

import jax

from jax_fp4._backend import native
from jax_fp4_kernels.core.encoding import encode
from jax_fp4_kernels.core.plan import (
    NULL,
    Binary,
    BlasMatmul,
    Launch,
    LaunchPlan,
    Memset,
    Pointer,
    Strided,
    TensorMap,
    f32,
    i32,
    i64,
)
from jax_fp4_kernels.core.problem import Buffer


@dataclass(frozen=True)
class Buffers:
    """As much of a problem as the launcher looks at."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]


BUFFERS = Buffers((Buffer("x", "float32", (1024,)),), (Buffer("out", "uint8", (4096,)),))


def binary(platform="cuda", tag="code"):
    """An ELF header with no sections, then a tag by which the driver's double knows it."""
    machine = {"cuda": 190, "rocm": 224}[platform]
    header = b"\x7fELF\2\1".ljust(18, b"\0") + struct.pack("<H", machine)
    return Binary(header.ljust(64, b"\0") + tag.encode() + b"\0\xff", "", "none")


def simple(platform="cuda", tag="code", **options):
    options = {"symbol": "k_8", "grid": (1, 1, 1), "arguments": (Pointer("out"),), **options}
    return Launch(binary(platform, tag), threads=32, **options)


def one_call_each(plans):
    """A function of `x` that runs every plan. They differ only in their numbers."""
    encoded = [encode(plan, BUFFERS.inputs, BUFFERS.outputs) for plan in plans]
    shapes = [jax.ShapeDtypeStruct(b.shape, b.dtype) for b in encoded[0].results]
    call = jax.ffi.ffi_call(native.GPU_LAUNCH, shapes, has_side_effect=True)
    binaries = {f"binary{i}": image for i, image in enumerate(encoded[0].images)}
    return jax.jit(lambda x: [call(x, kernel="k", plan=e.plan, **binaries) for e in encoded][-1][0])


def heap_bytes():
    """The bytes that malloc has allocated and that have not been freed."""

    class Usage(ctypes.Structure):
        _fields_ = (("before", ctypes.c_size_t * 7), ("used", ctypes.c_size_t * 3))

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Usage
    return mallinfo2().used[0]


# Every kind of step and of argument. plan_v1.hex holds it as version 1 encoded it.
EVERYTHING = LaunchPlan(
    (
        Memset(Pointer("out", 16), 100, 7),
        Launch(
            binary(tag="first"),
            "k_8_4_8_8_4",
            (3, 2, 1),
            128,
            (Pointer("x", 64), i32(-2), NULL, i64(1 << 40), f32(1.5)),
            shared_bytes=100_000,
        ),
        Launch(
            binary(tag="second"),
            "k_8_128",
            (32, 3, 1),
            256,
            (Pointer("out"), TensorMap(Pointer("x", 16), 2, (64, 8), (256,), (32, 4), 64, 256)),
            cluster=(16, 1, 1),
            dependent=True,
        ),
        BlasMatmul(
            *(2, 4, 8, 32, "nvfp4", "float16"),
            a=Strided(Pointer("x", 16), 64),
            b=Strided(Pointer("x", 256)),
            out=Strided(Pointer("out", 1024), 64),
            workspace=Pointer("scratch", 16),
            workspace_bytes=2000,
            a_scales=Strided(Pointer("x", 1024), 512),
            b_scales=Strided(Pointer("x", 2048)),
            alpha=Strided(Pointer("x", 4), 4),
        ),
    ),
    scratch_bytes=2048,
)

# What version 2 added.
DENSE = BlasMatmul(
    *(1, 2, 16, 8, "float16", "float16"),
    a=Strided(Pointer("x", 256)),
    b=Strided(Pointer("x", 512)),
    out=Strided(Pointer("out", 32)),
    workspace=Pointer("scratch"),
    workspace_bytes=2048,
    alpha=Strided(Pointer("x", 16)),
    alpha_per_column=True,
    out_pitch=40,
    bias=Pointer("x", 1024),
)

# What version 4 added: five groups, so each array of the table is padded to eight entries.
GROUPED = BlasMatmul(
    *(5, 12, 8, 32, "nvfp4", "bfloat16"),
    a=Strided(Pointer("x")),
    b=Strided(Pointer("x", 256), 128),
    out=Strided(Pointer("out")),
    workspace=Pointer("scratch"),
    workspace_bytes=2048,
    a_scales=Strided(Pointer("x", 1024)),
    b_scales=Strided(Pointer("x", 1024), 512),
    alpha=Strided(Pointer("x", 16), 16),
    groups=Pointer("x", 2048),
)
