"""Differentiation, vmap and control flow."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
import oracle
from jax_fp4._backend import devices, dispatch
from jax_fp4_kernels.core.target import TARGETS

matmul32 = functools.partial(jax_fp4.matmul, out_dtype=jnp.float32)
TF32 = 1e-5 if jax.default_backend() == "cpu" else 2e-3


def dense(seed, *shape):
    return oracle.random_dense(seed, shape, np.float32)


@pytest.mark.parametrize(
    "format,scale,layout,dtype,tolerance",
    [
        ("nvfp4", "matrix", "plain", np.float32, TF32),
        # On a GPU there are two roundings: of the weights times their rows' scales, and the result.
        ("nvfp4", "row", "blocked", jnp.bfloat16, 2**-8 * (1 + (jax.default_backend() == "gpu"))),
        ("nvfp4", "matrix", "plain", jnp.bfloat16, 2**-8),
        ("nvfp4", "matrix", "plain", np.float16, 2**-11),
        ("mxfp4", None, "aiter", jnp.bfloat16, 2**-8),
    ],
)
def test_gradient_through_frozen_weights(format, scale, layout, dtype, tolerance):
    w, wv = oracle.random_fp4(1, (2, 7, 75), format, scale, layout)
    g, gv = oracle.random_dense(2, (2, 3, 7), dtype)

    @jax.jit
    def pull(x, bias, w):
        return jax.vjp(lambda x, bias: jax_fp4.matmul(x, w, bias=bias), x, bias)[1](g)

    dx, dbias = pull(np.ones((2, 3, 75), dtype), np.zeros(7, np.float32), w.mT)
    assert dx.dtype == dtype
    oracle.assert_product(dx, gv, wv, tolerance)
    oracle.assert_product(dbias, np.ones(6), gv.reshape(6, 7))


def pull_through(w, g):
    x = jnp.ones((*g.shape[:-1], w.shape[0]), g.dtype)
    return jax.vjp(lambda x: x @ w, x)[1](g)[0]


@pytest.mark.parametrize("n", [8, 200])
def test_a_large_gradient_is_rounded_once_after_the_global_scale(n):
    w, wv = oracle.random_fp4(1, (n, 1048), "nvfp4")
    g, gv = oracle.random_dense(2, (2, 515, n))
    oracle.assert_product(jax.jit(pull_through)(w.T, g), gv, wv, 2**-8)


@pytest.mark.parametrize("rows, n, fused", [(1030, 200, True), (8, 200, False), (1030, 201, False)])
def test_on_hopper_cublas_applies_a_large_gradients_global_scale(rows, n, fused, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr(devices, "target_for", lambda _: TARGETS["sm_90"])
    w, g = oracle.random_fp4(1, (n, 1048), "nvfp4")[0], jnp.ones((rows, n), jnp.bfloat16)
    text = jax.jit(pull_through).trace(w.T, g).lower(lowering_platforms=("cuda",)).as_text()
    assert ("cublaslt_scaled_dot" in text, "dot_general" in text) == (fused, not fused)


def test_gradients_sum_over_broadcast_axes_and_reach_a_dense_b():
    (x, _), (w, wv) = dense(0, 32, 3), oracle.random_fp4(1, (2, 5, 32), "nvfp4")
    g, gv = dense(2, 2, 5, 3)
    dx = jax.jit(jax.grad(lambda x: ((w @ x[None]) * g).sum()))(x)
    oracle.assert_product(dx, wv.reshape(10, 32).T, gv.reshape(10, 3), TF32)


def test_a_float16_cotangent_meets_scales_outside_float16():
    w = jax_fp4.FP4Array.from_parts(
        np.full((1, 16), 0x22, "u1"), np.array([[147]], "u1"), "mxfp4"
    ).T
    pull = jax.vjp(lambda x: x @ w, np.zeros(32, np.float16))[1]
    np.testing.assert_array_equal(pull(np.array([2.0**-14], np.float16))[0], np.full(32, 64))


def test_jvp_and_second_order():
    (x, _), (dx, dxv), (w, wv) = dense(0, 32), dense(1, 32), oracle.random_fp4(2, (5, 32), "nvfp4")
    bias = np.arange(5, dtype=np.float32)

    def loss(x):
        return (jax_fp4.matmul(x, w.T, bias=bias) ** 2).sum() / 2

    _, dy = jax.jvp(lambda x, bias: jax_fp4.matmul(x, w.T, bias=bias), (x, bias), (dx, bias))
    oracle.assert_product(dy, dxv, wv.T, TF32, bias)
    for hessian in jax.hessian(loss), jax.jacrev(jax.grad(loss)):
        oracle.assert_product(jax.jit(hessian)(x), wv.T, wv, TF32)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_the_residual_is_the_packed_weight(wrap):
    w, wv = oracle.random_fp4(0, (64, 128), "nvfp4")
    _, pull = jax.vjp(wrap(lambda x: x @ w.T), np.ones((1, 128), np.float32))
    assert max(leaf.nbytes for leaf in jax.tree.leaves(pull)) == w.data.nbytes
    oracle.assert_product(pull(np.ones((1, 64), np.float32))[0], np.ones((1, 64)), wv, TF32)


@pytest.mark.parametrize("scanned", [True, False])
def test_a_backward_pass_holds_one_layer_dense(scanned):
    layers, width = 8, 4096
    shape = (layers,) * scanned + (width, width)
    w = jax.eval_shape(lambda: jax_fp4.quantize(jnp.ones(shape), "nvfp4", axis=-2))

    def layer(x, w):
        return jnp.tanh(x @ w)

    def loss(x, stack):
        if scanned:
            return jax.lax.scan(lambda x, w: (layer(x, w), None), x, stack)[0].sum()
        return functools.reduce(layer, stack, x).sum()

    stack = w if scanned else [w] * layers
    compiled = jax.jit(jax.grad(loss)).lower(jnp.ones((2, width)), stack).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 4 * width**2


@pytest.mark.parametrize(
    "quantize_a,quantize_b",
    [(None, "mxfp4"), ("nvfp4", None), ("fp8", "mxfp4"), ("fp8", None)],
)
def test_straight_through_gradients_use_the_other_operands_quantized_values(quantize_a, quantize_b):
    (x, xv), (w, wv), (g, gv) = dense(0, 3, 48), dense(1, 5, 48), dense(2, 3, 5)

    def loss(x, w):
        return (jax_fp4.matmul(x, w.T, quantize_a=quantize_a, quantize_b=quantize_b) * g).sum()

    dx, dw = jax.jit(jax.grad(loss, (0, 1)))(x, w)
    xv = oracle.quantized(x, quantize_a, global_scale="row") if quantize_a else xv
    oracle.assert_product(dx, gv, oracle.quantized(w, quantize_b) if quantize_b else wv, TF32)
    oracle.assert_product(dw, gv.T, xv, TF32)


def test_a_stochastic_quantizer_is_straight_through():
    (x, _), (w, wv) = dense(0, 3, 32), oracle.random_fp4(1, (5, 32), "nvfp4")
    noisy = jax_fp4.Quantizer("mxfp4", key=jax.random.key(0))
    dx = jax.jit(jax.grad(lambda x: jax_fp4.matmul(x, w.T, quantize_a=noisy).sum()))(x)
    oracle.assert_product(dx, np.ones((3, 5)), wv, TF32)


def test_a_quantizers_global_scale_gets_no_gradient():
    (x, _), (w, _) = dense(0, 3, 32), oracle.random_fp4(1, (5, 32), "nvfp4")

    def loss(scale):
        quantizer = jax_fp4.Quantizer("nvfp4", global_scale=scale)
        return jax_fp4.matmul(x, w.T, quantize_a=quantizer).sum()

    assert jax.jit(jax.grad(loss))(0.01) == 0


def test_fp4_operands_are_frozen():
    w, _ = oracle.random_fp4(0, (5, 32), "nvfp4")
    x, key = np.ones(32, np.float32), jax.random.key(0)
    rounded = functools.partial(jax_fp4.matmul, quantize_grad=jax_fp4.Quantizer("nvfp4", key=key))
    for f in (lambda w: x @ w.T), (lambda w: rounded(x, w.T)), jax_fp4.FP4Array.dequantize:
        with pytest.raises(TypeError, match=r"frozen and has no gradient.*partition"):
            jax.grad(lambda w, f=f: f(w).sum(), allow_int=True)(w)


@pytest.mark.parametrize(
    "x_axis,w_axis,bias_axis",
    [(0, None, None), (1, None, None), (2, None, 0), (None, 0, 1), (1, 0, None), (None, None, 0)],
)
def test_vmap_over_any_operands(x_axis, w_axis, bias_axis):
    (x, xv), (w, wv) = oracle.random_dense(0, (4, 3, 32)), oracle.random_fp4(1, (4, 5, 32), "nvfp4")
    bias = dense(2, 4, 5)[0]

    def given(array, axis):
        return array[0] if axis is None else np.moveaxis(array, 0, axis)

    f = jax.vmap(lambda x, w, bias: matmul32(x, w.T, bias=bias), (x_axis, w_axis, bias_axis))
    y = jax.jit(f)(given(x, x_axis), w[0] if w_axis is None else w, given(bias, bias_axis))
    xv, wv, bias = (
        np.broadcast_to(array[0], array.shape) if axis is None else array
        for array, axis in ((xv, x_axis), (wv, w_axis), (bias, bias_axis))
    )
    oracle.assert_product(y, xv, wv.mT, bias=bias[:, None])


def test_nested_vmap_over_two_fp4_operands():
    a, av = oracle.random_fp4(0, (2, 3, 32), "nvfp4")
    w, wv = oracle.random_fp4(1, (4, 130, 32), "nvfp4", layout="blocked")
    y = jax.jit(jax.vmap(jax.vmap(matmul32, (None, 0)), (0, None)))(a, w.mT)
    oracle.assert_product(y, av[:, None], wv.mT, TF32)


def test_vmap_over_a_quantizers_global_scale():
    (x, _), (w, wv) = oracle.random_dense(0, (3, 32)), oracle.random_fp4(1, (5, 32), "mxfp4")
    scales = np.array([0.003, 0.07], np.float32)
    f = jax.vmap(lambda g: matmul32(x, w.T, quantize_a=jax_fp4.Quantizer("nvfp4", global_scale=g)))
    rounded = np.stack([oracle.quantized(x, "nvfp4", global_scale=g) for g in scales])
    oracle.assert_product(f(scales), rounded, wv.T, TF32)


def test_gradients_per_example_and_per_layer():
    (g, gv), (w, wv) = dense(0, 3, 5), oracle.random_fp4(1, (2, 5, 32), "nvfp4")
    gradient = jax.grad(lambda x, w, g: (x @ w * g).sum())
    mapped = jax.vmap(jax.vmap(gradient, (None, None, 0)), (None, 0, None))
    oracle.assert_product(jax.jit(mapped)(np.ones(32, np.float32), w.mT, g), gv, wv, TF32)


def test_scan_cond_while_and_donation():
    (x, xv), (stack, values) = dense(0, 2, 32), oracle.random_fp4(1, (3, 32, 32), "nvfp4")

    @functools.partial(jax.jit, donate_argnums=0)
    def run(x, stack):
        scanned = jax.lax.scan(lambda _, w: (None, x @ w), None, stack)[1]
        chosen = jax.lax.cond(x[0, 0] == x[0, 0], lambda w: x @ w[2], lambda w: x, stack)
        _, looped = jax.lax.while_loop(
            lambda state: state[0] < 2, lambda state: (state[0] + 1, x @ stack[state[0]]), (0, x)
        )
        return scanned, chosen, looped

    donated = jnp.array(x)
    for y, wv in zip(run(donated, stack.mT), (values, values[2], values[1]), strict=True):
        oracle.assert_product(y, xv, wv.mT, TF32)
    assert donated.is_deleted()


@pytest.mark.parametrize("quantize_a", [None, "nvfp4", "fp8"])
@pytest.mark.parametrize("sizes", [(), ([3, 5],)], ids=["dense", "grouped"])
def test_on_a_gpu_a_bfloat16_wgrad_multiplies_bfloat16(quantize_a, sizes, monkeypatch):
    monkeypatch.setattr(devices, "target_for", lambda _: None)  # So plain XLA serves every step.
    product = jax_fp4.grouped_matmul if sizes else jax_fp4.matmul
    options = {"quantize_a": quantize_a, "quantize_b": "nvfp4", "out_dtype": jnp.bfloat16}
    x, w = jnp.ones((8, 32), jnp.bfloat16), jnp.ones((2,) * len(sizes) + (32, 4))
    gradient = jax.jit(jax.grad(lambda w: product(x, w, *sizes, **options).sum().astype("f4")))
    monkeypatch.setattr(
        dispatch, "choose", lambda tiers, *_: dispatch.Choice(tiers[-1][-1], "reference", "")
    )
    text = gradient.trace(w).lower(lowering_platforms=("cuda",)).as_text()
    dots = re.findall(r"dot_general.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\) -> .*x(\w+)>", text)
    assert dots == [("bf16", "bf16", "f32")]
