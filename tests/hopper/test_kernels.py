"""Every main loop and way of dividing the work, on a Hopper GPU, against the oracle.

Sizes are ragged on purpose: these are also the cases to run under compute-sanitizer.
"""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_fp4
import oracle
from jax_fp4._backend import devices
from jax_fp4_kernels import hopper, select
from jax_fp4_kernels.hopper import decode, gemm

pytestmark = pytest.mark.gpu
each_format = pytest.mark.parametrize("format", oracle.FORMATS)

DECODE = decode.Config(8, 2, 4)
ORDERED = gemm.Config("ordered", 64, 2, 1, 1, 128, 64)
PERMUTED = gemm.Config("permuted", 16, 2, 2, 2, 256, 64)
FP8 = gemm.Config("fp8", 128, 2, 1, 1, 256, 64)
BF16_CONFIGS = [
    DECODE,
    decode.Config(16, 1, 8),
    ORDERED,
    gemm.Config("ordered", 256, 2, 1, 3, 128, 32),
    gemm.Config("ordered", 64, 1, 2, 1, 128, 64),
    PERMUTED,
    gemm.Config("permuted", 16, 1, 4, 1, 256, 64),
    gemm.Config("permuted", 64, 2, 2, 3, 128, 64),
]
FP8_CONFIGS = [FP8, gemm.Config("fp8", 32, 2, 2, 2, 256, 64)]
FP8_SUMS = 1e-3


def each(*configs):
    names = ["-".join(map(str, dataclasses.astuple(config))) for config in configs]
    return pytest.mark.parametrize("config", configs, ids=names)


@pytest.fixture
def run(config, monkeypatch):
    """Calls a product with `config` as the only Hopper configuration."""
    if devices.target_for("cuda").name != "sm_90":
        pytest.skip("needs Hopper")
    module = gemm if isinstance(config, gemm.Config) else decode
    (kernel,) = (k for k in hopper.KERNELS if k.plan is module.plan)
    forced = dataclasses.replace(kernel, why_not=lambda *_: None, configs=lambda *_: [config])
    others = [k for k in select.KERNELS if k.family != "hopper"]
    monkeypatch.setattr(select, "KERNELS", (forced, *others))

    def call(*operands, product=jax_fp4.matmul, out_dtype=jnp.float32, **options):
        jitted = jax.jit(lambda *x: product(*x, out_dtype=out_dtype, kernel="hopper", **options))
        return np.asarray(jitted(*operands))

    return call


def fp8_values(x):
    return oracle.quantized(x, "fp8")


@each(*BF16_CONFIGS)
@each_format
@pytest.mark.parametrize("m, n, k", [(75, 203, 2911), (9, 130, 1024)])
def test_product(run, format, m, n, k):
    x, xv = oracle.random_dense(0, (m, k))
    w, wv = oracle.random_fp4(1, (n, k), format, "row")
    bias = np.random.default_rng(2).standard_normal(n).astype(ml_dtypes.bfloat16)
    first = run(x, w.T, bias=bias)
    oracle.assert_product(first, xv, wv.T, bias=bias)
    np.testing.assert_array_equal(run(x, w.T, bias=bias), first)


@each(DECODE, ORDERED, PERMUTED)
@pytest.mark.parametrize("dtype, tolerance", [(np.float16, 1e-5), (np.float32, 3e-5)])
def test_batches_of_wider_activations(run, dtype, tolerance):
    x, xv = oracle.random_dense(0, (3, 21, 350), dtype)
    w, wv = oracle.random_fp4(1, (3, 70, 350), "nvfp4")
    oracle.assert_product(run(x, w.mT), xv, wv.swapaxes(1, 2), tolerance)


@each(DECODE, ORDERED, PERMUTED)
@pytest.mark.parametrize("formats", [("mxfp4", "nvfp4"), ("nvfp4", "mxfp4")], ids="-".join)
def test_fp4_activations_and_blocked_scales(run, formats):
    a, av = oracle.random_fp4(0, (19, 416), formats[0], "row")
    w, wv = oracle.random_fp4(1, (150, 416), formats[1], layout="blocked")
    oracle.assert_product(run(a, w.T, out_dtype=jnp.float16), av, wv.T, 5e-4)


@each(DECODE)
@pytest.mark.parametrize("format, layout, k", [("nvfp4", "plain", 1168), ("mxfp4", "aiter", 1184)])
def test_rows_that_only_the_decode_kernel_reads(run, format, layout, k):
    x, xv = oracle.random_dense(0, (11, k))
    w, wv = oracle.random_fp4(1, (45, k), format, layout=layout)
    oracle.assert_product(run(x, w.T), xv, wv.T)


@each(ORDERED)
def test_more_tiles_than_multiprocessors(run):
    x, xv = oracle.random_dense(0, (330, 160))
    w, wv = oracle.random_fp4(1, (3000, 160), "mxfp4")
    oracle.assert_product(run(x, w.T), xv, wv.T)


@each(*FP8_CONFIGS)
@pytest.mark.parametrize("m, n, k", [(139, 203, 2911), (9, 130, 1024)])
def test_fp8_tensor_cores(run, m, n, k):
    x, _ = oracle.random_dense(0, (m, k))
    w, wv = oracle.random_fp4(1, (n, k), "mxfp4")
    oracle.assert_product(run(x, w.T, quantize_a="fp8"), fp8_values(x), wv.T, FP8_SUMS)


@each(DECODE, ORDERED, PERMUTED, FP8)
def test_each_block_is_exact_whatever_its_neighbours_scales(run, config):
    data, scales, _ = oracle.random_parts(0, (130, 1024), "mxfp4")
    scales[::7, 9:14] = np.random.default_rng(1).integers(30, 220, scales[::7, 9:14].shape)
    scales[5, 20] = 255
    x = np.kron(np.eye(32), np.full(32, 448)).astype(ml_dtypes.bfloat16)  # a row for each block
    w = jax_fp4.FP4Array.from_parts(data, scales, "mxfp4")
    y = run(x, w.T, quantize_a="fp8" if config is FP8 else None)
    np.testing.assert_array_equal(y, x.astype(np.float64) @ oracle.decode(data, scales, "mxfp4").T)


@each(DECODE, ORDERED, PERMUTED, FP8)
def test_groups(run, config):
    m, experts = 300, 37
    x, xv = oracle.random_dense(0, (m, 352))
    w, wv = oracle.random_fp4(1, (experts, 140, 352), "mxfp4")
    bias = np.random.default_rng(2).standard_normal((experts, 140)).astype(np.float32)
    options, tolerance = {}, 1e-5
    if config is FP8:
        options, tolerance, xv = {"quantize_a": "fp8"}, FP8_SUMS, fp8_values(x)
    some = np.zeros(experts, np.int32)
    some[[0, 3, 4, 31, 32, 36]] = 1, 140, -5, 17, 64, 9
    for sizes in some, np.full(experts, 2**31 - 1, np.int32):
        y = run(x, w.mT, sizes, product=jax_fp4.grouped_matmul, bias=bias, **options)
        ends = np.minimum(np.cumsum(np.maximum(sizes, 0), dtype=np.int64), m)
        for e, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            oracle.assert_product(y[start:end], xv[start:end], wv[e].T, tolerance, bias[e])
        assert not y[ends[-1] :].any()
