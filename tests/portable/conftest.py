from dataclasses import replace

import numpy as np
import pytest

from jax_fp4_kernels.core.target import TARGETS


@pytest.fixture(params=["interpreter", pytest.param("device", marks=pytest.mark.gpu)])
def run(request):
    """`run(kernel, problem, target, inputs, config)`. A device stands in for the named target."""
    return request.getfixturevalue(f"run_on_{request.param}")


@pytest.fixture
def run_on_interpreter():
    pytest.importorskip("triton", minversion="3.9")
    from portable import interpreter

    return lambda kernel, problem, name, *rest: interpreter.run(
        kernel, problem, TARGETS[name], *rest
    )


@pytest.fixture
def run_on_device():
    import jax

    from jax_fp4._backend import devices, gpu

    def run(kernel, problem, name, inputs, config=None):
        target = devices.attached_target("cuda") or devices.attached_target("rocm")
        if name == "sm_75" and target.platform == "cuda":  # Later GPUs can run its code too.
            target = replace(target, features=TARGETS[name].features)
        if refusal := kernel.why_not(problem, target):
            pytest.skip(refusal)
        if config is not None and TARGETS[name].platform != target.platform:
            pytest.skip(f"the configuration is for {name}")
        plan = kernel.plan(problem, target, config or kernel.configs(problem, target)[0])
        outputs = jax.jit(lambda arrays: gpu.launch(plan, problem, arrays, kernel.name))(inputs)
        return {name: np.asarray(array) for name, array in outputs.items()}

    return run
