"""Runs the assembly that Triton compiles for gfx950, with NumPy for the 64 lanes of a wave.

It checks the compiled code, its layouts and its argument block, and that every address is inside a
buffer or inside the workgroup's LDS. Each wave runs to its next barrier in turn, and a load arrives
at once, so it checks neither timing nor waits. An instruction that it does not know is an error.
The instructions follow our own reading of AMD's documents, which no hardware has confirmed.
"""

import re
import struct

import numpy as np

from harness.code_object import kernel_metadata
from harness.gfx950 import memory, scalar, vector
from harness.gfx950.wave import Wave, parse
from harness.problems import POISON, Memory
from jax_fp4_kernels.core.plan import Pointer

_IGNORED = ("s_waitcnt", "s_nop", "s_setprio", "s_sched")
_UNITS = {"s": scalar, "v": vector}


def run(plan, problem, inputs):
    """The outputs of a plan whose steps are all launches."""
    buffers = Memory(problem, plan, inputs)
    for launch in plan.steps:
        assembly = launch.binary.assembly
        code, labels = parse(assembly)
        buffers.bytes["arguments"] = arguments = _arguments(launch, buffers)
        fields = {key: int(n) for key, n in re.findall(r"\.amdhsa_user_sgpr_(\w+) (\d+)", assembly)}
        pointer = 2 * (fields["dispatch_ptr"] + fields["queue_ptr"])
        for workgroup in range(launch.grid[0]):
            lds = np.full(launch.shared_bytes, POISON, np.uint8)
            waves = [Wave(first, buffers, lds) for first in range(0, launch.threads, 64)]
            for wave in waves:
                wave.write(f"s[{pointer}:{pointer + 1}]", arguments.ctypes.data)
                wave.write(f"s{fields['count']}", workgroup)
            with np.errstate(all="ignore"):
                while waves := [wave for wave in waves if _run_to_barrier(wave, code, labels)]:
                    pass
    return buffers.outputs()


def _arguments(launch, buffers):
    """The launch's argument block, with the count of workgroups that HIP adds."""
    kernel = kernel_metadata(launch.binary.image)
    block = bytearray(kernel[".kernarg_segment_size"] + 64)  # Scalar loads come in wide pieces.
    for argument, (offset, size) in zip(launch.arguments, launch.layout(), strict=True):
        is_pointer = isinstance(argument, Pointer)
        value = struct.pack("<Q", buffers.address(argument)) if is_pointer else argument.value
        block[offset : offset + size] = value
    for field in kernel[".args"]:
        if field[".value_kind"] == "hidden_block_count_x":
            struct.pack_into("<I", block, field[".offset"], launch.grid[0])
    return np.frombuffer(block, np.uint8)


def _run_to_barrier(wave, code, labels):
    """Returns whether the wave has more to do."""
    while True:
        name, operands, options = code[wave.pc]
        wave.pc += 1
        if name in ("s_barrier", "s_endpgm"):
            return name == "s_barrier"
        if name.startswith(("s_branch", "s_cbranch")):
            if scalar.is_taken(wave, name):
                wave.pc = labels[operands[0]]
        elif not name.startswith(_IGNORED):
            unit = memory if name.startswith("s_load") else _UNITS.get(name.split("_")[0], memory)
            unit.execute(wave, name, operands, options)
