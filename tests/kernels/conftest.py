import dataclasses
import functools

import jax
import numpy as np
import pytest

from harness import emulator
from jax_fp4_kernels.core.target import TARGETS, Feature
from jax_fp4_kernels.triton import DECODE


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
def emulated():
    """As `on_gpu`, on the CPU. It has two SMs, so that small problems fill the GPU.

    The plans are a B200's, and the source takes the plain C++ paths of a T4.
    """
    target = dataclasses.replace(TARGETS["sm_100"], sm_count=2)
    with emulator.compiling(arch=750):
        yield lambda plan_for, problem, inputs: emulator.run(plan_for(target), problem, inputs)


@pytest.fixture(params=["emulated", pytest.param("on_gpu", marks=pytest.mark.gpu)])
def run(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def run_on_interpreter():
    pytest.importorskip("triton", minversion="3.9")
    from harness import interpreter

    return lambda kernel, problem, name, *rest: interpreter.run(
        kernel, problem, dataclasses.replace(TARGETS[name], sm_count=3), *rest
    )


def on_hopper(other, hopper):
    """Hopper, taking the same paths through the Triton sources as the `other` GPU.

    Triton compiles block-scaled products to bfloat16 MMAs there. Few SMs give a program many tiles.
    """
    borrowed = Feature.SCALED_MMA | Feature.TMA | Feature.MMA_SYNC
    features = hopper.features & ~borrowed | other.features & borrowed
    if other.platform == "rocm":
        features |= Feature.MMA_SYNC
    return dataclasses.replace(hopper, features=features, sm_count=3)


@pytest.fixture
def run_on_device():
    import jax

    from jax_fp4._backend import devices, gpu

    def run(kernel, problem, name, inputs, config=None):
        target = devices.attached_target("cuda") or devices.attached_target("rocm")
        if target.name == "sm_90":
            target = on_hopper(TARGETS[name], target)
        if refusal := kernel.why_not(problem, target):
            pytest.skip(refusal)
        if config is not None and target.name not in ("sm_90", name):
            pytest.skip(f"the configuration is for {name}")
        if config is not None and TARGETS[name].platform == "rocm" and kernel is DECODE:
            pytest.skip(f"the configuration is for {name}")
        plan = kernel.plan(problem, target, config or kernel.configs(problem, target)[0])
        outputs = jax.jit(lambda arrays: gpu.launch(plan, problem, arrays, kernel.name))(inputs)
        return {name: np.asarray(array) for name, array in outputs.items()}

    return run
