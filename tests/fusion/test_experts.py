"""Expert layers become one routed call only where their routing is the usual one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fusion.fusing import check, normal, parameters, steps

E, K, F = 4, 32, 64
WEIGHTS = parameters(gate=(E, K, F), up=(E, K, F), down=(E, F, K))


def unsort(order):
    return jnp.zeros_like(order).at[order].set(jnp.arange(order.size))


def by_token(y, order, shares):
    return y[jnp.argsort(order)].reshape(*shares.shape, -1)


def weighted(y, order, shares):
    return y * shares.ravel()[order][:, None]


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
]


def run(changes, tokens=3, choices=3):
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
    check(layer, WEIGHTS, normal(tokens, K), normal(tokens, E), given)


@pytest.mark.parametrize("changes", SAME)
def test_every_spelling_of_the_usual_routing_is_fused(changes, launched):
    run(changes)
    assert list(map(steps, launched)) == ["routed 2 halves > 1"]


@pytest.mark.parametrize("tokens,choices", [(1, 2), (5, 1)])
def test_one_token_or_one_choice(tokens, choices, launched):
    run({}, tokens, choices)
    assert [(p.tokens, p.routing.choices) for p in launched] == [(tokens, choices)]


@pytest.mark.parametrize("changes", DIFFERENT)
def test_any_other_routing_stays_in_xla(changes, launched):
    run(changes)
    assert [problem.routing for problem in launched] == [None]
