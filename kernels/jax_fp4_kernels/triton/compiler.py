"""Turns a call of a Triton function into a launch, compiling ahead of time with no GPU.

Triton is imported only when the cache lacks the binary.
"""

import functools
import hashlib
import importlib
import math
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax_fp4_kernels.core.cache import cached_binary
from jax_fp4_kernels.core.kernel import CompileError, Unavailable
from jax_fp4_kernels.core.nvrtc import cuda_major
from jax_fp4_kernels.core.plan import NULL, Argument, Binary, Launch, Pointer, TensorMap, i32, i64
from jax_fp4_kernels.core.target import Feature, Target

_TYPES = {"uint8": "u8", "int32": "i32", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_TYPES |= {"int16": "i16", "fp8": "fp8e4nv", "fp8_fnuz": "fp8e4b8"}
_INSTALL = "Install it with: pip install 'triton>=3.9,<3.10' (jax_fp4's `cuda` or `rocm` extra)"
_OLDEST = {"cuda": (3, 8), "rocm": (3, 9)}
_GFX950_LIBRARY = Path(__file__).with_name("device") / "gfx950.ll"
_KNOWN_TO_CUDA_12 = ("sm_100", "sm_103", "sm_120", "sm_121")  # Blackwell GPUs in its assembler.
_lock = threading.Lock()  # Triton's settings are global.


@dataclass(frozen=True)
class Typed:
    """A 16-byte aligned pointer to elements of `dtype`."""

    pointer: Pointer
    dtype: str


@dataclass(frozen=True)
class Size:
    """An integer. If it is a multiple of `unit`, Triton is told so and can use wider accesses."""

    value: int
    unit: int


@dataclass(frozen=True)
class Descriptor:
    """A row-major array that a kernel reads through TMA, `block` elements at a time."""

    pointer: Pointer
    dtype: str
    shape: tuple[int, ...]
    block: tuple[int, ...]

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[i + 1 :]) for i in range(len(self.shape)))


@dataclass(frozen=True)
class Unaligned:
    """A pointer that is aligned only to its own elements."""

    pointer: Pointer
    dtype: str


Value = Typed | Unaligned | Descriptor | Size | int | tuple["Value", ...]


@dataclass(frozen=True)
class Variant:
    """All that a binary depends on, besides the source and the target.

    Attributes:
        function: "module.name" within `device`.
        signature: Triton's type for each run-time argument, in order.
        multiples: pairs of an argument's path through the tuples, and a number that divides it.
        registers: the most that a thread may use on an NVIDIA GPU, or None for no limit.
    """

    function: str
    signature: tuple[tuple[str, Any], ...]
    multiples: tuple[tuple[tuple[int, ...], int], ...]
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
    """A launch of `programs` programs. `arguments` are in the order of the function's own.

    A function whose constant `PDL` is true is launched as a dependent of the one before it.
    """
    leaves = dict(_leaves(tuple(arguments.values())))
    multiples = [(path, _multiple(value)) for path, value in leaves.items()]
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
    descriptors = iter(binary.metadata["descriptors"])
    flat = [part for value in leaves.values() for part in _arguments(value, descriptors)]
    return Launch(
        binary,
        variant.symbol,
        grid=(programs, 1, 1),
        threads=binary.metadata["warps"] * warp_size(target),  # Specialisation adds warps.
        arguments=(*flat, NULL, NULL),  # Triton appends two scratch pointers, unused here.
        shared_bytes=shared_bytes,
        dependent=bool(constants.get("PDL")),
    )


def compile_variant(variant: Variant, target: Target) -> Binary:
    key = ("triton", _source_digest(), repr(variant), target.name, str(uses_cuda_13(target)))
    return cached_binary(key, lambda: _compile(variant, target))


def uses_cuda_13(target: Target) -> bool:
    """Whether the newer of Triton's two assemblers is used. Its binaries need a CUDA 13 driver.

    Only Blackwell gains from it, through the conversion from FP4 to bfloat16.
    """
    if target.platform != "cuda" or not target.has(Feature.CVT_E2M1):
        return False
    return cuda_major() >= 13 or target.name not in _KNOWN_TO_CUDA_12


def warp_size(target: Target) -> int:
    return 64 if target.name.startswith("gfx9") else 32


def _leaves(value: Value, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Value]]:
    if isinstance(value, tuple):
        for i, part in enumerate(value):
            yield from _leaves(part, (*path, i))
    else:
        yield path, value


def _type(value: Value) -> Any:
    if isinstance(value, tuple):
        return tuple(_type(part) for part in value)
    if isinstance(value, Descriptor):
        return f"tensordesc<{_TYPES[value.dtype]}{list(value.block)}>"
    return f"*{_TYPES[value.dtype]}" if isinstance(value, Typed | Unaligned) else "i32"


def _multiple(value: Value) -> int:
    if isinstance(value, Size) and value.value % value.unit == 0:
        return value.unit
    return 16 if isinstance(value, Typed) else 1


def _arguments(value: Value, descriptors: Iterator[Mapping[str, Any]]) -> tuple[Argument, ...]:
    """What the driver gets for one value. `descriptors` has the compiler's choices, in order."""
    if isinstance(value, Descriptor):
        chosen = next(descriptors)
        itemsize = chosen["elem_size"]
        tensor_map = TensorMap(
            value.pointer,
            itemsize,
            shape=value.shape[::-1],
            strides=tuple(itemsize * stride for stride in value.strides[-2::-1]),
            box=tuple(chosen["block_size"][::-1]),
            swizzle=(0, 32, 64, 128)[chosen["swizzle"]],
            padded_fp4=bool(chosen["fp4_padded"]),
        )
        return tensor_map, *map(i32, value.shape), *map(i64, value.strides)
    if isinstance(value, Typed | Unaligned):
        return (value.pointer,)
    assert not isinstance(value, tuple)
    return (i32(value.value if isinstance(value, Size) else value),)


@functools.cache
def _source_digest() -> str:
    here = Path(__file__)
    paths = [here, _GFX950_LIBRARY, *sorted(here.with_name("device").glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _compile(variant: Variant, target: Target) -> Binary:
    compiled = compile_with_triton(variant, target)
    metadata = compiled.metadata
    facts = {
        "shared_bytes": metadata.shared,
        "warps": metadata.num_warps,
        "descriptors": metadata.tensordesc_meta,
        "tensor_memory_columns": getattr(metadata, "tmem_size", 0),
    }
    assembly = compiled.asm["ptx" if target.platform == "cuda" else "amdgcn"]
    return Binary(compiled.kernel, assembly, f"Triton {metadata.triton_version}", facts)


def compile_with_triton(variant: Variant, target: Target) -> Any:
    """Triton's own `CompiledKernel`."""
    try:
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource
        from triton.experimental.gluon._runtime import GluonASTSource
    except ImportError as error:
        raise Unavailable(f"Triton is not installed. {_INSTALL}") from error

    name, constants = f"Triton {triton.__version__}", dict(variant.constants)
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST[target.platform]:
        raise Unavailable(f"{name} is too old to compile for {target.name}. {_INSTALL}")
    # Without fused multiply-adds, the scaling and the bias round as they do in the reference.
    options: dict[str, object] = {"enable_fp_fusion": False}
    options |= {"num_warps": variant.warps, "num_stages": variant.stages}
    if target.platform == "cuda":
        gpu = GPUTarget("cuda", int(target.name.removeprefix("sm_")), 32)
        options |= {"maxnreg": variant.registers, "launch_pdl": bool(constants.get("PDL"))}
    else:
        gpu = GPUTarget("hip", target.name, warp_size(target))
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
        is_known = target.name in ("sm_90", *_KNOWN_TO_CUDA_12)
        if is_known and not (uses_cuda_13(target) or "TRITON_PTXAS_BLACKWELL_PATH" in os.environ):
            knobs.nvidia.ptxas_blackwell = knobs.nvidia.ptxas.path
        try:
            function = variant.load()
            signature = dict(variant.signature) | dict.fromkeys(constants, "constexpr")
            assert list(signature) == function.arg_names, "arguments are out of order"
            hints = {path: [["tt.divisibility", unit]] for path, unit in variant.multiples}
            language = GluonASTSource if function.is_gluon() else ASTSource
            source = language(function, signature, constants, hints)
            compiled = triton.compile(source, target=gpu, options=options)
        except Exception as error:  # Triton's errors have no common base.
            raise CompileError(
                f"{name} rejected {variant.function} for {target.name}: {error}"
            ) from error

    if getattr(compiled.metadata, "global_scratch_size", 0):
        raise CompileError(f"{name} changed how {variant.function} must be launched. {_INSTALL}")
    return compiled
