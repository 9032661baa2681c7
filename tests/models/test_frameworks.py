"""Models written with Flax Linen, Flax NNX, Equinox and Haiku run with no edits and no fallback."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
from models.intercepting import assert_close, block_axes, check, normal, widened

X, IDS, KEY = normal(4, 32), np.array([2, 0, 3, 2]), jax.random.key(0)


def filled(make):
    """The parameters that `make` describes, with nothing compiled to initialise them."""
    return jax.tree.map(lambda x: jnp.asarray(normal(*x.shape)), jax.eval_shape(make))


def test_linen_with_layers_stacked_on_an_inner_axis():
    linen = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return x + linen.MultiHeadDotProductAttention(2, name="attention")(x), None

    model = linen.scan(
        linen.remat(Block), variable_axes={"params": 1}, split_rngs={"params": True}, length=3
    )()
    small = check(
        lambda p, x: model.apply(p, x, None)[0], filled(lambda: model.init(KEY, X, None)), X
    )
    assert sorted(map(str, block_axes(small).values())) == ["(-4, -2)", "-4", "-4", "-4"]


def test_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def make():
        rngs = nnx.Rngs(0)
        layers = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(
            jax.random.split(KEY, 4)
        )
        return nnx.List([nnx.Embed(32, 32, rngs=rngs), layers])

    def f(model, ids):
        run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return model[0].attend(run(model[0](ids), model[1]))

    assert list(block_axes(check(f, filled(make), IDS))) == ["1/kernel/value"]


def test_a_model_can_be_intercepted_itself():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(32, 16, rngs=rngs), nnx.BatchNorm(16, momentum=0.5, rngs=rngs)
    )
    small = jax_fp4.quantize_for(operator.call, model, X, format="nvfp4")
    mean = (X @ widened(small.layers[0].kernel.get_value())).mean(0)

    jax_fp4.intercept(small)(X)
    assert_close(small.layers[1].mean[...], mean / 2)
    jax_fp4.intercept(small.__call__)(X)
    assert_close(small.layers[1].mean[...], mean * 3 / 4)
    with pytest.raises(Exception, match="Pass the model to it"):
        jax_fp4.intercept(lambda x: model(x))(X)
    with pytest.raises(Exception, match="different trace level"):
        jax.jit(jax_fp4.intercept(small))(X)


@pytest.mark.parametrize("pytree", [True, False])
def test_changes_to_the_state_of_an_nnx_model_reach_the_caller(pytree):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Model(nnx.Module, pytree=pytree):
        def __init__(self, rngs):
            self.linear, self.norm = nnx.Linear(32, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)
            self.calls = self.same_calls = nnx.Variable(jnp.zeros(()))

        def __call__(self, x):
            self.calls[...] += 1
            self.same_calls[...] += 1
            self.seen = nnx.Intermediate(x.sum() + self.calls[...])  # New on the first call.
            return self.dropout(self.norm(nnx.jit(lambda layer, x: layer(x))(self.linear, x)))

    def f(model, x):
        return model(x)

    def state(model):
        return [model.calls[...], model.norm.mean[...], model.seen[...]]

    small, dense = (
        jax_fp4.quantize_for(f, Model(nnx.Rngs(0)), X, format="nvfp4"),
        Model(nnx.Rngs(0)),
    )
    dense.linear.kernel[...] = jnp.asarray(widened(small.linear.kernel.get_value()))
    with jax.default_matmul_precision("highest"):
        for run in jax_fp4.intercept(f), nnx.jit(jax_fp4.intercept(f)):
            assert_close(run(small, X), dense(X), 1e-3)
            assert_close(state(small), state(dense))
    assert small.calls[...] == 4 and isinstance(small.linear.kernel.get_value(), jax_fp4.FP4Array)
    for closed_over in small, lambda x: dense(x):
        with pytest.raises(Exception, match="Pass the model to it"):
            jax.eval_shape(jax_fp4.intercept(closed_over), X)


def test_equinox():
    eqx = pytest.importorskip("equinox")
    model = eqx.filter_eval_shape(eqx.nn.MLP, 32, 32, 32, 1, key=KEY)
    model = jax.tree.map(lambda x: x if callable(x) else jnp.asarray(normal(*x.shape)), model)

    def f(model, x):  # The model's leaves include its activation functions.
        return jax.vmap(model)(x)

    small = jax_fp4.quantize_for(f, model, X, format="nvfp4")
    with jax.default_matmul_precision("highest"):
        got = eqx.filter_jit(jax_fp4.intercept(f))(small, X)
        assert_close(got, eqx.filter_jit(f)(widened(small), X))
    assert block_axes(small) == {"layers/0/weight": -1, "layers/1/weight": -1}

    def loss(model):
        return jax_fp4.intercept(f)(model, X).sum()

    with pytest.raises(TypeError, match=r"frozen .* jax_fp4\.partition"):
        eqx.filter_grad(loss)(small)
    trainable, frozen = jax_fp4.partition(small)
    gradients = jax.grad(lambda trainable: loss(jax_fp4.combine(trainable, frozen)))(trainable)
    assert (gradients.layers[1].weight, gradients.layers[1].bias.tolist()) == (None, [4] * 32)


def test_haiku():
    hk = pytest.importorskip("haiku", exc_type=ImportError)
    model = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([32, 32], name="net")(x)))
    small = check(model.apply, filled(lambda: model.init(KEY, X)), X)
    assert block_axes(small) == {"net/~/linear_0/w": -2, "net/~/linear_1/w": -2}


def test_an_nnx_argument_that_is_returned_or_stored_is_the_callers_own_object():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Counter(nnx.Module):
        def __init__(self):
            self.layer = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
            self.calls = nnx.Variable(jnp.zeros(()))

    def step(model, x):
        model.calls[...] += 1
        return model, model.layer(x)

    def tie(model):
        model.also = model.calls

    x = jnp.ones((3, 32))
    model = jax_fp4.quantize_for(step, Counter(), x, format="nvfp4")
    assert jax_fp4.intercept(step)(model, x)[0] is model
    axes = (nnx.Carry, 0)
    _, y = nnx.scan(jax_fp4.intercept(step), in_axes=axes, out_axes=axes)(model, x)
    assert model.calls[...] == 4
    np.testing.assert_allclose(y, x @ model.layer.kernel.get_value().dequantize(), atol=1e-2)
    jax_fp4.intercept(tie)(model)
    assert model.also is model.calls


@pytest.mark.parametrize("format, input_scale", [("nvfp4", False), ("mxfp4", True)])
def test_equinox_cannot_decay_a_weight_that_the_loss_does_not_use(format, input_scale):
    eqx = pytest.importorskip("equinox")
    unused = jax_fp4.quantize(jnp.ones((32, 4)), format, axis=0)
    model = jax_fp4.Transformed(unused, jnp.ones(32)) if input_scale else unused, jnp.ones(4)
    gradient = eqx.filter_grad(lambda model: model[1].sum())
    for step in gradient, eqx.filter_jit(gradient):
        with pytest.raises(TypeError, match="An FP4 weight is frozen"):
            step(model)
    floats, rest = eqx.partition(model, eqx.is_inexact_array)
    whole = eqx.combine(jax.jit(lambda floats: floats)(floats), rest)
    np.testing.assert_array_equal(whole[0].dequantize(), model[0].dequantize())


def test_a_router_that_compares_its_scores_with_their_maximum_stays_dense():
    def f(p, x):
        scores = x @ p["choice"]
        return (x @ p["w"]) * (scores == scores.max(-1, keepdims=True))[:, :1]

    params = {"choice": normal(32, 8), "w": normal(32, 32)}
    small = jax_fp4.quantize_for(f, params, normal(4, 32), format="nvfp4")
    assert [name for name in small if isinstance(small[name], jax_fp4.FP4Array)] == ["w"]


def test_a_model_in_the_place_of_a_function_is_refused():
    linen, eqx = pytest.importorskip("flax.linen"), pytest.importorskip("equinox")
    with pytest.raises(TypeError, match=r"such as model\.apply; got Dense"):
        jax_fp4.intercept(linen.Dense(4))
    with pytest.raises(TypeError, match="Pass the model as `params`"):
        jax_fp4.quantize_for(eqx.nn.LayerNorm(X.shape), X, format="nvfp4")


def test_a_cache_that_is_multiplied_stays_dense():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    w, memory = normal(32, 32), normal(32, 16)
    as_nnx = {"params": {"w": nnx.Param(w)}, "state": {"m": nnx.Cache(memory)}}
    as_linen = {"params": {"w": w}, "cache": {"m": memory}}

    def f(variables, x):
        memory, w = sorted(jax.tree.leaves(variables), key=jnp.size)
        return x @ w @ memory

    for variables in as_nnx, as_linen:
        for include, count in (None, 1), (["w", "/m"], 2):
            small = jax_fp4.quantize_for(f, variables, X, format="mxfp4", include=include)
            assert jax_fp4.summary(small).count("mxfp4") == count


def test_partition_does_not_untie_a_shared_nnx_layer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    twice, head = (nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(2))
    model = nnx.Sequential(twice, twice, head)
    with pytest.raises(ValueError, match=r"'layers/0/kernel/value' in several places"):
        jax_fp4.partition(model, exclude="layers/1")
    assert len(jax.tree.leaves(jax_fp4.partition(model, include="layers/2")[0])) == 1
    graph, state = nnx.split(model)
    merged = nnx.merge(graph, jax_fp4.combine(*jax_fp4.partition(state)))
    assert merged.layers[0] is merged.layers[1]


def test_a_weight_that_is_closed_over_is_explained():
    w = jax_fp4.quantize(normal(32, 8), "mxfp4", axis=0)
    with pytest.raises(TypeError, match="do not close over them"):
        jax_fp4.intercept(lambda x: jnp.dot(x, w))(X)
