"""The emulator reports what a GPU would trap or hang on."""

import pytest

from harness import emulator
from jax_fp4_kernels.core.nvrtc import compile_cuda
from jax_fp4_kernels.core.plan import Launch, LaunchPlan, Pointer, i32
from jax_fp4_kernels.core.problem import ScaledDot

FAULTS = {
    "out[2] = 0;": "writes 2 bytes at offset 4 of `out`, which has 4",
    "out[0] = in[-1];": "reads 2 bytes at offset -2 of `a`",
    "in[0] = 0;": "writes to the input `a`",
    "out[0] = *(int*)(in + 1);": "misaligned access",
    "extern __shared__ short all[]; (&all[0])[threadIdx.x] = 0;": "writes outside shared memory",
    'asm("bar.sync 1, 64;");': "deadlock",
    'asm("trap;");': "trap is not in the INSTRUCTIONS",
}


@pytest.mark.parametrize("index, message", list(enumerate(FAULTS.values())))
def test_a_fault_is_reported(index, message):
    cases = "".join(f"if (index == {i}) {{ {fault} }}\n" for i, fault in enumerate(FAULTS))
    source = f'extern "C" __global__ void faulty(short* in, short* out, int index) {{ {cases} }}'
    with emulator.compiling():
        binary = compile_cuda("probes.cu", emulator.target(), {}, {"probes.cu": source})
    launch = Launch(binary, "faulty", (1, 1, 1), 32, (Pointer("a"), Pointer("out"), i32(index)), 16)
    inputs = {"a": [0] * 4, "b": [0] * 8, "factor": [1]}
    with pytest.raises(emulator.EmulationError, match=message):
        emulator.run(LaunchPlan((launch,)), ScaledDot(1, 2, 4), inputs)
