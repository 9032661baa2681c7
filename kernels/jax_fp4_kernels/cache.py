"""Compiled binaries, kept in memory and on disk."""

import hashlib
from collections.abc import Callable

from jax_fp4_kernels.plan import Binary

_memory: dict[str, Binary] = {}


def cached_binary(key: tuple[str, ...], build: Callable[[], Binary]) -> Binary:
    """The binary for `key` (source, options and target), built if no cache has it."""
    digest = hashlib.sha256(repr(key).encode()).hexdigest()
    if digest not in _memory:
        _memory[digest] = build()
    return _memory[digest]
