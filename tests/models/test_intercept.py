import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fp4
import oracle
from jax_fp4 import FP4Array, Quantizer, intercept, lora, quantize_for
from jax_fp4._models.intercept.observer import Observer
from jax_fp4._models.quantize_for import choose_weights
from models.intercepting import assert_close, block_axes, check, normal, widened

X, W, STACK = normal(4, 32), normal(32, 32), normal(4, 32, 32)
IDS, SIZES = np.array([2, 0, 3, 2]), np.array([1, 0, 2, 1])


@jax.custom_vjp
def doubled_gradient(x, w):
    return x @ w


doubled_gradient.defvjp(
    lambda x, w: (x @ w, (x, w.T)), lambda saved, g: (2 * g @ saved[1], 3 * saved[0].T @ g)
)


@jax.custom_jvp
def doubled_tangent(x, w):
    return x @ w


doubled_tangent.defjvp(lambda p, t: (doubled_tangent(*p), 2 * t[0] @ p[1] + 3 * p[0] @ t[1]))


def layer(x, w):
    return jnp.tanh(x @ w), None


def moved(w, x):
    """Every move that keeps the blocks of a `[4, 32, 32]` stack along its second axis."""
    first, second = jnp.split(w, [8], axis=2)
    heads = w[0].reshape(2, 16, 4, 8)
    return [
        x @ checkpoint_name(lax.stop_gradient(jnp.array(w)), "w")[1],
        jnp.einsum("nk,tk->tn", jax.device_put(w[2].T), x),
        w[3].T @ x[0],
        jnp.einsum("tab,bcad->tdc", x.reshape(4, 2, 16), heads.transpose(1, 2, 0, 3)),
        x @ w.transpose(1, 2, 0).reshape(32, 128)[:, 3:90:2],
        x[:, 16:] @ lax.optimization_barrier(w)[:, 16:],
        jnp.einsum("tk,ekn->etn", x, first) * jnp.einsum("tk,ekn->etn", x, second)[..., :8],
        x @ jnp.unstack(w)[2][None],
        lax.broadcast_in_dim(w[1], (1, 32, 32), (2, 1)) @ x[0],
        x @ w[x.argmax() % 4],
        jnp.einsum("tk,tkn->tn", x, w[IDS]),
        jnp.einsum("tk,tkn->tn", x, jnp.take(w, IDS + 1, axis=0)),
        jax.vmap(lambda x, i: x @ lax.dynamic_index_in_dim(w, i, keepdims=False))(x, IDS),
        jnp.einsum("tk,tkn->tn", x, w.reshape(2, 2, 32, 32)[IDS % 2, IDS // 2]),
        jnp.einsum("tok,okn->tn", x[:, None], w[:1]),
        lax.ragged_dot(x, w, SIZES),
        lax.scan(layer, x, w[::-1])[0] + lax.scan(layer, x, jnp.flip(w, (0, 2))[::-2])[0],
        lax.scan(layer, x, w[:0])[0],
    ]


def controlled(w, x):
    """Every kind of control flow that has a gradient."""
    x = lax.scan(jax.checkpoint(layer), x, w, reverse=True)[0]
    x = lax.fori_loop(0, 2, lambda i, s: (layer(s[0], s[1][i])[0], s[1]), (x, w))[0]
    x = lax.cond(x.sum() > 0, lambda: x @ w[0], lambda: x @ w[1])
    x = lax.platform_dependent(x, w[2], cpu=jnp.dot, default=lambda x, w: x @ w)
    x = jax.jit(lambda x, w: x @ w)(x, jax.jit(lambda w: w[3])(w))
    return doubled_tangent(doubled_gradient(x, w[0]), w[1])


def with_gradient(f):
    return jax.value_and_grad(lambda w, x: jnp.sin(f(w, x)).sum(), 1)


def adapted(params):
    tree = lora.add(params, rank=4, alpha=2, key=jax.random.key(0))

    def trained(w):
        return lora.Adapted(w.base, w.lora_a, normal(*w.lora_b.shape), w.scale)

    return jax.tree.map(trained, tree, is_leaf=lambda w: isinstance(w, lora.Adapted))


def test_weights_stay_packed_through_moves():
    assert check(moved, STACK, X).axis == -2


def test_control_flow_and_custom_derivatives():
    check(controlled, STACK, X, transform=with_gradient)


def test_a_gradient_taken_inside_the_function_keeps_weights_packed():
    def f(w, x):
        return lax.ragged_dot(lax.scan(jax.checkpoint(layer), x, w)[0], w, SIZES)

    check(with_gradient(f), STACK, X)


def test_a_product_may_sum_over_each_tokens_experts_too():
    def f(w, x):
        chosen = w[np.stack([IDS, 3 - IDS], 1)]
        return jnp.einsum("tek,tekn->tn", jnp.stack([x, x * x], 1), chosen)

    assert check(with_gradient(f), STACK, X).axis == -2


def test_weights_that_are_handed_back_stay_packed():
    @jax.checkpoint
    def apply(x, w):
        return layer(x, w)[0], w

    @jax.jit
    def stack(x, w):
        x, w = lax.scan(apply, x, w.swapaxes(0, 1))
        return x, w.swapaxes(0, 1)

    def f(p, x):
        x, w = lax.fori_loop(0, 2, lambda i, state: stack(*state), (x, p["inner"]))
        x, w = stack(*lax.while_loop(lambda s: abs(s[0]).max() > 9, lambda s: stack(*s), (x, w)))
        x, last = lax.cond(x.sum() > 0, apply, lambda x, w: apply(-x, w), x, p["last"].T.T)
        return x @ last, {"inner": w, "last": last}

    small = quantize_for(f, {"inner": normal(32, 2, 32), "last": W}, X, format="nvfp4")
    with jax.default_matmul_precision("highest"):
        y, returned = jax.jit(intercept(f))(small, X)
        assert_close((y, widened(returned)), jax.jit(f)(widened(small), X))
    assert block_axes(returned) == {"inner": -3, "last": -2}


def test_weights_that_change_places_in_a_loop_are_not_taken_for_unchanged():
    def f(w):
        return lax.fori_loop(0, 3, lambda i, s: (s[1], s[0], s[2].T), (w[0], w[1], w[2]))

    w = jax_fp4.quantize(STACK, "nvfp4", axis=1)
    with pytest.warns(jax_fp4.FallbackWarning, match="a result of `scan`"):
        got = jax.jit(intercept(f, dtype="float32"))(w)
    values = widened(w)
    assert_close(got, (values[1], values[0], values[2].T))


def test_a_policy_that_saves_dots_saves_fp4_products():
    def products(policy):
        f = intercept(jax.checkpoint(lambda w, x: layer(x, w)[0].sum(), policy=policy))
        w = jax.eval_shape(lambda: jax_fp4.quantize(W, "nvfp4", axis=0))
        return str(jax.make_jaxpr(jax.value_and_grad(f, 1))(w, X)).count("fp4_matmul[")

    assert products(jax.checkpoint_policies.dots_with_no_batch_dims_saveable) == 1
    assert products(None) == 2


def test_while_under_vmap_inside_and_outside():
    def f(w, x):
        return lax.while_loop(
            lambda s: s[0] < x.argmax() % 3, lambda s: (s[0] + 1, s[1] @ w), (0, x)
        )[1]

    check(f, W, X[0], transform=lambda f: lambda w, x: jax.vmap(f, (None, 0))(w, X))
    check(jax.vmap(f, (None, 0)), W, X)


def test_layers_stacked_on_an_inner_axis():
    def f(p, x):
        def block(x, p):
            x = jnp.einsum("td,dhk->thk", x, p["in"])
            x = jnp.tanh(jnp.einsum("thk,hkd->td", x, p["out"]))
            return lax.ragged_dot(x, p["experts"], SIZES), None

        return lax.scan(block, x, jax.tree.map(lambda w: jnp.moveaxis(w, 1, 0), p))[0]

    sizes = np.array([1, 0.01, 30], np.float32)[:, None, None]
    params = {"in": normal(32, 3, 2, 16), "out": normal(2, 3, 16, 32) * sizes}
    small = check(f, {**params, "experts": normal(4, 3, 32, 32)}, X)
    assert block_axes(small) == {"in": -4, "out": (-4, -2), "experts": -2}
    alone = params["out"][:, 1]
    own = quantize_for(lambda w: jnp.tensordot(X.reshape(4, 2, 16), w), alone, format="nvfp4")
    np.testing.assert_array_equal(widened(small["out"][:, 1]), widened(own))


def test_adapters_follow_moves_and_get_their_gradients():
    def f(w, x):
        heads = w[0].reshape(2, 16, 4, 8)
        x = jnp.einsum("tab,abcd->tcd", x.reshape(4, 2, 16), heads).reshape(4, 32)
        x = lax.ragged_dot(jnp.einsum("tk,tkn->tn", x, w[IDS]), w, SIZES)
        return jnp.sin(controlled(w, x)[:, 16:] @ w[1, 16:, :8]).sum()

    w = adapted(quantize_for(controlled, STACK, X, format="nvfp4"))
    base = widened(w.base)
    got = jax.value_and_grad(lambda a, b: intercept(f)(lora.Adapted(w.base, a, b, 0.5), X), (0, 1))
    want = jax.value_and_grad(lambda a, b: f(base + 0.5 * a @ b, X), (0, 1))
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(got)(w.lora_a, w.lora_b), jax.jit(want)(w.lora_a, w.lora_b))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_meshes(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    explicit = kind == AxisType.Explicit
    place = jax.sharding.reshard if explicit else lax.with_sharding_constraint

    def out(*spec):
        return P(*spec) if explicit else None

    def f(p, ids):
        x = p["embed"].at[ids].get(out_sharding=out("data", None))
        up = place(p["up"], P(None, "model")).reshape(32, 2, 16)
        x = jnp.einsum("td,dhk->thk", x, up).reshape(4, 32)
        x = jnp.dot(x, p["down"], out_sharding=out("data", None))

        @jax.shard_map(in_specs=(P("data", "model"), P("model", "data")), out_specs=P("data"))
        def local(x, w):
            return lax.psum(x @ lax.all_gather(w, "data", axis=1, tiled=True), "model")

        return local(place(x, P("data", "model")), place(p["down"], P("model", "data")))

    with jax.set_mesh(mesh):
        specs = {"embed": P("model"), "up": P("data"), "down": P("model")}
        params = {name: jax.device_put(W, spec) for name, spec in specs.items()}
        ids = jax.device_put(IDS, P("data"))
        small = quantize_for(f, params, ids, format="nvfp4", include=".")
        assert small["down"].data.sharding.is_equivalent_to(
            NamedSharding(mesh, P(None, "model")), 2
        )
        with jax.default_matmul_precision("highest"):
            got = jax.jit(intercept(f, dtype=jnp.float32))(small, ids)
            assert_close(got, jax.jit(f)(jax.device_put(widened(small), specs), ids))
        assert jax.eval_shape(intercept(f), adapted(small), ids).shape == got.shape


def test_the_choice_of_weights():
    def f(p, ids):
        x = jnp.tanh(p["tied"][ids] @ p["up"]) * p["norms"][0] + p["positions"][:4]
        x = x + x @ p["both"] @ p["both"].T
        scores = jax.jit(lambda x, w: jax.nn.softmax(x @ w))(x, p["router"])
        x = jnp.einsum("tk,tkn->tn", x, p["experts"][lax.top_k(scores, 1)[1][:, 0]])
        return x @ p["tied"].T

    names = ("tied", "up", "norms", "positions", "both", "router", "unused")
    params = {**dict.fromkeys(names, W), "experts": STACK}

    def chosen(**options):
        shapes = jax.eval_shape(lambda: (params, IDS))
        return block_axes(quantize_for(f, *shapes, format="mxfp4", **options))

    assert chosen() == {"up": -2, "experts": -2}
    assert chosen(exclude=["up", "norms"]) == {"experts": -2}
    assert chosen(include=["tied", "router"]) == {"tied": -1, "router": -2}
    assert chosen(include="e") == {"experts": -2}  # It covers "tied" and "router" too.
    with pytest.raises(ValueError, match="'norms' matches none of the weights that `f` multiplies"):
        chosen(include="norms")
    with pytest.raises(ValueError, match="no weight is chosen"):
        chosen(exclude="up|experts")
    check(f, params, IDS, include="tied|up|experts")


def test_inputs_among_the_parameters_and_weights_summed_two_ways_stay_dense():
    def f(p, x):
        heads = p["latent"].reshape(32, 2, 16)  # As in MLA, whose keys are absorbed into queries.
        x = x[:, :8] @ heads[:, 0, :8].T @ heads[:, 0, 8:]
        state = lax.fori_loop(0, 2, lambda i, state: jnp.tanh(W @ state), p["state"])
        return x, state, p["project"] @ p["queries"].T

    params = {"latent": W, "state": W, "project": W, "queries": X}
    shapes = jax.eval_shape(lambda: (params, X))
    assert block_axes(quantize_for(f, *shapes, format="mxfp4")) == {"project": -1}


@pytest.mark.parametrize("rank", [jnp.argmax, jnp.argsort, lambda x: jnp.sort(x) > 0])
def test_routers_and_narrow_weights_stay_dense_and_a_vocabulary_does_not(rank):
    def f(p, x):
        x = x @ p["down"] @ p["narrow"]
        return rank(x @ p["router"]), rank(x @ p["head"])

    sizes = {"down": (32, 24), "narrow": (24, 32), "router": (32, 8), "head": (32, 5000)}
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in sizes.items()}
    assert set(block_axes(quantize_for(f, params, X, format="mxfp4"))) == {"down", "head"}
    assert "narrow" in block_axes(quantize_for(f, params, X, format="nvfp4"))
    assert "narrow" in block_axes(quantize_for(f, params, X, format="mxfp4", include="narrow"))


def test_the_default_rule_is_mse_with_global_scales_that_can_be_joined():
    def f(p, x):
        wide = jax.jit(lambda x: x.astype(jnp.float16))(x)
        return [wide @ p[name].astype(wide.dtype) for name in ("q", "k", "tiny")], -x @ p["other"]

    params = {"q": W, "k": 0.3 * W, "tiny": 1e-3 * W, "other": 0.3 * W}
    small = quantize_for(f, params, X, format="nvfp4")
    own = {name: 2 ** np.ceil(np.log2(np.abs(w).max() / 2688)) for name, w in params.items()}
    assert {name: w.global_scale for name, w in small.items()} == own | {"k": own["q"]}
    want = jax_fp4.quantize(0.3 * W, "nvfp4", axis=0, scale_rule="mse", global_scale=own["q"])
    np.testing.assert_array_equal(widened(small["k"]), widened(want))
    standard = quantize_for(f, params, X, format="nvfp4", scale_rule=None)["k"]
    np.testing.assert_allclose(widened(standard), oracle.quantized(0.3 * W.T, "nvfp4").T, 1e-7)


def test_a_square_weight_the_wrong_way_round_is_refused():
    with pytest.raises(ValueError, match=r"'w', .* wrong way round"):
        intercept(lambda p: X @ p["w"])({"w": jax_fp4.quantize(W, "nvfp4")})


def test_an_adapted_weight_times_itself():
    w = adapted(jax_fp4.quantize(W, "nvfp4", axis=0))
    dense = widened(w.base) + 0.5 * np.float32(w.lora_a) @ w.lora_b
    with jax.default_matmul_precision("highest"):
        assert_close(intercept(lambda w: w.T @ w, dtype="float32")(w), dense.T @ dense)


def test_adapters_on_dense_weights():
    def f(p, ids):  # The table is looked up, and summed along both of its axes.
        x = lax.scan(layer, p["table"][ids] @ p["table"], p["stack"])[0]
        return lax.ragged_dot(x @ p["w"], p["stack"], SIZES) @ p["table"].T

    base = {"w": jax_fp4.quantize(W, "nvfp4", axis=0), "table": W, "stack": STACK, "w_bias": X}
    tree = lora.add(base, rank=4, alpha=2, key=jax.random.key(0), include=["w", "table", "stack"])
    assert tree.pop("w_bias") is X
    tree = {
        n: lora.Adapted(w.base, w.lora_a, normal(*w.lora_b.shape), 0.5) for n, w in tree.items()
    }
    dense = {n: widened(base[n]) + 0.5 * np.float32(w.lora_a) @ w.lora_b for n, w in tree.items()}
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(intercept(f))(tree, IDS), f(dense, IDS))
        table = tree["table"]
        across = jax_fp4.einsum("tn,kn->tk", X, table)
        assert_close([X @ table, across], [X @ dense["table"], X @ dense["table"].T])
    assert_close(lora.merge(tree), dense)


def test_options_for_each_weight_and_a_static_scale_for_each_layer():
    def f(p, x):
        layers = lax.scan(lambda _, w: (None, x @ w), None, p["w1"].swapaxes(0, 1))[1]
        batched = jnp.einsum("ek,ekn->en", x, p["w12"])
        return layers, batched, lax.ragged_dot(x, p["w12"], SIZES), x @ p["plain"], x @ p["dense"]

    params = {"w1": STACK.swapaxes(0, 1), "w12": STACK, "plain": W, "dense": W}
    small = quantize_for(f, params, X, format={"w": "nvfp4", "dense": None, ".": "mxfp4"})
    assert (small["w1"].format, small["plain"].format, small["dense"] is W) == ("nvfp4", "mxfp4", 1)
    scales = np.float32([1e-5, 1e-4, 3e-4, 1e-3])
    with jax.default_matmul_precision("highest"):
        got = jax.jit(intercept(f, quantize_a={"w1": scales, "w12": scales[::-1]}))(small, X)
    rounded = np.float32([oracle.quantized(X, "nvfp4", global_scale=s) for s in scales])
    w, rows, experts = widened(small), np.arange(4), np.repeat(np.arange(4), SIZES)
    want = (
        rounded @ w["w1"].swapaxes(0, 1),
        np.einsum("ek,ekn->en", rounded[3 - rows, rows], w["w12"]),
        np.einsum("tk,tkn->tn", rounded[3 - experts, rows], w["w12"][experts]),
        X @ w["plain"],
        X @ W,
    )
    assert_close(got, want)
    with pytest.raises(ValueError, match="`quantize_a` 'typo' matches none"):
        intercept(f, quantize_a={"typo": "fp8"})(small, X)
    with pytest.raises(ValueError, match="`format` 'typo' matches none"):
        quantize_for(f, params, X, format={"typo": "nvfp4"})


@pytest.mark.parametrize(
    "options, is_rounded",
    [
        ({"quantize_a": "mxfp4"}, False),
        ({"quantize_a": "fp8", "quantize_b": "fp8"}, False),
        ({"quantize_a": "mxfp4", "include": "."}, True),
        ({"quantize_a": {"head": "mxfp4"}}, True),
        ({"quantize_a": "mxfp4", "quantize_b": "nvfp4"}, True),
    ],
)
def test_a_layer_that_stayed_dense_keeps_its_input_unless_asked(options, is_rounded):
    params = {"head": W, "w": jax_fp4.quantize(W, "nvfp4", axis=0)}
    got, _ = intercept(lambda p, x: (x @ p["head"], x @ p["w"]), **options)(params, X)
    x, w = np.float64(X), np.float64(W)
    if "quantize_b" in options and is_rounded:
        w = oracle.quantized(np.float32(W).T, "nvfp4").T
    x = oracle.quantized(np.float32(X), "mxfp4") if is_rounded else x
    assert_close(got, np.float32(x @ w))


def test_fp8_weights_are_asked_for_only_where_the_weight_is_fp4():
    def f(p, x):
        return x @ p["dense"], x @ p["w"]

    params = {"dense": W, "w": jax_fp4.quantize(W, "nvfp4", axis=0)}
    text = str(jax.make_jaxpr(intercept(f, quantize_a="fp8", quantize_b="fp8"))(params, X))
    assert text.count("round_b_to_fp8=True") == 1
    with pytest.raises(ValueError, match="needs `quantize_a='fp8'`"):
        intercept(f, quantize_b="fp8")(params, X)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_the_scaled_products_of_jax_run_on_our_kernels(format):
    a, b = (oracle.random_fp4(n, (2, n, 64), format)[0] for n in (3, 8))
    (a, a_scales, _), (b, b_scales, _) = a.to_parts(), b.to_parts()
    if format == "nvfp4":
        b_scales = b_scales * np.array([1, -1, -1, 1], b_scales.dtype)[None, None]

    def values(x, scales):
        return np.float32(x) * np.float32(scales).repeat(64 // scales.shape[-1], -1)

    @jax.jit
    def f(a, a_scales, b, b_scales, x):
        dot = functools.partial(lax.scaled_dot, preferred_element_type=jnp.float32)
        return (
            jax.nn.scaled_matmul(a, b, a_scales, b_scales),
            dot(a, b.mT, lhs_scale=a_scales[..., :1], rhs_scale=b_scales.mT),
            dot(x, b[0].T, rhs_scale=b_scales[0].T),
        )

    arguments, w = (
        (a, a_scales, b, b_scales, normal(3, 64).astype(jnp.bfloat16)),
        values(b, b_scales).mT,
    )
    want = (
        values(a, a_scales) @ w,
        values(a, a_scales[..., :1]) @ w,
        np.float32(arguments[4]) @ w[0],
    )
    assert_close(intercept(f)(*arguments), want)
    assert str(jax.make_jaxpr(intercept(f))(*arguments)).count("fp4_matmul[") == 3


def test_look_ups_with_a_symbolic_batch_size():
    def f(p, ids):
        return p["table"][ids] @ p["table"][ids].T

    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), "int32")
    y = jax.eval_shape(intercept(f), {"table": jax_fp4.quantize(W, "nvfp4")}, ids)
    assert y.shape == 2 * ids.shape


def test_a_clash_of_types_points_to_dtype():
    def f(p, x):
        return lax.scan(layer, x, p["w"])[0] * p["gain"] + p["bias"]

    w = jax.eval_shape(lambda: jax_fp4.quantize(STACK, "nvfp4", axis=1))
    with pytest.raises(TypeError, match=r"weights as float32\. .* `dtype`"):
        intercept(f)({"w": w, "gain": X, "bias": X}, X.astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda w: jnp.tanh(w), "`tanh`"),
        (lambda w: X @ w @ w.T, r"`dot_general`, because it sums over axes \[0\]"),
        (lambda w: X[:, :8] @ w[:8], "`slice`, because it cuts a block"),
        (
            lambda w: lax.scan(lambda c, row: (c + row, None), X[0], w)[0],
            "`scan`, because .* block",
        ),
        (lambda w: w.T, "a result of `f`"),
    ],
)
def test_another_use_is_right_and_names_each_weight_once(f, message, request):
    w, shared = jax_fp4.quantize(W, "nvfp4", axis=0), jax.jit(f)
    names = [f"{request.node.callspec.indices['f']}{letter}" for letter in "ab"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = intercept(lambda p: [shared(p[n]) for n in 2 * names], dtype="float32")(
            dict.fromkeys(names, w)
        )
    assert_close(got[0], f(jnp.asarray(widened(w))), 1e-2)
    assert [warning.category for warning in caught] == [jax_fp4.FallbackWarning] * 2
    for warning, name in zip(caught, names, strict=True):
        assert re.search(f"'{name}' .* for {message}", str(warning.message))


def test_arguments_and_results_that_are_not_arrays_and_donation():
    def f(p, x, *, mode):
        jnp.tanh(p["w"])  # Dead code is no use.
        return {
            "y": x @ p["w"].astype(jnp.float32).astype(x.dtype) if mode == "product" else x,
            "params": p,
            "mode": mode,
        }

    w, x = jax_fp4.quantize(W, "mxfp4", axis=0), jnp.asarray(X, jnp.bfloat16)
    out = intercept(f)({"w": w}, x, mode="product")
    assert (out["y"].dtype, out["mode"], out["params"]["w"]) == (jnp.bfloat16, "product", w)
    step = jax.jit(intercept(lambda w, x: (w, x @ w)), donate_argnums=0)
    assert isinstance(step(w, x)[0], FP4Array) and w.data.is_deleted()


def test_quantisers_apply_to_the_chosen_dense_weights():
    def f(p, x, product=jnp.dot, grouped=lax.ragged_dot):
        x = lax.scan(lambda x, w: (product(x, w), None), x, p["stack"])[0]
        return jnp.sin(grouped(x, p["stack"], SIZES) @ p["head"]).sum()

    options = {"quantize_a": "nvfp4", "quantize_b": "mxfp4"}
    ours = (functools.partial(g, **options) for g in (jax_fp4.matmul, jax_fp4.grouped_matmul))
    params = {"stack": STACK, "head": W}
    got = jax.jit(jax.grad(intercept(f, exclude="head", **options)))(params, X)
    assert_close(got, jax.jit(jax.grad(f), static_argnums=(2, 3))(params, X, *ours))


def test_each_product_and_step_has_its_own_random_bits():
    product = jax.jit(lambda w: X @ w)

    def f(w):
        return jnp.stack([product(w), product(w), *lax.map(lambda _: product(w), jnp.arange(2))])

    run = jax.jit(lambda key: intercept(f, quantize_b=Quantizer("nvfp4", key=key))(W))
    results = np.concatenate([run(jax.random.key(seed)) for seed in (0, 1)])
    assert len({y.tobytes() for y in results}) == 8
    assert_close(results.mean(0), X @ W, 0.2)


def test_an_observer_sees_what_meets_each_matrix():
    def f(p, x):
        x = lax.scan(lambda x, w: (2 * x, x @ w.T), x, jnp.moveaxis(p["layers"], 1, 0))[1][0]
        return lax.ragged_dot(x, p["experts"][::1], SIZES), X[:, 16:] @ p["experts"][2, 16:]

    params, seen = {"layers": normal(32, 2, 32), "experts": STACK}, []
    groups = choose_weights("test", f, params, (X,), "mxfp4", None, None)
    chosen = {name: b for group in groups for name, b in group.blockings.items()}
    assert [(b.axes, b.stacked) for b in chosen.values()] == [((2,), (1,)), ((1,), (0,))]

    def observe(k, *arrays):
        jax.debug.callback(lambda *arrays: seen.append((k, *arrays)), *arrays, ordered=True)

    Observer(f, params, chosen, observe)({"layers": np.arange(8, 10), "experts": np.arange(4)}, [X])
    jax.effects_barrier()
    assert [(s[0], s[2].tolist(), int(s[3][0])) for s in seen] == [
        (32, [8], 0),
        (32, [9], 0),
        (32, [0, 1, 2, 3], 0),
        (32, [2], 16),
    ]
    np.testing.assert_array_equal(seen[1][1], 2 * X[None])
    np.testing.assert_array_equal(seen[2][4], SIZES)
    blocking = chosen["layers"]
    restored = blocking.restore(
        jax_fp4.quantize(blocking.matrices(params["layers"]), "mxfp4", axis=1)
    )
    assert_close(widened(restored), widened(jax_fp4.quantize(params["layers"], "mxfp4")), 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: intercept({"w": W}), TypeError, "`f` must be a function"),
        (lambda: intercept(jnp.dot, dtype=jnp.int8), TypeError, "`dtype` must be"),
        (lambda: intercept(jnp.dot, include="w"), ValueError, "where the quantisers apply"),
        (lambda: quantize_for(jnp.dot, W, W, format="int4"), ValueError, "`format` must be"),
        (lambda: quantize_for(jnp.add, W, W, format="nvfp4"), ValueError, "found no weights"),
        (
            lambda: quantize_for(jnp.dot, jax_fp4.quantize(W.T, "mxfp4"), W, format="nvfp4"),
            ValueError,
            "already quantised",
        ),
        (
            lambda: quantize_for(jnp.dot, {"a/b": W, "a": {"b": W}}, W, format="nvfp4"),
            ValueError,
            "two leaves of `params` have the path 'a/b'",
        ),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_loop_outside_jit_is_compiled_once(caplog):
    def layer(x, w):
        return jnp.tanh(x @ w), None

    def loss(stack, x):
        return lax.scan(layer, x, stack)[0].sum()

    stacks = [jax_fp4.quantize(each, "nvfp4", axis=1) for each in (STACK, -STACK[::-1])]
    intercept(loss)(stacks[0], X)
    with jax.log_compiles():
        got = intercept(loss)(stacks[1], X)
    assert not [message for message in caplog.messages if message.startswith("Compiling")]
    assert_close(got, loss(widened(stacks[1]), X))


def test_float32_gains_leave_a_bfloat16_model_in_bfloat16():
    def f(p, ids):
        x = p["table"][ids]
        return (x * p["gain"] * p["other_gain"]).astype(x.dtype) @ p["w"]

    params = {"table": X.astype(jnp.bfloat16), "gain": X[0], "other_gain": X[1]}
    params = jax.tree.map(jnp.asarray, params) | {"w": jax_fp4.quantize(W, "nvfp4", axis=0)}
    assert intercept(f)(params, IDS).dtype == jnp.bfloat16


def test_weights_in_different_branches_are_not_calibrated_together():
    def f(p, x, i):
        return lax.switch(i, [lambda: x @ p["a"] + x @ p["b"], lambda: x @ p["c"]])

    groups = choose_weights(
        "test", f, dict.fromkeys("abc", W), (X, np.array(1)), "nvfp4", None, None
    )
    assert [list(group.blockings) for group in groups] == [["a", "b"], ["c"]]
