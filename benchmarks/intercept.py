"""Measures what `intercept` costs, on a model with the shapes of Llama-3-8B's layers.

    python benchmarks/intercept.py            # On a GPU. With --small, anywhere.

Decoding: the model written with `jnp.einsum` and intercepted, beside the same model written with
`@`, on the same FP4 weights. The target is 3% slower at most. The two take turns, and their
results are compared. Tracing: the intercepted model beside the dense one, at several depths. The
target is twice as long at most.
"""

import argparse
import functools
import gc
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import jax_fp4

CONTEXT = 256


def shapes(small: bool) -> dict[str, tuple[int, ...]]:
    d, f, heads, kv_heads = (128, 256, 4, 2) if small else (4096, 14336, 32, 8)
    attention = {"q": (d, heads, d // heads), "o": (heads, d // heads, d)}
    attention |= dict.fromkeys("kv", (d, kv_heads, d // heads))
    return attention | {"gate": (d, f), "up": (d, f), "down": (f, d)}


def with_einsum(spec: str, x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.einsum(spec, x, w.astype(x.dtype))


def with_operator(spec: str, x: jax.Array, w: jax_fp4.FP4Array) -> jax.Array:
    return x.reshape(len(x), -1) @ w


def norm(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)).astype(x.dtype)


def rotate(x: jax.Array, position: jax.Array) -> jax.Array:
    angles = position * 5e5 ** (-jnp.arange(0, x.shape[-1], 2) / x.shape[-1])
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def decode(product: Callable[..., jax.Array], layers: list[Any], state: Any) -> Any:
    """One token for each sequence, with a KV cache."""
    (x, caches, position), updated = state, []
    seen = (jnp.arange(CONTEXT) <= position)[None, None, None]
    for w, (keys, values) in zip(layers, caches, strict=True):
        h, heads = norm(x), (len(x), 1, -1, keys.shape[-1])
        q, k, v = (product("bd,dhk->bhk", h, w[name]).reshape(heads) for name in "qkv")
        keys = jax.lax.dynamic_update_slice_in_dim(keys, rotate(k, position), position, 1)
        values = jax.lax.dynamic_update_slice_in_dim(values, v, position, 1)
        mixed = jax.nn.dot_product_attention(rotate(q, position), keys, values, mask=seen)
        x += product("bhk,hkd->bd", mixed[:, 0], w["o"])
        h = norm(x)
        gate, up = (product("bd,df->bf", h, w[name]) for name in ("gate", "up"))
        x += product("bf,fd->bd", jax.nn.silu(gate) * up, w["down"])
        updated.append((keys, values))
    return norm(x), updated, (position + 1) % CONTEXT


def start(sizes: dict[str, tuple[int, ...]], depth: int, batch: int) -> Any:
    d, *cached = sizes["k"]
    caches = [
        [jnp.zeros((batch, CONTEXT, *cached), jnp.bfloat16) for _ in "kv"] for _ in range(depth)
    ]
    x = jax.random.normal(jax.random.key(0), (batch, d), jnp.bfloat16)
    return x, list(map(tuple, caches)), jnp.int32(0)


def dense_layer(sizes: dict[str, tuple[int, ...]]) -> dict[str, jax.Array]:
    rng = np.random.default_rng(0)
    noise = jnp.asarray(0.02 * rng.standard_normal(65521), jnp.bfloat16)
    return {name: jnp.resize(noise, shape) for name, shape in sizes.items()}


def time_decoding(sizes: dict[str, tuple[int, ...]], depth: int, batches: list[int]) -> None:
    model = functools.partial(decode, with_einsum)
    (layer,) = jax_fp4.quantize_for(model, [dense_layer(sizes)], start(sizes, 1, 1), format="nvfp4")
    matrices = {
        name: w.reshape(math.prod(w.shape[: 1 + (name == "o")]), -1) for name, w in layer.items()
    }
    contenders = [
        (functools.partial(decode, with_operator), matrices),
        (jax_fp4.intercept(model), layer),
    ]
    # Each layer has bytes of its own, so that no weight stays in the cache.
    weights = [[jax.tree.map(jnp.copy, w) for _ in range(depth)] for _, w in contenders]
    lowered = [
        jax.jit(f, donate_argnums=1).lower(w, start(sizes, depth, batch))
        for batch in batches
        for (f, _), w in zip(contenders, weights, strict=True)
    ]
    with ThreadPoolExecutor() as pool:
        compiled = list(pool.map(lambda program: program.compile(), lowered))

    table = []
    for i, batch in enumerate(batches):
        pair = list(zip(compiled[2 * i : 2 * i + 2], weights, strict=True))
        states = [step(w, start(sizes, depth, batch)) for step, w in pair]
        first, second = (np.asarray(state[0], np.float32) for state in states)
        error = np.linalg.norm(first - second) / np.linalg.norm(first)
        if not error < 0.05:
            raise AssertionError(f"At batch {batch} the two models differ by {error:.1%}.")
        spans: list[list[float]] = [[], []]
        for _ in range(21):
            for j, (step, w) in enumerate(pair):
                began = time.perf_counter()
                for _ in range(30):
                    states[j] = step(w, states[j])
                jax.block_until_ready(states[j])
                spans[j].append((time.perf_counter() - began) / 30 / depth * 1e6)
        by_hand, intercepted = map(statistics.median, spans)
        low, ratio, high = statistics.quantiles(b / a for a, b in zip(*spans, strict=True))
        table.append([batch, by_hand, intercepted, ratio, f"{low:.3f} to {high:.3f}"])
    headers = ["batch", "`@`, µs a layer", "intercepted", "ratio", "its quartiles"]
    print(tabulate(table, headers, floatfmt=".3f"))


def time_tracing(sizes: dict[str, tuple[int, ...]], depths: list[int]) -> None:
    model, table = functools.partial(decode, with_einsum), []
    for depth in depths:
        dense = [{n: jax.ShapeDtypeStruct(s, jnp.bfloat16) for n, s in sizes.items()}] * depth
        state = jax.eval_shape(functools.partial(start, sizes, depth, 1))
        small = jax_fp4.quantize_for(model, dense, state, format="nvfp4")
        spans: list[list[float]] = [[], []]
        for _ in range(3):
            for span, f, w in zip(
                spans, (model, jax_fp4.intercept(model)), (dense, small), strict=True
            ):
                jax.clear_caches()
                gc.collect()
                began = time.process_time()
                jax.jit(f).trace(w, state)
                span.append(time.process_time() - began)
        plain, intercepted = map(min, spans)
        table.append([depth, plain, intercepted, intercepted / plain])
    print(tabulate(table, ["layers", "dense, s to trace", "intercepted", "ratio"], floatfmt=".2f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="a narrow model, for a CPU")
    parser.add_argument("--layers", type=int, default=8, help="of the model that decodes")
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 16, 64])
    parser.add_argument("--depths", type=int, nargs="*", default=[16, 64], help="to trace")
    options = parser.parse_args()
    print(jax.devices()[0].device_kind, "JAX", jax.__version__)
    if options.batches:
        time_decoding(shapes(options.small), options.layers, options.batches)
    if options.depths:
        time_tracing(shapes(options.small), options.depths)


if __name__ == "__main__":
    main()
