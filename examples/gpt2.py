"""GPT-2 with FP4 weights beside the dense model: text, perplexity, weight bytes and speed.

    python examples/gpt2.py
    python examples/gpt2.py mxfp4:floor mxfp4:rceil mxfp4:mse nvfp4:nearest nvfp4:mse

Needs `pip install '.[examples]'`, and downloads 550 MB once. The model is written once: `x @ w`
works on both dense and FP4 weights.
"""

import argparse
import dataclasses
import functools
import json
import re
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import jax_fp4

Params = dict[str, Any]  # Named as in the checkpoint. Linear weights are [inputs, outputs].
Cache = list[jax.Array]  # Per layer, [keys then values, heads, context, head size].
LINEAR_WEIGHTS = r"\.c_(attn|proj|fc)\.weight"


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    norm_eps: float


def load(name: str) -> tuple[Config, Params, Any]:
    """The configuration, parameters and tokenizer from a folder or the Hugging Face hub."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    def path(file: str) -> str:
        return str(Path(name, file)) if Path(name).is_dir() else hf_hub_download(name, file)

    config = json.loads(Path(path("config.json")).read_bytes())
    params = {
        key.removeprefix("transformer."): value.astype(jnp.float32)
        for key, value in jax_fp4.load(name).items()
        if not key.endswith(".attn.bias")  # This is the causal mask, not a parameter.
    }
    tokenizer = Tokenizer.from_file(path("tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # Needed since tokenizers 1.0.
        tokenizer = tokenizer.compile()
    sizes = Config(config["n_layer"], config["n_head"], config["layer_norm_epsilon"])
    return sizes, params, tokenizer


def empty_cache(config: Config, params: Params, context: int) -> Cache:
    shape = (2, config.heads, context, params["wte.weight"].shape[1] // config.heads)
    return [jnp.zeros(shape) for _ in range(config.layers)]


def forward(
    config: Config, params: Params, tokens: jax.Array, start: int | jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    """The last hidden states of `tokens`, which follow the first `start` in the cache."""

    def linear(x: jax.Array, at: str) -> jax.Array:
        return x @ params[f"{at}.weight"] + params[f"{at}.bias"]

    def norm(x: jax.Array, at: str) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=config.norm_eps)
        return x * params[f"{at}.weight"] + params[f"{at}.bias"]

    positions = start + jnp.arange(len(tokens))
    visible = jnp.arange(cache[0].shape[2]) <= positions[:, None]
    x = params["wte.weight"][tokens] + params["wpe.weight"][positions]
    updated = []
    for i, past in enumerate(cache):
        qkv = linear(norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
        qkv = qkv.reshape(len(tokens), 3, config.heads, -1).transpose(1, 2, 0, 3)
        updated.append(jax.lax.dynamic_update_slice_in_dim(past, qkv[1:], start, axis=2))
        keys, values = updated[-1]
        weights = jax.nn.softmax(qkv[0] @ keys.mT * keys.shape[-1] ** -0.5, where=visible)
        x += linear((weights @ values).swapaxes(0, 1).reshape(x.shape), f"h.{i}.attn.c_proj")
        hidden = jax.nn.gelu(linear(norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc"))
        x += linear(hidden, f"h.{i}.mlp.c_proj")
    return norm(x, "ln_f"), updated


@functools.partial(jax.jit, static_argnums=0)
def loss(config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """The mean cross-entropy, in nats, of each token after the first."""
    x, _ = forward(config, params, tokens, 0, empty_cache(config, params, len(tokens)))
    log_probabilities = jax.nn.log_softmax(x[:-1] @ params["wte.weight"].T)
    return -jnp.take_along_axis(log_probabilities, tokens[1:, None], axis=1).mean()


@functools.partial(jax.jit, static_argnums=0, donate_argnums=4)
def next_token(
    config: Config, params: Params, tokens: jax.Array, start: int, cache: Cache
) -> tuple[jax.Array, Cache]:
    x, cache = forward(config, params, tokens, start, cache)
    return (params["wte.weight"] @ x[-1]).argmax(keepdims=True), cache


def generate(
    config: Config, params: Params, prompt: list[int], count: int
) -> tuple[list[int], float]:
    """`count` greedy tokens, and tokens per second. The first two compile, so are not timed."""
    cache = empty_cache(config, params, len(prompt) + count)
    tokens, start, found = jnp.array(prompt), 0, []
    for i in range(count):
        if i == 2:
            tokens.block_until_ready()
            began = time.perf_counter()
        tokens, cache = next_token(config, params, tokens, start, cache)
        start = len(prompt) + i
        found.append(tokens)
    return np.concatenate(found).tolist(), (count - 2) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("recipes", nargs="*", default=["mxfp4", "nvfp4"], metavar="FORMAT[:RULE]")
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--prompt", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument(
        "--text",
        type=Path,
        default=Path("/usr/share/common-licenses/GPL-3"),
        help="perplexity is that of its first 1,024 tokens (default: %(default)s)",
    )
    arguments = parser.parse_args()
    if not arguments.text.is_file():
        parser.error(f"{arguments.text} is not a file; pass --text with one to score")
    try:
        recipes = {
            name: jax_fp4.Quantizer(
                name.partition(":")[0], scale_rule=name.partition(":")[2] or None
            )
            for name in arguments.recipes
        }
    except ValueError as error:
        parser.error(str(error))

    config, dense, tokenizer = load(arguments.model)
    context = len(dense["wpe.weight"])
    text = jnp.array(tokenizer.encode(arguments.text.read_text("utf-8")).ids[:context])
    prompt = tokenizer.encode(arguments.prompt).ids
    if not prompt or len(text) < 2 or not 3 <= arguments.tokens <= context - len(prompt):
        parser.error(f"need a prompt, some text, and --tokens from 3 to {context - len(prompt)}")

    rows = []
    for name, recipe in {"float32": None, **recipes}.items():
        params = dense
        if recipe is not None:
            params = jax_fp4.quantize_tree(
                dense, recipe.format, scale_rule=recipe.scale_rule, include=LINEAR_WEIGHTS
            )
        generated, speed = generate(config, params, prompt, arguments.tokens)
        print(f"{name}: {arguments.prompt + tokenizer.decode(generated)!r}", flush=True)
        sizes = {key: w.nbytes / 1e6 for key, w in params.items()}
        linear = sum(size for key, size in sizes.items() if re.search(LINEAR_WEIGHTS, key))
        perplexity = float(jnp.exp(loss(config, params, text)))
        rows.append((name, perplexity, linear, sum(sizes.values()), speed))
    headers = ("weights", "perplexity", "linear MB", "all MB", "tokens/s")
    print("", tabulate(rows, headers, floatfmt=("", ".2f", ".0f", ".0f", ".1f")), sep="\n")


if __name__ == "__main__":
    main()
