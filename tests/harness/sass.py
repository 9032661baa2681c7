"""Reads a cubin's machine code."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path

import pytest


def disassemble(binary):
    """The resources and the SASS, as cuobjdump prints them."""
    return _cuobjdump(binary, "-res-usage", "-sass")


def resources(binary):
    """The registers and memory that each kernel uses. This is much quicker than `disassemble`."""
    return _cuobjdump(binary, "-res-usage")


def _cuobjdump(binary, *options):
    tool = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(binary.image)
        return subprocess.check_output([tool, *options, cubin.name], text=True)


def wide_loads(opcodes):
    """How many are loads of 16 bytes a lane from global memory."""
    return sum(opcode.startswith("LDG") and "128" in opcode.split(".") for opcode in opcodes)


def main_loop(text, marker):
    """The opcodes of the innermost loop with `marker`, on its shortest path with the most loads."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/ +(@!?U?P\w+ )?([\w.]+)([^;]*);", text)
    index = {int(line[0], 16): i for i, line in enumerate(lines)}
    jumps = {
        i: index[int(operands.split()[-1], 16)]
        for i, (_, _, opcode, operands) in enumerate(lines)
        if opcode.startswith("BRA")
    }
    marked = [i for i, line in enumerate(lines) if line[2].startswith(marker)]
    loops = [(to, at) for at, to in jumps.items() if any(to <= i <= at for i in marked)]
    # An out-of-line spin-wait also jumps backwards, but no code falls through into it.
    ways = (_shortest_way(lines, jumps, *loop) for loop in sorted(loops, key=lambda x: x[1] - x[0]))
    return next(filter(None, ways))


def _shortest_way(lines, jumps, first, last):
    ways = {first: ()}  # The shortest path to each instruction.
    shorter = functools.partial(min, key=lambda way: (-wide_loads(way), len(way)))
    for i in range(first, last):
        is_certain = lines[i][2] == "BRA" and not lines[i][1] and "P" not in lines[i][3]
        for after in {jumps.get(i, i + 1), *[i + 1] * (not is_certain)} if i in ways else ():
            way = (*ways[i], lines[i][2])
            ways[after] = shorter(ways.get(after, way), way)
    return (*ways[last], lines[last][2]) if last in ways else None
