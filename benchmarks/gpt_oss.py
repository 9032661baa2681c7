"""Times greedy decoding with gpt-oss-20b's shapes, at several batch sizes.

    python benchmarks/gpt_oss.py

It runs the model of `examples/gpt_oss.py` on random weights made on the device: MXFP4 experts and
everything else in bfloat16, as published. The routers spread tokens evenly over the experts, which
reads the most weights. Needs 18 GB of device memory.
"""

import argparse
import concurrent.futures
import functools
import runpy
import statistics
import types
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fp4
from jax_fp4._cli import wall_clock

# The example has this file's name, so it cannot simply be imported.
EXAMPLE = Path(__file__).parents[1] / "examples" / "gpt_oss.py"
model = types.SimpleNamespace(**runpy.run_path(str(EXAMPLE)))

GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "head_dim": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "vocab_size": 201088,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
}


def random_params(settings: dict[str, Any]) -> dict[str, Any]:
    width, inner = settings["hidden_size"], settings["intermediate_size"]
    size, heads = settings["head_dim"], settings["num_attention_heads"]
    experts = settings["num_local_experts"]

    def dense(key: jax.Array, *shape: int, bound: float = 0.01) -> jax.Array:
        return jax.random.uniform(key, shape, jnp.bfloat16, -bound, bound)

    def linear(key: jax.Array, n: int, k: int) -> tuple[jax.Array, jax.Array]:
        return dense(key, n, k), jnp.zeros(n, jnp.bfloat16)

    def packed(key: jax.Array, n: int, k: int) -> jax_fp4.FP4Array:
        data = jax.random.bits(key, (experts, n, k // 2), jnp.uint8)
        scales = 116 + data[..., ::16] % 3  # From 2^-11, so that the embedding steers the routers.
        return jax_fp4.prepare(jax_fp4.FP4Array.from_parts(data, scales, "mxfp4").mT)

    @jax.jit
    def layer(seed: int) -> dict[str, Any]:
        keys = iter(jax.random.split(jax.random.key(seed, impl="rbg"), 5))
        return {
            "attention_norm": jnp.ones(width, jnp.bfloat16),
            "qkv": linear(next(keys), (heads + 2 * settings["num_key_value_heads"]) * size, width),
            "sinks": jnp.zeros(heads, jnp.bfloat16),
            "out": linear(next(keys), width, heads * size),
            "mlp_norm": jnp.ones(width, jnp.bfloat16),
            "router": linear(next(keys), experts, width),
            "experts": {
                "gate_up": packed(next(keys), 2 * inner, width),
                "gate_up_bias": jnp.zeros((experts, 2 * inner), jnp.bfloat16),
                "down": packed(next(keys), width, inner),
                "down_bias": jnp.zeros((experts, width), jnp.bfloat16),
            },
        }

    @jax.jit
    def table(seed: int) -> jax.Array:
        return dense(jax.random.key(seed, impl="rbg"), settings["vocab_size"], width, bound=1)

    layers = [layer(2 + i) for i in range(len(settings["layer_types"]))]
    return {
        "embedding": table(0),
        "layers": layers,
        "norm": layers[0]["mlp_norm"],
        "head": table(1),
    }


def measure(
    settings: dict[str, Any], batches: list[int], tokens: int, context: int, repeats: int
) -> None:
    """Prints the median wall time from the call to the tokens' arrival on the host."""
    config, params = model.Config.from_hugging_face(settings), random_params(settings)
    cache_for = functools.partial(model.empty_cache, config, context=context, dtype=jnp.bfloat16)

    def inputs(batch: int) -> tuple[np.ndarray, int, np.ndarray]:
        return np.arange(batch, dtype=np.int32), context - tokens - 1, np.zeros(batch, np.int32)

    lowered = [
        model.decode.lower(config, params, cache_for(b), *inputs(b), tokens) for b in batches
    ]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda program: program.compile(), lowered))

    print(f"{jax.devices()[0].device_kind}, a cache of {context} tokens")
    for batch, program in zip(batches, programs, strict=True):

        def run(state: Any, batch: int = batch, program: Any = program) -> Any:
            found, cache = program(params, state[1], *inputs(batch))
            return np.asarray(found), cache

        loop = wall_clock.Loop(run, (None, cache_for(batch)))
        seconds = wall_clock.take_turns({batch: loop}, rounds=repeats)[batch]
        found, cache = loop.state
        # NaN, or sequences that become equal, would send every token to the same few experts.
        distinct = len(np.unique(found)) / found.size
        if not np.isfinite(np.asarray(cache[-1][0], np.float32)).all():
            raise SystemExit(f"batch {batch}: the last layer's cache is not finite")
        step = statistics.median(seconds) / tokens
        print(
            f"batch {batch:3}{step * 1e3:8.3f} ms a step {batch / step:9.1f} tokens/s "
            f"({distinct:.0%} of the tokens are distinct)",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--tokens", type=int, default=64, help="steps decoded in each run")
    parser.add_argument("--context", type=int, default=512, help="cache entries that a step reads")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if not 0 < args.tokens < args.context or min(args.repeats, *args.batch) < 1:
        parser.error(
            "--tokens must be positive and below --context, and --repeats and --batch at least 1"
        )
    measure(GPT_OSS_20B, args.batch, args.tokens, args.context, args.repeats)


if __name__ == "__main__":
    main()
