"""matmul, dot_general and einsum against the oracle."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
import oracle
from jax_fp4._backend import dispatch, serve

matmul32 = functools.partial(jax_fp4.matmul, out_dtype=jnp.float32)
SUMS = 1e-5 if jax.default_backend() == "cpu" else 2e-3  # FP8 tensor cores sum with fewer bits.
TF32 = 1e-5 if jax.default_backend() == "cpu" else 1e-3


@pytest.mark.parametrize(
    "left,right,scale,layout,kernel",
    [
        ((75,), (75,), "tensor", "plain", None),
        ((2, 3, 48), (48,), "tensor", "plain", None),
        ((48,), (3, 5, 48), "matrix", "plain", None),
        ((2, 3, 75), (5, 75), "row", "plain", None),
        ((4, 2, 3, 32), (2, 5, 32), "matrix", "plain", None),
        ((4, 1, 3, 32), (1, 2, 5, 32), "row", "plain", None),
        ((2, 3, 32), (4, 2, 5, 32), "matrix", "plain", "reference"),
        ((4, 3, 80), (1, 130, 80), "matrix", "blocked", None),
        ((3, 80), (2, 130, 80), "row", "blocked", "reference"),
    ],
)
def test_shapes_follow_numpy_with_fp4_on_either_side(left, right, scale, layout, kernel):
    x, xv = oracle.random_dense(0, left)
    w, wv = oracle.random_fp4(1, right, "nvfp4", scale, layout)

    def flip(array):
        return array if array.ndim == 1 else array.mT

    oracle.assert_product(matmul32(x, flip(w), kernel=kernel), xv, flip(wv))
    oracle.assert_product(matmul32(w, flip(x), kernel=kernel), wv, flip(xv))


@pytest.mark.parametrize(
    "left,right,kernel",
    [
        (((2, 3, 96), "nvfp4", "matrix", "plain"), ((20, 96), "mxfp4", None, "aiter"), None),
        (((2, 3, 96), "nvfp4", "row", "blocked"), ((5, 96), "nvfp4", "row", "plain"), None),
        (((4, 2, 3, 40), "nvfp4", "matrix", "plain"), ((2, 5, 40), "nvfp4", "row", "plain"), None),
        (
            ((2, 3, 40), "nvfp4", "row", "plain"),
            ((4, 2, 5, 40), "mxfp4", None, "plain"),
            "reference",
        ),
    ],
)
def test_two_fp4_operands(left, right, kernel):
    (a, av), (w, wv) = oracle.random_fp4(0, *left), oracle.random_fp4(1, *right)
    oracle.assert_product(matmul32(a, w.mT, kernel=kernel), av, wv.mT, SUMS)


@pytest.mark.parametrize("kernel", [None, "reference"])
def test_the_bias_follows_the_columns_whichever_operand_is_fp4(kernel):
    (x, xv), (w, wv) = oracle.random_dense(0, (4, 32)), oracle.random_fp4(1, (4, 32), "nvfp4")
    bias = np.array([1, -20, 300, 0], np.float16)
    oracle.assert_product(matmul32(x, w.T, bias=bias, kernel=kernel), xv, wv.T, bias=bias)
    oracle.assert_product(matmul32(w, x.T, bias=bias, kernel=kernel), wv, xv.T, bias=bias)


def test_the_reference_keeps_all_bits_and_the_whole_range_of_scales():
    x, xv = oracle.random_dense(0, (3, 64), np.float32)
    data, _, _ = oracle.random_parts(1, (4, 64), "mxfp4")
    scales = np.array([[20, 30], [127, 127], [230, 235], [255, 127]], np.uint8)
    w = jax_fp4.FP4Array.from_parts(data, scales, "mxfp4")
    values = oracle.decode(data, scales, "mxfp4")
    oracle.assert_product(matmul32(x, w.T, kernel="reference"), xv, values.T, 1e-6)


@pytest.mark.parametrize(
    "format,options,kernel",
    [
        ("nvfp4", {}, "reference"),
        ("nvfp4", {"global_scale": np.array([0.01, 0.3], np.float32)}, None),
        ("mxfp4", {"scale_rule": "even"}, None),
        ("fp8", {}, None),
    ],
)
def test_quantize_a(format, options, kernel):
    x, _ = oracle.random_dense(0, (2, 3, 75))
    w, wv = oracle.random_fp4(1, (5, 75), "mxfp4")
    y = matmul32(x, w.T, quantize_a=jax_fp4.Quantizer(format, **options), kernel=kernel)
    rounded = oracle.quantized(
        x, format, options.get("scale_rule"), options.get("global_scale", "row")
    )
    oracle.assert_product(y, rounded, wv.T, SUMS)


@pytest.mark.parametrize("quantize_a,quantize_b", [("mxfp4", None), ("fp8", None), (None, "nvfp4")])
def test_two_dense_operands(quantize_a, quantize_b):
    (x, xv), (w, wv) = (
        oracle.random_dense(0, (3, 48), np.float16),
        oracle.random_dense(1, (2, 5, 48)),
    )
    bias = np.arange(5, dtype=np.float32)
    y = jax_fp4.matmul(x, w.mT, bias=bias, quantize_a=quantize_a, quantize_b=quantize_b)
    assert y.dtype == jnp.float32
    xv = oracle.quantized(x, quantize_a, global_scale="row") if quantize_a else xv
    wv = oracle.quantized(w, quantize_b) if quantize_b else wv
    oracle.assert_product(y, xv, wv.mT, bias=bias)


def test_a_quantizers_global_scales_may_be_a_list():
    (x, _), (w, wv) = oracle.random_dense(0, (2, 32)), oracle.random_fp4(1, (3, 32), "mxfp4")
    got = matmul32(x, w.T, quantize_a=jax_fp4.Quantizer("nvfp4", global_scale=[0.01, 0.03]))
    oracle.assert_product(got, oracle.quantized(x, "nvfp4", None, [0.01, 0.03]), wv.T)


def test_a_key_rounds_a_as_quantize_does():
    (x, _), (w, wv) = oracle.random_dense(0, (3, 64)), oracle.random_fp4(1, (5, 64), "mxfp4")
    key = jax.random.key(0)
    y = matmul32(x, w.T, quantize_a=jax_fp4.Quantizer("mxfp4", key=key))
    oracle.assert_product(y, oracle.values(jax_fp4.quantize(x, "mxfp4", key=key)), wv.T, SUMS)


@pytest.mark.parametrize("batch,m,n,k", [(0, 2, 3, 32), (1, 0, 3, 32), (1, 2, 0, 32), (2, 2, 3, 0)])
def test_empty_sizes_give_the_bias(batch, m, n, k):
    w, _ = oracle.random_fp4(0, (batch, n, k), "nvfp4")
    x, bias = np.ones((batch, m, k), np.float32), np.arange(n, dtype=np.float32)
    y, pull = jax.vjp(lambda x: jax_fp4.matmul(x, w.mT, bias=bias, quantize_a="nvfp4"), x)
    np.testing.assert_array_equal(y, np.broadcast_to(bias, (batch, m, n)), strict=True)
    np.testing.assert_array_equal(pull(y)[0], 0 * x, strict=True)


@pytest.mark.parametrize(
    "spec,left,right,axis",
    [
        ("btd,dhk->bthk", (2, 3, 32), (32, 4, 5), 0),
        ("bthk,hkd->btd", (2, 3, 4, 10), (4, 10, 5), (0, 1)),
        ("khbt,hkd->dtb", (8, 4, 2, 3), (4, 8, 5), (0, 1)),
        ("bhtd,hdk->bhtk", (2, 4, 3, 32), (4, 32, 5), 1),
        ("...d,vd", (2, 3, 32), (7, 32), 1),
        ("td,td->t", (3, 32), (3, 32), 1),
        ("btd,gdh->gbth", (2, 3, 32), (2, 32, 5), 1),
    ],
)
def test_einsum(spec, left, right, axis, random_weights):
    x, xv = oracle.random_dense(0, left)
    w = random_weights(1, right, axis)
    want, bound = (np.einsum(spec, f(xv), f(oracle.values(w))) for f in (np.positive, np.abs))
    bias = oracle.random_dense(2, want.shape[-2:], np.float32)[0]
    got = np.asarray(jax_fp4.einsum(spec, x, w, bias=bias, out_dtype=jnp.float32))
    assert got.shape == want.shape
    assert np.all(np.abs(got - (want + bias)) <= 1e-5 * (bound + np.abs(bias)))


def test_dot_general_puts_batch_axes_first_and_quantizes_b_along_the_sum():
    (x, xv), (w, _) = oracle.random_dense(0, (3, 32, 2)), oracle.random_dense(1, (2, 32, 5))
    numbers = (((1,), (1,)), ((2,), (0,)))
    y = jax_fp4.dot_general(x, w, numbers, quantize_b="mxfp4", out_dtype=jnp.float32)
    oracle.assert_product(y, xv.transpose(2, 0, 1), oracle.quantized(w.mT, "mxfp4").mT)


@pytest.mark.parametrize(
    "function,left,right,axis",
    [
        (
            functools.partial(jax_fp4.matmul, bias=np.arange(64, dtype="f")),
            (2, 3, 256),
            (256, 64),
            0,
        ),
        (jax_fp4.matmul, (4, 1, 256), (4, 256, 64), 1),
        (jax_fp4.matmul, (3, 256), (4, 256, 64), 1),
        (jax_fp4.matmul, (4, 3, 256), (1, 256, 64), 1),
        (jax.vmap(jax_fp4.matmul, (1, None), 1), (2, 3, 256), (256, 64), 0),
        (jax.vmap(jax.vmap(jax_fp4.matmul, (0, None))), (2, 3, 256), (2, 256, 64), 1),
        (functools.partial(jax_fp4.einsum, "btd,dhk->bthk"), (2, 3, 256), (256, 4, 16), 0),
        (functools.partial(jax_fp4.einsum, "bthk,hkd->btd"), (2, 3, 4, 64), (4, 64, 64), (0, 1)),
    ],
)
def test_common_calls_are_one_custom_call_and_nothing_else(function, left, right, axis):
    w = jax.eval_shape(lambda: jax_fp4.quantize(jnp.ones(right), "nvfp4", axis=axis))
    text = jax.jit(function).lower(jax.ShapeDtypeStruct(left, jnp.bfloat16), w).compile().as_text()
    free = {"parameter", "constant", "bitcast", "get-tuple-element", "tuple"}
    operations = re.findall(r"^ +(?:ROOT )?\S+ = .*? ([a-z-]+)\(", text, re.MULTILINE)
    assert [name for name in operations if name not in free] == ["custom-call"]


def test_x64_mode_and_disable_jit():
    (x, xv), (w, wv) = oracle.random_dense(0, (3, 32)), oracle.random_fp4(1, (2, 5, 32), "nvfp4")
    with jax.enable_x64():
        oracle.assert_product(matmul32(x, w.mT), xv, wv.mT)
        y = jax_fp4.grouped_matmul(
            x, w.mT, jnp.array([0, 2**32]), out_dtype=jnp.float32, kernel="reference"
        )
        oracle.assert_product(y, xv, wv[1].T)
        with pytest.raises(TypeError, match=r"`a` must be bfloat16.*got float64"):
            matmul32(xv, w.mT)
    with jax.disable_jit():
        oracle.assert_product(matmul32(x, w.mT), xv, wv.mT)


def test_fp8_rounding_makes_no_nan_for_the_debugger_to_find():
    x, w = (oracle.random_dense(i, (4, 4), np.float32)[0] for i in (0, 1))
    with jax.disable_jit(), jax.debug_nans(True):
        got = matmul32(x, w, quantize_a="fp8")
    oracle.assert_product(got, oracle.quantized(x, "fp8"), w.astype(float))


X = np.ones((2, 64), np.float32)
W = oracle.random_fp4(0, (8, 64), "mxfp4")[0].T


@pytest.mark.parametrize(
    "call,error,message",
    [
        (lambda: X[:, :32] @ W, ValueError, r"size 32 .* size 64"),
        (lambda: X[:, :8] @ W.T, ValueError, r"`b` must have its blocks.*axis=-2\)"),
        (lambda: W @ X.T[:8], ValueError, r"`a` must have its blocks.*axis=-1\)"),
        (lambda: X.astype(np.int32) @ W, TypeError, "`a` must be .* got int32"),
        (lambda: jax_fp4.matmul(1.0, W), ValueError, "`a` must have at least one axis"),
        (lambda: jax_fp4.matmul({"x": X}, W), TypeError, "`a` must be an array; got dict"),
        (lambda: jax_fp4.matmul(X, W, out_dtype="bf16"), TypeError, "`out_dtype` must.*'bf16'"),
        (lambda: jax_fp4.matmul(X, X.T), TypeError, "both dense.*quantize_b"),
        (lambda: jax_fp4.matmul(X, W, bias=X), ValueError, r"`bias` must have shape \(8,\)"),
        (lambda: jax_fp4.matmul(X, W, bias=np.arange(8)), TypeError, "`bias` must be"),
        (lambda: jax_fp4.matmul(X, W, out_dtype=jnp.int8), TypeError, "`out_dtype`.*int8.*result"),
        (lambda: jax_fp4.matmul(X, W, kernel="fast"), ValueError, "`kernel` 'fast'.*'hopper'"),
        (lambda: jax_fp4.matmul(X, W, quantize_a="int4"), ValueError, "`quantize_a`.*'int4'"),
        (
            lambda: jax_fp4.matmul(X, X.T, quantize_b="fp8"),
            ValueError,
            "FP4 weights, but `b` is dense",
        ),
        (lambda: jax_fp4.matmul(X, W, quantize_b="fp8"), ValueError, "needs `quantize_a='fp8'`"),
        (lambda: jax_fp4.matmul(X, W, quantize_b="mxfp4"), ValueError, "`b` is already"),
        (lambda: np.ones((3, 2, 64), "f") @ W[None][np.zeros(2, int)], ValueError, "batch axes"),
        (lambda: jax_fp4.einsum("md,dn->mdn", X, W), ValueError, "no axis is contracted"),
        (lambda: jax_fp4.einsum("mn,dn->md", X[:, :8], W), ValueError, r"quantize\(.*axis=-1"),
        (lambda: jax_fp4.einsum("md,dn->m", X, W), ValueError, "sums over 'n'"),
        (lambda: jax_fp4.einsum("dd,dn->n", X, W), ValueError, "repeat"),
        (lambda: jax_fp4.einsum("bmd,dn", X, W), ValueError, "a letter for each axis"),
        (lambda: jax_fp4.einsum("md", X, W), ValueError, "two operands"),
        (lambda: jax_fp4.einsum("md,dn->mn", X, W, bias=X), ValueError, "`bias`"),
        (lambda: jax_fp4.dot_general(X, W, (((2,), (0,)), ((), ()))), ValueError, "dimension_"),
        (lambda: jax_fp4.dot_general(X, W, ((1,), (0,))), ValueError, "dimension_numbers"),
    ],
)
def test_mistakes_are_named_while_tracing(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


def test_sizes_must_fit_32_bits_but_operands_need_not():
    def rows(*shape):
        return jax.ShapeDtypeStruct((*shape, 64), jnp.bfloat16)

    f = jax.jit(jax_fp4.matmul)
    assert f.lower(rows(2**26), W).out_info.shape == (2**26, 8)
    with pytest.raises(ValueError, match=r"below 2\^31, but the shape of `a`"):
        f.trace(rows(2**31), W)
    with pytest.raises(ValueError, match=r"below 2\^31, but \(batch, M"):
        f.lower(rows(2**16, 2**15), W)


@pytest.mark.parametrize("kernel", [None, "reference"])
@pytest.mark.parametrize("sizes", [(1e-16, 1e-17), (1e35, 1e-30)])
def test_global_scales_far_from_one(sizes, kernel):
    a, b = (
        jax_fp4.quantize(size * oracle.random_dense(i, (4, 64), np.float32)[0], "nvfp4")
        for i, size in enumerate(sizes)
    )
    y = jax_fp4.matmul(a, b.T, out_dtype=jnp.float32, kernel=kernel)
    oracle.assert_product(y, oracle.values(a), oracle.values(b).T)


def test_jaxs_keywords():
    (x, xv), (w, wv) = oracle.random_dense(0, (3, 32)), oracle.random_fp4(1, (5, 32), "nvfp4")
    numbers, presets = (((1,), (1,)), ((), ())), jax.lax.DotAlgorithmPreset
    oracle.assert_product(jax_fp4.dot_general(x, w, numbers, "high", jnp.float32), xv, wv.T)
    for precision in "float32", "BF16_BF16_F32", presets.DEFAULT, (jax.lax.Precision.HIGHEST,) * 2:
        call = functools.partial(jax_fp4.matmul, precision=precision, out_sharding=None)
        assert jax.eval_shape(call, x, w.T).dtype == x.dtype
    for options, message in [
        ({"precision": "best"}, "`precision` must be"),
        ({"out_dtype": "float16", "preferred_element_type": "float32"}, "Pass only one"),
        ({"out_sharding": "data"}, "`out_sharding` must be"),
        ({"quantize_grad": "nvfp4"}, "`quantize_grad` needs a key"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jax_fp4.matmul(x, w.T, **options)


@pytest.mark.parametrize("grouped", [False, True])
def test_highest_precision_keeps_every_bit_on_a_gpu_that_multiplies_bfloat16(grouped, monkeypatch):
    x, xv = oracle.random_dense(0, (5, 32), np.float32)
    (w, wv), served = oracle.random_fp4(1, (2, 3, 32), "mxfp4"), []

    def choose(problem, *_):
        served.append(problem.a.dtype)
        return dispatch.Choice(problem, "reference", "")

    monkeypatch.setattr(serve, "choose", choose)
    monkeypatch.setattr(dispatch, "GPU_PLATFORMS", ("cpu", "cuda", "rocm"))
    monkeypatch.setattr(dispatch, "target_of", lambda _: None)
    if grouped:
        with jax.default_matmul_precision("highest"):
            y = jax_fp4.grouped_matmul(x, w.mT, [0, 9])
    else:
        y = jax_fp4.matmul(x, w.mT, precision="highest")[1]
    oracle.assert_product(y, xv, wv[1].T, 2e-7)
    assert served == ["bfloat16"]
