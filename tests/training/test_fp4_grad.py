"""`quantize_grad`, against float64 gradients."""

import functools
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
import oracle
from jax_fp4 import Quantizer
from jax_fp4._backend import serve

KEYS = jax.random.split(jax.random.key(0), 32)


def dense(seed, *shape):
    return oracle.random_dense(seed, shape, np.float32)[0]


def distance(got, want):
    return np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want)


def recipe(format, key):
    return {
        "quantize_a": format,
        "quantize_b": Quantizer(format, square_blocks=True),
        "quantize_grad": Quantizer(format, key=key),
    }


def gradients(product, format, key, x, w, cotangent):
    return jax.vjp(functools.partial(product, **recipe(format, key)), x, w)[1](cotangent)


def over_keys(function, *arguments):
    return jax.device_get(jax.lax.map(lambda key: function(key, *arguments), KEYS))


def square(w, format):
    data, scales, g = oracle.quantize(w, format, square=True)
    return oracle.decode(data, scales, format, g, w.shape[-1])


def wgrad_operand(x, format):
    """`x [M, K]` as the wgrad sees it: transformed along M, rounded, and transformed back."""
    padded = np.pad(x.T, [(0, 0), (0, -len(x) % 32)])
    rounded = oracle.quantized(
        oracle.hadamard(padded), format, "even" if format == "mxfp4" else None
    )
    back = rounded.reshape(-1, 16) @ oracle.hadamard(np.eye(16)).T
    return back.reshape(padded.shape).T[: len(x)]


def assert_unbiased(samples, want):
    """One sample is as noisy as FP4 is, and the noise of their mean falls as it should."""
    noise = distance(samples[0], want)
    assert 0.05 < noise < 0.3
    assert distance(samples.mean(0), want) < 1.2 * noise / len(samples) ** 0.5


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_both_gradients_are_unbiased_for_the_packed_operands(format):
    x, w, cotangent = dense(0, 3, 25, 40), dense(1, 40, 72), dense(2, 3, 25, 72)
    cotangent[0] = cotangent[1, :10] = 0  # Masked tokens, which fill a block.
    dx, dw = over_keys(functools.partial(gradients, jax_fp4.matmul, format), x, w, cotangent)
    assert_unbiased(dx, cotangent @ square(w, format).T)
    assert_unbiased(dw, wgrad_operand(x.reshape(75, 40), format).T @ cotangent.reshape(75, 72))


def test_experts_get_only_their_own_rows():
    format = "mxfp4"
    sizes = np.array([5, 0, 150, 1, 30, 3, 2, 2])  # The third needs more than one tile.
    x, w, cotangent = dense(0, 200, 32), dense(1, 8, 32, 48), dense(2, 200, 48)
    used = np.arange(200)[:, None] < sizes.sum()
    product = functools.partial(jax_fp4.grouped_matmul, group_sizes=sizes)
    spoilt = (np.where(used, x, np.nan), w, np.where(used, cotangent, 1e3))
    dx, dw = over_keys(functools.partial(gradients, product, format), *spoilt)
    own = np.eye(9)[np.repeat(np.arange(9), [*sizes, 7]), :8]
    assert_unbiased(dx, np.einsum("mg,mn,gkn->mk", own, cotangent, square(w, format)))
    alone = np.stack([wgrad_operand(x * rows[:, None], format) for rows in own.T])
    assert_unbiased(dw, np.einsum("mg,gmk,mn->gkn", own, alone, cotangent))
    assert not dw[:, 1].any() and not dx[:, sizes.sum() :].any()


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_a_row_that_is_not_finite_spoils_only_its_own_expert(format):
    sizes = np.array([5, 3, 0, 4, 6, 9])  # They share blocks.
    x, w, cotangent = dense(0, 30, 32), dense(1, 6, 32, 32), dense(2, 30, 32)
    product = functools.partial(jax_fp4.grouped_matmul, group_sizes=sizes)
    x[5, 3], x[17, 9], cotangent[26, 1] = np.nan, np.inf, np.nan
    dw = np.asarray(
        jax.jit(functools.partial(gradients, product, format))(KEYS[0], x, w, cotangent)[1]
    )
    assert np.isnan(dw).any((1, 2)).tolist() == [False, True, False, False, True, True]
    for expert, rows in (0, np.s_[:5]), (3, np.s_[8:12]):
        assert distance(dw[expert], x[rows].T @ cotangent[rows]) < 0.5


@pytest.mark.parametrize(("format", "shards"), [("mxfp4", 1), ("nvfp4", 1), ("nvfp4", 2)])
def test_a_large_token_changes_no_other_experts_gradient(format, shards):
    sizes = np.array([5, 30, 0, 3, 26])  # The second starts in the first's block, the last too.
    x, w, cotangent = dense(0, 64, 32), dense(1, 5, 32, 32), dense(2, 64, 32)
    large = x * np.where(np.isin(np.arange(64), [4, 37]), 1e6, 1).astype(np.float32)[:, None]
    product = functools.partial(jax_fp4.grouped_matmul, group_sizes=sizes)
    step = jax.jit(lambda x: gradients(product, format, KEYS[0], x, w, cotangent)[1])
    rows = jax.NamedSharding(
        jax.make_mesh((shards,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x")
    )
    usual, found = (np.asarray(step(jax.device_put(each, rows))) for each in (x, large))
    np.testing.assert_array_equal(found[[1, 4]], usual[[1, 4]])
    for expert, own in (0, np.s_[:5]), (1, np.s_[5:35]), (3, np.s_[35:38]), (4, np.s_[38:]):
        assert distance(found[expert], large[own].T @ cotangent[own]) < 0.3


@pytest.mark.parametrize("grouped", [False, True])
def test_a_gradients_global_scales_keep_their_meaning_when_sizes_coincide(grouped):
    """There are two rows, and two experts or two mapped entries."""
    x, w = dense(0, 2, 2, 32), dense(1, 2, 32, 32)
    scales, cotangent = np.float32([1e3, 1]) / 512, dense(2, 2, 2, 32)
    options = {
        "quantize_b": "nvfp4",
        "quantize_grad": Quantizer("nvfp4", global_scale=scales, key=KEYS[0]),
    }
    if grouped:  # Both rows have the first expert's scale.
        f = lambda x: jax_fp4.grouped_matmul(x, w, [2, 0], **options)  # noqa: E731
        x, cotangent = x[0], 1e3 * cotangent[0]
    else:  # In each entry, the first row has the first scale.
        f = jax.vmap(lambda x: jax_fp4.matmul(x, w[0], **options))
        cotangent[:, 0] *= 1e3
    (dx,) = jax.jit(lambda x, cotangent: jax.vjp(f, x)[1](cotangent))(x, cotangent)
    assert distance(dx, cotangent @ w[0].T) < 0.3


def test_frozen_weights_give_an_unbiased_gradient_and_the_bias_an_exact_one():
    (w, values), x, cotangent = (
        oracle.random_fp4(0, (48, 32), "nvfp4"),
        dense(1, 9, 32),
        dense(2, 9, 48),
    )

    def pulled(key):
        grad = Quantizer("mxfp4", key=key)
        f = lambda x, bias: jax_fp4.matmul(x, w.T, bias=bias, quantize_grad=grad)  # noqa: E731
        return jax.vjp(f, x, jnp.zeros(48))[1](cotangent)

    dx, dbias = over_keys(pulled)
    assert_unbiased(dx, cotangent @ values)
    np.testing.assert_allclose(dbias[0], cotangent.sum(0), rtol=1e-4, atol=1e-5)


def test_the_transform_helps_where_a_few_tokens_have_large_gradients():
    """Such a token sets its blocks' scale, and its neighbours' gradients become mostly noise."""
    rng = np.random.default_rng(0)
    x, cotangent = rng.standard_normal((2, 256, 64), np.float32)
    cotangent[::32] *= 10
    _, dw = jax.jit(gradients, static_argnums=(0, 1))(
        jax_fp4.matmul, "mxfp4", KEYS[0], x, dense(1, 64, 64), cotangent
    )
    parts = oracle.quantize(cotangent.T, "mxfp4", noise=rng.random((64, 256)))
    untransformed = oracle.quantized(x.T, "mxfp4", "even") @ oracle.decode(*parts[:2], "mxfp4").T
    assert distance(dw, x.T @ cotangent) < 0.9 * distance(untransformed, x.T @ cotangent)


def test_through_intercept_each_product_and_layer_draws_its_own_bits():
    x, w, cotangent = dense(0, 32, 32), dense(1, 32, 32), dense(2, 32, 32)

    def loss(params):
        def layer(total, ws):
            return total + sum(((x @ w) * cotangent).sum() for w in ws), None

        return jax.lax.scan(layer, 0.0, params)[0]

    in_fp4 = jax_fp4.intercept(loss, quantize_grad=Quantizer("mxfp4", key=KEYS[0]))
    found = np.concatenate(jax.jit(jax.grad(in_fp4))([np.stack([w, w])] * 2))
    assert all(distance(dw, x.T @ cotangent) < 0.3 for dw in found)
    assert all(distance(*pair) > 0.1 for pair in itertools.combinations(found, 2))


@pytest.mark.parametrize("mapped", [False, True])
def test_residuals_are_packed_and_vmap_only_adds_tokens(mapped):
    def saved(x, w, key):
        f = functools.partial(jax_fp4.matmul, **recipe("nvfp4", key))
        return jax.vjp(jax.vmap(f, (0, None)) if mapped else f, x, w)[1]

    x, w = jnp.zeros((256, 128)), jnp.zeros((128, 64))
    leaves = jax.tree.leaves(jax.eval_shape(saved, x, w, KEYS[0]))
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) < 0.6 * (x.size + w.size)


@pytest.mark.parametrize(("grouped", "format"), [(False, "mxfp4"), (True, "nvfp4")])
def test_gradients_are_cut_as_their_operands_on_an_explicit_mesh(grouped, format):
    x, w, cotangent = dense(0, 128, 32), dense(1, 2, 32, 64), dense(2, 128, 64)
    sizes = np.array([40, 88] if grouped else [128, 0])
    want_dx = np.einsum("mn,mkn->mk", cotangent, square(w, format).repeat(sizes, 0))
    if grouped:
        product = functools.partial(jax_fp4.grouped_matmul, group_sizes=sizes)
        want, specs = np.stack([x[:40].T @ cotangent[:40], x[40:].T @ cotangent[40:]]), ("y",)
    else:
        product, w, want, specs = jax_fp4.matmul, w[0], x.T @ cotangent, (None, "y")

    def loss(x, w, cotangent):
        return (product(x, w, **recipe(format, jax.random.key(0))) * cotangent).sum()

    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)):
        placed = jax.device_put((x, w, cotangent), (jax.P("x"), jax.P(*specs), jax.P("x")))
        dx, dw = jax.jit(jax.grad(loss, (0, 1)))(*placed)
    assert distance(dx, want_dx) < 0.25 and distance(dw, want) < 0.25
    assert dw.sharding.is_equivalent_to(placed[1].sharding, dw.ndim)


def test_experts_on_an_explicit_mesh_need_no_jit_and_no_set_mesh():
    x, w, cotangent = dense(0, 32, 32), dense(1, 2, 32, 32), dense(2, 32, 32)
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    whole, cut = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("x")))
    placed = jax.device_put((x, w, cotangent), (whole, cut, whole))
    product = functools.partial(jax_fp4.grouped_matmul, group_sizes=[32, 0])
    dw = np.asarray(gradients(product, "mxfp4", KEYS[0], *placed)[1])
    assert distance(dw[0], x.T @ cotangent) < 0.3 and not dw[1].any()


def test_gradients_in_strict_x64_mode_for_any_number_of_rows():
    x, w, cotangent = dense(0, 40, 32), dense(1, 2, 32, 32), dense(2, 40, 32)
    product = functools.partial(jax_fp4.grouped_matmul, group_sizes=[0, 40])
    warnings.simplefilter("ignore", jax_fp4.FallbackWarning)  # Symbolic sizes get plain XLA.
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 32"), np.float32)
    step = jax.jit(functools.partial(gradients, product, "mxfp4", KEYS[0]))
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        dx, dw = jax.export.export(step)(rows, w, rows).call(x, w, cotangent)
    assert distance(dx, cotangent @ w[1].T) < 0.3 and distance(dw[1], x.T @ cotangent) < 0.3


def test_a_key_counts_as_used_once():
    x = dense(0, 32, 32)
    with jax.debug_key_reuse(True):
        jax.eval_shape(functools.partial(gradients, jax_fp4.matmul, "mxfp4"), KEYS[0], x, x, x)


@pytest.mark.parametrize(("inner", "outer"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_second_derivative_is_refused_and_not_zero(inner, outer):
    def loss(x, w):
        return jnp.square(jax_fp4.matmul(x, w, **recipe("mxfp4", KEYS[0]))).sum()

    second = jax.grad(lambda x, w: jax.grad(loss, inner)(x, w).sum(), outer)
    with pytest.raises(TypeError, match="`quantize_grad` cannot be differentiated again"):
        jax.eval_shape(second, dense(0, 2, 32), dense(1, 32, 2))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("nvfp4", "needs a key"),
        (Quantizer("mxfp4"), "needs a key"),
        (Quantizer("mxfp4", key=KEYS[0], square_blocks=True), "Give it to `quantize_b`"),
    ],
)
def test_bad_quantizers_are_refused(given, message):
    with pytest.raises(ValueError, match=f"`quantize_grad`.*{message}"):
        jax_fp4.matmul(dense(0, 2, 32), dense(1, 32, 2), quantize_b="mxfp4", quantize_grad=given)


@pytest.mark.parametrize("experts, tokens", [(0, 40), (0, 1000), (4, 40), (4, 144)])
def test_any_number_of_tokens_reaches_the_fast_kernels(experts, tokens, monkeypatch):
    """The wgrad sums over tokens, and Hopper's GEMM needs an even number of NVFP4 blocks."""
    sizes = jnp.full(experts, tokens // 4)
    grouped = functools.partial(jax_fp4.grouped_matmul, group_sizes=sizes)
    step = functools.partial(gradients, grouped if experts else jax_fp4.matmul, "nvfp4")
    w = jnp.zeros((experts, 256, 128) if experts else (256, 128))
    summed, choose = [], serve.choose
    monkeypatch.setattr(serve, "choose", lambda p, *rest: summed.append(p.k) or choose(p, *rest))
    jax.jit(step).lower(KEYS[0], jnp.zeros((tokens, 256)), w, jnp.zeros((tokens, 128)))
    assert set(summed) - {128, 256}, "no product sums over the tokens"
    assert all(k % 32 == 0 for k in summed), summed
