"""Types of command-line arguments, which refuse bad values before any work starts."""

import argparse
import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path


def shape(text: str) -> tuple[int, ...]:
    sizes = [part.strip() for part in text.split(",")]
    if len(sizes) not in (3, 4) or not all(s.isdecimal() and int(s) > 0 for s in sizes):
        raise argparse.ArgumentTypeError(
            f"expected positive sizes as M,N,K or L,M,N,K, such as 16,4096,4096; got {text!r}"
        )
    batch, m, n, k = (1, *map(int, sizes))[-4:]
    if max(batch, m, n, k) >= 2**31:
        raise argparse.ArgumentTypeError(f"each size must be below 2^31; got {text!r}")
    # The random operands and the reference's result are made on the host, in float32 or wider.
    needed = 4 * batch * (m * k + n * k) + 4 * m * n + 4096 * k
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise argparse.ArgumentTypeError(
            f"{text!r} needs {needed / 2**30:.0f} GiB of memory, and this machine has "
            f"{memory / 2**30:.0f}; choose smaller sizes"
        )
    return tuple(map(int, sizes))


def names(choices: Sequence[str]) -> Callable[[str], list[str]]:
    """A comma-separated list of `choices`."""

    def parse(text: str) -> list[str]:
        given = [name.strip() for name in text.split(",")]
        for name in given:
            if name not in choices:
                raise argparse.ArgumentTypeError(
                    f"unknown name {name!r}; choose from {', '.join(choices)}"
                )
        return given

    return parse


def new_file(text: str) -> Path:
    path = Path(text)
    if path.exists() and not path.is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular file; name a file to write")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(
            f"cannot write {text!r}: {str(path.parent)!r} is not a writable folder"
        )
    return path


def image_file(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"expected a .png, .svg or .pdf file; got {text!r}")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("plots need matplotlib: pip install matplotlib")
    return new_file(text)
