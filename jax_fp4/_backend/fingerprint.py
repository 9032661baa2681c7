"""A digest of everything that decides which code a problem is lowered to."""

import functools
import hashlib
import importlib.metadata
import os
from pathlib import Path

import jax_fp4_kernels
from jax_fp4._backend import dispatch
from jax_fp4_kernels.core import nvrtc, tuning

_SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".ll", ".json")
# Installing or upgrading a package with one of these in its name can change the kernel.
_COMPILERS = ("triton", "nvrtc", "cutlass", "cublas", "aiter")


def fingerprint(platform: str, call: object) -> str:
    """Changes with the sources, compilers, settings, target, tuning or `repr(call)`."""
    settings = sorted(
        item
        for item in os.environ.items()
        if item[0].startswith("JAX_FP4_") and item[0] != "JAX_FP4_CACHE_DIR"
    )
    target = dispatch.target_of(platform)
    compilers = () if target is None else (_compilers(), nvrtc.cuda_major())
    parts = (_sources(), compilers, settings, platform, target, tuning.fingerprint(), call)
    return "v" + hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def _sources() -> str:
    digest = hashlib.sha256()
    for root in Path(__file__).parents[1], Path(jax_fp4_kernels.__file__).parent:
        for path in sorted(root.rglob("*")):
            if path.suffix in _SOURCE_SUFFIXES:
                digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _compilers() -> list[tuple[str, str]]:
    installed = ((package.name or "", package) for package in importlib.metadata.distributions())
    return sorted(
        (name, package.version)
        for name, package in installed
        if any(part in name.lower().replace("-", "_") for part in _COMPILERS)
    )
