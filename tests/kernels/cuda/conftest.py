import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
from harness import emulator
from jax_fp4._backend import devices


@pytest.fixture
def on_hopper():
    if devices.target_for("cuda").name != "sm_90":
        pytest.skip("needs Hopper")


@pytest.fixture(params=["emulated", pytest.param("on_gpu", marks=pytest.mark.gpu)])
def run_plan(request):
    """Runs a plan for Hopper, once in the emulator and once on the GPU."""
    if request.param == "on_gpu":
        request.getfixturevalue("on_hopper")
        return request.getfixturevalue("on_gpu")

    def emulated(plan_for, problem, inputs):
        with emulator.compiling():
            return emulator.run(plan_for(emulator.target("sm_90")), problem, inputs)

    return emulated


@pytest.fixture
def run_forced(on_hopper, forced, monkeypatch):
    """Calls a product on the `forced` kernel."""
    forced.apply(monkeypatch)

    def call(*operands, product=jax_fp4.matmul, out_dtype=jnp.float32, **options):
        options |= {"out_dtype": out_dtype, "kernel": forced.kernel}
        return np.asarray(jax.jit(lambda *x: product(*x, **options))(*operands))

    return call
