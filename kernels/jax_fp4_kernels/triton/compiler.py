"""Turns a call of a Triton function into a launch, compiling ahead of time with no GPU.

Triton is imported only when the cache lacks the binary.
"""

import functools
import hashlib
import importlib
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax_fp4_kernels.core.cache import cached_binary
from jax_fp4_kernels.core.kernel import CompileError, Unavailable
from jax_fp4_kernels.core.plan import NULL, Argument, Binary, Launch, Pointer, i32
from jax_fp4_kernels.core.target import Target

_TYPES = {"uint8": "u8", "int32": "i32", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_INSTALL = "Install it with: pip install 'triton>=3.9,<3.10' (jax_fp4's `cuda` or `rocm` extra)"
_GFX950_LIBRARY = Path(__file__).with_name("device") / "gfx950.ll"
_KNOWN_TO_CUDA_12 = ("sm_90", "sm_100", "sm_103", "sm_120", "sm_121")
_lock = threading.Lock()  # Triton's settings are global.


@dataclass(frozen=True)
class Typed:
    """A 16-byte aligned pointer to elements of `dtype`."""

    pointer: Pointer
    dtype: str


@dataclass(frozen=True)
class Size:
    """An integer that is compiled as a multiple of `unit` if it is one, for wider accesses."""

    value: int
    unit: int


Value = Typed | Size | int | tuple[Typed | int, ...]


@dataclass(frozen=True)
class Variant:
    """All that a binary depends on, besides the source and the target.

    Attributes:
        function: "module.name" within `device`.
        signature: Triton's type for each run-time argument, in order.
        multiples: (argument's position, what divides it).
        registers: the most that a thread may use on an NVIDIA GPU, or None for no limit.
    """

    function: str
    signature: tuple[tuple[str, str | tuple[str, ...]], ...]
    multiples: tuple[tuple[int, int], ...]
    constants: tuple[tuple[str, object], ...]
    warps: int
    stages: int
    registers: int | None

    @property
    def symbol(self) -> str:
        return self.function.rpartition(".")[2]

    def load(self) -> Any:
        """The Triton function itself."""
        module = self.function.rpartition(".")[0]
        return getattr(importlib.import_module(f"{__package__}.device.{module}"), self.symbol)


def launch(
    function: str,
    target: Target,
    programs: int,
    arguments: Mapping[str, Value],
    constants: Mapping[str, object],
    *,
    warps: int = 4,
    stages: int = 1,
    registers: int | None = None,
) -> Launch:
    """A launch of `programs` programs. `arguments` are in the order of the function's own."""
    multiples = [(i, _multiple(value)) for i, value in enumerate(arguments.values())]
    variant = Variant(
        function,
        tuple((name, _type(value)) for name, value in arguments.items()),
        tuple(pair for pair in multiples if pair[1] > 1),
        tuple(constants.items()),
        warps,
        stages,
        registers,
    )
    binary = compile_variant(variant, target)
    shared_bytes = binary.metadata["shared_bytes"]
    if shared_bytes > target.shared_bytes:
        raise CompileError(
            f"{binary.compiler} gave {function} {shared_bytes} bytes of shared memory, "
            f"and {target.name} has {target.shared_bytes}"
        )
    flat = [part for value in arguments.values() for part in _flatten(value)]
    return Launch(
        binary,
        variant.symbol,
        grid=(programs, 1, 1),
        threads=warps * warp_size(target),
        arguments=(*flat, NULL, NULL),  # Triton appends two scratch pointers, unused here.
        shared_bytes=shared_bytes,
    )


def compile_variant(variant: Variant, target: Target) -> Binary:
    key = ("triton", _source_digest(), repr(variant), target.name)
    return cached_binary(key, lambda: _compile(variant, target))


def warp_size(target: Target) -> int:
    return 64 if target.name.startswith("gfx9") else 32


def _type(value: Value) -> Any:
    if isinstance(value, tuple):
        return tuple(_type(part) for part in value)
    return f"*{_TYPES[value.dtype]}" if isinstance(value, Typed) else "i32"


def _multiple(value: Value) -> int:
    if isinstance(value, Size) and value.value % value.unit == 0:
        return value.unit
    return 16 if isinstance(value, Typed) else 1


def _flatten(value: Value) -> Iterator[Argument]:
    if isinstance(value, tuple):
        for part in value:
            yield from _flatten(part)
    elif isinstance(value, Typed):
        yield value.pointer
    else:
        yield i32(value.value if isinstance(value, Size) else value)


@functools.cache
def _source_digest() -> str:
    here = Path(__file__)
    paths = [here, _GFX950_LIBRARY, *sorted(here.with_name("device").glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _compile(variant: Variant, target: Target) -> Binary:
    try:
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource
        from triton.experimental.gluon._runtime import GluonASTSource
    except ImportError as error:
        raise Unavailable(f"Triton is not installed. {_INSTALL}") from error

    name, constants = f"Triton {triton.__version__}", dict(variant.constants)
    # Without fusion, the global scale and the bias are each rounded as the reference rounds them.
    options: dict[str, object] = {"enable_fp_fusion": False}
    options |= {"num_warps": variant.warps, "num_stages": variant.stages}
    if target.platform == "cuda":
        gpu, text = GPUTarget("cuda", int(target.name.removeprefix("sm_")), 32), "ptx"
        options["maxnreg"] = variant.registers
    else:
        gpu, text = GPUTarget("hip", target.name, warp_size(target)), "amdgcn"
        options |= {"matrix_instr_nonkdim": 16, "extern_libs": {"gfx950": str(_GFX950_LIBRARY)}}

    knobs = triton.knobs
    with (
        _lock,
        tempfile.TemporaryDirectory() as folder,
        knobs.cache.scope(),
        knobs.compilation.scope(),
        knobs.nvidia.scope(),
    ):
        knobs.cache.dir = folder  # The result goes into our own cache.
        knobs.compilation.disable_line_info = True
        if target.name in _KNOWN_TO_CUDA_12 and "TRITON_PTXAS_BLACKWELL_PATH" not in os.environ:
            # The older of Triton's two assemblers makes binaries that CUDA 12 drivers load too.
            knobs.nvidia.ptxas_blackwell = knobs.nvidia.ptxas.path
        try:
            function = variant.load()
            signature = dict(variant.signature) | dict.fromkeys(constants, "constexpr")
            assert list(signature) == function.arg_names, "arguments are out of order"
            hints = {(i,): [["tt.divisibility", unit]] for i, unit in variant.multiples}
            language = GluonASTSource if function.is_gluon() else ASTSource
            source = language(function, signature, constants, hints)
            compiled = triton.compile(source, target=gpu, options=options)
        except Exception as error:  # Triton's errors have no common base.
            raise CompileError(
                f"{name} rejected {variant.function} for {target.name}: {error}"
            ) from error
        metadata, assembly = compiled.metadata, compiled.asm[text]

    if getattr(metadata, "global_scratch_size", 0) or metadata.num_warps != variant.warps:
        raise CompileError(f"{name} changed how {variant.function} must be launched. {_INSTALL}")
    return Binary(compiled.kernel, assembly, name, {"shared_bytes": metadata.shared})
