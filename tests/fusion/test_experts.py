"""Expert layers become one routed call only where their routing is the usual one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
from fusion.fusing import check, normal, packed, parameters, steps

E, K, F = 4, 32, 64
WEIGHTS = parameters(gate=(E, K, F), up=(E, K, F), down=(E, F, K))


def unsort(order):
    return jnp.zeros_like(order).at[order].set(jnp.arange(order.size))


def by_token(y, order, shares):
    return y[jnp.argsort(order)].reshape(*shares.shape, -1)


def weighted(y, order, shares):
    return y * shares.ravel()[order][:, None]


def broadcast(x, shape, axes):
    return jax.lax.broadcast_in_dim(x, shape, axes)


def shifted_inverse(order):
    """`apply` gives a scatter whose updates are unused zeros."""
    ones = jnp.zeros_like(order).at[order].apply(lambda i: i + 1)
    return jax.lax.rem(jnp.argsort(order) + ones, 9)


USUAL = {
    "ids": lambda ids, given: ids,
    "order": lambda ids: jnp.argsort(ids.ravel()),
    "rows": lambda x, order, c: x[order // c],
    "sizes": lambda ids: jnp.bincount(ids.ravel(), length=E),
    "combine": lambda y, order, s: jnp.einsum("tcd,tc->td", by_token(y, order, s), s),
}
SAME = [
    {},
    {"ids": lambda ids, given: given},  # Some are negative, and some too large.
    {"rows": lambda x, order, c: jnp.take(jnp.repeat(x, c, axis=0), order, axis=0)},
    {"rows": lambda x, order, c: x[jnp.repeat(jnp.arange(len(x)), c)[order]]},
    {"sizes": lambda ids: jax.nn.one_hot(ids, E).sum((0, 1)).astype(jnp.int32)},
    {"sizes": lambda ids: jnp.zeros(E, jnp.int32).at[ids].add(1)},
    {"sizes": lambda ids: jnp.bincount(jnp.sort(ids.ravel()), length=E)},
    {"order": lambda ids: jnp.argsort(ids.ravel(), stable=False)},
    {"combine": lambda y, order, s: (y[unsort(order)].reshape(*s.shape, -1) * s[..., None]).sum(1)},
    {"combine": lambda y, order, s: jnp.einsum("tc,tcd->td", s, by_token(y, order, s))},
    {"combine": lambda y, order, s: by_token(weighted(y, order, s), order, s).sum(1)},
    {
        "combine": lambda y, order, s: jnp.einsum(
            "tcd,tc->td", jnp.zeros_like(y).at[order].set(y).reshape(*s.shape, -1), s
        )
    },
    {
        "combine": lambda y, order, s: jax.ops.segment_sum(
            weighted(y, order, s), order // s.shape[1], len(s)
        )
    },
]
DIFFERENT = [
    {"order": lambda ids: jnp.argsort(-ids.ravel())},
    {"order": lambda ids: jnp.argsort(ids.T.ravel())},
    {"rows": lambda x, order, c: x[order % len(x)]},
    {"rows": lambda x, order, c: jnp.tile(x, (c, 1))[order]},
    {"rows": lambda x, order, c: x[jnp.argsort(order) // c]},
    {"sizes": lambda ids: jnp.minimum(jnp.bincount(ids.ravel(), length=E), 2)},
    {"sizes": lambda ids: jnp.bincount(ids.ravel() // 2, length=E)},
    {"sizes": lambda ids: jnp.zeros(E, jnp.int32).at[ids].add(2)},
    {"ids": lambda ids, given: given, "sizes": lambda ids: jnp.zeros(E, jnp.int32).at[ids].add(1)},
    {"combine": lambda y, order, s: jnp.einsum("tcd,tc->td", y[order].reshape(*s.shape, -1), s)},
    {"combine": lambda y, order, s: jnp.einsum("tcd,ct->td", by_token(y, order, s), s)},
    {"combine": lambda y, order, s: jnp.einsum("tcd,tc->cd", by_token(y, order, s), s)},
    {"combine": lambda y, order, s: (by_token(y, order, s) * s[..., None]).sum(0)},
    {"combine": lambda y, order, s: (by_token(y, order, s) * s[0][:, None]).sum(1)},
    {"combine": lambda y, order, s: by_token(y * s.reshape(-1, 1), order, s).sum(1)},
    {"combine": lambda y, order, s: USUAL["combine"](jnp.clip(y, -0.1, 0.1), order, s)},
    {"combine": lambda y, order, s: jnp.ones((3, K)).at[order // 3].add(weighted(y, order, s))},
    {"combine": lambda y, order, s: (USUAL["combine"](y, order, s), y)},
    {"sizes": lambda ids: jnp.zeros((2, 2), jnp.int32).at[ids].add(1).ravel()},
    {
        "rows": lambda x, order, c: x[
            broadcast(jnp.arange(9).reshape(3, 3), (3, 3, 1), (1, 0)).ravel()[order] // c
        ]
    },
    {
        "combine": lambda y, order, s: (
            by_token(y, order, s) * broadcast(s, (3, 3, K), (1, 0))
        ).sum(1)
    },
    {"combine": lambda y, o, s: (y[shifted_inverse(o)].reshape(3, 3, K) * s[..., None]).sum(1)},
]


def run(changes, tokens=3, choices=3, wrap=lambda f: f, **options):
    """With as many tokens as choices, a mix-up of the two has the right shapes."""
    parts = USUAL | changes

    def layer(w, x, logits, given):
        scores, ids = jax.lax.top_k(logits, choices)
        ids = parts["ids"](ids, given)
        order, sizes = parts["order"](ids), parts["sizes"](ids)
        rows = parts["rows"](x, order, choices)
        gate, up = (jax.lax.ragged_dot(rows, w[name], sizes) for name in ("gate", "up"))
        y = jax.lax.ragged_dot(jax.nn.silu(gate) * up, w["down"], sizes)
        return parts["combine"](y, order, jax.nn.sigmoid(scores))

    given = np.resize(np.int32([2, -1, 7, 1, 0, 3, 3, -9]), (tokens, choices))
    check(wrap(layer), WEIGHTS, normal(tokens, K), normal(tokens, E), given, **options)


@pytest.mark.parametrize("changes", SAME)
def test_every_spelling_of_the_usual_routing_is_fused(changes, launched):
    run(changes)
    assert list(map(steps, launched)) == ["routed 2 halves > 1"]


@pytest.mark.parametrize("share", [np.inf, np.nan])
def test_an_id_that_is_too_large_still_spreads_a_weight_that_is_not_finite(share, launched):
    def layer(w, x, ids, shares):
        order, sizes = USUAL["order"](ids), USUAL["sizes"](ids)
        hidden = jax.nn.relu(jax.lax.ragged_dot(x[order // 2], w["up"], sizes))
        return USUAL["combine"](jax.lax.ragged_dot(hidden, w["down"], sizes), order, shares)

    ids, shares = np.int32([[0, E], [1, E]]), np.float32([[1, share], [1, 2]])
    operands = normal(2, K), ids, shares
    got = jax.jit(jax_fp4.intercept(layer))(packed(layer, WEIGHTS, *operands), *operands)
    assert [p.routing.choices for p in launched] == [2]
    assert np.isnan(got[0]).all() and np.isfinite(got[1]).all()


@pytest.mark.parametrize("tokens,choices", [(1, 2), (5, 1)])
def test_one_token_or_one_choice(tokens, choices, launched):
    run({}, tokens, choices)
    assert [(p.tokens, p.routing.choices) for p in launched] == [(tokens, choices)]


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_inside_shard_map_each_shard_routes_its_own_tokens(launched):
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), *[jax.P("a")] * 3), "out_specs": jax.P("a")}
    run({}, tokens=6, wrap=lambda f: jax.shard_map(f, mesh=mesh, **specs))
    assert [(p.tokens, p.routing.choices) for p in launched] == [(3, 3)]


@pytest.mark.parametrize("changes", DIFFERENT)
def test_any_other_routing_stays_in_xla(changes, launched):
    run(changes)
    assert [problem.routing for problem in launched] == [None]


def test_tokens_that_are_transposed_as_they_are_repeated(launched):
    def rows(x, order, c):
        return broadcast(x.reshape(2, 2, K), (2, 2, c, K), (1, 0, 3)).reshape(-1, K)[order]

    run({"rows": rows}, tokens=4)


def test_a_gather_with_its_own_derivative_is_routed_and_keeps_that(launched):
    @jax.custom_vjp
    def permuted(x, order):
        return x[order]

    permuted.defvjp(lambda x, i: (x[i], i), lambda i, g: (2 * g[jnp.argsort(i)], None))

    def combine(y, order, s):
        return (permuted(y, jnp.argsort(order)).reshape(3, 3, K) * s[..., None]).sum(1)

    def with_gradient(f):
        return lambda w, x, *rest: (f(w, x, *rest), jax.grad(lambda x: f(w, x, *rest).sum())(x))

    changes = {"rows": lambda x, order, c: permuted(x.repeat(c, 0), order), "combine": combine}
    run(changes, transform=with_gradient)
    assert "routed 2 halves > 1" in map(steps, launched)


def test_explain_fusion_says_why_the_routing_is_not_fused(launched):
    def explained(f):
        def report(*args):
            for call in jax_fp4.explain_fusion(f, *args, target="sm_90"):
                reasons.extend(call.obstacles)
            return f(*args)

        return report

    reasons = []
    run({"sizes": lambda ids: jnp.bincount(ids.ravel() // 2, length=E)}, transform=explained)
    assert reasons[-1] == "the group sizes are not known to count the sorted ids"


def test_sums_over_the_experts_are_no_group_sizes(launched):
    run({"sizes": lambda ids: jax.nn.one_hot(ids, E).sum((1, 2)).astype(jnp.int32)}, tokens=E)
    assert [problem.routing for problem in launched] == [None]


@pytest.mark.parametrize("dtype", ["float64", "float8_e4m3fn"])
def test_weights_of_a_type_that_no_kernel_reads(dtype, launched):
    def combine(y, order, shares):
        return jax.lax.dot_general(
            by_token(y, order, shares),
            shares.astype(dtype),
            (((1,), (1,)), ((0,), (0,))),
            preferred_element_type=jnp.float64 if dtype == "float64" else jnp.float32,
        )

    with jax.enable_x64():
        run({"combine": combine, "sizes": lambda ids: USUAL["sizes"](ids).astype(jnp.int32)})
    assert [problem.routing for problem in launched] == [None]


@pytest.mark.parametrize(
    "add", [lambda y, b: y + jax.lax.stop_gradient(b), lambda y, b: jax.lax.stop_gradient(y) + b]
)
def test_stop_gradient_beside_a_bias(add, launched):
    def loss(w, x, logits):
        ids = jax.lax.top_k(logits, 2)[1].ravel()
        order, sizes = jnp.argsort(ids), jnp.bincount(ids, length=E)
        y = add(jax.lax.ragged_dot(x[order // 2], w["up"], sizes), w["bias"][ids[order]])
        return jnp.square(y).sum()

    def gradient(f):
        return lambda w, *rest: jax.grad(lambda b: f(w | {"bias": b}, *rest) + b.sum())(w["bias"])

    weights = parameters(up=(E, K, F), bias=(E, F))
    check(loss, weights, normal(5, K), normal(5, E), transform=gradient)


def repeated(x, sizes):
    return jnp.repeat(x, sizes, axis=0, total_repeat_length=10)


@pytest.mark.parametrize(
    "look_up,logits,is_fused",
    [
        (lambda b, ids, order, sizes: b[ids[order]], E, True),
        (lambda b, ids, order, sizes: b[jnp.sort(ids)], E, True),
        (lambda b, ids, order, sizes: repeated(b, sizes), E, True),
        (lambda b, ids, order, sizes: b[repeated(jnp.arange(E), sizes)], E, True),
        (lambda b, ids, order, sizes: b[ids], E, False),
        (lambda b, ids, order, sizes: b[ids[jnp.argsort(order)]], E, False),
        (lambda b, ids, order, sizes: b[ids[order]], 2 * E, False),
        (lambda b, ids, order, sizes: repeated(b, sizes), 2 * E, False),
        (lambda b, ids, order, sizes: repeated(b, sizes[::-1]), E, False),
        (lambda b, ids, order, sizes: b[repeated(E - 1 - jnp.arange(E), sizes)], E, False),
    ],
)
def test_biases_that_are_looked_up_by_expert(look_up, logits, is_fused, launched):
    def layer(w, x, logits):
        scores, ids = jax.lax.top_k(logits, 2)
        order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=E)
        first, second = (
            look_up(w[name], ids.ravel(), order, sizes) for name in ("first", "second")
        )
        h = jax.lax.ragged_dot(x[order // 2], w["up"], sizes) + first
        h = jax.nn.sigmoid(h[:, ::2]) * h[:, 1::2]
        y = second + jax.lax.ragged_dot(h, w["down"], sizes)
        return USUAL["combine"](y, order, scores)

    def with_gradient(f):
        def total(bias, w, *rest):
            return jnp.square(f(w | {"first": bias}, *rest)).sum()

        return lambda w, *rest: (f(w, *rest), jax.grad(total)(w["first"], w, *rest))

    weights = parameters(up=(E, K, F), down=(E, F // 2, K), first=(E, F), second=(E, K))
    transform = with_gradient if is_fused else lambda f: f
    check(layer, weights, normal(5, K), normal(5, logits), transform=transform)
    assert ("routed 1 bias interleaved > 1 bias" in map(steps, launched)) == is_fused
