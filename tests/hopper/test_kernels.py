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
from jax_fp4_kernels import select, sm90
from jax_fp4_kernels.sm90 import gemm, streaming

pytestmark = pytest.mark.gpu
each_format = pytest.mark.parametrize("format", oracle.FORMATS)

GEMV = streaming.Config(1, 1, 3)
DECODE = streaming.Config(8, 2, 4)
ORDERED = gemm.Config("ordered", 64, 2, 1, 1, 128, 64)
PERMUTED = gemm.Config("permuted", 16, 2, 2, 2, 256, 64)
FP8 = gemm.Config("fp8", 128, 2, 1, 1, 256, 256)
FP8_PIECES = gemm.Config("fp8", 256, 2, 1, 1, 256, 256)
BF16_CONFIGS = [
    DECODE,
    streaming.Config(16, 2, 8),
    ORDERED,
    gemm.Config("ordered", 256, 2, 1, 3, 128, 32),
    gemm.Config("ordered", 128, 1, 2, 1, 128, 32),
    PERMUTED,
    gemm.Config("permuted", 16, 1, 4, 1, 256, 64),
    gemm.Config("permuted", 64, 1, 2, 3, 128, 64),
]
FP8_CONFIGS = [
    FP8,
    FP8_PIECES,
    dataclasses.replace(FP8_PIECES, splits=2),
    gemm.Config("fp8", 32, 1, 2, 2, 256, 256),
    gemm.Config("fp8", 16, 4, 1, 1, 256, 256),
]
FP8_SUMS = 1e-3


def each(*configs):
    names = ["-".join(map(str, dataclasses.astuple(config))) for config in configs]
    return pytest.mark.parametrize("config", configs, ids=names)


@pytest.fixture
def run(config, monkeypatch):
    """Calls a product with `config` as the only Hopper configuration."""
    if devices.target_for("cuda").name != "sm_90":
        pytest.skip("needs Hopper")
    name = "gemm" if isinstance(config, gemm.Config) else "gemv" if config.tokens == 1 else "decode"
    (kernel,) = (k for k in sm90.KERNELS if k.name == f"hopper_{name}")
    forced = dataclasses.replace(kernel, cost=None, configs=lambda *_: [config])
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


@each(GEMV, streaming.Config(1, 1, 1), streaming.Config(1, 1, 16))
@each_format
@pytest.mark.parametrize("m, n, k", [(1, 203, 2880), (2, 7, 64), (1, 130, 8192)])
def test_one_token_at_a_time(run, format, m, n, k):
    x, xv = oracle.random_dense(0, (m, k))
    w, wv = oracle.random_fp4(1, (n, k), format, "row")
    bias = np.random.default_rng(2).standard_normal(n).astype(ml_dtypes.bfloat16)
    oracle.assert_product(run(x, w.T, bias=bias), xv, wv.T, bias=bias)


@each(GEMV, DECODE, ORDERED, PERMUTED)
@each_format
def test_each_activation_is_exact_whatever_its_neighbours(run, format):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, (2, 256)) * 2.0 ** rng.integers(-120, 120, (2, 256))
    x[:, :4] = 2.0**15, -(2.0**15), 2.0**15 - 128, 2.0**-120
    x = x.astype(ml_dtypes.bfloat16)
    codes = np.diag(rng.integers(1, 16, 256, np.uint8))  # a row for each activation
    block, one = (32, 127) if format == "mxfp4" else (16, 0x38)
    parts = codes[:, ::2] | codes[:, 1::2] << 4, np.full((256, 256 // block), one, np.uint8)
    y = run(x, jax_fp4.FP4Array.from_parts(*parts, format).T)
    np.testing.assert_array_equal(y, x.astype(np.float64) @ oracle.decode(*parts, format).T)


@each(GEMV, DECODE, ORDERED, PERMUTED)
@pytest.mark.parametrize("dtype, tolerance", [(np.float16, 1e-5), (np.float32, 3e-5)])
def test_batches_of_wider_activations(run, config, dtype, tolerance):
    k = 320 if config is GEMV else 350
    x, xv = oracle.random_dense(0, (3, 21, k), dtype)
    w, wv = oracle.random_fp4(1, (3, 70, k), "nvfp4")
    oracle.assert_product(run(x, w.mT), xv, wv.swapaxes(1, 2), tolerance)


@each(GEMV, DECODE, ORDERED, PERMUTED)
@pytest.mark.parametrize("formats", [("mxfp4", "nvfp4"), ("nvfp4", "mxfp4")], ids="-".join)
def test_fp4_activations_and_blocked_scales(run, config, formats):
    k = 448 if config is GEMV else 416
    a, av = oracle.random_fp4(0, (19, k), formats[0], "row")
    w, wv = oracle.random_fp4(1, (150, k), formats[1], layout="blocked")
    oracle.assert_product(run(a, w.T, out_dtype=jnp.float16), av, wv.T, 5e-4)


@each(DECODE)
@pytest.mark.parametrize("format, layout, k", [("nvfp4", "plain", 1168), ("mxfp4", "aiter", 1184)])
def test_rows_that_only_the_decode_kernel_reads(run, format, layout, k):
    x, xv = oracle.random_dense(0, (11, k))
    w, wv = oracle.random_fp4(1, (45, k), format, layout=layout)
    oracle.assert_product(run(x, w.T), xv, wv.T)


@each(
    ORDERED,
    gemm.Config("ordered", 256, 2, 1, 1, 128, 32),
    gemm.Config("permuted", 160, 2, 1, 1, 128, 64),
    FP8,
    FP8_PIECES,
)
@pytest.mark.parametrize("k, dtype", [(160, ml_dtypes.bfloat16), (864, np.float16)])
def test_more_tiles_than_multiprocessors_in_either_way_of_storing(run, config, k, dtype):
    x, xv = oracle.random_dense(0, (2, 530, k))
    w, wv = oracle.random_fp4(1, (2, 3000, k), "mxfp4")
    options = {"bias": np.random.default_rng(2).standard_normal(3000).astype(np.float32)}
    tolerance = 1e-5
    if config in FP8_CONFIGS:
        options["quantize_a"], tolerance, xv = "fp8", FP8_SUMS, fp8_values(x)
    wide = run(x, w.mT, **options)
    oracle.assert_product(wide, xv, wv.swapaxes(1, 2), tolerance, options["bias"])
    with np.errstate(over="ignore"):  # 16-bit results leave through the copy engine.
        want = wide.astype(dtype).view(np.uint16)
    np.testing.assert_array_equal(run(x, w.mT, out_dtype=dtype, **options).view(np.uint16), want)


@each(*FP8_CONFIGS)
@pytest.mark.parametrize("m, n, k", [(139, 203, 2911), (9, 130, 1024)])
def test_fp8_tensor_cores(run, m, n, k):
    x, _ = oracle.random_dense(0, (m, k))
    w, wv = oracle.random_fp4(1, (n, k), "mxfp4")
    oracle.assert_product(run(x, w.T, quantize_a="fp8"), fp8_values(x), wv.T, FP8_SUMS)


@each(*FP8_CONFIGS)
@pytest.mark.parametrize("m, n, k", [(139, 203, 2911), (9, 130, 1024)])
def test_mxfp4_activations_on_fp8_tensor_cores(run, m, n, k):
    a, av = oracle.random_fp4(0, (2, m, k), "mxfp4")
    w, wv = oracle.random_fp4(1, (n, k), "mxfp4")
    oracle.assert_product(run(a, w.T), av, wv.T, FP8_SUMS)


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
def test_each_product_of_mxfp4_blocks_is_exact(run, a_scales, w_scales):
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
    np.testing.assert_array_equal(run(a_array, w_array.T), want)


@each(GEMV, DECODE, ORDERED, PERMUTED, FP8, FP8_PIECES)
def test_each_block_is_exact_whatever_its_neighbours_scales(run, config):
    data, scales, _ = oracle.random_parts(0, (130, 1024), "mxfp4")
    scales[::7, 9:14] = np.random.default_rng(1).integers(30, 220, scales[::7, 9:14].shape)
    scales[5, 20] = 255
    x = np.kron(np.eye(32), np.full(32, 448)).astype(ml_dtypes.bfloat16)  # a row for each block
    w = jax_fp4.FP4Array.from_parts(data, scales, "mxfp4")
    y = run(x, w.T, quantize_a="fp8" if config in FP8_CONFIGS else None)
    np.testing.assert_array_equal(y, x.astype(np.float64) @ oracle.decode(data, scales, "mxfp4").T)


@each(GEMV, DECODE, ORDERED, PERMUTED, FP8, FP8_PIECES)
def test_groups(run, config):
    m, experts, k = 300, 37, 320 if config is GEMV else 352
    x, xv = oracle.random_dense(0, (m, k))
    w, wv = oracle.random_fp4(1, (experts, 140, k), "mxfp4")
    bias = np.random.default_rng(2).standard_normal((experts, 140)).astype(np.float32)
    options, tolerance = {}, 1e-5
    if config in FP8_CONFIGS:
        options, tolerance, xv = {"quantize_a": "fp8"}, FP8_SUMS, fp8_values(x)
    some = np.zeros(experts, np.int32)
    some[[0, 3, 4, 31, 32, 36]] = 1, 140, -5, 17, 64, 9
    for sizes in some, np.full(experts, 2**31 - 1, np.int32):
        y = run(x, w.mT, sizes, product=jax_fp4.grouped_matmul, bias=bias, **options)
        ends = np.minimum(np.cumsum(np.maximum(sizes, 0), dtype=np.int64), m)
        for e, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            oracle.assert_product(y[start:end], xv[start:end], wv[e].T, tolerance, bias[e])
        assert not y[ends[-1] :].any()
