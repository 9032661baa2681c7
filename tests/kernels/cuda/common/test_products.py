"""Every main loop and way of dividing the work, on a Hopper GPU, against the oracle.

Sizes are ragged on purpose: these are also the cases to run under compute-sanitizer.
"""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_fp4
import oracle
from harness.configs import (
    EVERY_DIVISION,
    EVERY_LOOP,
    FP8,
    FP8_CONFIGS,
    FP8_SUBTILES,
    FP8_SUMS,
    GEMVS,
    MMA_WIDE,
    ORDERED,
)
from harness.forcing import Forced, each
from jax_fp4_kernels.cuda.gemm_sm90 import config as wgmma

pytestmark = pytest.mark.gpu
each_format = pytest.mark.parametrize("format", oracle.FORMATS)


@each(*EVERY_DIVISION)
@each_format
@pytest.mark.parametrize("m, n, k", [(75, 203, 2911), (9, 130, 1536)])
def test_product(run_forced, format, m, n, k):
    x, xv = oracle.random_dense(0, (m, k))
    w, wv = oracle.random_fp4(1, (n, k), format, "row")
    bias = np.random.default_rng(2).standard_normal(n).astype(ml_dtypes.bfloat16)
    first = run_forced(x, w.T, bias=bias)
    oracle.assert_product(first, xv, wv.T, bias=bias)
    np.testing.assert_array_equal(run_forced(x, w.T, bias=bias), first)


@each(*EVERY_LOOP)
@each_format
def test_each_activation_is_exact_whatever_its_neighbours(run_forced, format):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, (2, 256)) * 2.0 ** rng.integers(-120, 120, (2, 256))
    x[:, :4] = 2.0**15, -(2.0**15), 2.0**15 - 128, 2.0**-120
    x = x.astype(ml_dtypes.bfloat16)
    codes = np.diag(rng.integers(1, 16, 256, np.uint8))  # a row for each activation
    block, one = (32, 127) if format == "mxfp4" else (16, 0x38)
    parts = codes[:, ::2] | codes[:, 1::2] << 4, np.full((256, 256 // block), one, np.uint8)
    y = run_forced(x, jax_fp4.FP4Array.from_parts(*parts, format).T)
    np.testing.assert_array_equal(y, x.astype(np.float64) @ oracle.decode(*parts, format).T)


@each(*EVERY_LOOP)
@pytest.mark.parametrize("dtype, tolerance", [(np.float16, 1e-5), (np.float32, 3e-5)])
def test_batches_of_wider_activations(run_forced, forced, dtype, tolerance):
    k = 320 if forced in GEMVS else 350
    x, xv = oracle.random_dense(0, (3, 21, k), dtype)
    w, wv = oracle.random_fp4(1, (3, 70, k), "nvfp4")
    oracle.assert_product(run_forced(x, w.mT), xv, wv.swapaxes(1, 2), tolerance)


@each(*EVERY_LOOP)
@pytest.mark.parametrize("formats", [("mxfp4", "nvfp4"), ("nvfp4", "mxfp4")], ids="-".join)
def test_fp4_activations_and_blocked_scales(run_forced, forced, formats):
    k = 448 if forced in GEMVS else 416
    a, av = oracle.random_fp4(0, (19, k), formats[0], "row")
    w, wv = oracle.random_fp4(1, (150, k), formats[1], layout="blocked")
    oracle.assert_product(run_forced(a, w.T, out_dtype=jnp.float16), av, wv.T, 5e-4)


@each(
    ORDERED,
    Forced(wgmma.Config("ordered", 256, 128, 128, 32, 1, 1)),
    Forced(wgmma.Config("permuted", 160, 128, 128, 64, 1, 1)),
    Forced(wgmma.Config("permuted", 128, 128, 128, 64, 1, 1, "hybrid"), sm_count=37),
    MMA_WIDE,
    FP8,
    FP8_SUBTILES,
)
@pytest.mark.parametrize("k, dtype", [(160, ml_dtypes.bfloat16), (864, np.float16)])
def test_more_tiles_than_sms_in_either_way_of_storing(run_forced, forced, k, dtype):
    x, xv = oracle.random_dense(0, (2, 530, k))
    w, wv = oracle.random_fp4(1, (2, 3000, k), "mxfp4")
    options = {"bias": np.random.default_rng(2).standard_normal(3000).astype(np.float32)}
    tolerance = 1e-5
    if forced in FP8_CONFIGS:
        options["quantize_a"], tolerance, xv = "fp8", FP8_SUMS, oracle.quantized(x, "fp8")
    wide = run_forced(x, w.mT, **options)
    oracle.assert_product(wide, xv, wv.swapaxes(1, 2), tolerance, options["bias"])
    with np.errstate(over="ignore"):  # 16-bit results leave by TMA.
        want = wide.astype(dtype).view(np.uint16)
    np.testing.assert_array_equal(
        run_forced(x, w.mT, out_dtype=dtype, **options).view(np.uint16), want
    )


@each(*EVERY_LOOP, FP8, FP8_SUBTILES)
def test_each_block_is_exact_whatever_its_neighbours_scales(run_forced, forced):
    data, scales, _ = oracle.random_parts(0, (130, 1024), "mxfp4")
    scales[::7, 9:14] = np.random.default_rng(1).integers(30, 220, scales[::7, 9:14].shape)
    scales[5, 20] = 255
    x = np.kron(np.eye(32), np.full(32, 448)).astype(ml_dtypes.bfloat16)  # a row for each block
    w = jax_fp4.FP4Array.from_parts(data, scales, "mxfp4")
    y = run_forced(x, w.T, quantize_a="fp8" if forced in FP8_CONFIGS else None)
    np.testing.assert_array_equal(y, x.astype(np.float64) @ oracle.decode(data, scales, "mxfp4").T)


@each(*EVERY_LOOP)
def test_float16_meets_every_mxfp4_scale_exactly(run_forced):
    rng = np.random.default_rng(0)
    data = oracle.random_parts(0, (160, 640), "mxfp4")[0]
    scales = rng.integers(100, 140, (160, 20), np.uint8)  # Only 107 to 131 fit float16.
    scales[::5, ::3] = rng.integers(30, 220, scales[::5, ::3].shape)
    scales[:32], scales[77, 4] = rng.integers(107, 132, (32, 20)), 255
    x = np.zeros((20, 640), np.float16)
    sizes = rng.uniform(1, 2, 20) * 2.0 ** rng.integers(-20, 15, 20)
    x[np.arange(20), np.arange(20) * 32 + rng.integers(0, 32, 20)] = sizes  # one in each block
    y = run_forced(x, jax_fp4.FP4Array.from_parts(data, scales, "mxfp4").T)
    np.testing.assert_array_equal(y, x.astype(np.float64) @ oracle.decode(data, scales, "mxfp4").T)


@each(*EVERY_LOOP)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_every_nvfp4_scale_meets_every_code_exactly(run_forced, dtype):
    data = np.tile(np.arange(0x10, 0x100, 0x22, dtype=np.uint8), (128, 4))
    scales = np.repeat(np.arange(128, dtype=np.uint8)[:, None], 4, axis=1)
    x = np.eye(64, dtype=dtype)
    y = run_forced(x, jax_fp4.FP4Array.from_parts(data, scales, "nvfp4").T)
    np.testing.assert_array_equal(y, np.eye(64) @ oracle.decode(data, scales, "nvfp4").T)


@each(*EVERY_LOOP, FP8, FP8_SUBTILES)
def test_groups(run_forced, forced):
    m, experts, k = 300, 37, 320 if forced in GEMVS else 352
    x, xv = oracle.random_dense(0, (m, k))
    w, wv = oracle.random_fp4(1, (experts, 140, k), "mxfp4")
    bias = np.random.default_rng(2).standard_normal((experts, 140)).astype(np.float32)
    options, tolerance = {}, 1e-5
    if forced in FP8_CONFIGS:
        options, tolerance, xv = {"quantize_a": "fp8"}, FP8_SUMS, oracle.quantized(x, "fp8")
    some = np.zeros(experts, np.int32)
    some[[0, 3, 4, 31, 32, 36]] = 1, 140, -5, 17, 64, 9
    for sizes in some, 0 * some, np.full(experts, 2**31 - 1, np.int32):
        y = run_forced(x, w.mT, sizes, product=jax_fp4.grouped_matmul, bias=bias, **options)
        ends = np.minimum(np.cumsum(np.maximum(sizes, 0), dtype=np.int64), m)
        for e, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            oracle.assert_product(y[start:end], xv[start:end], wv[e].T, tolerance, bias[e])
        assert not y[ends[-1] :].any()


@each(*EVERY_LOOP)
def test_every_mxfp4_scale_meets_every_code_exactly(run_forced):
    data = np.tile(np.arange(0x10, 0x100, 0x22, dtype=np.uint8), (252, 4))
    scales = np.repeat(np.r_[2:253, 255].astype(np.uint8)[:, None], 2, axis=1)
    x = np.eye(64, dtype=ml_dtypes.bfloat16)
    y = run_forced(x, jax_fp4.FP4Array.from_parts(data, scales, "mxfp4").T)
    np.testing.assert_array_equal(y, np.eye(64) @ oracle.decode(data, scales, "mxfp4").T)
