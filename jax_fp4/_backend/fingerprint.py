"""A digest of everything that decides which code a problem is lowered to."""

import functools
import hashlib
from pathlib import Path

import jax_fp4_kernels
from jax_fp4._backend import dispatch
from jax_fp4_kernels import tuning

_SOURCE_SUFFIXES = (".py", ".cu", ".cuh")


def fingerprint(platform: str, call: object) -> str:
    """Changes with the sources, the target, the tuning or `repr(call)`."""
    parts = (_sources(), platform, dispatch.target_of(platform), tuning.fingerprint(), call)
    return "v" + hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def _sources() -> str:
    digest = hashlib.sha256()
    for root in Path(__file__).parents[1], Path(jax_fp4_kernels.__file__).parent:
        for path in sorted(root.rglob("*")):
            if path.suffix in _SOURCE_SUFFIXES:
                digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()
