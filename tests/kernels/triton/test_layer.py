"""Expert layers in FP4 times FP4, against the oracle."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import oracle
from harness.layers import gated_mlp
from harness.problems import random_operand
from jax_fp4_kernels.core.problem import Operand, Quantization, Routing
from jax_fp4_kernels.triton import LAYER


@pytest.mark.parametrize(
    "target,layout,request_",
    [
        ("sm_100", "blocked", Quantization("mxfp4", "rceil")),
        ("gfx950", "aiter", Quantization("mxfp4", "even")),
        ("sm_120", "blocked", Quantization("nvfp4", "nearest", "tensor")),
        ("sm_120", "plain", Quantization("nvfp4", "nearest")),
    ],
)
def test_the_layer_equals_its_steps(run, target, layout, request_):
    tokens, width, f, format = 11, 96, 152, request_.format
    weights = Operand(format, layout, batched=True)
    p = gated_mlp(tokens, width, f, weights, Routing(3, 2, "float32"))
    up, down = (replace(q, quantize_a=request_) for q in (p.up, p.down))
    p = replace(p, up=up, down=replace(down, out_dtype="float32"))
    inputs, w_up = random_operand(0, weights, "up_b", 3, 2 * f, width)
    more, w_down = random_operand(1, weights, "down_b", 3, width, f)
    rng = np.random.default_rng(2)
    inputs |= more | {"up_a": oracle.random_dense(3, (1, tokens, width))[0]}
    inputs["experts"] = ids = rng.integers(-1, 4, (tokens, 2), np.int32)  # Some are out of range.
    inputs["weights"] = np.where(ids == 3, np.nan, rng.random((tokens, 2))).astype(np.float32)
    scales = {"up": np.float32(0.002), "down": np.float32(64)}
    if request_.global_scale:
        inputs |= {f"{name}_a_global": x.reshape(1, 1) for name, x in scales.items()}

    def quantized(x, name):
        scale = scales[name] if request_.global_scale else "row" if format == "nvfp4" else None
        return oracle.quantized(x, format, request_.rule, scale)

    x, want, size = quantized(inputs["up_a"][0], "up"), *np.zeros((2, tokens, width))
    for (token, j), expert in np.ndenumerate(ids):
        if 0 <= expert < 3:
            gate, linear = np.split(x[token] @ w_up[expert].T, 2)
            with np.errstate(over="ignore"):
                hidden = (gate / (1 + np.exp(-gate)) * linear).astype(ml_dtypes.bfloat16)
            hidden = inputs["weights"][token, j] * quantized(hidden[None], "down")[0]
            want[token] += hidden @ w_down[expert].T
            size[token] += np.abs(hidden) @ np.abs(w_down[expert].T)
    got = run(LAYER, p, target, inputs)["out"]
    np.testing.assert_array_less(np.abs(got - want), 1e-5 * size + 1e-30)


def test_the_compiled_layer_on_gfx950(run_on_gfx950):
    test_the_layer_equals_its_steps(run_on_gfx950, "gfx950", "aiter", Quantization("mxfp4", "even"))
