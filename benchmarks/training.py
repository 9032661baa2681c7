"""Times a training step in FP4 against bfloat16, and `calibrate`, at Llama-3-8B's shapes.

    python benchmarks/training.py step calibrate

The step is that of a two-layer MLP on 8192 tokens: five products, and the update of both weights.
Calibration is of four whole layers under `scan`, on 32,768 tokens, compilation included.
"""

import argparse
import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
from tabulate import tabulate

import jax_fp4
from jax_fp4._cli import wall_clock
from jax_fp4._cli.bench import models, transformer

LLAMA = models.TRANSFORMERS["Llama-3-8B"]


def normal(seed: int, *shape: int) -> jax.Array:
    # Samples drawn directly in bfloat16 have a mean of -0.01, which would dominate long sums.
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


def time_steps(width: int, inner: int, tokens: int) -> None:
    ws = [0.02 * normal(0, width, inner), 0.02 * normal(1, inner, width)]
    x, key, rows = normal(2, tokens, width), jax.random.key(0), []
    for format in "bfloat16", "mxfp4", "nvfp4":

        @functools.partial(jax.jit, donate_argnums=0)
        def step(ws: Any, x: jax.Array, key: jax.Array, format: str = format) -> Any:
            return [w - 1e-6 * g for w, g in zip(ws, gradients(format, ws, x, key), strict=True)]

        found = jax.jit(gradients, static_argnums=0)(format, ws, x, key)
        loop = wall_clock.Loop(functools.partial(step, x=x, key=key), jax.tree.map(jnp.copy, ws))
        took = 1e6 * min(wall_clock.take_turns({format: loop}, rounds=3, calls=20)[format])
        if format == "bfloat16":
            want, baseline = found, took
        rows.append((format, took, baseline / took, max(map(distance, found, want))))
    headers = ("step", "µs", "times bfloat16's speed", "gradients' distance from bfloat16's")
    print(tabulate(rows, headers, floatfmt=("", ".0f", ".2f", ".2f")))


def time_calibration(sizes: models.Transformer, tokens: int) -> None:
    def model(ws: Any, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
            return transformer.layer(sizes, w, x, jnp.arange(tokens)).x, None

        return jax.lax.scan(layer, x[None], ws)[0]

    width, layers = (
        sizes.hidden,
        [transformer.random_weights(sizes, "bfloat16", i) for i in range(4)],
    )
    ws = jax.tree.map(lambda *each: jnp.stack(each), *layers)
    del layers
    # Inputs whose channels are correlated, as real ones are.
    mix = normal(9, width, width) * (jnp.arange(1, width + 1)[:, None] ** -0.5).astype(jnp.bfloat16)
    unseen, *batches = jax.block_until_ready(
        [(normal(10 + i, tokens, width) @ mix,) for i in range(17)]
    )

    start = time.perf_counter()
    fitted = jax.block_until_ready(jax_fp4.calibrate(model, ws, batches, format="nvfp4"))
    print(f"calibrate took {time.perf_counter() - start:.1f} s.")
    if stats := jax.devices()[0].memory_stats():
        print(f"The device's memory peaked at {stats['peak_bytes_in_use'] / 1e9:.1f} GB.")
    plain = jax_fp4.quantize_for(model, ws, *unseen, format="nvfp4")
    want, run = jax.jit(model)(ws, *unseen), jax.jit(jax_fp4.intercept(model))
    errors = [distance(run(small, *unseen), want) for small in (fitted, plain)]
    print(f"The error on unseen inputs is {errors[0] / errors[1]:.2f} of the default rule's.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=["step", "calibrate"])
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    options = parser.parse_args()
    width, inner = LLAMA.hidden // options.shrink, LLAMA.ffn // options.shrink
    print(jax.devices()[0].device_kind)
    if "step" in options.parts:
        time_steps(width, inner, 8192 // options.shrink)
    if "calibrate" in options.parts:
        sizes = LLAMA._replace(hidden=width, ffn=inner, head=width // LLAMA.heads)
        time_calibration(sizes, 2048 // options.shrink)


if __name__ == "__main__":
    main()
