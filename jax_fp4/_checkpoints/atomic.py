"""Writing a file or a folder so that it appears whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields an unused path beside `target`. What is written there replaces it on success."""
    stage = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.partial")
    try:
        yield stage
        # Without this, a power cut could keep the rename and lose the contents.
        for file in stage.iterdir() if stage.is_dir() else [stage]:
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, stage)
        stage.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"{target} was not written: {error}") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        with contextlib.suppress(OSError):
            stage.unlink()
