"""Compiles this package's CUDA C++ with NVRTC, which needs no GPU and no toolkit."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_fp4_kernels.core.cache import cached_binary
from jax_fp4_kernels.core.kernel import CompileError, Unavailable
from jax_fp4_kernels.core.plan import Binary
from jax_fp4_kernels.core.target import Target

_ROOT = Path(__file__).parents[1]
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_MISSING = (
    "NVRTC is not installed. Install it with: pip install 'cuda-bindings>=13,<14' "
    "'nvidia-cuda-nvrtc>=13,<14' (jax_fp4's `cuda` extra)"
)


def compile_cuda(path: str, target: Target, macros: Mapping[str, object]) -> Binary:
    """The cubin of `path`. It and its `#include "..."` lines are relative to this package."""
    specific = int(target.name.removeprefix("sm_")) >= 90  # The suffix exists from Hopper on.
    options = (
        f"--gpu-architecture={target.name}{'a' if specific else ''}",
        "--std=c++17",
        *(f"-D{name}={int(v) if isinstance(v, bool) else v}" for name, v in macros.items()),
    )
    sources = _sources(path)
    key = ("nvrtc", *options, *sources.values())
    return cached_binary(key, lambda: _compile(path, sources, options))


@functools.cache
def _sources(path: str) -> dict[str, str]:
    """The text of `path` and of all that it includes."""
    found = {path: (_ROOT / path).read_text(encoding="utf-8")}
    for header in _INCLUDE.findall(found[path]):
        found |= _sources(header)
    return found


def _compile(path: str, sources: Mapping[str, str], options: tuple[str, ...]) -> Binary:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise Unavailable(_MISSING) from error

    headers = {name.encode(): text.encode() for name, text in sources.items() if name != path}
    _, program = nvrtc.nvrtcCreateProgram(
        sources[path].encode(), path.encode(), len(headers), [*headers.values()], [*headers]
    )

    def fetch(get_size: Any, get: Any) -> bytes:
        result = b" " * get_size(program)[1]
        get(program, result)
        return bytes(result)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CompileError(f"NVRTC {major}.{minor} rejected {path}:\n{log[:-1].decode()}")
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)[:-1].decode()
        cubin = fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Binary(cubin, ptx, f"NVRTC {major}.{minor}")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
