"""An AMD GPU quantises in a kernel, or says that it does not."""

import sys
import warnings

import jax
import jax.numpy as jnp
import pytest

import jax_fp4
from jax_fp4._backend import fallback


@pytest.fixture
def lower(monkeypatch):
    monkeypatch.setenv("JAX_FP4_TARGET", "gfx950")
    monkeypatch.setattr(fallback, "_reported", set())
    return lambda f, *x: jax.jit(f).trace(*x).lower(lowering_platforms=("rocm",)).as_text()


@pytest.mark.parametrize("option", ["scale_rule", "key"])
def test_without_triton_searched_and_stochastic_rounding_warn(option, lower, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_FP4_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "triton", None)
    options = {option: "mse" if option == "scale_rule" else jax.random.key(0)}
    with pytest.warns(jax_fp4.FallbackWarning, match="plain XLA for quantize.*triton_quantize"):
        lower(lambda x: jax_fp4.quantize(x, "mxfp4", **options), jnp.ones((8, 61), jnp.float16))


def test_a_training_step_in_fp4_needs_no_plain_xla(lower):
    pytest.importorskip("triton", minversion="3.9")
    warnings.simplefilter("error", jax_fp4.FallbackWarning)

    def loss(x, w, key):
        weights = jax_fp4.Quantizer("mxfp4", scale_rule="mse", square_blocks=True)
        gradients = jax_fp4.Quantizer("mxfp4", key=key)
        y = jax_fp4.matmul(x, w, quantize_a="mxfp4", quantize_b=weights, quantize_grad=gradients)
        return jnp.square(y).sum()

    x = w = jnp.ones((256, 256), jnp.bfloat16)
    text = lower(jax.grad(loss, (0, 1)), x, w, jax.random.key(0))
    assert text.count('kernel = "triton_quantize"') == 5  # The GEMM quantises `x` for itself.
    assert text.count('kernel = "triton_gemm"') == 3 and "dot_general" not in text
