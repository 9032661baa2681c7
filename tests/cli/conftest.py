import pytest

from jax_fp4_kernels.core import tuning


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_FP4_CACHE_DIR", str(tmp_path / "cache"))
    tuning._table.cache_clear()
    yield tmp_path / "cache"
    tuning._table.cache_clear()
