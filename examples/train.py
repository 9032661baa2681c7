"""Trains a small transformer from scratch in bfloat16 and in FP4, and plots both losses.

    python examples/train.py
    python examples/train.py nvfp4 mxfp4 --seeds 3 --plot losses.png

Needs `pip install '.[examples]'`. The model is plain JAX and knows nothing of FP4: `intercept` runs
the forward product and both backward products of the weights in FP4. As in NVIDIA's recipe, the
last layer and the head stay in bfloat16. The model predicts the next byte of Python's standard
library, or of `--text`. The default sizes are for a GPU. On a CPU, this takes a few minutes:

    python examples/train.py --width 128 --layers 3 --batch 8 --steps 600
"""

import argparse
import functools
import sysconfig
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tabulate import tabulate

import jax_fp4

Params = dict[str, Any]
CONTEXT, HEAD_SIZE, BYTES = 128, 32, 256
HELD_OUT = 256  # The windows of text that are kept for evaluation.


def initialize(key: jax.Array, width: int, layers: int) -> Params:
    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    keys = iter(jax.random.split(key, 2 + 2 * len(shapes)))

    def normal(*shape: int) -> jax.Array:
        return 0.5 * jax.random.normal(next(keys), shape) * shape[-2] ** -0.5

    def weights(*stack: int) -> Params:
        return {name: normal(*stack, k * width, n * width) for name, (k, n) in shapes.items()}

    return {
        "embedding": normal(BYTES, width),
        "layers": weights(layers - 1),
        "last": weights(),
        "head": normal(width, BYTES),
    }


def norm(x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)


def layer(x: jax.Array, w: Params) -> tuple[jax.Array, None]:
    qkv = (norm(x) @ w["qkv"]).reshape(*x.shape[:2], 3, -1, HEAD_SIZE)
    q, k, v = jnp.unstack(qkv, axis=2)
    # ALiBi: each head's attention fades with distance at a rate of its own.
    slopes = np.geomspace(0.5, 2**-8, q.shape[2], dtype=np.float32)[None, :, None, None]
    distance = np.subtract.outer(*[np.arange(CONTEXT, dtype=np.float32)] * 2)
    mixed = jax.nn.dot_product_attention(q, k, v, bias=-slopes * distance, is_causal=True)
    x += mixed.reshape(x.shape) @ w["out"]
    return x + jax.nn.gelu(norm(x) @ w["up"]) @ w["down"], None


def loss(params: Params, windows: jax.Array) -> jax.Array:
    """The mean cross-entropy, in nats, of the bytes of `windows [batch, CONTEXT + 1]`."""
    params = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)
    x, _ = jax.lax.scan(layer, params["embedding"][windows[:, :-1]], params["layers"])
    x, _ = layer(x, params["last"])
    logits = (norm(x) @ params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def loss_in(format: str, key: jax.Array) -> Any:
    if format == "bfloat16":
        return loss
    return jax_fp4.intercept(
        loss,
        quantize_a=jax_fp4.Quantizer(format, scale_rule="mse"),
        quantize_b=jax_fp4.Quantizer(format, scale_rule="mse", square_blocks=True),
        quantize_grad=jax_fp4.Quantizer(format, key=key),
        include="layers",
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def train(
    format: str, width: int, layers: int, seed: int, batches: jax.Array, held_out: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The loss on each batch, then that on `held_out`, with the forward pass still in `format`."""
    start, rounding = jax.random.split(jax.random.key(seed))
    steps = len(batches)
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 20, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.95))

    def step(carry: Any, inputs: Any) -> tuple[Any, jax.Array]:
        (params, state), (windows, key) = carry, inputs
        value, gradients = jax.value_and_grad(loss_in(format, key))(params, windows)
        updates, state = optimizer.update(gradients, state, params)
        return (optax.apply_updates(params, updates), state), value

    params = initialize(start, width, layers)
    inputs = batches, jax.random.split(rounding, steps)
    (params, _), losses = jax.lax.scan(step, (params, optimizer.init(params)), inputs)
    return losses, loss_in(format, rounding)(params, held_out)


def plot(curves: dict[str, np.ndarray], path: Path) -> None:
    """`curves` holds each format's losses, `[seeds, steps]`."""
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for format, losses in curves.items():
        span = max(losses.shape[1] // 40, 1)
        smooth = np.convolve(losses.mean(0), np.ones(span) / span, "valid")
        axes.plot(np.arange(len(smooth)) + span // 2, smooth, label=format)
    axes.set(xlabel="step", ylabel="training loss, nats a byte")
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("formats", nargs="*", default=["nvfp4"], metavar="{nvfp4,mxfp4}")
    parser.add_argument("--text", type=Path, nargs="+", help="files to train on")
    parser.add_argument("--plot", type=Path, default=Path("train.png"))
    sizes = {"steps": 1000, "batch": 32, "width": 256, "layers": 6, "seeds": 1}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()
    if not set(options.formats) <= {"nvfp4", "mxfp4"}:
        parser.error(f"a format must be nvfp4 or mxfp4; got {options.formats}")
    if min(getattr(options, name) for name in sizes) < 1 or options.layers < 2:
        parser.error("sizes must be positive, and --layers at least 2")
    if options.width % HEAD_SIZE:
        parser.error(f"--width must be a multiple of {HEAD_SIZE}")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {options.plot.parent}")
    files = options.text or sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    try:
        text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    except OSError as error:
        parser.error(f"--text: {error}")
    count = len(text) // (CONTEXT + 1)
    if count < 2 * HELD_OUT:
        parser.error(f"--text needs at least {2 * HELD_OUT * (CONTEXT + 1)} bytes")
    windows = np.random.default_rng(0).permutation(text[: count * (CONTEXT + 1)].reshape(count, -1))
    held_out, windows = np.split(windows.astype(np.int32), [HELD_OUT])

    curves, finals = {}, {}
    for format in "bfloat16", *options.formats:
        runs = []
        for seed in range(options.seeds):
            shuffled = np.random.default_rng(seed).permutation(windows)
            batches = np.resize(shuffled, (options.steps, options.batch, CONTEXT + 1))
            runs.append(train(format, options.width, options.layers, seed, batches, held_out))
            print(f"{format}, seed {seed}: held-out loss {runs[-1][1]:.4f}", flush=True)
        curves[format], finals[format] = map(np.array, zip(*runs, strict=True))
    dense = finals["bfloat16"].mean()
    rows = [(format, x.mean(), x.mean() / dense - 1) for format, x in finals.items()]
    headers = ("format", "held-out loss", "against bfloat16")
    print("", tabulate(rows, headers, floatfmt=("", ".4f", "+.2%")), sep="\n")
    plot(curves, options.plot)


if __name__ == "__main__":
    main()
