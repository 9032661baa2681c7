"""What Triton's quantiser cannot do on an AMD GPU is left to plain XLA, with a warning."""

import jax
import jax.numpy as jnp
import pytest

import jax_fp4
from jax_fp4._backend import fallback


@pytest.mark.parametrize("option", ["scale_rule", "key"])
def test_searched_and_stochastic_rounding_warn(option, monkeypatch):
    monkeypatch.setenv("JAX_FP4_TARGET", "gfx942")
    monkeypatch.setattr(fallback, "_reported", set())
    options = {option: "mse" if option == "scale_rule" else jax.random.key(0)}
    traced = jax.jit(lambda x: jax_fp4.quantize(x, "mxfp4", **options)).trace(jnp.ones((8, 64)))
    with pytest.warns(jax_fp4.FallbackWarning, match="plain XLA for quantize.*triton_quantize"):
        traced.lower(lowering_platforms=("rocm",))
