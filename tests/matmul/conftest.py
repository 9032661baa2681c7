import jax
import pytest

from jax_fp4._backend import fallback


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """Most of these tests' time is LLVM's, on tiny programs."""
    before = jax.config.jax_optimization_level
    if jax.default_backend() == "cpu":
        jax.config.update("jax_optimization_level", "O0")
    yield
    jax.config.update("jax_optimization_level", before)


@pytest.fixture(autouse=True)
def nothing_reported_yet(monkeypatch):
    monkeypatch.setattr(fallback, "_reported", set())
