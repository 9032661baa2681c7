"""NVFP4 weights on the FP8 tensor cores, in the CPU emulator and on Hopper."""

import contextlib

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_fp4
import oracle
from harness import emulator
from harness.configs import FP8, FP8_CONFIGS, FP8_HEIGHTS, FP8_SUBTILES, FP8_SUMS
from harness.forcing import each
from jax_fp4_kernels import select
from jax_fp4_kernels.core.problem import Matmul, Operand, Quantization
from jax_fp4_kernels.core.target import TARGETS

STAGE = 256


@pytest.fixture(params=["emulated", pytest.param("on_hopper", marks=pytest.mark.gpu)])
def multiply(request, forced, monkeypatch):
    """Calls a product on the `forced` kernel, with both operands rounded to FP8."""
    is_emulated = request.param == "emulated"
    if not is_emulated:
        request.getfixturevalue("on_hopper")
    elif forced not in (FP8, FP8_HEIGHTS, FP8_SUBTILES):
        pytest.skip("three configurations are enough for the emulator, which is slow")
    forced.apply(monkeypatch)

    def call(*operands, product=jax_fp4.matmul):
        options = {"quantize_a": "fp8", "quantize_b": "fp8", "out_dtype": jnp.float32}
        with emulator.as_gpu("sm_90") if is_emulated else contextlib.nullcontext():
            return np.asarray(product(*operands, kernel=forced.kernel, **options))

    return call


def rounded(data, scales):
    """The weights in E4M3, where each stage's largest scale of a column lies between 32 and 64."""
    values = oracle.decode(data, scales & 0x7F, "nvfp4")
    sizes = oracle.scale_values(scales & 0x7F, "nvfp4").repeat(16, -1)
    stages = []
    for start in range(0, values.shape[-1], STAGE):
        largest = sizes[..., start : start + STAGE].max(-1, keepdims=True)
        unit = 2 ** np.floor(np.log2(np.maximum(largest, 2**-9))) / 32
        stage = (values[..., start : start + STAGE] / unit).astype(ml_dtypes.float8_e4m3fn)
        stages.append(stage.astype(np.float64) * unit)
    return np.concatenate(stages, -1)


@each(FP8, FP8_SUBTILES)
def test_each_weight_is_the_nearest_e4m3(multiply):
    """Column i has scales up to byte i, so it meets every largest scale, and NaN at the end."""
    rng, k = np.random.default_rng(0), STAGE + 32
    data = np.tile(np.arange(0x10, 0x100, 0x22, dtype=np.uint8), (128, k // 16))
    scales = rng.integers(0, np.arange(1, 129)[:, None], (128, k // 16), np.uint8)
    scales[np.arange(128), np.arange(128) % 16] = np.arange(128)
    scales[::3, ::2] |= 0x80  # The sign of a scale is ignored.
    x = (448 * np.eye(k)).astype(ml_dtypes.bfloat16)
    got = multiply(x, jax_fp4.FP4Array.from_parts(data, scales, "nvfp4").T).T / 448
    np.testing.assert_array_equal(got[:127], rounded(data, scales)[:127])
    assert np.isnan(got[127]).all()

    exact = oracle.decode(data, scales & 0x7F, "nvfp4")[:127]
    sizes = oracle.scale_values(scales & 0x7F, "nvfp4")[:127].repeat(16, -1)
    largest, errors = sizes.max(-1, keepdims=True), np.abs(got[:127] - exact)
    subnormal_error = np.where(sizes < largest / 1024, largest / 2**15, 0)
    assert (errors <= np.maximum(np.abs(exact) / 16, subnormal_error)).all()


@each(*FP8_CONFIGS)
@pytest.mark.parametrize("k, layout", [(864, "plain"), (1024, "blocked")])
def test_product(multiply, k, layout):
    x, _ = oracle.random_dense(0, (139, k))
    data, scales, g = oracle.random_parts(1, (139, k), "nvfp4", "row")
    w, _ = oracle.random_fp4(1, (139, k), "nvfp4", "row", layout)
    want = rounded(data, scales) * g[:, None]
    oracle.assert_product(multiply(x, w.T), oracle.quantized(x, "fp8"), want.T, FP8_SUMS)


@each(FP8_HEIGHTS, FP8_SUBTILES)
def test_groups(multiply):
    sizes, (x, _) = np.int32([3, 0, 140, 17]), oracle.random_dense(0, (163, 320))
    data, scales, _ = oracle.random_parts(1, (4, 40, 320), "nvfp4", None)
    w = jax_fp4.FP4Array.from_parts(data, scales, "nvfp4")
    got = multiply(x, w.mT, sizes, product=jax_fp4.grouped_matmul)
    *groups, rest = np.split(np.arange(len(x)), np.cumsum(sizes))
    for rows, expert in zip(groups, rounded(data, scales), strict=True):
        oracle.assert_product(got[rows], oracle.quantized(x, "fp8")[rows], expert.T, FP8_SUMS)
    assert not got[rest].any()


def test_weights_are_rounded_only_if_the_caller_allows_it():
    (kernel,) = (k for k in select.KERNELS if k.name == "hopper_gemm")

    def mainloops(**options):
        a, b = Operand("bfloat16"), Operand("nvfp4")
        p = Matmul(1, 2048, 8192, 8192, a, b, "bfloat16", quantize_a=Quantization("fp8"), **options)
        return [config.mainloop for config in kernel.configs(p, TARGETS["sm_90"])]

    assert "fp8" not in mainloops()
    assert mainloops(round_b_to_fp8=True)[0] == "fp8"
