"""Fine-tunes a Flax NNX model through frozen FP4 weights, with LoRA. Downloads nothing.

    python examples/lora.py

A small transformer learns to count upwards, is quantised, and then learns to count downwards with
only its adapters. Needs `pip install '.[examples]'`.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_fp4.nnx

SYMBOLS, WIDTH = 32, 64


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(SYMBOLS, WIDTH, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.norm(self.embed(tokens))
        x += self.attention(x, mask=nnx.make_causal_mask(tokens))
        x += self.down(nnx.gelu(self.up(x)))
        return self.embed.attend(x)


def counting(step: int, seed: int) -> np.ndarray:
    """A batch of sequences that count in `step`s from random starts."""
    starts = np.random.default_rng(seed).integers(SYMBOLS, size=(16, 1))
    return (starts + step * np.arange(9)) % SYMBOLS


def loss(model: Transformer, tokens: jax.Array) -> jax.Array:
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train(model: Transformer, kind: type[nnx.Param], step: int, updates: int) -> list[float]:
    """Trains the variables of one `kind`, and returns the loss before each update."""
    optimizer = nnx.Optimizer(model, optax.adamw(3e-3), wrt=kind)

    @nnx.jit
    def update(model: Transformer, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
        value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, kind))(model, tokens)
        optimizer.update(model, gradients)
        return value

    return [float(update(model, optimizer, jnp.asarray(counting(step, i)))) for i in range(updates)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--format", choices=["mxfp4", "nvfp4"], default="nvfp4")
    parser.add_argument("--rank", type=int, default=4)
    arguments = parser.parse_args()

    rngs = nnx.Rngs(0)
    model = Transformer(rngs)
    losses = train(model, nnx.Param, step=1, updates=100)
    print(f"counting up, dense: loss {losses[0]:.3f} -> {losses[-1]:.3f}")

    jax_fp4.nnx.quantize_model(model, arguments.format)
    print(f"counting up, {arguments.format}: loss {nnx.jit(loss)(model, counting(1, 0)):.3f}")

    jax_fp4.nnx.add_lora(model, rank=arguments.rank, rngs=rngs)
    trained = sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))
    print(f"counting down, {arguments.format} with {trained} adapter parameters:")
    losses = train(model, nnx.LoRAParam, step=-1, updates=101)
    for i in range(0, len(losses), 20):
        print(f"  update {i:3}: loss {losses[i]:.3f}")


if __name__ == "__main__":
    main()
