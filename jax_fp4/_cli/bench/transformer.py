"""A decoder layer as people write it in plain JAX, with no thought of FP4.

Weights are `[inputs, outputs]`. The layer also takes the weights of `join_by_hand`, and then calls
jax_fp4 as an expert user would.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_fp4 import concatenate, mlp, moe
from jax_fp4._cli.bench.models import Transformer

Weights = dict[str, Any]
Cache = tuple[jax.Array, jax.Array]  # Keys and values, each [batch, context, heads, head size].

_ROTARY_BASE = 500_000.0


class Output(NamedTuple):
    """`experts [batch, tokens, chosen]` is None for a dense layer."""

    x: jax.Array
    cache: Cache | None
    experts: jax.Array | None


def weight_shapes(model: Transformer) -> dict[str, tuple[int, ...]]:
    width, queries, keys = model.hidden, model.heads * model.head, model.kv_heads * model.head
    stack = (model.experts,) if model.experts > 1 else ()
    shapes = {
        "attention_norm": (width,),
        "query": (width, queries),
        "key": (width, keys),
        "value": (width, keys),
        "out": (queries, width),
        "mlp_norm": (width,),
        "gate": (*stack, width, model.ffn),
        "up": (*stack, width, model.ffn),
        "down": (*stack, model.ffn, width),
    }
    if stack:  # Qwen3's mixtures also normalise each head.
        shapes |= {"router": (width, *stack), "query_norm": (model.head,)}
        shapes |= {"key_norm": (model.head,)}
    return shapes


@functools.partial(jax.jit, static_argnames=("model", "dtype"))
def random_weights(model: Transformer, dtype: Any, seed: int = 0) -> Weights:
    """Matrices that preserve the variance of their inputs, and norm gains near 1."""
    shapes, weights = weight_shapes(model), {}
    keys = jax.random.split(jax.random.key(seed, impl="rbg"), len(shapes))
    for key, (name, shape) in zip(keys, shapes.items(), strict=True):
        noise = jax.random.normal(key, shape)
        weights[name] = (noise * shape[-2] ** -0.5 if shape[1:] else 1 + noise / 8).astype(dtype)
    return weights


def join_by_hand(weights: Weights) -> Weights:
    """FP4 weights with one array for q, k and v, and one for gate and up."""
    rest = dict(weights)
    joined = {"qkv": ("query", "key", "value"), "gate_up": ("gate", "up")}
    for name, parts in joined.items():
        rest[name] = concatenate([rest.pop(part) for part in parts], axis=-1)
    return rest


def layer(
    model: Transformer,
    w: Weights,
    x: jax.Array,
    positions: jax.Array,
    cache: Cache | None = None,
    experts: jax.Array | None = None,
    attention: Any = None,
) -> Output:
    """One layer on `x [batch, tokens, hidden]`.

    Args:
        cache: given for decoding, in which one token attends to all of it. Otherwise the tokens
            attend to those before them.
        experts: these replace the router's choice, so that two runs can be compared.
        attention: the `implementation` of `jax.nn.dot_product_attention`.
    """
    h = _rms_norm(x, w["attention_norm"])
    if "qkv" in w:
        ends = [model.head * heads for heads in (model.heads, model.heads + model.kv_heads)]
        projections = jnp.split(h @ w["qkv"], ends, axis=-1)
    else:
        projections = [h @ w["query"], h @ w["key"], h @ w["value"]]
    q, k, v = (p.reshape(*x.shape[:2], -1, model.head) for p in projections)
    if "query_norm" in w:
        q, k = _rms_norm(q, w["query_norm"]), _rms_norm(k, w["key_norm"])
    q, k = _rotate(q, positions), _rotate(k, positions)
    if cache is not None:
        k = lax.dynamic_update_slice_in_dim(cache[0], k, positions[0], axis=1)
        v = lax.dynamic_update_slice_in_dim(cache[1], v, positions[0], axis=1)
        cache = k, v
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=cache is None, implementation=attention)
    x = x + mixed.reshape(*x.shape[:2], -1) @ w["out"]

    h = _rms_norm(x, w["mlp_norm"])
    if "router" in w:
        update, experts = _mixture(model, w, h, experts)
    elif "gate_up" in w:
        update = mlp(h, w["gate_up"], w["down"])
    else:
        update = (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]
    return Output(x + update, cache, experts)


def _rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return (x * lax.rsqrt(mean_square + 1e-6)).astype(x.dtype) * gain


def _rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.outer(positions, _ROTARY_BASE ** (-jnp.arange(half) / half))[:, None]
    angles = jnp.tile(angles, 2)
    quarter_turn = jnp.concatenate([-x[..., half:], x[..., :half]], axis=-1)
    return (x * jnp.cos(angles) + quarter_turn * jnp.sin(angles)).astype(x.dtype)


def _mixture(
    model: Transformer, w: Weights, h: jax.Array, experts: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    logits = h @ w["router"]
    if experts is None:
        logits, experts = lax.top_k(logits, model.chosen)
    else:
        logits = jnp.take_along_axis(logits, experts, axis=-1)
    tokens, ids = h.reshape(-1, model.hidden), experts.reshape(-1, model.chosen)
    shares = jax.nn.softmax(logits.astype(jnp.float32)).astype(h.dtype).reshape(ids.shape)
    if "gate_up" in w:
        return moe(tokens, w["gate_up"], w["down"], ids, shares).reshape(h.shape), experts
    order = jnp.argsort(ids.ravel())
    grouped = functools.partial(
        lax.ragged_dot, group_sizes=jnp.bincount(ids.ravel(), length=model.experts)
    )
    rows = tokens[order // model.chosen]
    rows = grouped(jax.nn.silu(grouped(rows, w["gate"])) * grouped(rows, w["up"]), w["down"])
    by_token = rows[jnp.argsort(order)].reshape(*ids.shape, model.hidden)
    return (by_token * shares[..., None]).sum(axis=1).reshape(h.shape), experts
