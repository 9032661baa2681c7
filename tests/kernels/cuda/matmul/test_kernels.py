"""Every main loop and way of dividing the work, on a Hopper GPU, against the oracle.

Sizes are ragged on purpose: these are also the cases to run under compute-sanitizer.
"""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_fp4
import oracle
from harness.forcing import Forced, each
from jax_fp4_kernels.cuda.gemm_sm80 import config as mma
from jax_fp4_kernels.cuda.gemm_sm90 import config as wgmma
from jax_fp4_kernels.cuda.gemv import plan as gemv
from jax_fp4_kernels.cuda.small_m import plan as small_m

pytestmark = pytest.mark.gpu
each_format = pytest.mark.parametrize("format", oracle.FORMATS)

GEMV = Forced(gemv.Config(3))
DECODE = Forced(small_m.Config(8, 32, 4))
ORDERED = Forced(wgmma.Config("ordered", 64, 128, 128, 64, 1, 1))
PERMUTED = Forced(wgmma.Config("permuted", 16, 128, 256, 64, 2, 2))
STREAM_K = Forced(wgmma.Config("permuted", 16, 64, 256, 64, 4, 1, "stream_k"), sm_count=7)
FP8 = Forced(wgmma.Config("fp8", 128, 128, 256, 256, 1, 1))
FP8_PIECES = Forced(wgmma.Config("fp8", 256, 128, 256, 256, 1, 1))
MMA = Forced(mma.Config(16, 128, 256, 4, 2, 4, 2, True), "ampere", sm_count=5)
WIDTHS = [
    Forced(wgmma.Config("permuted", 160, 128, 128, 32, 1, 1, "hybrid"), sm_count=5),
    Forced(wgmma.Config("ordered", 160, 128, 128, 32, 1, 1, "hybrid")),
    Forced(wgmma.Config("ordered", 256, 128, 128, 32, 1, 1, "hybrid"), sm_count=7),
]
MMA_WIDE = Forced(mma.Config(48, 128, 128, 4, 2, 2, 1, True), "ampere")

GEMVS = [GEMV, GEMV._replace(gpu="ampere"), GEMV._replace(gpu="blackwell")]
# One of each kernel, main loop and way of decoding.
EVERY_LOOP = [
    *GEMVS,
    DECODE,
    ORDERED,
    PERMUTED,
    STREAM_K,
    MMA,
    MMA_WIDE,
    MMA._replace(gpu="blackwell"),
]
EVERY_DIVISION = [
    *(forced for forced in EVERY_LOOP if forced not in GEMVS),
    Forced(small_m.Config(16, 32, 8), "ampere"),
    DECODE._replace(gpu="blackwell"),
    Forced(wgmma.Config("ordered", 256, 128, 128, 32, 1, 3)),
    Forced(wgmma.Config("ordered", 128, 64, 128, 32, 2, 1)),
    Forced(wgmma.Config("ordered", 72, 64, 128, 64, 2, 3)),
    Forced(wgmma.Config("ordered", 32, 64, 256, 64, 2, 1, "stream_k"), sm_count=5),
    Forced(wgmma.Config("permuted", 16, 64, 256, 64, 4, 1)),
    Forced(wgmma.Config("permuted", 16, 256, 256, 64, 1, 1, "stream_k")),
    Forced(wgmma.Config("permuted", 24, 128, 256, 64, 2, 1, "stream_k")),
    Forced(wgmma.Config("permuted", 64, 64, 128, 64, 2, 3)),
    Forced(wgmma.Config("permuted", 96, 128, 128, 64, 1, 1, "hybrid")),
    Forced(mma.Config(8, 16, 512, 1, 8, 2, 1, False), "ampere"),
    Forced(mma.Config(24, 128, 256, 2, 4, 2, 1, True), "ampere"),
    Forced(mma.Config(64, 192, 128, 4, 1, 4, 2, True), "ampere"),
    Forced(mma.Config(104, 256, 128, 8, 1, 2, 1, True), "ampere", sm_count=3),
]
FP8_CONFIGS = [
    FP8,
    FP8_PIECES,
    Forced(wgmma.Config("fp8", 256, 128, 256, 256, 1, 2)),
    Forced(wgmma.Config("fp8", 32, 64, 256, 256, 2, 2)),
    Forced(wgmma.Config("fp8", 16, 256, 256, 256, 1, 1)),
    Forced(wgmma.Config("fp8", 64, 64, 256, 256, 2, 1, "stream_k"), sm_count=5),
]
FP8_SUMS = 1e-3


def fp8_values(x):
    return oracle.quantized(x, "fp8")


@each(*EVERY_DIVISION)
@each_format
@pytest.mark.parametrize("m, n, k", [(75, 203, 2911), (9, 130, 1536)])
def test_product(run, format, m, n, k):
    x, xv = oracle.random_dense(0, (m, k))
    w, wv = oracle.random_fp4(1, (n, k), format, "row")
    bias = np.random.default_rng(2).standard_normal(n).astype(ml_dtypes.bfloat16)
    first = run(x, w.T, bias=bias)
    oracle.assert_product(first, xv, wv.T, bias=bias)
    np.testing.assert_array_equal(run(x, w.T, bias=bias), first)


@each(*GEMVS, Forced(gemv.Config(1)), Forced(gemv.Config(16)))
@each_format
@pytest.mark.parametrize("m, n, k", [(1, 203, 2880), (2, 7, 64), (1, 130, 8192)])
def test_one_token_at_a_time(run, format, m, n, k):
    x, xv = oracle.random_dense(0, (m, k))
    w, wv = oracle.random_fp4(1, (n, k), format, "row")
    bias = np.random.default_rng(2).standard_normal(n).astype(ml_dtypes.bfloat16)
    oracle.assert_product(run(x, w.T, bias=bias), xv, wv.T, bias=bias)


@each(*EVERY_LOOP)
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


@each(*EVERY_LOOP)
@pytest.mark.parametrize("dtype, tolerance", [(np.float16, 1e-5), (np.float32, 3e-5)])
def test_batches_of_wider_activations(run, forced, dtype, tolerance):
    k = 320 if forced in GEMVS else 350
    x, xv = oracle.random_dense(0, (3, 21, k), dtype)
    w, wv = oracle.random_fp4(1, (3, 70, k), "nvfp4")
    oracle.assert_product(run(x, w.mT), xv, wv.swapaxes(1, 2), tolerance)


@each(*EVERY_LOOP)
@pytest.mark.parametrize("formats", [("mxfp4", "nvfp4"), ("nvfp4", "mxfp4")], ids="-".join)
def test_fp4_activations_and_blocked_scales(run, forced, formats):
    k = 448 if forced in GEMVS else 416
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
    Forced(wgmma.Config("ordered", 256, 128, 128, 32, 1, 1)),
    Forced(wgmma.Config("permuted", 160, 128, 128, 64, 1, 1)),
    Forced(wgmma.Config("permuted", 128, 128, 128, 64, 1, 1, "hybrid"), sm_count=37),
    MMA_WIDE,
    FP8,
    FP8_PIECES,
)
@pytest.mark.parametrize("k, dtype", [(160, ml_dtypes.bfloat16), (864, np.float16)])
def test_more_tiles_than_sms_in_either_way_of_storing(run, forced, k, dtype):
    x, xv = oracle.random_dense(0, (2, 530, k))
    w, wv = oracle.random_fp4(1, (2, 3000, k), "mxfp4")
    options = {"bias": np.random.default_rng(2).standard_normal(3000).astype(np.float32)}
    tolerance = 1e-5
    if forced in FP8_CONFIGS:
        options["quantize_a"], tolerance, xv = "fp8", FP8_SUMS, fp8_values(x)
    wide = run(x, w.mT, **options)
    oracle.assert_product(wide, xv, wv.swapaxes(1, 2), tolerance, options["bias"])
    with np.errstate(over="ignore"):  # 16-bit results leave by TMA.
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


@each(*EVERY_LOOP, FP8, FP8_PIECES)
def test_each_block_is_exact_whatever_its_neighbours_scales(run, forced):
    data, scales, _ = oracle.random_parts(0, (130, 1024), "mxfp4")
    scales[::7, 9:14] = np.random.default_rng(1).integers(30, 220, scales[::7, 9:14].shape)
    scales[5, 20] = 255
    x = np.kron(np.eye(32), np.full(32, 448)).astype(ml_dtypes.bfloat16)  # a row for each block
    w = jax_fp4.FP4Array.from_parts(data, scales, "mxfp4")
    y = run(x, w.T, quantize_a="fp8" if forced in FP8_CONFIGS else None)
    np.testing.assert_array_equal(y, x.astype(np.float64) @ oracle.decode(data, scales, "mxfp4").T)


@each(*EVERY_LOOP)
def test_float16_meets_every_mxfp4_scale_exactly(run):
    rng = np.random.default_rng(0)
    data = oracle.random_parts(0, (160, 640), "mxfp4")[0]
    scales = rng.integers(100, 140, (160, 20), np.uint8)  # Only 107 to 131 fit float16.
    scales[::5, ::3] = rng.integers(30, 220, scales[::5, ::3].shape)
    scales[:32], scales[77, 4] = rng.integers(107, 132, (32, 20)), 255
    x = np.zeros((20, 640), np.float16)
    sizes = rng.uniform(1, 2, 20) * 2.0 ** rng.integers(-20, 15, 20)
    x[np.arange(20), np.arange(20) * 32 + rng.integers(0, 32, 20)] = sizes  # one in each block
    y = run(x, jax_fp4.FP4Array.from_parts(data, scales, "mxfp4").T)
    np.testing.assert_array_equal(y, x.astype(np.float64) @ oracle.decode(data, scales, "mxfp4").T)


@each(*EVERY_LOOP)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_every_nvfp4_scale_meets_every_code_exactly(run, dtype):
    data = np.tile(np.arange(0x10, 0x100, 0x22, dtype=np.uint8), (128, 4))
    scales = np.repeat(np.arange(128, dtype=np.uint8)[:, None], 4, axis=1)
    x = np.eye(64, dtype=dtype)
    y = run(x, jax_fp4.FP4Array.from_parts(data, scales, "nvfp4").T)
    np.testing.assert_array_equal(y, np.eye(64) @ oracle.decode(data, scales, "nvfp4").T)


@each(*EVERY_LOOP, FP8, FP8_PIECES)
def test_groups(run, forced):
    m, experts, k = 300, 37, 320 if forced in GEMVS else 352
    x, xv = oracle.random_dense(0, (m, k))
    w, wv = oracle.random_fp4(1, (experts, 140, k), "mxfp4")
    bias = np.random.default_rng(2).standard_normal((experts, 140)).astype(np.float32)
    options, tolerance = {}, 1e-5
    if forced in FP8_CONFIGS:
        options, tolerance, xv = {"quantize_a": "fp8"}, FP8_SUMS, fp8_values(x)
    some = np.zeros(experts, np.int32)
    some[[0, 3, 4, 31, 32, 36]] = 1, 140, -5, 17, 64, 9
    for sizes in some, 0 * some, np.full(experts, 2**31 - 1, np.int32):
        y = run(x, w.mT, sizes, product=jax_fp4.grouped_matmul, bias=bias, **options)
        ends = np.minimum(np.cumsum(np.maximum(sizes, 0), dtype=np.int64), m)
        for e, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            oracle.assert_product(y[start:end], xv[start:end], wv[e].T, tolerance, bias[e])
        assert not y[ends[-1] :].any()


@each(*WIDTHS)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_groups_that_fill_and_overflow_each_width(run, dtype):
    sizes = np.array([1, 64, 65, 96, 97, 128, 129, 144, 145, 160, 161, 193, 225, 256, 257, 650])
    x, xv = oracle.random_dense(0, (sizes.sum() + 3, 1184), dtype)
    w, wv = oracle.random_fp4(1, (len(sizes), 140, 1184), "mxfp4")
    y = run(x, w.mT, sizes, product=jax_fp4.grouped_matmul)
    *groups, rest = np.split(np.arange(len(x)), np.cumsum(sizes))
    for rows, expert in zip(groups, wv, strict=True):
        oracle.assert_product(y[rows], xv[rows], expert.T)
    assert not y[rest].any()


@each(*EVERY_LOOP)
def test_every_mxfp4_scale_meets_every_code_exactly(run):
    data = np.tile(np.arange(0x10, 0x100, 0x22, dtype=np.uint8), (252, 4))
    scales = np.repeat(np.r_[2:253, 255].astype(np.uint8)[:, None], 2, axis=1)
    x = np.eye(64, dtype=ml_dtypes.bfloat16)
    y = run(x, jax_fp4.FP4Array.from_parts(data, scales, "mxfp4").T)
    np.testing.assert_array_equal(y, np.eye(64) @ oracle.decode(data, scales, "mxfp4").T)
