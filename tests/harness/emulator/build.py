"""Builds CUDA C++ into shared libraries for the CPU, with g++."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

from harness.emulator import ptx
from jax_fp4_kernels.core.cache import cached_binary
from jax_fp4_kernels.core.plan import Binary

COMPILER = "g++"
_FOLDER = Path(__file__).parent
_LIBRARY = "-std=c++20 -shared -fPIC -ffp-contract=off -fno-strict-aliasing -w"
_RUNTIME = "-O2 -U_FORTIFY_SOURCE -fcf-protection=none"  # Both reject a switch of stacks.
# runtime.cc supplies the sanitizers' handlers, so none of their libraries is linked.
_KERNEL = (
    "-O0 -nostdlib -fvisibility=hidden -fno-gnu-unique -fno-threadsafe-statics -fno-exceptions "
    "-Wno-narrowing -fsanitize=kernel-address,alignment --param=asan-stack=0 "
    "--param=asan-globals=0 --param=asan-instrumentation-with-call-threshold=0"
)
_SHARED = re.compile(r"(extern\s+)?__shared__\s+(?:__align__\(\d+\)\s*)?([^;]+);")
_DECLARATION = re.compile(r"(.*?)\s*\b(\w+)\s*((?:\[.*\])?)", re.DOTALL)


def compile_kernel(path, sources, options, arch=None):
    """Stands in for NVRTC. `arch` replaces the target's `__CUDA_ARCH__`."""
    arch = arch or 10 * int(re.search(r"sm_(\d+)", " ".join(options))[1])
    macros = [option for option in options if option.startswith("-D")]
    macros += f"-D__CUDA_ARCH__={arch}", "-D__CUDACC_VER_MAJOR__=13", "-D__CUDACC_VER_MINOR__=2"
    key = (COMPILER, _own_sources(), path, *macros, *sources.values())
    return cached_binary(key, lambda: _build_kernel(path, sources, macros))


@functools.cache
def runtime():
    """The library that runs launches. Kernels find their instructions in it."""
    files = [_FOLDER / "runtime.cc", _FOLDER / "instructions.cc"]
    binary = cached_binary((COMPILER, _own_sources()), lambda: _link([*_RUNTIME.split(), *files]))
    return _load(binary.image, ctypes.RTLD_GLOBAL)


def entry_point(binary, symbol):
    if binary.compiler != COMPILER:
        raise NotImplementedError(f"{symbol} is from {binary.compiler}; only CUDA C++ is emulated")
    runtime()
    return getattr(_load(binary.image, ctypes.RTLD_LOCAL), f"emulated_{symbol}")


@functools.cache
def _own_sources():
    return "".join(path.read_text() for path in sorted(_FOLDER.glob("*.*")))


@functools.cache
def _load(image, mode):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(image)
        file.flush()
        return ctypes.CDLL(file.name, mode)


def _build_kernel(path, sources, macros):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in sources.items():
            file = Path(folder, name.lstrip("/"))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        options = ["-E", "-std=c++17", "-I.", "-D__launch_bounds__(...)=", *macros]
        source = _gcc([*options, "-xc++", path.lstrip("/")], cwd=folder)
    source = _SHARED.sub(_shared_variable, ptx.translate(source))
    for symbol in re.findall(r"__global__\s+void\s+(\w+)\s*\(", source):
        source += (
            f'\nextern "C" __attribute__((visibility("default"))) void emulated_{symbol}('
            f"void* const* values, const unsigned* sizes) "
            f"{{ emulator::call({symbol}, values, sizes); }}"
        )
    return _link([*_KERNEL.split(), "-include", _FOLDER / "cuda.h", "-xc++", "-"], source)


def _shared_variable(found):
    kind, name, extents = _DECLARATION.fullmatch(found[2]).groups()
    if found[1]:
        value = f"*reinterpret_cast<{kind} (*){extents}>(emulator::dynamic_shared())"
    else:
        value = f"emulator::allocate_shared<{kind}{extents}>()"
    return f"static auto& {name} = {value};"


def _link(options, source=None):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        _gcc([*_LIBRARY.split(), *options, "-o", library], input=source)
        return Binary(library.read_bytes(), "", COMPILER)


def _gcc(options, **settings):
    done = subprocess.run([COMPILER, *options], capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr[:8000]
    return done.stdout
