"""The header of a GGUF file: settings as typed values, then a record for each tensor.

`gguf.GGUFReader` is not used, because it reads on past the end of a damaged file until memory runs
out, and does not say which tensor is cut off.
"""

import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # By GGUF's type number.
_STRING, _ARRAY = 8, 9
_MOST_AXES = 4


class Record(NamedTuple):
    """One tensor. `kind` is its GGML type number, and `offset` counts from the file's start."""

    name: str
    shape: tuple[int, ...]
    kind: int
    offset: int


def read(file: Path) -> tuple[dict[str, Any], list[Record]]:
    """The settings, with None for each array, and the tensors."""
    with file.open("rb") as stream:
        try:
            return _Parser(stream, file.stat().st_size).header()
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file} cannot be read as GGUF: {error}.") from None


class _Parser:
    def __init__(self, stream: BinaryIO, size: int) -> None:
        self.stream, self.size = stream, size

    def header(self) -> tuple[dict[str, Any], list[Record]]:
        magic, version = self.take(4), self.number("I")
        if version and not version & 0xFFFF:
            raise ValueError("it is big-endian. Convert it with `gguf-convert-endian`")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it does not start as a file of version 2 or 3 does")
        tensor_count, setting_count = self.number("Q"), self.number("Q")
        settings = {self.string(): self.value(self.number("I")) for _ in range(setting_count)}
        records = [self.record() for _ in range(tensor_count)]
        alignment = settings.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0:
            raise ValueError(f"its alignment is {alignment!r:.40}")
        start = self.stream.tell() + -self.stream.tell() % alignment
        return settings, [record._replace(offset=start + record.offset) for record in records]

    def record(self) -> Record:
        name, rank = self.string(), self.number("I")
        if not 0 < rank <= _MOST_AXES:
            raise ValueError(f"tensor {name!r} has {rank} axes")
        shape = [self.number("Q") for _ in range(rank)][::-1]  # GGUF lists the fastest axis first.
        return Record(name, tuple(shape), self.number("I"), self.number("Q"))

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise ValueError(f"a setting has the unknown type {kind}")
        element, count = self.number("I"), self.number("Q")
        for _ in range(count):
            self.value(element)
        return None

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def take(self, count: int) -> bytes:
        taken = self.stream.read(min(count, self.size))
        if len(taken) != count:
            raise ValueError(f"the file is truncated within its header, at byte {self.size}")
        return taken
