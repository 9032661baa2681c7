"""Fused programs under JAX's transformations, on several devices, and when exported."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_fp4
from fusion.fusing import (
    FUSED_MLP,
    MLP,
    assert_close,
    check,
    mlp,
    normal,
    packed,
    parameters,
    rms_norm,
    steps,
    widened,
)

X = normal(4, 3, 64)
needs_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def gradient(f):
    def loss(gain, x, w):
        return jnp.sum(f(w | {"gain": gain}, x) * X)

    return lambda w, x: jax.grad(loss, (0, 1))(w["gain"], x, w)


def tangent(f):
    return lambda w, x: jax.jvp(functools.partial(f, w), (x,), (X[::-1],))


@pytest.mark.parametrize(
    "transform",
    [
        gradient,
        tangent,
        lambda f: gradient(jax.checkpoint(f)),
        lambda f: gradient(lambda w, x: gradient(f)(w, x)[1]),
    ],
)
def test_derivatives(transform, launched):
    check(mlp, MLP, X, transform=transform, tolerance=1e-4)


def test_derivatives_keep_stop_gradient_and_custom_rules(launched):
    @jax.custom_vjp
    def doubled_backwards(x):
        return x

    doubled_backwards.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

    def f(w, x):
        y = (x * w["gain"]) @ w["gate"]
        return (doubled_backwards(y) * jax.lax.stop_gradient(jnp.tanh(y))) @ w["down"]

    check(f, MLP, X, transform=lambda f: lambda *args: (f(*args), gradient(f)(*args)))
    assert launched


def test_a_linear_program_can_be_transposed(launched):
    def f(w, x):
        return x + (x * w["gain"]) @ w["gate"] / 2 @ w["down"]

    def transposed(f):
        return lambda w, x: (f(w, x), jax.linear_transpose(functools.partial(f, w), x)(X))

    check(f, MLP, X, transform=transposed)
    assert launched


def test_vmap_over_tokens_is_one_fused_call(launched):
    check(mlp, MLP, X, transform=lambda f: lambda w, x: jax.vmap(f, (None, 0))(w, x))
    assert [(steps(p), p.tokens) for p in launched] == [(FUSED_MLP, 12)]


def test_vmap_over_another_axis_and_over_the_gain(launched):
    def mapped(f):
        return lambda w, x: jax.vmap(lambda g, x: f(w | {"gain": g}, x), (0, 1))(x[0], x)

    check(mlp, MLP, X, transform=mapped)


def test_without_jit(launched):
    small = packed(mlp, MLP, X)
    assert_close(jax_fp4.intercept(mlp)(small, X), mlp(widened(small), X))


def test_export(launched):
    small = packed(mlp, MLP, X)
    exported = jax.export.export(jax.jit(jax_fp4.intercept(mlp)))(small, X)
    assert_close(
        jax.export.deserialize(exported.serialize()).call(small, X), mlp(widened(small), X)
    )
    assert list(map(steps, launched)) == [FUSED_MLP]


def test_export_with_a_symbolic_size(launched):
    small = packed(mlp, MLP, X)
    warnings.simplefilter("ignore", jax_fp4.FallbackWarning)  # Symbolic sizes get plain XLA.
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, 64"), np.float32)
    exported = jax.export.export(jax.jit(jax_fp4.intercept(mlp)))(small, rows)
    assert_close(exported.call(small, X), mlp(widened(small), X))


def place(tree, specs):
    def put(x, spec):
        return jax.device_put(
            x, jax_fp4.shardings(x, spec) if isinstance(x, jax_fp4.FP4Array) else spec
        )

    return {name: put(x, specs.get(name, P())) for name, x in tree.items()}


def block(w, x, out_sharding=None):
    h = rms_norm(x, w["gain"])
    q, k = h @ w["q"] + w["q_bias"], h @ w["k"] + w["k_bias"]
    h = rms_norm(x, w["gain"] / 2)
    hidden = jax.nn.silu(h @ w["gate"]) * (h @ w["up"])
    return q, k, x + jnp.matmul(hidden, w["down"], out_sharding=out_sharding)


BLOCK = parameters(q=(64, 32), k=(64, 16), q_bias=(32,), k_bias=(16,)) | MLP
COLUMNS = dict.fromkeys(["q", "k", "gate", "up"], P(None, "b")) | {"down": P("b")}
COLUMNS |= dict.fromkeys(["q_bias", "k_bias"], P("b"))
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


@needs_devices
@pytest.mark.parametrize("kinds", [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)])
@pytest.mark.parametrize("specs", [{}, COLUMNS], ids=["data", "tensor"])
def test_each_shard_is_fused_and_nothing_is_gathered(kinds, specs, launched):
    small = packed(block, BLOCK, X)
    f = functools.partial(block, out_sharding=P("a") if kinds[1] == EXPLICIT else None)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), kinds)):
        given = place(small, specs), jax.device_put(X, P("a"))
        compiled = jax.jit(jax_fp4.intercept(f)).lower(*given).compile()
        got = compiled(*given)
    assert_close(got, block(widened(small), X))
    collectives = re.findall(r" (all-[\w-]+?|collective-permute)(?:-start)?\(", compiled.as_text())
    assert collectives == ["all-reduce"] * bool(specs)
    want = [("norm 2 bias", 6, 24), ("norm 2 halves", 6, 128)]
    if not specs:
        want = [("1 function", 6, 64), ("norm 2 bias", 6, 48), ("norm 2 halves", 6, 256)]
    assert sorted((steps(p), p.m, p.n) for p in launched) == want


@needs_devices
@pytest.mark.parametrize("tokens", [P(None, None, "b"), P("b")], ids=["along K", "FSDP"])
def test_weights_that_are_sharded_along_k(tokens, launched):
    small = packed(block, BLOCK, X)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (AUTO, AUTO))):
        specs = dict.fromkeys(["q", "k", "gate", "up", "down", "gain"], P("b"))
        got = jax.jit(jax_fp4.intercept(block))(place(small, specs), jax.device_put(X, tokens))
    assert_close(got, block(widened(small), X))


@needs_devices
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_sibling_that_cannot_be_sharded_causes_no_gather(kind, launched):
    def f(w, x):
        return [jnp.einsum("btd,dhn->bthn", x, w[name]) for name in "qk"]

    small = packed(f, parameters(q=(64, 4, 8), k=(64, 2, 8)), X)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (kind,))):
        given = place(small, {"q": P(None, "a")}), jax.device_put(X, P())
        compiled = jax.jit(jax_fp4.intercept(f)).lower(*given).compile()
        assert_close(compiled(*given), f(widened(small), X))
    assert "all-gather" not in compiled.as_text()


@needs_devices
@pytest.mark.parametrize("tokens", [P("a"), P(None, None, "a")], ids=["rows", "K"])
def test_a_saved_value_and_a_rotation_on_shards(tokens, launched):
    def f(w, x):
        x = x + rms_norm(x, w["gain"])
        runs = rms_norm(x, w["gain"]).reshape(4, 3, -1, 32) @ normal(32, 32)
        return x, runs.reshape(x.shape) @ w["up"]

    small = packed(f, MLP, X)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (AUTO,))):
        given = place(small, {"gain": P("a"), "up": P("a")}), jax.device_put(X, tokens)
        assert_close(jax.jit(jax_fp4.intercept(f))(*given), f(widened(small), X))
    want = [("norm saved rotation 1", 6)] if tokens == P("a") else []
    assert [(steps(p), p.m) for p in launched] == want


@needs_devices
def test_inside_shard_map_a_whole_layer_is_fused(launched):
    def sharded(w, x):
        return jax.shard_map(mlp, in_specs=(P(), P("a")), out_specs=P("a"))(w, x)

    small = packed(mlp, MLP, X)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (AUTO,))):
        got = jax.jit(jax_fp4.intercept(sharded))(place(small, {}), jax.device_put(X, P("a")))
    assert_close(got, mlp(widened(small), X))
    assert [(steps(p), p.tokens) for p in launched] == [(FUSED_MLP, 3)]


def test_explain_reports_the_launch_that_a_transformed_weight_runs(launched):
    base = jax_fp4.quantize(normal(64, 32), "nvfp4", axis=0)
    w = jax_fp4.Transformed(base, input_scale=MLP["gain"], rotation=normal(32, 32))
    jax.jit(jax_fp4.matmul).lower(X, w)
    assert list(map(steps, launched)) == ["prologue rotation 1"]
    plan = jax_fp4.explain(X, w, target="sm_90")
    assert "fused before the product: mul, then a rotation of size 32" in str(plan)
    assert "fused" not in str(jax_fp4.explain(X, w, target="cpu"))
