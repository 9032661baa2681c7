"""Times a training step in FP4 against bfloat16, and `calibrate`, at Llama-3-8B's shapes.

    python benchmarks/training.py step calibrate

The step is that of a two-layer MLP on 8192 tokens: five products, and the update of both weights.
Calibration is of four whole layers under `scan`, on 32,768 tokens, compilation included.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from tabulate import tabulate

import jax_fp4

STEP_TARGET, CALIBRATION_TARGET = 1.2, 60  # Times bfloat16's speed, for MXFP4; and seconds.
HEADS, KV_HEADS = 32, 8


def normal(seed: int, *shape: int) -> jax.Array:
    # Drawn in bfloat16, the mean would be -0.01, which dominates long sums.
    return jax.random.normal(jax.random.key(seed), shape).astype(jnp.bfloat16)


def distance(got: jax.Array, want: jax.Array) -> float:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return float(jnp.linalg.norm(got - want) / jnp.linalg.norm(want))


def gradients(format: str, ws: Any, x: jax.Array, key: jax.Array) -> Any:
    def loss(ws: Any) -> jax.Array:
        return jnp.square(jax.nn.gelu(x @ ws[0]) @ ws[1]).mean()

    if format == "bfloat16":
        return jax.grad(loss)(ws)
    quantizers = {
        "quantize_a": format,
        "quantize_b": jax_fp4.Quantizer(format, square_blocks=True),
        "quantize_grad": jax_fp4.Quantizer(format, key=key),
    }
    return jax.grad(jax_fp4.intercept(loss, **quantizers))(ws)


def microseconds(step: Callable[..., Any], ws: Any, *rest: Any) -> float:
    """The best of three runs of 20 steps, kept in flight, after one run to warm up."""
    ws, times = jax.tree.map(jnp.copy, ws), []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(20):
            ws = step(ws, *rest)
        jax.block_until_ready(ws)
        times.append((time.perf_counter() - start) / 20 * 1e6)
    return min(times[1:])


def time_steps(width: int, inner: int, tokens: int) -> None:
    ws = [0.02 * normal(0, width, inner), 0.02 * normal(1, inner, width)]
    x, key, rows = normal(2, tokens, width), jax.random.key(0), []
    for format in "bfloat16", "mxfp4", "nvfp4":

        @functools.partial(jax.jit, donate_argnums=0)
        def step(ws: Any, x: jax.Array, key: jax.Array, format: str = format) -> Any:
            return [w - 1e-6 * g for w, g in zip(ws, gradients(format, ws, x, key), strict=True)]

        found = jax.jit(gradients, static_argnums=0)(format, ws, x, key)
        took = microseconds(step, ws, x, key)
        if format == "bfloat16":
            want, baseline = found, took
        rows.append((format, took, baseline / took, max(map(distance, found, want))))
    headers = ("step", "µs", "times bfloat16's speed", "gradients' distance from bfloat16's")
    print(tabulate(rows, headers, floatfmt=("", ".0f", ".2f", ".2f")))
    print(f"The target for MXFP4 is {STEP_TARGET} times.\n", flush=True)


def model(ws: Any, x: jax.Array) -> jax.Array:
    def layer(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
        h, size = jax.nn.standardize(x), x.shape[-1] // HEADS
        q, k, v = ((h @ w[name]).reshape(len(x), -1, size) for name in "qkv")
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["o"]
        h = jax.nn.standardize(x)
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], None

    return jax.lax.scan(layer, x, ws)[0]


def time_calibration(width: int, inner: int, tokens: int) -> None:
    kv = width // HEADS * KV_HEADS
    shapes = dict.fromkeys("qo", (width, width)) | dict.fromkeys("kv", (width, kv))
    shapes |= dict.fromkeys(("gate", "up"), (width, inner)) | {"down": (inner, width)}
    ws = {n: normal(i, 4, *s) * s[0] ** -0.5 for i, (n, s) in enumerate(shapes.items())}
    # Inputs whose channels are correlated, as real ones are.
    mix = normal(9, width, width) * (jnp.arange(1, width + 1)[:, None] ** -0.5).astype(jnp.bfloat16)
    unseen, *batches = jax.block_until_ready(
        [(normal(10 + i, tokens, width) @ mix,) for i in range(17)]
    )

    start = time.perf_counter()
    fitted = jax.block_until_ready(jax_fp4.calibrate(model, ws, batches, format="nvfp4"))
    print(
        f"calibrate took {time.perf_counter() - start:.1f} s; the target is {CALIBRATION_TARGET}."
    )
    if stats := jax.devices()[0].memory_stats():
        print(f"The device's memory peaked at {stats['peak_bytes_in_use'] / 1e9:.1f} GB.")
    run, plain = jax.jit(model), jax_fp4.quantize_for(model, ws, *unseen, format="nvfp4")
    errors = [
        distance(
            run({n: w.dequantize(jnp.bfloat16) for n, w in small.items()}, *unseen),
            run(ws, *unseen),
        )
        for small in (fitted, plain)
    ]
    print(f"The error on unseen inputs is {errors[0] / errors[1]:.2f} of the default rule's.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=["step", "calibrate"])
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    options = parser.parse_args()
    width, inner = 4096 // options.shrink, 14336 // options.shrink
    print(jax.devices()[0].device_kind)
    if "step" in options.parts:
        time_steps(width, inner, 8192 // options.shrink)
    if "calibrate" in options.parts:
        time_calibration(width, inner, 2048 // options.shrink)


if __name__ == "__main__":
    main()
