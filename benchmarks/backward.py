"""Times backward passes: through frozen MLPs and experts, and straight through the quantisers.

    python benchmarks/backward.py

Figures are wall-clock microseconds per layer, and the best of five runs of asynchronous calls. Each
layer has a norm before it and a residual sum around it, and experts have a router.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from tabulate import tabulate

import jax_fp4
from jax_fp4._cli import wall_clock
from jax_fp4._cli.bench import layers, models

WIDTH, INNER, MLP_LAYERS = 4096, 14336, 4


class Job(NamedTuple):
    """`function(weights, x)`, which is compared with the first job of its `group`."""

    group: str
    name: str
    function: Callable[[Any, jax.Array], Any]
    weights: Any
    x: jax.Array
    layers: int = 1


@functools.partial(jax.jit, static_argnums=(1, 2))
def random(seed: int, shape: tuple[int, ...], format: str | None = None, size: float = 0.02) -> Any:
    x = (size * jax.random.normal(jax.random.key(seed), shape)).astype(jnp.bfloat16)
    return jax_fp4.quantize(x, format, axis=-2) if format else x


def norm(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def forward(layer: Callable[..., jax.Array], ws: Any, x: jax.Array) -> jax.Array:
    return functools.reduce(lambda x, w: x + layer(norm(x), *w), ws, x)


def both_passes(layer: Callable[..., jax.Array], ws: Any, x: jax.Array) -> jax.Array:
    return jax.grad(lambda x: jnp.square(forward(layer, ws, x)).sum())(x)


def three_products(x: jax.Array, gate: Any, up: Any, down: Any) -> jax.Array:
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def with_moe(choices: int, x: jax.Array, router: jax.Array, *experts: Any) -> jax.Array:
    scores, ids = jax.lax.top_k(x @ router, choices)
    return jax_fp4.moe(x, experts[0], experts[1], ids, jax.nn.softmax(scores))


def by_hand(choices: int, x: jax.Array, router: jax.Array, gate_up: Any, down: Any) -> jax.Array:
    scores, ids = jax.lax.top_k(x @ router, choices)
    shares = jax.nn.softmax(scores)
    return layers.composed_moe(jax_fp4.grouped_matmul, x, gate_up, down, ids, shares)


def training_step(format: str | None, ws: Any, x: jax.Array) -> Any:
    product: Any = functools.partial(jax_fp4.matmul, quantize_a=format, quantize_b=format)
    product = product if format else jnp.matmul

    def loss(ws: Any) -> jax.Array:
        return jnp.square(product(jax.nn.gelu(product(x, ws[0])), ws[1])).mean()

    return [w - 1e-6 * g for w, g in zip(ws, jax.grad(loss)(ws), strict=True)]


def jobs(shrink: int) -> Iterator[Job]:
    width, inner = WIDTH // shrink, INNER // shrink
    x = random(0, (256 // shrink, width), size=1.0)
    wide, narrow = (width, inner), (inner, width)
    for name, layer, shapes, format in (
        ("bfloat16", three_products, (wide, wide, narrow), None),
        ("NVFP4, three products", three_products, (wide, wide, narrow), "nvfp4"),
        ("NVFP4, mlp", jax_fp4.mlp, ((width, 2 * inner), narrow), "nvfp4"),
    ):
        ws = [
            [random(3 * i + j, s, format) for j, s in enumerate(shapes)] for i in range(MLP_LAYERS)
        ]
        function = functools.partial(both_passes, layer)
        yield Job(f"frozen MLP, {len(x)} tokens", name, function, ws, x, MLP_LAYERS)

    for model, format, k, f, count, choices in models.MIXTURES:
        k, f = k // shrink, f // shrink
        ws = [
            [
                random(0, (k, count)),
                random(1, (count, k, 2 * f), format),
                random(2, (count, f, k), format),
            ]
        ]
        x = random(3, (2048 // shrink, k), size=1.0)
        for way, routed in ("grouped_matmul", by_hand), ("moe", with_moe):
            for name, passes in ("forward", forward), ("forward and backward", both_passes):
                function = functools.partial(passes, functools.partial(routed, choices))
                yield Job(f"{model}, {len(x)} tokens, {way}", name, function, ws, x)

    x, dense = random(0, (8192 // shrink, width), size=1.0), [random(1, wide), random(2, narrow)]
    for format in None, "nvfp4", "mxfp4":
        step = functools.partial(training_step, format)
        yield Job(f"straight-through step, {len(x)} tokens", format or "bfloat16", step, dense, x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes, for a trial run")
    found = list(jobs(parser.parse_args().shrink))
    with ThreadPoolExecutor() as threads:
        programs = list(
            threads.map(lambda j: jax.jit(j.function).lower(j.weights, j.x).compile(), found)
        )
    calls = [functools.partial(p, j.weights, j.x) for p, j in zip(programs, found, strict=True)]
    seconds = wall_clock.take_turns(dict(enumerate(calls)), rounds=5, calls=20)
    rows, first = [], dict[str, float]()
    for job, rounds in zip(found, seconds.values(), strict=True):
        took = 1e6 * min(rounds) / job.layers
        rows.append((job.group, job.name, took, took / first.setdefault(job.group, took)))
    headers = (jax.devices()[0].device_kind, "", "µs", "times the first")
    print(tabulate(rows, headers, floatfmt=("", "", ".0f", ".2f")))


if __name__ == "__main__":
    main()
