"""The fused layers on a Hopper GPU, in every way that their products can be joined."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_fp4
import oracle
from harness.forcing import pretend_to_be_blackwell
from jax_fp4_kernels import select
from jax_fp4_kernels.cuda.gemm_sm80 import config as mma
from jax_fp4_kernels.cuda.gemm_sm90 import config as wgmma
from jax_fp4_kernels.cuda.gemv import plan as gemv
from jax_fp4_kernels.cuda.moe import layer
from jax_fp4_kernels.cuda.small_m import plan as small_m

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_hopper")]

GEMV, DECODE = ("gemv", gemv.Config(3)), ("decode", small_m.Config(8, 32, 4))
MMA = "gemm", mma.Config(16, 128, 256, 4, 2, 4, 2, True)
PERMUTED = "gemm", wgmma.Config("permuted", 16, 64, 256, 64, 4, 1, "stream_k")
ORDERED = "gemm", wgmma.Config("ordered", 128, 128, 128, 64, 1, 1, "hybrid")
WIDE = "gemm", wgmma.Config("permuted", 96, 192, 128, 32, 1, 1, "hybrid")
SPLIT = "gemm", wgmma.Config("permuted", 64, 128, 256, 64, 1, 2)
# The GPU, `unsorted` and `permuted` of `layer.Config`, and the kernels of the two products.
JOINS = {
    "gemv": ("hopper", False, False, GEMV, GEMV),
    "decode": ("hopper", False, True, DECODE, SPLIT),
    "permuted": ("hopper", False, True, PERMUTED, PERMUTED),
    "wide": ("hopper", False, True, WIDE, WIDE),
    "ordered": ("hopper", False, False, ORDERED, ORDERED),
    "split": ("hopper", False, False, SPLIT, DECODE),
    "ampere": ("ampere", False, False, MMA, MMA),
    "blackwell": ("blackwell", False, False, MMA, GEMV),
    "unsorted": ("hopper", True, False, GEMV, GEMV),
    "ampere unsorted": ("ampere", True, False, GEMV, ("gemv", gemv.Config(6))),
}
KINDS = [
    ("nvfp4", "plain", ml_dtypes.bfloat16, "silu"),
    ("mxfp4", "plain", np.float16, "gpt_oss"),
    ("mxfp4", "blocked", ml_dtypes.bfloat16, "gelu"),
]
K = 384


def force(join, monkeypatch):
    """Returns the name of the kernel to ask for."""
    gpu, unsorted, permuted, *products = JOINS[join]
    family = "hopper" if gpu == "hopper" else "ampere"
    config = layer.Config(unsorted, permuted, *((f"{family}_{name}", c) for name, c in products))
    (usual,) = (k for k in select.KERNELS if k.name == f"{family}_layer")
    only = dataclasses.replace(usual, configs=lambda *_: [config])
    monkeypatch.setattr(select, "KERNELS", [only if k is usual else k for k in select.KERNELS])
    if gpu == "blackwell":
        pretend_to_be_blackwell(monkeypatch)
    return usual.name


@functools.cache
class Sample:
    """A layer whose gates reach the clamps, and every expert's results and their bounds."""

    def __init__(self, kind, experts, tokens, f, d):
        format, layout, dtype, activation = kind
        rng = np.random.default_rng(0)
        gate_up, av = oracle.random_fp4(1, (*experts, 2 * f, K), format, "row", layout)
        down, bv = oracle.random_fp4(2, (*experts, d, f), format, "matrix", layout)
        x = (rng.standard_normal((tokens, K)) * 4 / np.sqrt(K * np.mean(av**2))).astype(dtype)
        first = rng.standard_normal((*experts, 2 * f)).astype(ml_dtypes.bfloat16)
        second = (100 * rng.standard_normal((*experts, d))).astype(np.float32)
        self.operands = x, gate_up.mT, down.mT
        self.options = {"activation": activation, "gate_up_bias": first, "down_bias": second}
        first, second = first.astype(float)[..., None, :], second[..., None, :]
        before = x.astype(float) @ av.mT + first
        # Where the first product's error could tip a gated value's rounding, either is right.
        error = 1e-5 * (np.abs(x.astype(float)) @ np.abs(av.mT) + np.abs(first))
        h, slack = oracle.gated(before, activation), 0
        for part in np.s_[:f], np.s_[f:], np.s_[0::2], np.s_[1::2]:
            moved = before.copy()
            moved[..., part] += error[..., part]
            slack = slack + np.abs(oracle.gated(moved, activation) - h)
        low, h, high = ((h + side * slack).astype(dtype).astype(float) for side in (-1, 0, 1))
        self.results = h @ bv.mT + second
        self.errors = (high - low + 1e-5 * np.abs(h)) @ np.abs(bv.mT) + 1e-6 * np.abs(second)

    def run(self, function, kernel, *routing):
        options = self.options | {"kernel": kernel, "out_dtype": jnp.float32}
        traced = jax.jit(lambda *x: function(*x, **options)).trace(*self.operands, *routing)
        assert kernel in traced.lower().as_text()
        return traced.lower().compile()


each_kind = pytest.mark.parametrize("kind", KINDS, ids=[kind[-1] for kind in KINDS])


@each_kind
@pytest.mark.parametrize("join", [join for join in JOINS if "unsorted" not in join])
@pytest.mark.parametrize("f", [256, 320])  # Permuted values are padded to a multiple of 128.
def test_mlp(join, kind, f, monkeypatch):
    sample = Sample(kind, (), 37, f, 203)
    got = sample.run(jax_fp4.mlp, force(join, monkeypatch))(*sample.operands)
    assert (np.abs(got - sample.results) <= sample.errors).all()


@each_kind
@pytest.mark.parametrize("join", JOINS)
def test_moe(join, kind, monkeypatch):
    experts, tokens, rng = 35, 150, np.random.default_rng(1)
    sample = Sample(kind, (experts,), tokens, 320, 203 if kind[-1] == "silu" else 200)
    weights = rng.standard_normal((tokens, 3)).astype(kind[2])
    uneven = (experts * rng.random((tokens, 3)) ** 4).astype(np.int32)
    uneven[::7, 1], uneven[3] = experts, (-1, 2**31 - 1, -(2**31))
    run = sample.run(jax_fp4.moe, force(join, monkeypatch), uneven, weights)
    for ids in uneven, np.full_like(uneven, 5), np.full_like(uneven, -1):
        valid = (ids >= 0) & (ids < experts)
        shares = (ids[..., None] == np.arange(experts)) * weights.astype(float)[..., None]
        given = (*sample.operands, ids, np.where(valid, weights, np.nan).astype(weights.dtype))
        got = run(*given)
        want = np.einsum("tje,etd->td", shares, sample.results)
        assert (np.abs(got - want) <= np.einsum("tje,etd->td", np.abs(shares), sample.errors)).all()
        np.testing.assert_array_equal(run(*given), got)
