"""Times greedy decoding at batch 1 with Llama-3-8B's shapes, FP4 against bfloat16.

    python benchmarks/llama_decode.py

Both sides run the model of `examples/llama.py` on the same random weights, made on the device: the
bfloat16 side holds the FP4 side's values, so their results are compared too. Every linear layer is
quantised, the head included. Needs 24 GB of device memory.
"""

import argparse
import dataclasses
import functools
import statistics
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jax_fp4
from jax_fp4._cli import wall_clock

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import llama

LLAMA_3_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000,
}
# The two sides round differently, by 2^-9 an operation, and that adds up over the layers.
# A wrong product makes the difference about 1.
LARGEST_DIFFERENCE = 0.1


@dataclasses.dataclass(frozen=True)
class Timing:
    seconds_per_token: float
    first_entry: jax.Array  # The last layer's keys and values for the first token.


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_weight(seed: int, shape: tuple[int, int], format: str) -> jax_fp4.FP4Array:
    return jax_fp4.quantize(0.02 * jax.random.normal(jax.random.key(seed), shape), format)


def random_params(settings: dict[str, Any], format: str) -> llama.Params:
    config = llama.Config.from_hugging_face(settings)
    width, inner = settings["hidden_size"], settings["intermediate_size"]
    shapes = {
        "qkv": ((config.heads + 2 * config.kv_heads) * config.head_size, width),
        "out": (width, config.heads * config.head_size),
        "gate_up": (2 * inner, width),
        "down": (width, inner),
    }
    seeds = iter(range(len(shapes) * config.layers + 2))
    gain = jnp.ones(width, jnp.bfloat16)
    layers = [
        {name: random_weight(next(seeds), shape, format) for name, shape in shapes.items()}
        | {"attention_norm": gain, "mlp_norm": gain}
        for _ in range(config.layers)
    ]
    table, head = (random_weight(seed, (settings["vocab_size"], width), format) for seed in seeds)
    return {"embedding": widen(table), "layers": layers, "norm": gain, "head": head}


def widen(params: Any) -> Any:
    """The same values with every weight in bfloat16."""

    def is_fp4(leaf: Any) -> bool:
        return isinstance(leaf, jax_fp4.FP4Array)

    return jax.tree.map(
        lambda w: w.dequantize(jnp.bfloat16) if is_fp4(w) else w, params, is_leaf=is_fp4
    )


def time_decoding(
    config: llama.Config, params: llama.Params, tokens: int, context: int, repeats: int
) -> Timing:
    """The median wall time from the call to the tokens' arrival on the host."""

    def run(cache: llama.Cache) -> llama.Cache:
        found, cache = llama.decode(config, params, cache, jnp.int32(1), jnp.int32(0), tokens)
        found.tolist()
        return cache

    loop = wall_clock.Loop(run, llama.empty_cache(config, context, jnp.bfloat16))
    seconds = wall_clock.take_turns({"decode": loop}, rounds=repeats)["decode"]
    return Timing(statistics.median(seconds) / tokens, loop.state[-1][:, 0].astype(jnp.float32))


def compare(settings: dict[str, Any], format: str, tokens: int, context: int, repeats: int) -> None:
    config = llama.Config.from_hugging_face(settings)
    params = random_params(settings, format)
    timings = []
    for name, weights in (format, params), ("bfloat16", widen(params)):
        timings.append(time_decoding(config, weights, tokens, context, repeats))
        seconds = timings[-1].seconds_per_token
        print(f"{name:9}{seconds * 1e3:8.3f} ms a token {1 / seconds:8.1f} tokens/s", flush=True)
    fp4, dense = timings
    difference = float(
        jnp.linalg.norm(fp4.first_entry - dense.first_entry) / jnp.linalg.norm(dense.first_entry)
    )
    if not difference < LARGEST_DIFFERENCE:
        raise SystemExit(f"the two sides' last layers differ by {difference:.1%}")
    print(
        f"{dense.seconds_per_token / fp4.seconds_per_token:.2f} times as fast on "
        f"{jax.devices()[0].device_kind}; the last layers differ by {difference:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--format", choices=["nvfp4", "mxfp4"], default="nvfp4")
    parser.add_argument("--tokens", type=int, default=64, help="tokens decoded in each run")
    parser.add_argument("--context", type=int, default=256, help="cache entries that a step reads")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if not 0 < args.tokens <= args.context or args.repeats < 1:
        parser.error("--tokens must be from 1 to --context, and --repeats at least 1")
    compare(LLAMA_3_8B, args.format, args.tokens, args.context, args.repeats)


if __name__ == "__main__":
    main()
