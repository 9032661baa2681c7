"""A wave's registers, and the text of its instructions."""

import functools
import json
import re

import numpy as np

LANES = np.arange(64)
_FLAGS = ("clamp", "row_mirror", "row_half_mirror")
_NAMED = {"vcc": (106, 2), "vcc_lo": (106, 1), "vcc_hi": (107, 1), "m0": (124, 1), "exec": (126, 2)}


@functools.cache
def parse(assembly):
    """Each instruction's name, operands and options, and the position of each label."""
    code, labels = [], {}
    for line in assembly.partition(".amdhsa_kernel")[0].splitlines():
        line = line.partition(";")[0].rstrip()
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif re.match(r"\t[a-z]", line):
            name, *words = (word.rstrip(",") for word in line.split())
            pairs = [word.split(":") for word in words if re.match(r"[a-z]\w+:", word)]
            options = {key: _option(value) for key, value in pairs}
            options |= {word: 1 for word in words if word in _FLAGS}
            operands = [word for word in words if word.partition(":")[0] not in options]
            code.append((re.sub("_(e32|e64|dpp|sdwa)$", "", name), operands, options))
    return code, labels


def _option(text):
    return json.loads(text) if text[0] == "[" else text if text[0].isalpha() else int(text, 0)


@functools.cache
def place(operand):
    """Whether it is a vector register, its first index and its count. None for a constant."""
    if operand in _NAMED:
        return False, *_NAMED[operand]
    if found := re.fullmatch(r"([sva])\[?(\d+)(?::(\d+))?\]?", operand):
        kind, first, last = found[1], int(found[2]), int(found[3] or found[2])
        return kind != "s", first + 256 * (kind == "a"), last - first + 1
    return None


def from_mask(mask):
    return (np.uint64(mask) >> LANES.astype(np.uint64) & np.uint64(1)).astype(bool)


def to_mask(flags):
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


class Wave:
    def __init__(self, first_thread, buffers, lds):
        self.buffers, self.lds, self.pc, self.scc = buffers, lds, 0, False
        self.scalars, self.vectors = [0] * 128, np.full((512, 64), 0xFFFFFFFF, np.uint32)
        self.vectors[0] = first_thread + LANES
        self.write("exec", 2**64 - 1)

    def scalar(self, operand):
        """A scalar register or a constant, as an unsigned integer of up to 64 bits or more."""
        if found := place(operand):
            return sum(self.scalars[found[1] + i] << 32 * i for i in range(found[2]))
        if "." in operand:
            return int(np.float32(operand).view(np.uint32))
        return int(operand, 0) % 2**64

    def words(self, operand):
        """`[registers, 64]` of uint32."""
        is_vector, first, count = place(operand) or (False, 0, 2)
        if is_vector:
            return self.vectors[first : first + count].copy()
        value = self.scalar(operand)
        return np.uint32([[value >> 32 * i & 0xFFFFFFFF] for i in range(count)]).repeat(64, 1)

    def lanes(self, operand):
        """Each lane's value of one or two registers, as uint64."""
        words = self.words(operand).astype(np.uint64)
        return words[0] if len(words) == 1 else words[0] | words[1] << np.uint64(32)

    def write(self, operand, value):
        """Sets a scalar register to an integer."""
        _, first, count = place(operand)
        self.scalars[first : first + count] = (value >> 32 * i & 0xFFFFFFFF for i in range(count))
        if operand == "exec":
            self.active = from_mask(value % 2**64)

    def write_words(self, operand, words, where=True):
        _, first, count = place(operand)
        np.copyto(self.vectors[first : first + count], words[:count], where=self.active & where)

    def write_lanes(self, operand, values, where=True):
        values = np.broadcast_to(values, 64).astype(np.uint64)
        self.write_words(operand, values.view(np.uint32).reshape(64, 2).T, where)
