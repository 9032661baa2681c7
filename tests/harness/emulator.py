"""Runs the plans of the conversion kernels on a CPU, from the same source, built with g++."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401 (gives NumPy "bfloat16")
import numpy as np

import jax_fp4_kernels
from harness import blaslt
from jax_fp4_kernels.core.plan import Binary, BlasMatmul, Pointer

ROOT = Path(jax_fp4_kernels.__file__).parent
GUARD = 4096


def compile_cuda(path, target, macros):
    """Stands in for NVRTC. The binary's image is a shared library."""
    values = {name: int(v) if isinstance(v, bool) else v for name, v in macros.items()}
    return _build(path, tuple(f"-D{name}={value}" for name, value in values.items()))


@functools.cache
def _build(path, macros):
    symbols = re.findall(r"\b(cuda_\w+)\(", (ROOT / path).read_text())
    source = f'#include "cuda_on_cpu.h"\n#include "{path}"\n'
    source += "".join(f"EXPORT({symbol})\n" for symbol in symbols)
    flags = "-std=c++20 -O0 -shared -fPIC -fvisibility-inlines-hidden -fno-gnu-unique"
    command = [
        "g++",
        *flags.split(),
        "-ffp-contract=off",
        f"-I{ROOT}",
        f"-I{Path(__file__).parent}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command += [*macros, "-xc++", "-", "-o", library]
        subprocess.run(command, input=source.encode(), check=True)
        return Binary(library.read_bytes(), "", "g++")


@functools.cache
def _load(image):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        library.write_bytes(image)
        return ctypes.CDLL(str(library))


def run(plan, problem, inputs):
    """The outputs of `plan`. Around each buffer lie large values, which must stay as they are."""
    sizes = {b.name: b.nbytes for b in (*problem.inputs, *problem.outputs)}
    sizes["scratch"] = plan.scratch_bytes
    memory = {name: np.full(size + 2 * GUARD, 0x7B, np.uint8) for name, size in sizes.items()}
    for b in problem.inputs:
        value = np.ascontiguousarray(inputs[b.name], b.dtype).reshape(b.shape)
        memory[b.name][GUARD:-GUARD] = value.view(np.uint8).ravel()

    def encode(argument):
        if not isinstance(argument, Pointer):
            return argument.value
        start = memory[argument.buffer].ctypes.data + GUARD if argument.buffer else 0
        return (start + argument.offset).to_bytes(8, "little")

    for step in plan.steps:
        if isinstance(step, BlasMatmul):
            blaslt.matmul(step, {name: raw[GUARD:-GUARD] for name, raw in memory.items()})
            continue
        values = [encode(argument) for argument in step.arguments]
        status = getattr(_load(step.binary.image), f"launch_{step.symbol}")(
            step.grid[0],
            step.threads,
            (ctypes.c_char_p * len(values))(*values),
            (ctypes.c_uint * (len(values) + 1))(*map(len, values)),
        )
        assert status == 0, f"{step.symbol}: {['', 'wrong arguments', 'deadlock'][status]}"
    for name, raw in memory.items():
        assert (np.r_[raw[:GUARD], raw[-GUARD:]] == 0x7B).all(), f"wrote outside {name}"
    return {
        b.name: memory[b.name][GUARD:-GUARD].view(b.dtype).reshape(b.shape) for b in problem.outputs
    }
