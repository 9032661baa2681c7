"""Triton's conversions against the oracle, bit for bit."""

import jax
import numpy as np
import pytest

import oracle
from harness.problems import random_operand
from jax_fp4._reference.quantize import reference
from jax_fp4_kernels.core.problem import Dequantize, Operand, Quantize
from jax_fp4_kernels.triton import DEQUANTIZE, QUANTIZE

SHAPE = (2, 19, 555)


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


@pytest.mark.parametrize(
    "format,rule,dtype,shape,options",
    [
        ("mxfp4", "rceil", "bfloat16", SHAPE, "stochastic"),
        ("nvfp4", "nearest", "float32", SHAPE, "stochastic"),
        ("mxfp4", "rceil", "bfloat16", (2, 72, 288), "transposed hadamard stochastic"),
        ("nvfp4", "nearest", "float32", (2, 67, 208), "transposed hadamard stochastic"),
        ("nvfp4", "nearest", "float16", (1, 11, 272), "hadamard"),
        ("mxfp4", "even", "float32", (2, 35, 267), "transposed square_blocks"),
        ("nvfp4", "nearest", "bfloat16", (2, 35, 267), "square_blocks"),
        ("mxfp4", "mse", "float16", SHAPE, ""),
        ("nvfp4", "mse", "float32", SHAPE, ""),
        ("mxfp4", "mse", "bfloat16", (1, 40, 203), "square_blocks"),
        ("nvfp4", "mse", "bfloat16", (1, 24, 203), "transposed square_blocks"),
    ],
)
def test_every_option_matches_the_oracle_and_xla(run, format, rule, dtype, shape, options):
    q = Operand(format, "plain", True, "matrix" if format == "nvfp4" else None)
    p = Quantize(*shape, dtype, q, rule, **dict.fromkeys(options.split(), True))
    values = x = awkward_input(dtype, shape)
    if p.hadamard:  # Few enough bits that the transform is exact in any order.
        x = (np.round(x.astype(np.float32) * 64) / 64).astype(dtype)
        with np.errstate(invalid="ignore"):
            values = oracle.hadamard(x)
    if p.hadamard and format == "mxfp4":  # Under scale byte 0, so flushed.
        x[0, 2, 0] = 2.0**-124
    seeds = np.random.default_rng(1).integers(-(2**31), 2**31, shape[:2], np.int32)
    inputs = {"x": x.mT if p.transposed else x} | ({"seeds": seeds} if p.stochastic else {})
    got = run(QUANTIZE, p, "gfx942", inputs)
    for name, want in jax.jit(reference, static_argnums=0)(p, inputs).items():
        np.testing.assert_array_equal(got[name], want)

    noise = oracle.noise(seeds, p.k) if p.stochastic else None
    data, scales, g = oracle.quantize(values, format, rule, None, noise, p.square_blocks)
    found = oracle.decode(got["q"], got["q_scales"], format, g, p.k)
    want = oracle.decode(data, scales, format, g, p.k)
    if rule == "mse":  # The search's errors are in fixed point, so near ties may go the other way.
        errors = (np.nansum((y - values.astype(float)) ** 2) for y in (found, want))
        np.testing.assert_allclose(*errors, rtol=1e-4)
    else:  # As values, since a transformed zero may have either sign.
        np.testing.assert_array_equal(found, want)


def test_the_smallest_scales(run):
    x = np.zeros((1, 2, 32), np.float32)
    x[0, :, 0] = np.uint32([0x01400001, 0x01400002]).view(np.float32)
    p = Quantize(*x.shape, "float32", Operand("mxfp4", batched=True), "rceil")
    assert run(QUANTIZE, p, "gfx942", {"x": x})["q_scales"].ravel().tolist() == [0, 1]

    # Under this global scale the multiplier of a block of zeros overflows.
    q = Operand("nvfp4", batched=True, global_scale="tensor")
    p = Quantize(*x.shape, "float32", q, "nearest", global_given=True)
    inputs = {"x": 0 * x, "q_global": np.full((1, 1), 2.0**-125, np.float32)}
    assert not run(QUANTIZE, p, "gfx942", inputs)["q"].any()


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
