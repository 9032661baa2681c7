"""mlp and moe against NumPy. tests/properties/test_composition.py transforms and shards them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_fp4
import oracle
from jax_fp4._backend import devices, gpu
from jax_fp4._reference import layer as layer_reference
from jax_fp4_kernels import select
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import LaunchPlan
from jax_fp4_kernels.core.problem import Mlp
from jax_fp4_kernels.core.target import TARGETS

EXPERTS, K, F, D = 4, 48, 64, 12
BEFORE, AFTER = (jnp.linspace(0.5, 2, n) for n in (2 * F, F))
TOLERANCE = 1e-5 if jax.default_backend() == "cpu" else 4e-3


def make(tokens, choices=3):
    """The arguments of `moe`, and the weights' values."""
    (gate_up, first), (down, second) = (
        oracle.random_fp4(i, (EXPERTS, *shape), "nvfp4", covers)
        for i, (shape, covers) in enumerate([((2 * F, K), "row"), ((D, F), "matrix")])
    )
    shapes = (tokens, K), (tokens, choices), (EXPERTS, 2 * F), (EXPERTS, D)
    x, weights, *biases = (oracle.random_dense(i, s, np.float32)[0] for i, s in enumerate(shapes))
    ids = np.random.default_rng(0).integers(-1, EXPERTS + 1, (tokens, choices), np.int32)
    given = {"x": x, "gate_up": gate_up.mT, "down": down.mT, "experts": ids, "weights": weights}
    return given | {"gate_up_bias": biases[0], "down_bias": biases[1]}, (first.mT, second.mT)


def activated(hidden, activation):
    return activation(hidden, np) if callable(activation) else oracle.gated(hidden, activation)


def clamped_swiglu(h, xp=jnp, limit=1.5):
    gate, up = xp.minimum(h[..., :F], limit), xp.clip(h[..., F:], -limit, limit)
    return gate / (1 + xp.exp(-gate)) * up


def scaled_columns(h, xp=jnp):
    h = h * xp.asarray(BEFORE)
    return xp.tanh(h[..., :F]) * h[..., F:] * xp.asarray(AFTER)


def mixing_columns(h, xp=jnp):
    return h[..., ::-2] - h.mean(-1, keepdims=True)


def expected(given, values, activation, rounding=lambda x, *_: x):
    out = np.zeros((len(given["x"]), D))
    for (token, choice), e in np.ndenumerate(given["experts"]):
        if 0 <= e < EXPERTS:
            hidden = rounding(given["x"][token], 0, e) @ values[0][e] + given["gate_up_bias"][e]
            hidden = rounding(activated(hidden, activation), 1, e)
            out[token] += given["weights"][token, choice] * (
                hidden @ values[1][e] + given["down_bias"][e]
            )
    return out


def assert_close(got, want, tolerance=TOLERANCE):
    np.testing.assert_allclose(np.asarray(got, float), want, 0, tolerance * np.abs(want).max())


@pytest.mark.parametrize(
    "tokens,activation", [(5, "gpt_oss"), (200, "gelu")]
)  # Both ways to route.
def test_ids_may_repeat_and_those_out_of_range_add_nothing(tokens, activation):
    given, values = make(tokens)
    given["experts"] = given["experts"].astype(np.int64)
    given["experts"][:2] = [1, 1, 1], [2**32, -(2**32) + 1, 2**31]
    given["weights"][1] = np.nan
    assert_close(jax_fp4.moe(**given, activation=activation), expected(given, values, activation))


def test_the_gated_value_is_rounded_once():
    given, values = make(6)
    x, names = given["x"].astype(jnp.bfloat16), ("gate_up", "down", "gate_up_bias")
    got = jax_fp4.mlp(x.reshape(2, 3, K), **{n: given[n][0] for n in names}, out_dtype=jnp.float32)
    hidden = oracle.gated(x.astype(float) @ values[0][0] + given["gate_up_bias"][0], "silu")
    oracle.assert_product(
        got.reshape(6, D), hidden.astype(jnp.bfloat16).astype(float), values[1][0]
    )


@pytest.mark.parametrize("activation", [clamped_swiglu, mixing_columns])
def test_the_activation_may_be_any_function(activation):
    given, values = make(5)
    assert_close(jax_fp4.moe(**given, activation=activation), expected(given, values, activation))


def test_a_layer_without_a_gate_and_the_gradients_of_its_activation():
    """The activation closes over a traced value, and has a derivative rule of its own."""
    given, values = make(5)
    x, up, down = given["x"], given["gate_up"][0, :, :F], given["down"][0]

    def activation(h, slope=1.0):
        return slope * (h + jax.lax.stop_gradient(jnp.square(jax.nn.relu(h)) - h))

    hidden, second = x @ values[0][0][:, :F], values[1][0]
    squares = np.maximum(hidden, 0) ** 2
    for slope in None, 2.0:

        def loss(x, slope):
            f = activation if slope is None else functools.partial(activation, slope=slope)
            return jax_fp4.mlp(x, up, down, activation=f).sum()

        total, (dx, dslope) = jax.value_and_grad(jax.jit(loss), (0, 1))(x, slope)
        assert_close(total, (slope or 1) * (squares @ second).sum(), 10 * TOLERANCE)
        assert_close(dx, (slope or 1) * np.ones((5, D)) @ second.T @ values[0][0][:, :F].T)
    assert_close(dslope, (squares @ second).sum(), 10 * TOLERANCE)


def test_an_activation_uses_the_values_that_its_variables_had_at_the_call():
    given, values = make(3)

    def layers(given):
        results = []
        for limit in 0.5, 2.0:
            results.append(jax_fp4.moe(**given, activation=lambda h: clamped_swiglu(h, jnp, limit)))  # noqa: B023
        return results

    for got, limit in zip(jax.jit(layers)(given), (0.5, 2.0), strict=True):
        assert_close(got, expected(given, values, functools.partial(clamped_swiglu, limit=limit)))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("activation", [clamped_swiglu, scaled_columns, mixing_columns])
def test_an_activation_function_sees_the_columns_of_every_shard(activation):
    given, values = make(6)
    specs = {"x": P("a"), "gate_up": P(None, None, "b"), "down": P(None, "b")}
    got, _ = run_sharded(given, (2, 2), specs, activation)
    assert_close(got, expected(given, values, activation))


def test_each_expert_has_its_own_static_activation_scales():
    (given, values), scales = (
        make(4, 1),
        2 ** np.random.default_rng(0).uniform(-6, -3, (2, EXPERTS)),
    )
    got = jax_fp4.moe(
        **given, quantize_a=[jax_fp4.Quantizer("nvfp4", global_scale=s) for s in scales]
    )

    def rounding(x, product, expert):
        return oracle.quantized(x, "nvfp4", global_scale=scales[product, expert])

    assert_close(got, expected(given, values, "silu", rounding))


def test_the_two_products_do_not_share_random_bits():
    def layer(given, key):
        return jax_fp4.moe(**given, quantize_a=jax_fp4.Quantizer("mxfp4", key=key))

    with jax.debug_key_reuse(True):
        jax.eval_shape(layer, make(2)[0], jax.random.key(0))


@pytest.mark.parametrize("tokens,choices", [(0, 2), (2, 0)])
def test_empty_sizes(tokens, choices):
    got = jax_fp4.moe(**make(tokens, choices)[0])
    np.testing.assert_array_equal(got, np.zeros((tokens, D)))


def test_a_16_bit_backward_pass_stays_in_16_bits_and_adds_in_a_fixed_order():
    given, _ = make(5)
    x = given.pop("x").astype(jnp.bfloat16)
    jaxpr = str(jax.make_jaxpr(jax.vjp(lambda x: jax_fp4.moe(x, **given), x)[1])(x[:, :D]))
    assert re.findall(r":(\w+)\[[\d,]+\] = fp4_dgrad", jaxpr) == ["bf16", "bf16"]
    assert "scatter" not in jaxpr


@pytest.fixture
def whole_layer_kernel(monkeypatch):
    """Gives the CPU a GPU kernel for whole layers, which runs the reference. Lists its problems."""
    problems = []

    def launch(plan, problem, inputs, name):
        assert {n: (x.shape, x.dtype) for n, x in inputs.items()} == {
            b.name: (b.shape, jnp.dtype(b.dtype)) for b in problem.inputs
        }
        problems.append(problem)
        return layer_reference.reference(problem, inputs)

    methods = lambda *_: None, lambda *_: [None], lambda *_: LaunchPlan(())
    kernel = Kernel("whole", "hopper", Mlp, *methods, frozenset({"sm_90"}))
    monkeypatch.setattr(select, "KERNELS", (kernel,))
    monkeypatch.setattr(gpu, "launch", launch)
    monkeypatch.setattr(devices, "target_for", lambda _: TARGETS["sm_90"])
    monkeypatch.setattr("jax_fp4._backend.dispatch.target_of", lambda _: TARGETS["sm_90"])
    return problems


def run_sharded(given, shape, specs, activation):
    """The result, and the collectives that it takes."""
    with jax.set_mesh(jax.make_mesh(shape, ("a", "b"), devices=jax.devices()[: np.prod(shape)])):
        placed = {}
        for name, x in given.items():
            spec = specs.get(name, P())
            is_fp4 = isinstance(x, jax_fp4.FP4Array)
            placed[name] = jax.device_put(x, jax_fp4.shardings(x, spec) if is_fp4 else spec)
        layer = jax.jit(functools.partial(jax_fp4.moe, activation=activation))
        compiled = layer.lower(**placed).compile()
        found = re.findall(r" (all-[\w-]+?|collective-permute)(?:-start)?\(", compiled.as_text())
        return compiled(**placed), sorted(found)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_a_kernel_gets_each_shard_as_a_whole_layer(whole_layer_kernel):
    given, values = make(6)
    specs = {"gate_up": P("a", None, "b"), "down": P("a", "b")}
    got, collectives = run_sharded(given, (2, 2), specs, "gpt_oss")
    assert_close(got, expected(given, values, "gpt_oss"))
    assert collectives == ["all-reduce"]
    assert [(p.routing.experts, p.down.k) for p in whole_layer_kernel] == [(EXPERTS // 2, F // 2)]
    assert (
        jax_fp4.explain(given.pop("x"), given.pop("gate_up"), target="sm_90", **given).kernel
        == "whole"
    )


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize(
    "hidden,tokens,exchanges",
    [("b", "a", ["collective-permute"] * 2), (("b", "a"), None, ["all-gather"])],
)
def test_shards_of_gate_and_up_trade_activations_and_not_weights(hidden, tokens, exchanges):
    given, values = make(6)
    specs = dict.fromkeys(["x", "experts", "weights"], P(tokens))
    specs |= {"gate_up": P(None, None, hidden), "down": P(None, hidden)}
    got, collectives = run_sharded(given, (2, 2), specs, "silu")
    assert_close(got, expected(given, values, "silu"))
    assert collectives == sorted(["all-reduce", *exchanges])


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_experts_stay_where_they_are_when_tokens_share_their_mesh_axis():
    given, values = make(6)
    specs = dict.fromkeys(["x", "gate_up", "down"], P("a"))
    got, collectives = run_sharded(given, (2, 2), specs, "silu")
    assert_close(got, expected(given, values, "silu"))
    assert (collectives, got.sharding.spec[0]) == (["all-gather", "all-reduce"], "a")


@pytest.mark.parametrize("activation", ["silu", scaled_columns])
@pytest.mark.parametrize("format", [None, "fp8", "nvfp4"])
def test_a_layer_stays_one_problem_with_a_function_and_quantisers(
    activation, format, whole_layer_kernel
):
    given, values = make(4)
    scale = {"global_scale": 0.125} if format == "nvfp4" else {}
    options = {"quantize_a": format and jax_fp4.Quantizer(format, **scale)}
    options["quantize_b"] = "fp8" if format == "fp8" else None
    got = jax.jit(functools.partial(jax_fp4.moe, activation=activation, **options))(**given)

    def rounding(x, *_):
        return oracle.quantized(x, format, **scale) if format else x

    assert_close(got, expected(given, values, activation, rounding))
    (problem,) = whole_layer_kernel
    assert problem.up.a_values == problem.down.a_values == (format or "float32")
    assert problem.up.round_b_to_fp8 == problem.down.round_b_to_fp8 == (format == "fp8")


def test_export_and_explain():
    given, values = make(5)
    exported = jax.export.export(jax.jit(jax_fp4.moe))(**given)
    got = jax.export.deserialize(exported.serialize()).call(**given)
    assert_close(got, expected(given, values, "silu"))
    plan = jax_fp4.explain(given.pop("x"), given.pop("gate_up"), target="cpu", **given)
    assert plan.kernel == "cpu + cpu" and "experts=4 M=15 N=128 K=48" in str(plan)


@pytest.mark.parametrize(
    "name,change,error,message",
    [
        ("x", lambda x: x[:, 1:], ValueError, r"`x` must be \[..., 48\]"),
        ("gate_up", lambda w: w[..., 1:], ValueError, "`gate_up` must have an even number"),
        ("gate_up", lambda w: w[..., 2:], ValueError, "`down` must have F = 63 rows"),
        ("gate_up", lambda w: w.mT, ValueError, "`gate_up` must have its blocks.*w.mT"),
        ("gate_up", lambda w: w[0], ValueError, "`gate_up` must have 3 axes.*use mlp"),
        ("down", lambda w: w[1:], ValueError, "`gate_up` has 4 experts and `down` has 3"),
        ("down", lambda w: np.ones(w.shape), TypeError, "`down` must be an FP4Array"),
        ("down_bias", lambda _: np.ones(D), ValueError, r"`down_bias` must have shape \(4, 12\)"),
        ("experts", lambda x: x * 1.0, TypeError, "`experts` must be integers"),
        ("experts", lambda x: x[:, 0], ValueError, r"`experts` must be \[..., choices\]"),
        ("weights", lambda x: x[:, 1:], ValueError, "`weights` must have the shape of `experts`"),
        ("activation", lambda _: "relu", ValueError, "`activation` must be one of.*'relu'"),
        ("activation", lambda _: jax.nn.relu, ValueError, r"`activation` must map.*\[..., 64\]"),
        ("activation", lambda _: lambda h: jnp.split(h, 2, -1), ValueError, "`activation`.*a list"),
        ("quantize_b", lambda _: "fp8", ValueError, "needs `quantize_a='fp8'`"),
        ("quantize_b", lambda _: "mxfp4", ValueError, "`gate_up` is already"),
        ("quantize_a", lambda _: ["fp8"] * 3, ValueError, "`quantize_a` must be one quantiser"),
        (
            "quantize_a",
            lambda _: jax_fp4.Quantizer("nvfp4", global_scale=np.ones(3)),
            ValueError,
            r"\(4,\), one for each expert",
        ),
    ],
)
def test_mistakes_are_named(name, change, error, message):
    given = {key: x for key, x in make(2)[0].items() if "bias" not in key}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: jax_fp4.moe(**given | {name: change(given.get(name))}))
