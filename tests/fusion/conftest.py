import jax.numpy as jnp
import pytest

from jax_fp4._backend import dispatch, gpu
from jax_fp4._reference import layer, matmul
from jax_fp4_kernels import select
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import LaunchPlan
from jax_fp4_kernels.core.problem import Matmul, Mlp
from jax_fp4_kernels.core.target import TARGETS


@pytest.fixture
def launched(monkeypatch):
    """Gives the CPU kernels that take any fused problem and run its reference. Lists the problems.

    Products with nothing fused still run on the CPU's own kernel, so they are not listed.
    """
    problems = []

    def launch(plan, problem, inputs, name):
        assert {name: (x.shape, x.dtype) for name, x in inputs.items()} == {
            b.name: (b.shape, jnp.dtype(b.dtype)) for b in problem.inputs
        }
        problems.append(problem)
        return (layer if isinstance(problem, Mlp) else matmul).reference(problem, inputs)

    methods = lambda *_: None, lambda *_: [None], lambda *_: LaunchPlan(())
    traits = (
        frozenset({"sm_90"}),
        frozenset({"bias", "function", "prologue", "saved", "rotation", "parts", "global_run"}),
    )
    kernels = tuple(Kernel(t.__name__, "hopper", t, *methods, *traits) for t in (Matmul, Mlp))
    monkeypatch.setattr(select, "KERNELS", kernels)
    monkeypatch.setattr(gpu, "launch", launch)
    monkeypatch.setattr(dispatch, "target_of", lambda _: TARGETS["sm_90"])
    return problems
