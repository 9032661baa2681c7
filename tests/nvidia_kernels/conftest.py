import dataclasses
import functools
import importlib
import shutil

import jax
import numpy as np
import pytest
from nvidia_kernels import emulator

from jax_fp4_kernels.target import TARGETS


@pytest.fixture
def on_gpu():
    """`run(plan_for, problem, inputs)` on the attached NVIDIA GPU; `plan_for` takes its target."""
    from jax_fp4._backend import devices, gpu

    target = devices.target_for("cuda")
    if target is None:
        pytest.skip("needs an NVIDIA GPU")

    def run(plan_for, problem, inputs):
        arrays = {
            b.name: np.asarray(inputs[b.name], b.dtype).reshape(b.shape) for b in problem.inputs
        }
        launch = functools.partial(gpu.launch, plan_for(target), problem, name="test")
        return jax.device_get(jax.jit(launch)(arrays))

    return run


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request, monkeypatch):
    """As `on_gpu`, and again on the CPU, where two processors let small problems fill the card."""
    if request.param == "gpu":
        return request.getfixturevalue("on_gpu")
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    for name in ("quantize", "dequantize", "swizzle"):
        module = importlib.import_module(f"jax_fp4_kernels.convert.{name}")
        monkeypatch.setattr(module, "compile_cuda", emulator.compile_cuda)
    target = dataclasses.replace(TARGETS["sm_90"], processors=2)
    return lambda plan_for, problem, inputs: emulator.run(plan_for(target), problem, inputs)
