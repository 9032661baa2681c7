"""FP4 weights rounded to FP8, against the oracle."""

import ml_dtypes
import numpy as np
import pytest

import oracle
from harness.problems import product
from jax_fp4_kernels.core.problem import Operand, Quantization
from jax_fp4_kernels.triton import FP8_GEMM

FP8 = {"quantize_a": Quantization("fp8"), "round_b_to_fp8": True}


def to_four_bits(x):
    """Rounded to E4M3's precision, with no limit on the range."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(16 * fraction) / 16, exponent)


@pytest.mark.parametrize(
    "target,format,grouped",
    [("sm_89", "nvfp4", False), ("sm_100", "nvfp4", True), ("gfx942", "mxfp4", False)],
)
def test_each_column_keeps_its_precision_whatever_the_others_hold(run, target, format, grouped):
    scope = "matrix" if format == "nvfp4" else None
    b = Operand(format, "blocked", True, scope)
    p = product(9, 12, 272, "bfloat16", b, batch=2, grouped=grouped, **FP8)
    data, scales, g = oracle.random_parts(0, (2, p.n, p.k), format, scope)
    # Within a column the scales span three binades, and between columns nearly all that there are.
    starts = np.linspace(8, 100, p.n) if format == "nvfp4" else np.linspace(30, 220, p.n)
    spread = np.random.default_rng(0).integers(0, 24 if format == "nvfp4" else 3, scales.shape)
    scales = (starts[:, None] + spread).astype(np.uint8)
    scales[1, 5, 2] = 0x7F if format == "nvfp4" else 0xFF
    x = oracle.random_dense(1, (1, p.m, p.k))[0]
    x[0, :, 3] = ml_dtypes.bfloat16(-1e-9)  # It rounds to -0.
    inputs = dict(zip(("b", "b_scales"), oracle.tiled(data, scales, "blocked"), strict=True))
    inputs |= {"a": x} | ({"group_sizes": np.int32([4, 5])} if grouped else {})
    w = to_four_bits(oracle.decode(data, scales, format, k=p.k))
    if scope:
        inputs["b_global"] = np.float32(g).reshape(2, 1)
        w = w * inputs["b_global"][..., None]

    got, a = run(FP8_GEMM, p, target, inputs)["out"], oracle.quantized(x[0], "fp8")
    for i, rows in enumerate((slice(0, 4), slice(4, 9)) if grouped else (slice(None),) * 2):
        # FP8 tensor cores may sum short runs with fewer bits.
        oracle.assert_product(got[0 if grouped else i, rows], a[rows], w[i].T, 1e-3)


def test_the_compiled_kernels_on_gfx950(run_on_gfx950):
    test_each_column_keeps_its_precision_whatever_the_others_hold(run_on_gfx950, "", "nvfp4", True)
