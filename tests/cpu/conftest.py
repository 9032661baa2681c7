import jax
import pytest

from jax_fp4._backend import native


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=native.module.cpu_variants())
def isa(request, monkeypatch):
    monkeypatch.setenv("JAX_FP4_CPU_ISA", request.param)
