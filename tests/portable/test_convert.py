"""Triton's conversions against the oracle, bit for bit."""

import numpy as np
import pytest

import oracle
from jax_fp4_kernels.core.problem import Dequantize, Operand, Quantize
from jax_fp4_kernels.triton import DEQUANTIZE, QUANTIZE
from portable.problems import random_operand

SHAPE = (2, 19, 299)


def awkward_input(dtype, shape=SHAPE):
    """Random rows, after rows of ties, of maxima at the rules' thresholds, of zeros and of NaN."""
    x, _ = oracle.random_dense(0, shape, np.dtype(dtype))
    x[0, :3] = 0
    x[0, 0, :16] = np.outer([1, -1], [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]).ravel()
    x[0, 1, :192:32] = [5.96875, 6, 6.03125, 6.96875, 7, 7.96875]
    x[0, 3, 40], x[0, 4, 70] = np.nan, -np.inf
    return x


def assert_parts(outputs, data, scales, layout):
    want_data, want_scales = oracle.tiled(data, scales, layout)
    _, marks = oracle.tiled(data, np.zeros_like(scales), layout)
    padding = 127 if layout == "aiter" else 0
    np.testing.assert_array_equal(outputs["q"], want_data)
    np.testing.assert_array_equal(outputs["q_scales"], np.where(marks, padding, want_scales))


@pytest.mark.parametrize(
    "dtype,rule,layout",
    [("bfloat16", "even", "aiter"), ("float32", "rceil", "plain"), ("float16", "floor", "blocked")],
)
def test_mxfp4(run, dtype, rule, layout):
    x = awkward_input(dtype)
    p = Quantize(*SHAPE, dtype, Operand("mxfp4", layout, batched=True), rule)
    data, scales, _ = oracle.quantize(x, "mxfp4", rule)
    assert_parts(run(QUANTIZE, p, "gfx942", {"x": x}), data, scales, layout)


@pytest.mark.parametrize("covers", ["row", "matrix", "given"])
def test_nvfp4(run, covers):
    x, given = awkward_input("float32"), covers == "given"
    q = Operand("nvfp4", batched=True, global_scale="tensor" if given else covers)
    p = Quantize(*SHAPE, "float32", q, "nearest", global_given=given)
    data, scales, g = oracle.quantize(x, "nvfp4", None, {"row": "row", "given": 0.003}.get(covers))
    inputs = {"x": x, "q_global": g.reshape(1, 1)} if given else {"x": x}
    outputs = run(QUANTIZE, p, "gfx942", inputs)
    assert_parts(outputs, data, scales, "plain")
    np.testing.assert_array_equal((inputs | outputs)["q_global"].ravel(), g.ravel())


def test_fp8(run):
    x = awkward_input("float32", (2, 6, 2100))
    x[1, 0, :1000] *= 1e-4  # Subnormal in E4M3.
    p = Quantize(*x.shape, "float32", Operand("fp8", batched=True, global_scale="row"), None)
    outputs = run(QUANTIZE, p, "gfx942", {"x": x})
    codes, scales = oracle.quantize_fp8(x)
    np.testing.assert_array_equal(outputs["q"], codes)
    np.testing.assert_array_equal(outputs["q_global"], scales)


@pytest.mark.parametrize(
    "q", [Operand("mxfp4", "aiter", True), Operand("nvfp4", "blocked", True, "row")], ids=str
)
def test_dequantize(run, q):
    inputs, values = random_operand(0, q, "q", *SHAPE)
    out = run(DEQUANTIZE, Dequantize(*SHAPE, q, "float32"), "gfx942", inputs)["out"]
    np.testing.assert_allclose(out, values, rtol=2.0**-23 if q.global_scale else 0)
