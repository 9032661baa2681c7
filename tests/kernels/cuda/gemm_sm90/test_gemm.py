"""The FP8 main loop and the grouped tiles of the `wgmma` GEMM, on Hopper, against the oracle."""

import ml_dtypes
import numpy as np
import pytest

import jax_fp4
import oracle
from harness.configs import (
    FP8,
    FP8_CONFIGS,
    FP8_HEIGHTS,
    FP8_SUMS,
    HEIGHTS,
)
from harness.forcing import Forced, each
from jax_fp4_kernels.cuda.gemm_sm90.config import Config

pytestmark = pytest.mark.gpu


@each(*FP8_CONFIGS)
@pytest.mark.parametrize("m, n, k", [(139, 203, 2911), (9, 130, 1024)])
def test_fp8_tensor_cores(run_forced, m, n, k):
    x, _ = oracle.random_dense(0, (m, k))
    w, wv = oracle.random_fp4(1, (n, k), "mxfp4")
    oracle.assert_product(
        run_forced(x, w.T, quantize_a="fp8"), oracle.quantized(x, "fp8"), wv.T, FP8_SUMS
    )


@each(*FP8_CONFIGS)
@pytest.mark.parametrize("m, n, k", [(139, 203, 2911), (9, 130, 1024)])
def test_mxfp4_activations_on_fp8_tensor_cores(run_forced, m, n, k):
    a, av = oracle.random_fp4(0, (2, m, k), "mxfp4")
    w, wv = oracle.random_fp4(1, (n, k), "mxfp4")
    oracle.assert_product(run_forced(a, w.T), av, wv.T, FP8_SUMS)


@each(*FP8_CONFIGS)
@pytest.mark.parametrize(
    "a_scales, w_scales",
    [
        ((100, 127), (110, 137)),
        ((70, 190), (120, 130)),
        ((5, 20), (235, 252)),
        ((235, 250), (2, 20)),
    ],
    ids=["widest usual", "wide activations", "huge weights", "tiny weights"],
)
def test_each_product_of_mxfp4_blocks_is_exact(run_forced, a_scales, w_scales):
    rng = np.random.default_rng(0)
    a = (
        oracle.random_parts(0, (140, 1280), "mxfp4")[0],
        rng.integers(*a_scales, (140, 40), np.uint8),
    )
    a[1][3, 7] = 255
    data = oracle.random_parts(1, (80, 1280), "mxfp4")[0]
    data *= np.arange(640) // 16 == np.arange(80)[:, None] % 40  # one block in each row
    w = data, rng.integers(*w_scales, (80, 40), np.uint8)
    a_array, w_array = (jax_fp4.FP4Array.from_parts(*parts, "mxfp4") for parts in (a, w))
    want = oracle.decode(*a, "mxfp4") @ oracle.decode(*w, "mxfp4").T
    np.testing.assert_array_equal(run_forced(a_array, w_array.T), want)


@each(
    Forced(Config("ordered", 200, 128, 128, 32, 1, 1), sm_count=4),
    Forced(Config("ordered", 256, 128, 128, 32, 1, 1, "hybrid"), sm_count=10),
    Forced(Config("fp8", 240, 128, 256, 256, 1, 1), sm_count=4),
    Forced(Config("fp8", 256, 128, 256, 256, 1, 1, "hybrid"), sm_count=14),
)
@pytest.mark.parametrize("out_dtype", [ml_dtypes.bfloat16, np.float32])
def test_two_ctas_that_share_their_activations(run_forced, forced, out_dtype):
    x, xv = oracle.random_dense(0, (2, 531, 3104))
    w, wv = oracle.random_fp4(1, (2, 456, 3104), "mxfp4")
    options, tolerance = {}, 1e-5
    if forced.config.mainloop == "fp8":
        options, tolerance, xv = {"quantize_a": "fp8"}, FP8_SUMS, oracle.quantized(x, "fp8")
    y = run_forced(x, w.mT, out_dtype=out_dtype, **options)
    oracle.assert_product(y, xv, wv.mT, tolerance if out_dtype == np.float32 else 2.0**-8)


@each(FP8)
@pytest.mark.parametrize("rule", ["floor", "rceil", "even"])
@pytest.mark.parametrize("binades", [4, 100])
def test_activations_quantised_straight_to_e5m2_are_exact(run_forced, rule, binades):
    rng = np.random.default_rng(0)
    sizes = 2.0 ** rng.integers(-binades, binades, (300, 11, 1))
    x = (rng.integers(-255, 256, (300, 11, 32)) * sizes).reshape(300, -1).astype(ml_dtypes.bfloat16)
    x[1, 32:64] = x[2] = 0
    identity = jax_fp4.quantize(np.eye(352, dtype=np.float32), "mxfp4", axis=0)
    y = run_forced(x, identity, quantize_a=jax_fp4.Quantizer("mxfp4", scale_rule=rule))
    np.testing.assert_array_equal(y, oracle.quantized(x, "mxfp4", rule))


@each(*HEIGHTS)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_groups_that_fill_and_overflow_each_height(run_forced, forced, dtype):
    heights = np.array([32, 48, 64, 80, 96, 128, 144, 160, 256])
    sizes = np.array([1, *heights, *heights + 1, 193, 225, 650])
    x, xv = oracle.random_dense(0, (sizes.sum() + 3, 1184), dtype)
    w, wv = oracle.random_fp4(1, (len(sizes), 204, 1184), "mxfp4")
    options, tolerance = {}, 1e-5
    if forced == FP8_HEIGHTS:
        options, tolerance, xv = {"quantize_a": "fp8"}, FP8_SUMS, oracle.quantized(x, "fp8")
    y = run_forced(x, w.mT, sizes, product=jax_fp4.grouped_matmul, **options)
    *groups, rest = np.split(np.arange(len(x)), np.cumsum(sizes))
    for rows, expert in zip(groups, wv, strict=True):
        oracle.assert_product(y[rows], xv[rows], expert.T, tolerance)
    assert not y[rest].any()
