"""grouped_matmul against a loop over the experts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
import oracle

grouped32 = functools.partial(jax_fp4.grouped_matmul, out_dtype=jnp.float32)
TF32 = 1e-5 if jax.default_backend() == "cpu" else 2e-3


def assert_grouped(got, xv, wv, sizes, tolerance=1e-5, bias=None):
    got, start = np.asarray(got), 0
    for expert, size in enumerate(sizes):
        rows = slice(start, start + max(int(size), 0))
        own_bias = None if bias is None else bias[expert]
        oracle.assert_product(got[rows], xv[rows], wv[expert], tolerance, own_bias)
        start = rows.stop
    assert not got[start:].any()


@pytest.mark.parametrize("kernel", [None, "reference"])
@pytest.mark.parametrize(
    "sizes",
    [(5, 0, 270, 15), (0, 0, 0, 300), (0, 0, 0, 0), (-7, 129, 2**31 - 1, 2**31 - 1), (1, 1, 1, 1)],
)
def test_any_sizes(sizes, kernel):
    x, xv = oracle.random_dense(0, (300, 40))
    w, wv = oracle.random_fp4(1, (4, 6, 40), "nvfp4")
    bias = oracle.random_dense(2, (4, 6))[0]
    y = grouped32(x, w.mT, np.array(sizes, np.int32), bias=bias, kernel=kernel)
    assert_grouped(y, xv, wv.mT, sizes, bias=bias)


@pytest.mark.parametrize("kernel,format", [(None, "mxfp4"), ("reference", "fp8")])
def test_quantized_rows(kernel, format):
    (x, _), (w, wv) = (
        oracle.random_dense(0, (9, 48)),
        oracle.random_fp4(1, (3, 6, 48), "nvfp4", "row"),
    )
    rounded, sizes = oracle.quantized(x, format), [2, 0, 5]
    y = grouped32(x, w.mT, sizes, quantize_a=format, kernel=kernel)
    assert_grouped(y, rounded, wv.mT, sizes, TF32)
    a, av = oracle.random_fp4(2, (9, 48), "mxfp4")
    assert_grouped(grouped32(a, w.mT, sizes, kernel=kernel), av, wv.mT, sizes, TF32)


def test_nan_stays_in_its_own_expert_in_both_passes():
    data, scales, _ = oracle.random_parts(0, (3, 4, 32), "mxfp4")
    scales[1] = 255
    w = jax_fp4.FP4Array.from_parts(data, scales, "mxfp4").mT
    f = functools.partial(grouped32, b=w, group_sizes=[1, 2, 1], kernel="reference")
    y, pull = jax.vjp(f, np.ones((5, 32), np.float32))
    for result in y, pull(np.ones((5, 4), np.float32))[0]:
        np.testing.assert_array_equal(np.isnan(result).any(1), [False, True, True, False, False])


@pytest.mark.parametrize("experts,m,k", [(0, 3, 32), (2, 0, 32), (2, 3, 0)])
def test_empty_sizes(experts, m, k):
    w, wv = oracle.random_fp4(0, (experts, 4, k), "mxfp4")
    x, sizes = np.ones((m, k), np.float32), np.ones(experts, np.int32)
    bias = oracle.random_dense(1, (experts, 4))[0]
    y, pull = jax.vjp(lambda x: grouped32(x, w.mT, sizes, bias=bias), x)
    assert y.shape == (m, 4)
    assert_grouped(y, x, wv.mT, sizes, bias=bias)
    np.testing.assert_array_equal(pull(y)[0], 0 * x, strict=True)


def test_gradients_to_rows_and_bias_and_second_order():
    w, wv = oracle.random_fp4(0, (3, 6, 40), "nvfp4", layout="blocked")
    (g, gv), sizes = oracle.random_dense(1, (200, 6), np.float32), [150, 0, 40]
    x, xv = oracle.random_dense(2, (200, 40), np.float32)

    def pull(g):
        layer = lambda x, bias: grouped32(x, w.mT, sizes, bias=bias)  # noqa: E731
        return jax.vjp(layer, x, jnp.zeros((3, 6)))[1](g)

    dx, dbias = jax.jit(pull)(g)
    assert_grouped(dx, gv, wv, sizes, TF32)
    members = np.repeat(np.eye(4)[:3], [*sizes, 10], axis=1)
    oracle.assert_product(dbias, members, gv)
    pushed = jax.jit(jax.grad(lambda g: (pull(g)[0] * x).sum()))(g)
    assert_grouped(pushed, xv, wv.mT, sizes, TF32)


def test_training_is_straight_through():
    (x, _), (w, _) = (
        oracle.random_dense(i, s, np.float32) for i, s in enumerate([(7, 32), (2, 4, 32)])
    )

    def loss(x, w):
        return grouped32(x, w.mT, [2, 4], quantize_a="mxfp4", quantize_b="mxfp4").sum()

    dx, dw = jax.jit(jax.grad(loss, (0, 1)))(x, w)
    assert_grouped(dx, np.ones((7, 4)), oracle.quantized(w, "mxfp4"), [2, 4], TF32)
    members = np.repeat(np.eye(3)[:2], [2, 4, 1], axis=1)[:, None].repeat(4, 1)
    oracle.assert_product(dw, members, oracle.quantized(x, "mxfp4"), TF32)


def test_vmap_is_one_call_for_shared_sizes_and_right_for_any():
    (x, xv), (w, wv) = oracle.random_dense(0, (2, 7, 32)), oracle.random_fp4(1, (3, 4, 32), "nvfp4")
    sizes = np.array([[1, 0, 4], [3, 9, 1]], np.int32)
    shared = jax.jit(jax.vmap(grouped32, (0, None, None)))
    assert "while" not in shared.lower(x, w.mT, sizes[0]).as_text()
    y, each = shared(x, w.mT, sizes[0]), jax.vmap(grouped32, (0, None, 0))(x, w.mT, sizes)
    for i in range(2):
        assert_grouped(y[i], xv[i], wv.mT, sizes[0])
        assert_grouped(each[i], xv[i], wv.mT, sizes[i])


X = np.ones((2, 32), np.float32)
W = oracle.random_fp4(0, (3, 32, 32), "mxfp4")[0].mT


@pytest.mark.parametrize(
    "arguments,options,error,message",
    [
        ((X[None], W, [1, 1, 0]), {}, ValueError, r"`a` must be \[M, K\]"),
        ((X[:, :16], W, [1, 1, 0]), {}, ValueError, r"got \(2, 16\) and \(3, 32, 32\)"),
        ((X, W.mT, [1, 1, 0]), {}, ValueError, "`b` must have its blocks.*axis=-2"),
        ((X, W, [1, 1]), {}, ValueError, r"`group_sizes` must have shape \(3,\)"),
        ((X, W, [1.0, 1, 0]), {}, TypeError, "`group_sizes` must be integers"),
        ((X, W, [1, 1, 0]), {"bias": X[0]}, ValueError, r"`bias` must have shape \(3, 32\)"),
        ((X, X.T[None], [1]), {"quantize_a": "fp8"}, TypeError, "`b` must be an FP4Array"),
    ],
)
def test_mistakes_are_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        jax_fp4.grouped_matmul(*arguments, **options)


def test_a_nan_cotangent_reaches_only_its_own_experts_bias_and_weights():
    (x, xv), (g, gv) = (oracle.random_dense(i, (70, n), np.float32) for i, n in enumerate([32, 5]))
    sizes, w = [2, 0, 65, 1], np.ones((4, 32, 5), np.float32)  # One group overflows its tile.
    g[0, 0], g[69], x[68] = np.nan, np.inf, np.nan

    @jax.jit
    def gradients(w, bias):
        return jax.vjp(lambda w, b: grouped32(x, w, sizes, bias=b, quantize_b="mxfp4"), w, bias)[1](
            g
        )

    dw, dbias = gradients(w, w[:, 0])
    gv[0, 0] = np.nan
    for expert, rows in enumerate(np.split(np.arange(70), np.cumsum(sizes))[:4]):
        oracle.assert_product(dw[expert], xv[rows].T, gv[rows], TF32)
        oracle.assert_product(dbias[expert], np.ones(len(rows)), gv[rows])


def test_the_bias_gradient_takes_no_memory_for_each_row_and_expert():
    m, experts = 8192, 1024
    w = jax.eval_shape(lambda: jax_fp4.quantize(jnp.ones((experts, 32, 2)), "mxfp4", axis=1))
    gradient = jax.jit(jax.grad(lambda bias, *rest: grouped32(*rest, bias=bias).sum()))
    given = np.ones((experts, 2), "f4"), np.ones((m, 32), "f4"), w, np.ones(experts, "i4")
    assert gradient.lower(*given).compile().memory_analysis().temp_size_in_bytes < m * experts


def test_an_activation_scale_for_each_expert_or_row():
    (x, _), (w, wv) = oracle.random_dense(0, (3, 32)), oracle.random_fp4(1, (3, 4, 32), "nvfp4")
    scales, sizes = np.array([0.003, 0.07, 0.011], np.float32), [2, 0, 1]

    def check(x, given, of_rows):
        y = grouped32(x, w.mT, sizes, quantize_a=jax_fp4.Quantizer("nvfp4", global_scale=given))
        assert_grouped(y, oracle.quantized(x, "nvfp4", global_scale=of_rows), wv.mT, sizes, TF32)

    check(x[:2], scales, scales[[0, 0]])
    check(x, scales[:, None, None], scales[[0, 0, 2]])
    check(x, scales[:, None], scales)
    check(x, scales, scales[[0, 0, 2]])  # As many rows as experts.
    with pytest.raises(ValueError, match=r"one for each expert.*scales\[:, None\]"):
        check(x[:2], scales[:2], None)


def test_a_square_block_never_holds_the_rows_of_two_experts():
    x, w = oracle.random_dense(0, (3, 32))[0], oracle.random_fp4(1, (3, 4, 32), "nvfp4")[0]
    with pytest.raises(ValueError, match="`quantize_a` cannot have `square_blocks`"):
        grouped32(x, w.mT, [1, 1, 1], quantize_a=jax_fp4.Quantizer("nvfp4", square_blocks=True))
