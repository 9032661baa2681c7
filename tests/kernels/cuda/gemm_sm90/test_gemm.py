"""The FP8 main loop and the grouped tiles of the `wgmma` GEMM, on Hopper, against the oracle."""

import ml_dtypes
import numpy as np
import pytest

import jax_fp4
import oracle
from harness.configs import (
    FP8_CONFIGS,
    FP8_HEIGHTS,
    FP8_SUMS,
    HEIGHTS,
)
from harness.forcing import each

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


@each(*HEIGHTS)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_groups_that_fill_and_overflow_each_height(run_forced, forced, dtype):
    sizes = np.array([1, 64, 65, 96, 97, 128, 129, 144, 145, 160, 161, 193, 225, 256, 257, 650])
    x, xv = oracle.random_dense(0, (sizes.sum() + 3, 1184), dtype)
    w, wv = oracle.random_fp4(1, (len(sizes), 140, 1184), "mxfp4")
    options, tolerance = {}, 1e-5
    if forced == FP8_HEIGHTS:
        options, tolerance, xv = {"quantize_a": "fp8"}, FP8_SUMS, oracle.quantized(x, "fp8")
    y = run_forced(x, w.mT, sizes, product=jax_fp4.grouped_matmul, **options)
    *groups, rest = np.split(np.arange(len(x)), np.cumsum(sizes))
    for rows, expert in zip(groups, wv, strict=True):
        oracle.assert_product(y[rows], xv[rows], expert.T, tolerance)
    assert not y[rest].any()
