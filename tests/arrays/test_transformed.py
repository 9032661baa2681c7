"""Weights that scale and rotate their input, against the dense weight with both folded in."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jax_fp4
import oracle
from jax_fp4 import Transformed, intercept, lora
from jax_fp4._arrays import weights
from models.intercepting import assert_close, normal

K, N, SIZES = 64, 32, np.array([1, 0, 2])
X, OFFSET = normal(4, K), normal(K, seed=1)
AT_OFFSET, FP4 = np.tile(OFFSET, (4, 1)), {"quantize_a": "mxfp4"}


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def transformed(*stack, seed=0, size=16, scaled=True, corrected=False, offset=None, k=K, n=N):
    """A weight `[*stack, K, N]` with a rotation that is not symmetric, and its dense values."""
    rng, (base, dense) = (
        np.random.default_rng(seed),
        oracle.random_fp4(seed, (*stack, n, k), "nvfp4"),
    )
    base, dense = base.mT, dense.mT
    if corrected:
        a, b = normal(*stack, k, 2, seed=seed), normal(*stack, 2, n, seed=seed)
        base, dense = lora.Adapted(base, a, b), dense + a @ b
    rotation = rng.standard_normal((*stack, size, size)) if size else None
    if size:
        dense = (rotation[..., None, :, :] @ dense.reshape(*stack, -1, size, n)).reshape(
            dense.shape
        )
    scale = rng.uniform(0.5, 2, (*stack, k)) if scaled else None
    dense = dense * scale[..., None] if scaled else dense
    return Transformed(base, scale, rotation, offset), np.float32(dense)


@pytest.mark.parametrize("options", [{"size": 0}, {"scaled": False}, {"corrected": True}])
def test_every_product_applies_the_transform(options):
    w, dense = transformed(3, **options)

    def products(w, x, einsum, grouped):
        return [
            x @ w[1],
            w[2].T @ x.T,
            einsum("tk,ekn->etn", x, w),
            einsum("ek,ekn->en", x[:3], w),
            grouped(x, w, SIZES),
            lax.scan(lambda _, w: (None, x @ w), None, w)[1],
            jax.vmap(lambda w: x @ w, 1)(w.transpose(1, 0, 2)),
            jax.grad(lambda x: jnp.square(grouped(x, w, SIZES)).sum())(x),
        ]

    want = products(jnp.asarray(dense), X, jnp.einsum, lax.ragged_dot)
    ours = jax.jit(lambda w, x: products(w, x, jax_fp4.einsum, jax_fp4.grouped_matmul))
    assert_close(ours(w, X), want)
    assert_close([w.dequantize(), w.mT.dequantize()], [dense, dense.mT])


def test_activations_are_quantised_after_the_transform():
    base, values = oracle.random_fp4(0, (N, K), "mxfp4")
    scale, order = 2.0 ** np.arange(-4, 4).repeat(8), np.roll(np.eye(64), 5, 1)
    got = jax_fp4.matmul(X, Transformed(base, scale, order).T, quantize_a="mxfp4")
    assert_close(
        got, np.float32(oracle.quantized(np.float32((X * scale) @ order), "mxfp4") @ values.T)
    )


def centred(*stack, **options):
    """A weight whose offset is `OFFSET`, and its dense values."""
    return transformed(*stack, offset=np.broadcast_to(OFFSET, (*stack, K)), **options)


def half(w):
    """The first half of K, as `shard_map` gives it to one of two devices."""
    if not isinstance(w, Transformed):
        return w[..., : K // 2, :]
    return weights.along(w, w.ndim - 2, lambda x, axis: jnp.split(x, 2, axis)[0])


# An input that equals the offset has no rounding error, so these products must be the dense ones.
@pytest.mark.parametrize("options", [{"size": 0, "scaled": False}, {"corrected": True}])
def test_every_product_that_quantises_its_input_centres_it(options):
    (w, dense), bias = centred(3, **options), normal(3, N)

    def products(w, x, matmul, einsum, grouped):
        return [
            matmul(x, w[1], bias=bias[0]),
            matmul(x, w[..., 8:], bias=bias[0, 8:]),
            matmul(x[:, :32], half(w)),
            matmul(x[:, :32], half(w[0])),
            einsum("ek,ekn->en", x[:3], w),
            grouped(x, w, bias),
            grouped(x[:, :32], half(w), bias),
            lax.scan(lambda _, w: (None, matmul(x, w)), None, w)[1],
            jax.vmap(lambda w: matmul(x, w))(w),
            jax.grad(lambda x: jnp.square(grouped(x, w, bias)).sum())(x),
        ]

    def grouped(x, w, bias):
        return lax.ragged_dot(x, w, SIZES) + jnp.pad(bias.repeat(SIZES, 0), ((0, 1), (0, 0)))

    def ours(w, x):
        return products(
            w,
            x,
            functools.partial(jax_fp4.matmul, **FP4),
            functools.partial(jax_fp4.einsum, **FP4),
            lambda x, w, bias: jax_fp4.grouped_matmul(x, w, SIZES, bias=bias, **FP4),
        )

    want = products(dense, AT_OFFSET, lambda x, w, bias=0: x @ w + bias, jnp.einsum, grouped)
    assert_close(jax.jit(ours)(w, AT_OFFSET), want)
    for own, values, x in (
        (w[0], dense[0], AT_OFFSET),
        (half(w[0]), dense[0, :32], AT_OFFSET[:, :32]),
    ):
        assert_close(jax_fp4.matmul(own.T, x.T, quantize_b="mxfp4"), (x @ values).T)
    assert not (0 * X @ w).any()  # Without a quantiser, the offset is not used.


def test_the_centred_input_is_what_is_quantised():
    base, values = oracle.random_fp4(0, (N, K), "mxfp4")
    got = jax_fp4.matmul(X, Transformed(base, input_offset=OFFSET).T, **FP4)
    assert_close(got, np.float32((oracle.quantized(X - OFFSET, "mxfp4") + OFFSET) @ values.T))


def test_the_offsets_product_stays_right_when_the_weight_changes(tmp_path):
    (w, dense), (other, other_dense) = centred(), centred(seed=1)
    jax_fp4.save(tmp_path / "f", {"cut": half(w)})
    adapted = lora.Adapted(w, a := normal(K, 2), b := normal(2, N))
    pairs = [
        (jax_fp4.load(tmp_path / "f")["cut"], dense[:32]),
        (jax_fp4.pad(half(w), ((0, 32), (0, 0))), np.pad(dense[:32], ((0, 32), (0, 0)))),
        (jax_fp4.concatenate([w[:, 8:], w[:, :8]], 1), np.roll(dense, -8, 1)),
        (jax_fp4.stack([w.base, w, other])[1:], np.stack([dense, other_dense])),
        (jax_fp4.stack([half(w), half(other)])[1], other_dense[:32]),
        (dataclasses.replace(other, **{"base": w.base} | w.given_parts()), dense),
        (adapted, dense + a @ b),
    ]
    for got, want in pairs:
        x = AT_OFFSET[:, : want.shape[-2]]
        assert_close(jax_fp4.matmul(x, got, **FP4), x @ want)
    assert_close(lora.merge(adapted), dense + a @ b)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shards_of_k_add_the_offsets_product_once(kind):
    mesh, (w, dense) = jax.make_mesh((2,), ("k",), (kind,)), centred()
    ones = jax_fp4.quantize(np.ones((K, K), np.float32), "mxfp4", axis=0)
    choices, options = (
        (np.zeros((4, 1), int), np.ones((4, 1))),
        {"activation": lambda h: 0 * h + OFFSET, **FP4},
    )

    def products(w, x):
        specs = jax.P(None, "k"), placed
        by_hand = jax.shard_map(
            lambda x, w: lax.psum(jax_fp4.matmul(x, w, **FP4), "k"),
            in_specs=specs,
            out_specs=jax.P(),
        )
        layers = (
            jax_fp4.mlp(X, ones, w, **options),
            jax_fp4.moe(X, ones[None], w[None], *choices, **options),
        )
        return jax_fp4.matmul(x, w, **FP4), by_hand(x, w), *layers

    with jax.set_mesh(mesh):
        placed = jax_fp4.shardings(w, jax.P("k"))
        w, x = jax.device_put((w, AT_OFFSET), (placed, jax.P(None, "k")))
        assert_close(jax.jit(products)(w, x), (AT_OFFSET @ dense,) * 4)
        assert_close(dataclasses.replace(w).offset_product, OFFSET @ dense)


def test_intercept_moves_it_and_lora_trains_on_top_of_it():
    def f(w, x):
        heads = jnp.einsum("thd,hdn->tn", x.reshape(4, 2, 32), w[0].reshape(2, 32, N))
        chosen = jnp.einsum("tk,tkn->tn", x, w[np.array([2, 0, 1, 2])])
        return jnp.sin((heads + chosen + x[:, 32:] @ w[::-1][0, 32:]) / 100).sum()

    w, dense = transformed(3, corrected=True)
    adapters, frozen = jax_fp4.partition(lora.add(w, rank=2, key=jax.random.key(0)))
    a, b = jax.tree.leaves(adapters)
    got = jax.jit(jax.grad(lambda p: intercept(f)(jax_fp4.combine(p, frozen), X)))(adapters)
    assert_close(got.lora_b, jax.grad(lambda b: f(dense + a @ b, X))(b), 1e-3)
    wide, dense = transformed(size=64)
    with pytest.warns(jax_fp4.FallbackWarning, match="`slice`"):
        assert_close(intercept(lambda w, x: x[:, 32:] @ w[32:])(wide, X), X[:, 32:] @ dense[32:])


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_layers(kind):
    mesh = jax.make_mesh((2, 2), ("experts", "model"), (kind, kind))
    (up, up_values), (down, down_values) = transformed(2, n=2 * K), transformed(2, seed=1, size=32)
    specs = {"up": jax.P("experts", None, "model"), "down": [jax.P("experts", "model")]}
    ids, gates = np.array([[0], [1], [1], [0]]), np.ones((4, 1), np.float32)
    with jax.set_mesh(mesh):
        tree = {"up": up, "down": [down]}
        tree = jax.device_put(tree, jax_fp4.shardings(tree, specs))
        got = jax.jit(jax_fp4.moe)(X, tree["up"], *tree["down"], ids, gates)
        assert_close(
            [X @ tree["down"][0], tree["down"][0].dequantize()], [X @ down_values, down_values]
        )
        with pytest.raises(ValueError, match=r"at 'w': .* multiple of 32 elements of K"):
            jax_fp4.shardings({"w": down}, jax.P(None, ("experts", "model")))
    gate, linear = np.split(np.einsum("tk,tkn->tn", X, up_values[ids[:, 0]]), 2, 1)
    assert_close(got, jnp.einsum("tk,tkn->tn", jax.nn.silu(gate) * linear, down_values[ids[:, 0]]))


def test_joining_indexing_and_layouts_change_no_value():
    (w, dense), (other, other_dense) = transformed(), transformed(seed=1, size=32, scaled=False)
    plain, twin = (
        oracle.values(w.base).astype(np.float32),
        Transformed(other.base, w.input_scale, w.rotation),
    )
    stack, stacked = jax_fp4.stack([w, other, w.base]), np.stack([dense, other_dense, plain])
    pairs = [
        (stack, stacked),
        (jax_fp4.concatenate([stack[1:], w.base[None]]), stacked[[1, 2, 2]]),
        (jax_fp4.concatenate([w, twin], 1)[:, :N], dense),
        (jax_fp4.pad(w, ((16, 32), (0, 3))), np.pad(dense, ((16, 32), (0, 3)))),
        (w.T[np.array([[3, 1]])], dense.T[np.array([[3, 1]])]),
        (jax_fp4.prepare(w, target="sm_100"), dense),
        (jax.vmap(lambda w: w, out_axes=1)(stack), stacked.swapaxes(0, 1)),
    ]
    assert_close([got.dequantize() for got, _ in pairs], [want for _, want in pairs])
    exported = jax.export.deserialize(jax.export.export(jax.jit(jax_fp4.matmul))(X, w).serialize())
    assert_close(exported.call(X, w), X @ dense)
    assert "nvfp4 + input scale + rotation of 16" in jax_fp4.summary({"w": w})


def test_mistakes_are_named():
    (w, dense), other = transformed(), transformed(seed=1)[0]
    for call, message in [
        (lambda: Transformed(w.base, rotation=np.eye(24)), "24, must divide K = 64.* size 8"),
        (lambda: Transformed(w.base, np.ones(N)), r"`input_scale` must have shape \(64,\)"),
        (lambda: Transformed(dense, np.ones(K)), "`base` must be an FP4Array"),
        (lambda: jax_fp4.concatenate([w, other], 1), "only if the weights share"),
        (lambda: jax_fp4.pad(w, ((0, 8), (0, 0))), "cut a rotation"),
        (lambda: jax.grad(lambda s: (X @ Transformed(w.base, s)).sum())(jnp.ones(K)), "frozen"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
