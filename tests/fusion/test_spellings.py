"""What `intercept` fuses in layers as people write them, and what `explain_fusion` says of it."""

import jax
import jax.numpy as jnp
import pytest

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
from harness import emulator

X = normal(2, 3, 64)
KEY = jax.random.key(0)


def with_einsum(w, x):
    h = x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * (1 + w["gain"])
    gate, up = (jnp.einsum("btd,df->btf", h, w[name]) for name in ("gate", "up"))
    return jnp.einsum("btf,fd->btd", up * jax.nn.gelu(gate), w["down"]) + x


def with_flat_tokens(w, x):
    h = rms_norm(x, w["gain"]).reshape(-1, 64)
    gate = h @ w["gate"]
    return x + ((gate / (1 + jnp.exp(-gate)) * (h @ w["up"])) @ w["down"]).reshape(x.shape)


def with_jitted_helpers(w, x):
    linear = jax.jit(jnp.matmul)
    h = jax.jit(rms_norm)(x, w["gain"])
    return x + linear(jax.nn.silu(linear(h, w["gate"])) * linear(h, w["up"]), w["down"])


def with_an_einsum_for_the_gain(w, x):
    """MaxText's RMSNorm."""
    h = jnp.einsum("i...k,...k->i...k", rms_norm(x, 1), w["gain"])
    gate = h @ w["gate"]
    return x + (gate / (1 + jnp.exp2(-gate)) * (h @ w["up"])) @ w["down"]


def for_one_token(w, x):
    def layer(x):
        h = rms_norm(x, w["gain"])
        return x + w["down"].T @ (jax.nn.silu(w["gate"].T @ h) * (w["up"].T @ h))

    return jax.vmap(jax.vmap(layer))(x)


def in_a_loop(w, x):
    return jax.lax.scan(lambda x, _: (mlp(w, x), None), x, length=2)[0]


@pytest.mark.parametrize(
    "f",
    [
        mlp,
        with_einsum,
        with_flat_tokens,
        with_jitted_helpers,
        with_an_einsum_for_the_gain,
        for_one_token,
        in_a_loop,
        jax.checkpoint(mlp),
    ],
)
def test_a_gated_mlp_with_its_norm_and_residual_is_one_call(f, launched):
    check(f, MLP, X)
    assert list(map(steps, launched)) == [FUSED_MLP]


def joined(w, x):
    gate, up = jnp.split(x @ w["a"], 2, axis=-1)
    return (jax.nn.silu(gate) * up) @ w["b"]


def interleaved(w, x):
    h = x @ w["a"] + w["bias"]
    return (jax.nn.sigmoid(jnp.minimum(h[..., ::2], 7)) * (h[..., 1::2] + 1)) @ w["b"]


def stacked_gate(w, x):
    h = jnp.einsum("btd,gdf->btgf", x, w["pair"])
    return (jax.nn.gelu(h[:, :, 0]) * h[:, :, 1]) @ w["b"]


def stack_axis_first(w, x):
    gate, up = jnp.einsum("btd,gdf->gbtf", x, w["pair"])
    return (jax.nn.gelu(gate) * up) @ w["b"]


def unstacked_gate(w, x):
    gate, up = jnp.unstack(jnp.einsum("btd,gdf->btgf", x, w["pair"]), axis=2)
    return (jax.nn.gelu(gate) * up) @ w["b"]


def sliced_weights(w, x):
    return (jax.nn.gelu(x @ w["pair"][1]) * (x @ w["pair"][0])) @ w["b"]


def part_of_a_stack(w, x):
    return [x @ w["q"][i] for i in (0, 1, 1)]


def stacked_keys_and_values(w, x):
    """Gemma's attention."""
    h = rms_norm(x, w["gain"])
    k, v = jnp.einsum("bsd,ckdh->cbskh", h, w["kv"])
    return jnp.einsum("btd,ndh->btnh", h, w["q"]), k, v


def heads_before_tokens(w, x):
    h = rms_norm(x, w["gain"])
    q, k = (jnp.einsum("btd,hdn->bhtn", h, w[name]) for name in "qk")
    return q[:, 1:3], q[:, ::3, 0], k


def a_reshape_for_each_sibling(w, x):
    return [x.reshape(-1, 64) @ w[name] for name in "ab"]


def heads(w, x):
    h = rms_norm(x, w["gain"])
    return [jnp.einsum("btd,hdn->bthn", h, w[name]) for name in ("q", "k")]


def with_biases(w, x):
    h = jax.nn.standardize(x) * w["gain"] + w["gain"]
    return h @ w["a"] + w["bias"], h @ w["b"] + w["gain"]


def shared_norm(w, x):
    h = rms_norm(x, w["gain"])
    return h, jnp.sin(h @ w["a"])


def post_norms(w, x):
    """Gemma's layers add the norm of each block's result to the residual stream."""
    x = x + rms_norm(x @ w["b"], w["gain"])
    x = x + rms_norm(jnp.tanh(rms_norm(x, w["gain"]) @ w["b"]) @ w["b"], w["gain"])
    return x, heads(w, x)


def residual_of_a_saved_value(w, x):
    x = x + rms_norm(x, w["gain"])
    return x + jnp.tanh(rms_norm(x, w["gain"]) @ w["b"]) @ w["b"] / 2


def circular(w, x):
    """Two siblings need a value that a third product could save, but that product needs them."""
    first = x @ w["b"] + w["gain"]
    shared = x + rms_norm(x, w["gain"])
    return x @ w["b"] + shared, rms_norm(shared, w["gain"]) @ w["b"] * first


def rotated(w, x):
    runs = rms_norm(x, w["gain"]).reshape(*x.shape[:-1], -1, 16)
    return (runs @ normal(16, 16)).reshape(x.shape).astype(x.dtype) @ w["a"]


OTHERS = parameters(
    a=(64, 128), b=(64, 64), bias=(128,), gain=(64,), pair=(2, 64, 64), q=(4, 64, 8), k=(2, 64, 8)
) | parameters(kv=(2, 3, 64, 8))


@pytest.mark.parametrize(
    "f,want",
    [
        (joined, ["1 halves > 1"]),
        (interleaved, ["1 interleaved > 1"]),
        (stacked_gate, ["1 halves > 1"]),
        (stack_axis_first, ["1 halves > 1"]),
        (unstacked_gate, ["1 halves > 1"]),
        (sliced_weights, ["1 halves > 1"]),
        (part_of_a_stack, ["3"]),
        (stacked_keys_and_values, ["norm 2"]),
        (heads_before_tokens, ["norm 2"]),
        (a_reshape_for_each_sibling, ["2"]),
        (heads, ["norm 2"]),
        (with_biases, ["norm 2 bias"]),
        (shared_norm, ["norm saved 1"]),
        (post_norms, ["norm saved 1 function > 1", "norm saved 2"]),
        (residual_of_a_saved_value, ["norm saved 1 function", "1 function"]),
        (rotated, ["norm rotation 1"]),
    ],
)
@pytest.mark.parametrize("x", [X, X[:1, :1]], ids=["six rows", "one row"])
def test_other_layers(f, want, x, launched):
    check(f, OTHERS, x)
    assert list(map(steps, launched)) == want


@pytest.mark.parametrize("f", [stack_axis_first, sliced_weights])
def test_gradients_through_stacked_weights(f, launched):
    def gradient(f):
        return lambda w, x: jax.grad(lambda x: (f(w, x) * X).sum())(x)

    check(f, OTHERS, X, transform=gradient, format="mxfp4")


@pytest.mark.parametrize("spec", ["btk,bt->btk", "btk,tk->btk", "btk,bt->tbk", "btk,tb->btk"])
def test_an_einsum_that_sums_over_nothing(spec, launched):
    def f(w, x):
        factor = normal(*(64 if axis == "k" else 3 for axis in spec[4:6]))
        return jnp.einsum(spec, jnp.einsum(spec, rms_norm(x, 1), factor) @ w["b"], factor)

    check(f, OTHERS, normal(3, 3, 64))


def test_equal_layers_are_planned_once_and_others_are_not_mistaken_for_them(launched):
    def f(w, x):
        for factor, name in (1, "b"), (1, "c"), (-1, "b"), (1, "b"):
            x = jax.nn.relu(x @ w[name]) * factor + x
        gate, up = x @ w["b"], x @ w["c"]
        return jnp.tanh(gate) * up, x

    check(f, parameters(b=(64, 64), c=(64, 64)), X)
    assert list(map(steps, launched)) == ["1 function", "1 function", "2 halves"]


def test_groups_never_wait_for_one_another(launched):
    check(circular, OTHERS, X[:1, :1])
    assert list(map(steps, launched)) == ["2 bias", "norm 1 function"]


def linen_layer():
    nn = pytest.importorskip("flax.linen", exc_type=(ImportError, AttributeError))

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x + nn.Dense(64)(nn.gelu(nn.Dense(128)(nn.LayerNorm()(x))))

    return Layer().apply, Layer().init(KEY, X)


def nnx_layer():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    rngs = nnx.Rngs(0)
    layers = nnx.RMSNorm(64, rngs=rngs), nnx.Linear(64, 128, rngs=rngs), nnx.gelu
    graph, state = nnx.split(nnx.Sequential(*layers, nnx.Linear(128, 64, rngs=rngs)))
    return lambda state, x: x + nnx.merge(graph, state)(x), state


def equinox_layer():
    eqx = pytest.importorskip("equinox")
    layers = eqx.nn.LayerNorm(64), eqx.nn.Linear(64, 128, key=KEY), eqx.nn.Linear(128, 64, key=KEY)

    def f(layers, x):
        return x + layers[2](jax.nn.gelu(layers[1](layers[0](x))))

    return lambda layers, x: jax.vmap(jax.vmap(lambda x: f(layers, x)))(x), layers


def haiku_layer():
    hk = pytest.importorskip("haiku", exc_type=(ImportError, AttributeError))

    def f(x):
        return x + hk.Linear(64)(jax.nn.gelu(hk.Linear(128)(hk.LayerNorm(-1, True, True)(x))))

    model = hk.without_apply_rng(hk.transform(f))
    return model.apply, model.init(KEY, X)


@pytest.mark.parametrize("make", [linen_layer, nnx_layer, equinox_layer, haiku_layer])
def test_the_layers_of_libraries(make, launched):
    check(*make(), X)
    assert list(map(steps, launched)) == ["norm 1 function > 1 function"]
    assert len(launched[0].up.prologue.sums) == (1 if make is nnx_layer else 2)


def test_adapters(launched):
    small = jax_fp4.lora.add(packed(mlp, MLP, X), rank=2, key=KEY)
    small = jax.tree.map(lambda x: x + 0.1 if x.shape[:1] == (2,) else x, small)
    dense = {n: w.dequantize() if hasattr(w, "lora_a") else w for n, w in small.items()}
    assert_close(jax.jit(jax_fp4.intercept(mlp))(small, X), mlp(dense, X))
    assert list(map(steps, launched)) == ["2 halves", "1 function"]


@pytest.mark.parametrize("size", [None, 16, 64])
def test_an_input_transform_is_fused_even_without_intercept(size, launched):
    base, rotation = packed(mlp, MLP, X)["up"], size and normal(size, size)
    w = jax_fp4.Transformed(base, MLP["gain"], rotation)
    h = X * MLP["gain"]
    h = h if size is None else (h.reshape(-1, size) @ rotation).reshape(X.shape)
    assert_close(jax.jit(jax_fp4.matmul)(X, w), h @ widened(base))
    want = {None: ["prologue 1"], 16: ["prologue rotation 1"], 64: []}
    assert list(map(steps, launched)) == want[size]


def test_an_input_offset_takes_no_launch_of_its_own(launched):
    def centred(n):
        base = jax_fp4.quantize(normal(64, n), "mxfp4", axis=0)
        return jax_fp4.Transformed(base, MLP["gain"], normal(32, 32), input_offset=normal(64))

    def f(w, x):
        gate, up = jnp.split(rms_norm(x, MLP["gain"]) @ w[0], 2, -1)
        return x + (jax.nn.silu(gate) * up) @ w[1]

    jax.jit(jax_fp4.intercept(f, quantize_a="mxfp4")).lower([centred(128), centred(64)], X)
    want = ["norm rotation 1 bias halves", "prologue rotation 1 bias function"]
    assert list(map(steps, launched)) == want


def test_quantised_activations(launched):
    small = packed(mlp, MLP, X)
    got = jax.jit(jax_fp4.intercept(mlp, quantize_a="fp8"))(small, X)
    assert_close(got, mlp(widened(small), X), 0.08)  # FP8's own error.
    assert [(steps(p), p.up.a_values, p.down.a_values) for p in launched] == [
        (FUSED_MLP, "fp8", "fp8")
    ]


@pytest.mark.parametrize("f", [heads, stacked_gate, post_norms, rotated])
def test_the_cuda_kernels_in_the_emulator(f):
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), OTHERS)
    small, x = packed(f, params, X), X.astype(jnp.bfloat16)
    want = f(jax.tree.map(lambda w: w.astype("float32"), widened(small)), x.astype("float32"))
    with emulator.as_gpu() as calls:
        got = jax.jit(jax_fp4.intercept(f))(small, x)
    assert_close(jax.tree.map(lambda y: y.astype("float32"), got), want, 0.01)
    last = getattr(calls[-1][1], "up", calls[-1][1])
    want = {heads: (8, 0, 0), stacked_gate: (64, 0, 0), post_norms: (8, 1, 0), rotated: (1, 0, 16)}
    assert (last.b.global_run, len(last.saved), last.rotation) == want[f]


def test_explain_fusion_names_the_steps_the_obstacles_and_their_lines(launched):
    def model(w, x):
        for _ in range(2):
            x = mlp(w, x)
        h = x * w["gain"] * jnp.cos(x)
        return h, jnp.sin(h @ w["up"])

    report = jax_fp4.explain_fusion(
        jax_fp4.intercept(model), packed(model, MLP, X), X, target="sm_90"
    )
    assert [call.kernel for call in report] == ["Mlp", "Mlp", "Matmul"]
    assert report[0].products == ("M=6 N=128 K=64",) * 2 + ("M=6 N=64 K=128",)
    assert "2 weights that share their input" in report[0].fused and not report[2].fused
    assert "model)" in report[2].sources[0]
    before, after = report[2].obstacles
    assert "also used outside" in before and "`mul` at" in before and "`sin` at" in after
    assert "Mlp: M=6 N=128 K=64;" in str(report) and "not fused: the input" in str(report)
    on_cpu = jax_fp4.explain_fusion(jax_fp4.intercept(mlp), packed(mlp, MLP, X), X, target="cpu")
    assert len(on_cpu) == 3 and all("no kernel on cpu" in call.obstacles[0] for call in on_cpu)
