"""Chat with a Llama-style checkpoint, FP4 or dense, or measure its perplexity.

    python -m jax_fp4 convert HuggingFaceTB/SmolLM2-135M-Instruct smol-nvfp4
    python examples/llama.py smol-nvfp4 --prompt "What is the capital of France?"
    python examples/llama.py smol-nvfp4 --perplexity /usr/share/common-licenses/GPL-3

Without `--prompt`, it answers each line that you type. A model that has no chat template continues
the text instead. Needs `pip install '.[examples]'`.

With FP4 weights a token takes so little time that the small kernels between the products matter,
so the model has few of them. q, k and v are one weight, as are gate and up. Keys and values share
one cache, which is updated in place. The layers are a Python list, because a `scan` adds launches
of its own to each layer.
"""

import argparse
import dataclasses
import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint

import jax_fp4

PACKED = jax_fp4.FP4Array | jax_fp4.Transformed
Weight = jax.Array | PACKED  # [outputs, inputs]
Params = dict[str, Any]
Cache = list[jax.Array]  # Per layer, [key heads then value heads, context, head size].


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    kv_heads: int
    norm_eps: float
    frequencies: tuple[float, ...]  # Of the rotary embedding: one per pair of a head's elements.

    @property
    def head_size(self) -> int:
        return 2 * len(self.frequencies)

    @classmethod
    def from_hugging_face(cls, config: dict[str, Any]) -> "Config":
        """Reads the contents of a `config.json`."""
        if config.get("model_type") != "llama":
            raise ValueError(f"this example runs 'llama' models; got {config.get('model_type')!r}")
        if config.get("attention_bias") or config.get("mlp_bias"):
            raise ValueError("this example runs models whose linear layers have no bias")
        heads = config["num_attention_heads"]
        size = config.get("head_dim") or config["hidden_size"] // heads
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        theta = rope.get("rope_theta", config.get("rope_theta", 10000))
        frequencies = float(theta) ** (-np.arange(0, size, 2) / size)
        kind = rope.get("rope_type", rope.get("type", "default"))
        if (
            kind == "llama3"
        ):  # Lowers the frequencies that turn only a few times in the old context.
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
            band = rope["low_freq_factor"], rope["high_freq_factor"]
            frequencies *= np.interp(turns, band, (1 / rope["factor"], 1))
        elif kind != "default":
            raise ValueError(f"this example has 'default' and 'llama3' rotation; got {kind!r}")
        return cls(
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            norm_eps=config["rms_norm_eps"],
            frequencies=tuple(frequencies.tolist()),
        )


def gather_params(config: Config, arrays: dict[str, Weight], dtype: Any) -> Params:
    """Moves a checkpoint's arrays into the model's tree, with the dense ones cast to `dtype`."""

    def take(*names: str) -> Weight:
        parts = [arrays.pop(f"{name}.weight") for name in names]
        if all(isinstance(w, PACKED) for w in parts):
            return jax_fp4.concatenate(parts, axis=0)
        dense = [w.dequantize() if isinstance(w, PACKED) else w for w in parts]
        return jnp.concatenate(dense).astype(dtype)

    def layer(at: str) -> Params:
        return {
            "attention_norm": take(f"{at}.input_layernorm"),
            "qkv": take(*(f"{at}.self_attn.{part}_proj" for part in "qkv")),
            "out": take(f"{at}.self_attn.o_proj"),
            "mlp_norm": take(f"{at}.post_attention_layernorm"),
            "gate_up": take(f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj"),
            "down": take(f"{at}.mlp.down_proj"),
        }

    embedding = take("model.embed_tokens")
    return {
        "embedding": embedding,
        "layers": [layer(f"model.layers.{i}") for i in range(config.layers)],
        "norm": take("model.norm"),
        "head": take("lm_head") if "lm_head.weight" in arrays else embedding,
    }


def empty_cache(config: Config, context: int, dtype: Any) -> Cache:
    shape = (2 * config.kv_heads, context, config.head_size)
    return [jnp.zeros(shape, dtype) for _ in range(config.layers)]


def normed_product(x: jax.Array, gain: jax.Array, w: Weight, eps: float) -> jax.Array:
    """`rms_norm(x) @ w.T`. It divides last, so that XLA fuses the division into the next kernel."""
    mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True)
    return (((x * gain) @ w.T) * jax.lax.rsqrt(mean_square + eps)).astype(x.dtype)


def add_product(residual: jax.Array, x: jax.Array, w: Weight) -> jax.Array:
    """`residual + x @ w.T`. For a single token, the FP4 kernel adds the residual as its bias."""
    if isinstance(w, PACKED) and len(x) == 1:
        return jax_fp4.matmul(x, w.T, bias=residual[0])
    return residual + x @ w.T


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    low, high = jnp.split(x, 2, axis=-1)
    turned = jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
    return turned.astype(x.dtype)


def attend(q: jax.Array, cache: jax.Array, positions: jax.Array) -> jax.Array:
    """Causal attention of `q [heads, tokens, size]`, as `[tokens, heads * size]`."""
    # Without this constraint, XLA stores the cache transposed and transposes it at every step.
    keys, values = jnp.split(with_layout_constraint(cache, Layout((0, 1, 2))), 2)
    kv_heads, context, size = keys.shape
    q = q.reshape(kv_heads, -1, len(positions), size)
    scores = contract(q, keys.mT) * size**-0.5
    scores = jnp.where(jnp.arange(context) <= positions[:, None], scores, -jnp.inf)
    mixed = contract(jax.nn.softmax(scores), values).astype(q.dtype)
    return mixed.transpose(2, 0, 1, 3).reshape(len(positions), -1)


def contract(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a [heads, group, tokens, K] @ b [heads, K, N]`, in float32."""
    if a.shape[2] == 1:  # XLA fuses a sum with the steps around it, but not a dot.
        return (a.astype(jnp.float32).mT * b[:, None]).sum(axis=2, keepdims=True)
    return jnp.einsum("hgtk,hkn->hgtn", a.astype(b.dtype), b, preferred_element_type=jnp.float32)


@functools.partial(jax.jit, static_argnums=0)  # Traced once for all the layers.
def block(
    config: Config,
    layer: Params,
    x: jax.Array,
    cache: jax.Array,
    positions: jax.Array,
    turn: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    qkv = normed_product(x, layer["attention_norm"], layer["qkv"], config.norm_eps)
    qkv = qkv.reshape(len(x), -1, config.head_size).swapaxes(0, 1)
    q, k, v = jnp.split(qkv, [config.heads, config.heads + config.kv_heads])
    entries = jnp.concatenate([rotate(k, *turn), v])
    cache = jax.lax.dynamic_update_slice_in_dim(
        cache, entries, positions[0], axis=1, allow_negative_indices=False
    )
    cache = jax.lax.optimization_barrier(cache)  # Stops XLA from repeating the update.
    x = add_product(x, attend(rotate(q, *turn), cache, positions), layer["out"])

    gate_up = normed_product(x, layer["mlp_norm"], layer["gate_up"], config.norm_eps)
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return add_product(x, jax.nn.silu(gate) * up, layer["down"]), cache


@functools.partial(jax.jit, static_argnums=0, donate_argnames="cache")
def forward(
    config: Config, params: Params, cache: Cache, tokens: jax.Array, start: jax.Array | int
) -> tuple[jax.Array, Cache]:
    """The logits that follow each of `tokens`, the first of which is at position `start`."""
    positions = start + jnp.arange(len(tokens))
    angles = positions[:, None] * jnp.asarray(config.frequencies, jnp.float32)
    turn = jnp.cos(angles), jnp.sin(angles)
    x = params["embedding"][tokens]
    if isinstance(x, jax_fp4.FP4Array):
        x = x.dequantize(params["norm"].dtype)
    updated = []
    for layer, entries in zip(params["layers"], cache, strict=True):
        x, entries = block(config, layer, x, entries, positions, turn)
        updated.append(entries)
    return normed_product(x, params["norm"], params["head"], config.norm_eps), updated


@functools.partial(jax.jit, static_argnames=("config", "count"), donate_argnames="cache")
def decode(
    config: Config, params: Params, cache: Cache, token: jax.Array, start: jax.Array, count: int
) -> tuple[jax.Array, Cache]:
    """Greedily decodes `count` tokens after `token`, without returning to Python between them."""

    def step(state: tuple[jax.Array, Cache], position: jax.Array) -> tuple[Any, jax.Array]:
        token, cache = state
        logits, cache = forward(config, params, cache, token[None], position)
        token = jnp.argmax(logits[0])
        return (token, cache), token

    (_, cache), tokens = jax.lax.scan(step, (token, cache), start + jnp.arange(count))
    return tokens, cache


def generate(config: Config, params: Params, prompt: list[int], count: int) -> list[int]:
    """The `count` tokens that greedy decoding puts after `prompt`."""
    if not prompt or count < 1:
        raise ValueError("give a prompt of one token or more, and ask for one token or more")
    cache = empty_cache(config, len(prompt) + count, params["norm"].dtype)
    logits, cache = forward(config, params, cache, jnp.asarray(prompt), 0)
    first = jnp.argmax(logits[-1])
    rest, _ = decode(config, params, cache, first, len(prompt), count - 1)
    return [int(first), *rest.tolist()]


def perplexity(config: Config, params: Params, tokens: list[int]) -> float:
    """The perplexity of every token but the first, given those before it."""
    if len(tokens) < 2:
        raise ValueError(f"perplexity needs a text of two tokens or more; got {len(tokens)}")
    ids = jnp.asarray(tokens)
    logits, _ = forward(config, params, empty_cache(config, len(ids), params["norm"].dtype), ids, 0)
    log_probabilities = jax.nn.log_softmax(logits[:-1].astype(jnp.float32))
    return float(jnp.exp(-jnp.take_along_axis(log_probabilities, ids[1:, None], axis=1).mean()))


def read_text(model: str, name: str) -> str | None:
    """One of the model's files, from its folder or from Hugging Face, or None if it has none."""
    path = Path(model, name)
    if not Path(model).is_dir():
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(model, name))
        except errors.EntryNotFoundError:
            return None
    return path.read_text(encoding="utf-8-sig") if path.exists() else None


def read_settings(model: str, name: str) -> dict[str, Any]:
    return json.loads(read_text(model, name) or "{}")


class Text:
    """A model's tokeniser, chat template and stop tokens."""

    def __init__(self, model: str) -> None:
        from tokenizers import Tokenizer

        if (described := read_text(model, "tokenizer.json")) is None:
            raise ValueError(f"{model} has no tokenizer.json")
        self.tokenizer = Tokenizer.from_str(described)
        if hasattr(self.tokenizer, "compile"):  # From tokenizers 1.0, only a compiled one encodes.
            self.tokenizer = self.tokenizer.compile()
        settings = read_settings(model, "tokenizer_config.json")
        self.template = read_text(model, "chat_template.jinja") or settings.get("chat_template")
        if isinstance(self.template, list):  # Several templates, each with a name.
            self.template = {t["name"]: t["template"] for t in self.template}.get("default")
        self.special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.stops = self.encode(self.special_tokens.get("eos_token", ""))
        for name in "config.json", "generation_config.json":
            self.stops += np.ravel(read_settings(model, name).get("eos_token_id", [])).tolist()

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """A conversation's tokens in the model's chat template, up to the start of its answer."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        # Hugging Face's templates expect these settings and these two functions.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals.update(raise_exception=sys.exit, strftime_now=time.strftime)
        template = environment.from_string(self.template, self.special_tokens)
        return self.encode(template.render(messages=messages, add_generation_prompt=True))

    def decode(self, tokens: list[int]) -> str:
        """The text up to the first stop token."""
        end = next((i for i, token in enumerate(tokens) if token in self.stops), len(tokens))
        return self.tokenizer.decode(tokens[:end])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a checkpoint's folder or Hugging Face id")
    parser.add_argument("--prompt", help="one question; by default they are read from the input")
    parser.add_argument("--raw", action="store_true", help="continue the text, with no template")
    parser.add_argument("--tokens", type=int, default=128, help="the most tokens to generate")
    parser.add_argument("--perplexity", type=Path, help="score this text's first 1,024 tokens")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()

    arrays = jax_fp4.load(args.model)
    config = Config.from_hugging_face(read_settings(args.model, "config.json"))
    params = gather_params(config, arrays, args.dtype)
    text = Text(args.model)

    if args.perplexity:
        tokens = text.encode(args.perplexity.read_text(encoding="utf-8-sig"))[:1024]
        print(f"perplexity {perplexity(config, params, tokens):.2f} over {len(tokens)} tokens")
        return
    if args.prompt is None and sys.stdin.isatty():
        print("Type a question and press Enter. Ctrl-D ends the chat.")
    messages = []
    for prompt in filter(None, map(str.strip, sys.stdin)) if args.prompt is None else [args.prompt]:
        if args.raw or not text.template:
            tokens = generate(config, params, text.encode(prompt, True), args.tokens)
            print(prompt + text.decode(tokens), flush=True)
            continue
        messages.append({"role": "user", "content": prompt})
        answer = text.decode(generate(config, params, text.encode_chat(messages), args.tokens))
        messages.append({"role": "assistant", "content": answer})
        print(answer, flush=True)


if __name__ == "__main__":
    main()
