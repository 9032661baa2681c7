"""What an AMD code object says about its own kernel."""

import struct

import pytest

from jax_fp4_kernels.core.plan import Pointer


def kernel_metadata(image):
    """The only kernel's entry in the AMDGPU note, which is a header, a name and MessagePack."""
    msgpack = pytest.importorskip("msgpack")
    name = image.index(struct.pack("<I", 32) + b"AMDGPU\0\0") + 4
    (size,) = struct.unpack_from("<I", image, name - 8)
    (kernel,) = msgpack.unpackb(image[name + 8 : name + 8 + size])["amdhsa.kernels"]
    return kernel


def assert_arguments_match(launch):
    """The launch's argument block is the one declared, less padding and what HIP itself adds."""
    kernel = kernel_metadata(launch.binary.image)
    assert kernel[".symbol"] == f"{launch.symbol}.kd"
    assert launch.threads == kernel[".max_flat_workgroup_size"]
    declared = [
        (field[".offset"], field[".size"], field[".value_kind"] == "global_buffer")
        for field in kernel[".args"]
        if field.get(".name") != "pad" and not field[".value_kind"].startswith("hidden_")
    ]
    places = zip(launch.layout(), launch.arguments, strict=True)
    assert [(*place, isinstance(argument, Pointer)) for place, argument in places] == declared
