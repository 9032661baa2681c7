"""The CUDA matmul kernels and whole layers, run on the CPU from their real plans."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_fp4
import oracle
from harness import emulator
from harness.forcing import Forced, each
from jax_fp4_kernels.cuda.gemm_sm90.config import Config

BFLOAT16 = ml_dtypes.bfloat16
# The GPU decides which instructions decode the weights.
KINDS = [
    ("sm_90", "nvfp4", BFLOAT16),
    ("sm_80", "mxfp4", np.float16),
    ("sm_120", "mxfp4", BFLOAT16),
    ("sm_80", "nvfp4", np.float32),
]


def call(gpu, function, *operands, **options):
    """The result in float32, and the symbols of the kernels that were launched."""
    with emulator.as_gpu(gpu) as launched:
        traced = jax.jit(functools.partial(function, out_dtype=jnp.float32, **options))
        result = np.asarray(traced(*operands))
    return result, [step.symbol for _, _, plan in launched for step in plan.steps]


@pytest.mark.parametrize("gpu, format, dtype", KINDS)
@pytest.mark.parametrize(
    "design, m, n, k", [("gemv", 2, 35, 832), ("decode", 11, 35, 603), ("gemm", 27, 75, 1120)]
)
def test_product(design, m, n, k, gpu, format, dtype):
    kernel = f"{'hopper' if gpu == 'sm_90' else 'ampere'}_{design}"
    x, xv = oracle.random_dense(0, (m, k), dtype)
    w, wv = oracle.random_fp4(1, (n, k), format, "row")
    bias = oracle.random_dense(2, (n,))[0]
    got, symbols = call(gpu, jax_fp4.matmul, x, w.T, bias=bias, kernel=kernel)
    assert symbols[-1] == kernel
    oracle.assert_product(got, xv, wv.T, bias=bias)


@pytest.mark.parametrize("kernel", ["hopper_gemv", "hopper_decode", "ampere_gemm", "hopper_gemm"])
def test_grouped_product(kernel):
    sizes, (x, xv) = np.int32([3, 0, -2, 17, 1]), oracle.random_dense(0, (24, 128))
    w, wv = oracle.random_fp4(1, (5, 20, 128), "mxfp4", layout="blocked")
    got, symbols = call("sm_90", jax_fp4.grouped_matmul, x, w.mT, sizes, kernel=kernel)
    assert symbols[-1] == kernel
    for expert, rows in (0, np.s_[:3]), (3, np.s_[3:20]), (4, np.s_[20:21]):
        oracle.assert_product(got[rows], xv[rows], wv[expert].T)
    np.testing.assert_array_equal(got[21:], 0)


@each(
    Forced(Config("ordered", 64, 128, 128, 64, 1, 3)),  # a cluster of three
    Forced(Config("permuted", 16, 64, 256, 64, 4, 1, "stream_k"), sm_count=5),
    Forced(Config("ordered", 256, 128, 128, 32, 1, 1)),  # results leave by TMA
    Forced(Config("fp8", 128, 128, 256, 256, 1, 1)),
    Forced(Config("fp8", 208, 128, 256, 256, 1, 1), sm_count=2),  # multicast, and rows in pieces
    Forced(Config("ordered", 160, 128, 128, 64, 1, 1, "hybrid"), sm_count=4),  # with Stream-K
)
def test_each_way_of_the_hopper_gemm(forced, monkeypatch):
    x, xv = oracle.random_dense(0, (70, 800))
    w, wv = oracle.random_fp4(1, (648, 800), "mxfp4")
    options = {"quantize_a": "fp8"} if forced.config.mainloop == "fp8" else {}
    forced.apply(monkeypatch)
    with emulator.as_gpu("sm_90"):
        got = np.asarray(jax_fp4.matmul(x, w.T, kernel=forced.kernel, **options))
    oracle.assert_product(got, oracle.quantized(x, "fp8") if options else xv, wv.T, 2.0**-8)


def test_batched_product():
    x, xv = oracle.random_dense(0, (3, 2, 64))
    w, wv = oracle.random_fp4(1, (3, 20, 64), "nvfp4")
    got, _ = call("sm_90", jax_fp4.matmul, x, w.mT, kernel="ampere_gemv")
    oracle.assert_product(got, xv, wv.mT)


@pytest.mark.parametrize("kernel", ["hopper_gemv", "hopper_decode"])
def test_activations_of_any_size_are_exact(kernel):
    sizes = 2.0 ** np.random.default_rng(0).integers(-100, 100, (1, 64))
    x = (1.5 * sizes).astype(BFLOAT16)
    w = jax_fp4.quantize(jnp.eye(64), "mxfp4", axis=0)
    got, _ = call("sm_90", jax_fp4.matmul, x, w, kernel=kernel)
    np.testing.assert_array_equal(got, x.astype(np.float32))


def random_layer(experts, tokens, format, activation, k=128, f=64, d=40):
    """A layer's operands, each expert's results, and a bound on their error."""
    gate_up, first = oracle.random_fp4(1, (*experts, 2 * f, k), format, "row")
    down, second = oracle.random_fp4(2, (*experts, d, f), format)
    x = np.random.default_rng(0).standard_normal((tokens, k)) * 4 / np.sqrt(k * np.mean(first**2))
    x = x.astype(BFLOAT16)
    gated = oracle.gated(x.astype(float) @ first.mT, activation)
    # The gated value is rounded to bfloat16, which moves it by up to 2^-8 of its size.
    bound = (2.0**-8 * np.abs(gated) + 1e-4) @ np.abs(second.mT)
    return (x, gate_up.mT, down.mT), gated @ second.mT, bound


@pytest.mark.parametrize(
    "tokens, format, activation", [(1, "nvfp4", "silu"), (9, "mxfp4", "gpt_oss")]
)
def test_mlp(tokens, format, activation):
    operands, want, bound = random_layer((), tokens, format, activation)
    got, symbols = call(
        "sm_90", jax_fp4.mlp, *operands, activation=activation, kernel="hopper_layer"
    )
    assert "hopper" in symbols[-1]
    assert (np.abs(got - want) <= bound).all()


@pytest.mark.parametrize("tokens, is_sorted", [(1, False), (40, True)])
def test_moe(tokens, is_sorted):
    operands, results, bounds = random_layer((5,), tokens, "nvfp4", "gelu")
    rng = np.random.default_rng(1)
    ids = rng.integers(0, 5, (tokens, 3), np.int32)
    ids[::7, 1] = 5  # An id outside the range adds nothing.
    weights = rng.standard_normal((tokens, 3)).astype(np.float32)
    got, symbols = call("sm_90", jax_fp4.moe, *operands, ids, weights, activation="gelu")
    assert ("cuda_combine" in symbols) == is_sorted
    shares = (ids[..., None] == np.arange(5)) * weights[..., None]
    want = np.einsum("tje,etd->td", shares, results)
    assert (np.abs(got - want) <= np.einsum("tje,etd->td", np.abs(shares), bounds)).all()


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_gradient_of_the_activations(format):
    x, (cotangent, values) = jnp.zeros((5, 96), BFLOAT16), oracle.random_dense(0, (5, 136))
    w, wv = oracle.random_fp4(1, (136, 96), format)
    with emulator.as_gpu("sm_80") as launched:
        (got,) = jax.jit(lambda w, g: jax.vjp(lambda x: x @ w.T, x)[1](g))(w, cotangent)
        oracle.assert_product(got, values, wv, 2.0**-8)
    assert "cuda_dgrad" in [name for name, _, _ in launched]


@pytest.mark.parametrize("gpu", ["sm_90", "sm_100"])
def test_quantizing_with_the_conversion_instructions(gpu):
    x = oracle.random_dense(0, (9, 160))[0]
    with emulator.as_gpu(gpu) as launched:
        w = jax.device_get(jax_fp4.quantize(x, "nvfp4", axis=-1))
    assert launched
    for got, want in zip((w.data, w.scales), oracle.quantize(x, "nvfp4"), strict=False):
        np.testing.assert_array_equal(got, want)
