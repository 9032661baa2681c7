from dataclasses import replace

import pytest

from harness import gfx950
from jax_fp4_kernels.core.target import TARGETS


@pytest.fixture(params=["interpreter", pytest.param("device", marks=pytest.mark.gpu)])
def run(request):
    """`run(kernel, problem, target, inputs, config)`. A device stands in for the named target."""
    return request.getfixturevalue(f"run_on_{request.param}")


@pytest.fixture
def run_on_gfx950():
    """As `run`, but it compiles for an MI355X and runs that code in the emulator."""
    pytest.importorskip("triton", minversion="3.9")
    target = replace(TARGETS["gfx950"], sm_count=1)  # So that a program takes several tiles.

    def run(kernel, problem, name, inputs, config=None):
        plan = kernel.plan(problem, target, config or kernel.configs(problem, target)[0])
        return gfx950.run(plan, problem, inputs)

    return run
