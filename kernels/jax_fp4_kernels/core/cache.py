"""Compiled binaries and small records, kept in memory and on disk.

An entry is one file: a checksum over its name and content, then the content. It is published by
renaming, so a reader sees all of it or none, and anything that fails the checksum counts as absent.
The disk only saves time: when it cannot be used, the results are the same.

A binary's key is its source, options, target and major version of CUDA, and not the compiler's own
version. So a folder filled on one machine serves another that has no compiler.
"""

import contextlib
import hashlib
import json
import logging
import os
import stat
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax_fp4_kernels.core.atomic import staged
from jax_fp4_kernels.core.plan import Binary

MAX_BYTES = 1 << 30
_FORMAT = "v1"  # Names the folder, so that releases with different formats leave each other alone.
_ABANDONED_SECONDS = 3600  # No live writer takes this long.

_log = logging.getLogger("jax_fp4")
_memory: dict[str, Binary] = {}
_building: dict[str, threading.Lock] = {}
_complaints: set[str] = set()


def cache_dir() -> Path:
    """`JAX_FP4_CACHE_DIR`, or else `jax_fp4` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("JAX_FP4_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jax_fp4")


def cached_binary(key: tuple[str, ...], build: Callable[[], Binary]) -> Binary:
    """The binary for `key` (source, options and target), built if no cache has it."""
    name = _file_name("binary", key)
    # Threads wait for a single build. Several processes may each build and write the same entry.
    with _building.setdefault(name, threading.Lock()):
        if name not in _memory:
            if (stored := _read(name)) is not None:
                header, _, image = stored.partition(b"\n")
                _memory[name] = Binary(image, **json.loads(header))
            else:
                made = build()
                fields = {"assembly": made.assembly, "compiler": made.compiler}
                header = json.dumps({**fields, "metadata": dict(made.metadata)}).encode()
                _write(name, header + b"\n" + made.image)
                # The metadata goes through JSON, so that a cold cache gives what a warm one does.
                _memory[name] = Binary(made.image, **json.loads(header))
        return _memory[name]


def read_record(kind: str, key: tuple[str, ...]) -> Any:
    """What `write_record` stored, or None if it is missing or damaged."""
    stored = _read(_file_name(kind, key))
    return None if stored is None else json.loads(stored)


def write_record(kind: str, key: tuple[str, ...], value: Any) -> bool:
    """Stores a JSON value, such as a tuning result. Returns whether it reached the disk."""
    return _write(_file_name(kind, key), json.dumps(value).encode())


def read_records(kind: str) -> list[Any]:
    """Every undamaged record of one kind, in a fixed order."""
    try:
        names = sorted(path.name for path in _folder().glob(f"*.{kind}"))
    except OSError:
        return []
    return [json.loads(stored) for name in names if (stored := _read(name)) is not None]


def _file_name(kind: str, key: tuple[str, ...]) -> str:
    return f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.{kind}"


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _folder(create: bool = False) -> Path:
    folder = cache_dir() / _FORMAT
    if create:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
    _require_private(folder, folder.stat())
    return folder


def _require_private(path: Path, status: os.stat_result) -> None:
    """Entries run as code, so only this user or root (as in a container image) may write them."""
    if status.st_uid not in (os.getuid(), 0) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"{path} can be written by another user")


def _read(name: str) -> bytes | None:
    try:
        path = _folder() / name
        with path.open("rb") as file:
            _require_private(path, os.fstat(file.fileno()))
            stored = file.read()
    except OSError:
        return None
    if stored[:32] != _checksum(name, stored[32:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Marks it as recently used.
    return zlib.decompress(stored[32:])


def _write(name: str, content: bytes) -> bool:
    content = zlib.compress(content)
    try:
        folder = _folder(create=True)
        with contextlib.suppress(OSError):
            (folder / name).chmod(0o600)  # An entry passes its permissions on to its replacement.
        with staged(folder / name, mode=0o600) as stage:
            stage.write_bytes(_checksum(name, content) + content)
        _trim(folder)
    except OSError as error:
        if (place := str(cache_dir())) not in _complaints:
            _complaints.add(place)
            _log.warning(
                "jax_fp4 cannot write its cache (%s), so the next run will compile its kernels "
                "again. Set JAX_FP4_CACHE_DIR to a folder of your own with free space.",
                error,
            )
        return False
    return True


def _trim(folder: Path) -> None:
    """Removes what killed writers left, then the least recently used entries over `MAX_BYTES`."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process is trimming too.
            status = path.stat()
            if path.suffix != ".partial":
                # Binaries are evicted first, because records are tiny and tuning is slow to repeat.
                entries.append((path.suffix != ".binary", status.st_mtime, status.st_size, path))
            elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()
    excess = sum(size for _, _, size, _ in entries) - MAX_BYTES
    for _, _, size, path in sorted(entries):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= size
