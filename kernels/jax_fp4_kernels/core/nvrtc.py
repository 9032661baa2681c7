"""Compiles this package's CUDA C++ with NVRTC, which needs no GPU and no toolkit."""

import contextlib
import ctypes
import functools
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from jax_fp4_kernels.core.cache import cached_binary
from jax_fp4_kernels.core.kernel import CompileError, Unavailable
from jax_fp4_kernels.core.plan import Binary
from jax_fp4_kernels.core.target import Target

_ROOT = Path(__file__).parents[1]
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_WHEEL_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}
_EXTRAS = {13: "cuda", 12: "cuda12"}


def cuda_major() -> int:
    """The major version of CUDA to compile for: `JAX_FP4_CUDA_VERSION`, or else the driver's.

    A driver cannot load binaries from a later major version. With no driver, the default is 13.
    """
    if not (chosen := os.environ.get("JAX_FP4_CUDA_VERSION")):
        return 12 if 0 < driver_version() < 13000 else 13
    if chosen not in ("12", "13"):
        raise ValueError(f"JAX_FP4_CUDA_VERSION must be 12 or 13; got {chosen!r}.")
    return int(chosen)


@functools.cache
def driver_version() -> int:
    """The CUDA version that the driver supports, such as 12080, or 0 if there is no driver."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def compile_cuda(
    path: str,
    target: Target,
    macros: Mapping[str, object],
    generated: Mapping[str, str] | None = None,
) -> Binary:
    """The cubin of `path`. It and its `#include "..."` lines are relative to this package.

    Args:
        generated: text that replaces the files of these names. It can include only those headers
            that the files on disk include.
    """
    specific = int(target.name.removeprefix("sm_")) >= 90  # The "a" suffix starts at Hopper.
    options = (
        f"--gpu-architecture={target.name}{'a' if specific else ''}",
        "--std=c++17",
        *(f"-D{name}={int(v) if isinstance(v, bool) else v}" for name, v in macros.items()),
    )
    return _binary(path, {**_sources(path), **(generated or {})}, options)


def _binary(path: str, sources: Mapping[str, str], options: tuple[str, ...]) -> Binary:
    major = cuda_major()
    key = ("nvrtc", f"CUDA {major}", *options, *sources.values())
    return cached_binary(key, lambda: _compile(_library(major), path, sources, options))


@functools.cache
def _sources(path: str) -> dict[str, str]:
    """The text of `path` and of all that it includes."""
    found = {path: (_ROOT / path).read_text(encoding="utf-8")}
    for header in _INCLUDE.findall(found[path]):
        found |= _sources(header)
    return found


def _places(newest: int) -> Iterator[str]:
    """Where to look for NVRTC: pip's wheels, conda, `CUDA_HOME`, and then the system's path."""
    for major in range(newest, 11, -1):
        name = f"libnvrtc.so.{major}"
        yield from (str(Path(folder, _WHEEL_FOLDERS[major], name)) for folder in sys.path)
        yield str(Path(sys.prefix, "lib", name))
        yield str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64", name))
        yield name


@functools.cache
def _library(newest: int) -> ctypes.CDLL:
    """Loads NVRTC. cuda-bindings would take the newest that it finds, even for an older driver."""
    for place in _places(newest):
        with contextlib.suppress(OSError):
            # NVRTC opens its builtins library by name alone, and some wheels set no search path.
            if os.path.isfile(place):
                for builtins in Path(place).parent.glob(f"libnvrtc-builtins.so.{place[-2:]}.*"):
                    ctypes.CDLL(str(builtins))
            return ctypes.CDLL(place)
    raise Unavailable(
        f"NVRTC for CUDA {newest} is not installed. Install it with: "
        f"pip install 'jax_fp4[{_EXTRAS[newest]}]'"
    )


def _compile(
    nvrtc: ctypes.CDLL, path: str, sources: Mapping[str, str], options: tuple[str, ...]
) -> Binary:
    def texts(values: Collection[str]) -> ctypes.Array[ctypes.c_char_p]:
        return (ctypes.c_char_p * len(values))(*(value.encode() for value in values))

    def fetch(part: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        result = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, result)
        return result.raw

    major, minor, program = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    compiler = f"NVRTC {major.value}.{minor.value}"
    headers = {name: text for name, text in sources.items() if name != path}
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program),
        sources[path].encode(),
        path.encode(),
        len(headers),
        texts(headers.values()),
        texts(headers),
    )
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), texts(options)) != 0:
            raise CompileError(f"{compiler} rejected {path}:\n{fetch('ProgramLog')[:-1].decode()}")
        return Binary(fetch("CUBIN"), fetch("PTX")[:-1].decode(), compiler)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
