import pytest

from jax_fp4._backend import fallback


@pytest.fixture(autouse=True)
def nothing_reported_yet(monkeypatch):
    monkeypatch.setattr(fallback, "_reported", set())
