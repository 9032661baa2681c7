"""Writing a file or a folder so that it appears whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields an unused path beside the file `target`, and on success moves it there."""
    with _stage(target.parent, target) as stage:
        yield stage
        _sync(stage)
        if target.exists():
            shutil.copymode(target, stage)
        stage.replace(target)


@contextlib.contextmanager
def staged_folder(target: Path, last: str) -> Iterator[Path]:
    """Yields an empty folder, whose files become those of `target` on success.

    A `target` that exists is filled and not replaced, since it may be a working directory or a
    mount point. The file named `last` then arrives after the others.
    """
    home = next(folder for folder in (target, *target.parents) if folder.exists())
    with _stage(home, target) as stage:
        stage.mkdir()
        yield stage
        names = sorted(os.listdir(stage), key=lambda name: name == last)
        for name in names:
            _sync(stage / name)
        if home != target:
            target.parent.mkdir(parents=True, exist_ok=True)
            stage.replace(target)
            return
        with contextlib.ExitStack() as undo:
            for name in names:
                if (target / name).exists():
                    raise FileExistsError(f"{target / name} appeared while {target} was written.")
                undo.callback((target / name).unlink, missing_ok=True)
                (stage / name).replace(target / name)
            undo.pop_all()


@contextlib.contextmanager
def _stage(home: Path, target: Path) -> Iterator[Path]:
    stage = home / f".{target.name[:40]}.{secrets.token_hex(6)}.partial"
    try:
        yield stage
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"{target} was not written: {error}") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        with contextlib.suppress(OSError):
            stage.unlink()


def _sync(file: Path) -> None:
    """Without this, a power cut could keep the rename and lose the contents."""
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())
