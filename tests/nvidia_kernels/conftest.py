import dataclasses
import functools
import importlib
import shutil

import jax
import numpy as np
import pytest

from jax_fp4_kernels.core.target import TARGETS
from nvidia_kernels import emulator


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


@pytest.fixture
def emulated(monkeypatch):
    """As `on_gpu`, on the CPU. With two SMs, small problems fill the card."""
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    for name in (
        "convert.quantize",
        "convert.dequantize",
        "convert.swizzle",
        "cublaslt.steps",
        "blas.gemm",
    ):
        module = importlib.import_module(f"jax_fp4_kernels.{name}")
        monkeypatch.setattr(module, "compile_cuda", emulator.compile_cuda)
    target = dataclasses.replace(TARGETS["sm_100"], sm_count=2)
    return lambda plan_for, problem, inputs: emulator.run(plan_for(target), problem, inputs)


@pytest.fixture(params=["emulated", pytest.param("on_gpu", marks=pytest.mark.gpu)])
def run(request):
    return request.getfixturevalue(request.param)
