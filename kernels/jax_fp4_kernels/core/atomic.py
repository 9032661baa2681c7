"""Writes a file or a folder so that it appears whole or not at all.

The contents are first written to a stage: a hidden file or folder beside the target, whose name
ends in ".partial". The stage is then renamed, or removed if the writer raises.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

_STAGE_NAME = re.compile(r"\..*\.[0-9a-f]{12}\.partial")


@contextlib.contextmanager
def staged(target: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yields an empty file, which replaces the file `target` on success.

    Args:
        mode: the permissions of a new file, before the umask. A file that is replaced keeps its
            own permissions.
    """
    with _stage(target.parent, target) as stage:
        stage.touch(0o600 if target.exists() else mode, exist_ok=False)
        yield stage
        _sync(stage)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, stage)
        stage.replace(target)


@contextlib.contextmanager
def staged_folder(target: Path, last: str) -> Iterator[Path]:
    """Yields an empty folder, whose contents become those of `target` on success.

    A `target` that exists is filled and not replaced, since it may be a working directory or a
    mount point. The file named `last` then arrives after the others.
    """
    home = _nearest_folder(target)
    with _stage(home, target) as stage, contextlib.ExitStack() as stack:
        stage.mkdir()
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            stack.enter_context(_locked(stage))
        yield stage
        for file in filter(Path.is_file, stage.rglob("*")):
            _sync(file)
        if home != target:
            target.parent.mkdir(parents=True, exist_ok=True)
            stage.replace(target)
            return
        with contextlib.ExitStack() as undo:
            for name in sorted(os.listdir(stage), key=lambda name: name == last):
                if os.path.lexists(target / name):
                    raise FileExistsError(f"{target / name} appeared while {target} was written.")
                undo.callback(_remove, target / name)
                (stage / name).replace(target / name)
            undo.pop_all()


def remove_abandoned_stages(target: Path) -> None:
    """Removes what killed writers of the folder `target` left behind.

    A live writer holds a lock on its stage, which the system releases when the process ends.
    """
    for stage in _nearest_folder(target).glob(".*.partial"):
        if _STAGE_NAME.fullmatch(stage.name) and stage.name.startswith(_stage_prefix(target)):
            with contextlib.suppress(OSError), _locked(stage):
                shutil.rmtree(stage)


def _nearest_folder(target: Path) -> Path:
    return next(folder for folder in (target, *target.parents) if folder.exists())


def _stage_prefix(target: Path) -> str:
    return f".{target.name[:40]}."


@contextlib.contextmanager
def _stage(home: Path, target: Path) -> Iterator[Path]:
    stage = home / f"{_stage_prefix(target)}{secrets.token_hex(6)}.partial"
    try:
        yield stage
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"{target} was not written: {error}") from error
    finally:
        _remove(stage)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Holds the lock on `folder`, or raises OSError at once if another writer has it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def _sync(file: Path) -> None:
    """Flushes a file to disk. Without this, a power cut could keep the rename but lose the data."""
    with file.open("rb") as stream:
        os.fsync(stream.fileno())
