"""Greedy generation with gpt-oss, from the published checkpoint's folder.

    hf download openai/gpt-oss-20b --exclude '*/*' --local-dir gpt-oss-20b
    python examples/gpt_oss.py gpt-oss-20b "Why is the sky blue?" "Name three rivers."

Needs `pip install '.[examples]'`. The experts stay in MXFP4 and run on `jax_fp4.moe`. The prompts
form one batch, padded on the left, so that all of them write the same slot of the cache. With
`--devices`, each device holds a share of the experts, of the attention heads and of the vocabulary.
"""

import argparse
import dataclasses
import functools
import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fp4

Params = dict[str, Any]
Entries = tuple[jax.Array, ...]  # A layer's keys and values: [batch, key heads, context, size].
Cache = list[Entries]

AXIS = "model"
PROMPT_CHUNK = 512  # Tokens of each prompt that are read at once.
DECODE_CHUNK = 32  # Tokens that are decoded between two checks for the end of the text.


@dataclasses.dataclass(frozen=True)
class Config:
    windows: tuple[int | None, ...]  # How far back each layer attends.
    kv_heads: int
    experts_per_token: int
    norm_eps: float
    frequencies: tuple[float, ...]  # Of the rotary embedding: one per pair of a head's elements.
    rotary_gain: float
    mesh: Mesh

    @property
    def head_size(self) -> int:
        return 2 * len(self.frequencies)

    @classmethod
    def from_hugging_face(cls, config: dict[str, Any], devices: int = 1) -> "Config":
        """Reads the contents of a `config.json`."""
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        found = (
            config.get("model_type"),
            rope.get("rope_type"),
            config.get("swiglu_alpha", 1.702),
            config.get("swiglu_limit", 7),
        )
        if found != ("gpt_oss", "yarn", 1.702, 7):
            raise ValueError(f"this example runs gpt_oss, with YaRN and its SwiGLU; got {found}")
        shared = math.gcd(config["num_key_value_heads"], config["num_local_experts"])
        if not 0 < devices <= jax.device_count() or shared % devices:
            raise ValueError(
                f"`devices` must divide {shared} and be {jax.device_count()} or less; got {devices}"
            )

        # YaRN lowers the frequencies that turn only a few times in the original context.
        size, theta = config["head_dim"], rope.get("rope_theta") or config["rope_theta"]
        turns = np.array([rope.get("beta_fast", 32), rope.get("beta_slow", 1)])
        periods = rope["original_max_position_embeddings"] / (2 * np.pi * turns)
        low, high = size / 2 * np.log(periods) / np.log(theta)
        if rope.get("truncate", True):
            low, high = np.floor(low), np.ceil(high)
        pairs = np.arange(size // 2)
        slowing = np.interp(pairs, (max(low, 0), min(high, size - 1)), (1, 1 / rope["factor"]))
        window = {"sliding_attention": config["sliding_window"], "full_attention": None}
        return cls(
            windows=tuple(window[kind] for kind in config["layer_types"]),
            kv_heads=config["num_key_value_heads"],
            experts_per_token=config["num_experts_per_tok"],
            norm_eps=config["rms_norm_eps"],
            frequencies=tuple((float(theta) ** (-2 * pairs / size) * slowing).tolist()),
            rotary_gain=rope.get("attention_factor") or 1 + 0.1 * math.log(rope["factor"]),
            mesh=Mesh(np.array(jax.devices()[:devices]), (AXIS,)),
        )


def load_params(config: Config, folder: Path, dtype: Any) -> Params:
    """The model's tree, with each array read straight to its devices."""

    def placement(name: str, shape: tuple[int, ...]) -> NamedSharding:
        by_rows = ("experts", "q_proj", "k_proj", "v_proj", "sinks", "lm_head")
        spec = P(AXIS) if any(word in name for word in by_rows) else P()
        return NamedSharding(config.mesh, P(None, AXIS) if "o_proj.weight" in name else spec)

    arrays = jax_fp4.load(folder, sharding=placement)
    packed = {name.rpartition("mlp.")[2] for name, w in arrays.items() if is_fp4(w)}
    if packed != {"experts.gate_up_proj", "experts.down_proj"}:
        raise ValueError(
            f"this example needs FP4 in the stacked experts alone; got {sorted(packed)}"
        )

    def take(name: str) -> Any:
        w = arrays.pop(name)
        return jax_fp4.prepare(w.mT) if is_fp4(w) else w.astype(dtype)

    def qkv(at: str, leaf: str) -> jax.Array:
        """One product for the three, with each key head's queries, key and value together."""
        parts = [take(f"{at}.self_attn.{part}_proj.{leaf}") for part in "qkv"]
        rest = parts[0].shape[1:]
        grouped = [part.reshape(config.kv_heads, -1, *rest) for part in parts]
        return jnp.concatenate(grouped, axis=1).reshape(-1, *rest)

    def layer(at: str) -> Params:
        return {
            "attention_norm": take(f"{at}.input_layernorm.weight"),
            "qkv": (qkv(at, "weight"), qkv(at, "bias")),
            "sinks": take(f"{at}.self_attn.sinks"),
            "out": (take(f"{at}.self_attn.o_proj.weight"), take(f"{at}.self_attn.o_proj.bias")),
            "mlp_norm": take(f"{at}.post_attention_layernorm.weight"),
            "router": (take(f"{at}.mlp.router.weight"), take(f"{at}.mlp.router.bias")),
            "experts": {
                f"{part}{leaf}": take(f"{at}.mlp.experts.{part}_proj{leaf}")
                for part in ("gate_up", "down")
                for leaf in ("", "_bias")
            },
        }

    return {
        "embedding": take("model.embed_tokens.weight"),
        "layers": [layer(f"model.layers.{i}") for i in range(len(config.windows))],
        "norm": take("model.norm.weight"),
        "head": take("lm_head.weight"),
    }


def is_fp4(w: Any) -> bool:
    return isinstance(w, jax_fp4.FP4Array)


def empty_cache(config: Config, batch: int, context: int, dtype: Any) -> Cache:
    shape = (batch, config.kv_heads, context, config.head_size)
    sharding = NamedSharding(config.mesh, P(None, AXIS))
    zeros = functools.partial(jnp.zeros, shape, dtype, device=sharding)
    return [(zeros(), zeros()) for _ in config.windows]


def inverse_rms(x: jax.Array, eps: float) -> jax.Array:
    return jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)


def product(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ w.T`, in float32."""
    x = x.astype(w.dtype)
    if x.size == x.shape[-1]:  # For one token, XLA's sum is up to three times as fast as its dot.
        return (x.astype(jnp.float32)[..., None, :] * w).sum(-1)
    return jnp.einsum("...k,nk->...n", x, w, preferred_element_type=jnp.float32)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotary embedding. `cos` and `sin` span a whole head, so XLA fuses it with the next step."""
    swapped = jnp.flip(x.reshape(*x.shape[:-1], 2, -1), -2).reshape(x.shape)
    return x * cos + swapped * sin


def contract(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a [batch, heads, rows, K] @ b [batch, heads, K, N]`, in float32."""
    if len(a) * a.shape[2] <= 8:  # XLA fuses a sum with the steps around it, but not a dot.
        return (a[..., None] * b[:, :, None]).sum(axis=-2)
    return jnp.matmul(a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def attend(
    q: jax.Array,
    cache: Entries,
    sinks: jax.Array,
    start: jax.Array,
    padding: jax.Array,
    window: int | None,
) -> jax.Array:
    """Causal attention of `q [batch, key heads, group, tokens, size]`, in that shape."""
    batch, heads, group, tokens, size = q.shape
    context = cache[0].shape[2]
    # An attention sink takes part in the softmax but has no value. It uses the next free slot.
    free = start + tokens
    span = min(-(-((window or context) + tokens) // 16) * 16, context)
    first = jnp.maximum(free + 1 - span, 0) if span < context else 0
    # Without this constraint, XLA stores the cache transposed and transposes it at every step.
    held = with_layout_constraint(cache, Layout((0, 1, 2, 3)))
    keys, values = (
        jax.lax.dynamic_slice_in_dim(part, first, span, 2, allow_negative_indices=False)
        for part in held
    )

    slots = first + jnp.arange(span)
    age = start + jnp.arange(tokens)[:, None] - slots
    visible = (age >= 0) & (age < (window or span)) & (slots >= padding.reshape(-1, 1, 1, 1, 1))
    others = jnp.where(slots == free, sinks.reshape(heads, group, 1, 1), -jnp.inf)
    scores = contract(q.reshape(batch, heads, -1, size), keys.mT) * size**-0.5
    scores = jnp.where(visible, scores.reshape(batch, heads, group, tokens, span), others)
    shares = jnp.where(slots == free, 0, jax.nn.softmax(scores))
    return contract(shares.reshape(batch, heads, -1, span), values).reshape(q.shape)


def route(scores: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Each token's best experts, and their weights. `top_k` would launch more kernels."""
    ids, rivals = jnp.arange(scores.shape[-1]), scores[..., None, :]
    ahead = (rivals > scores[..., None]) | ((rivals == scores[..., None]) & (ids < ids[:, None]))
    chosen = ahead.sum(-1)[..., None, :] == jnp.arange(count)[:, None]
    picked = jnp.where(chosen, ids, 0), jnp.where(chosen, rivals, 0)
    experts, best = jax.lax.reduce(
        picked, (0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), [scores.ndim]
    )
    return experts, 1 / sum(jnp.exp(best[..., i, None] - best) for i in range(count))


@functools.partial(jax.jit, static_argnums=(0, 1))  # Traced once for each kind of layer.
def block(
    config: Config,
    window: int | None,
    layer: Params,
    x: jax.Array,
    cache: Entries,
    start: jax.Array,
    padding: jax.Array,
    turn: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, Entries]:
    batch, tokens, _ = x.shape
    # Dividing by the norm after the product lets XLA fuse that division into the next kernel.
    w, bias = layer["qkv"]
    qkv = product(x * layer["attention_norm"], w) * inverse_rms(x, config.norm_eps) + bias
    qkv = qkv.reshape(batch, tokens, config.kv_heads, -1, config.head_size).transpose(0, 2, 3, 1, 4)
    cache = tuple(
        jax.lax.dynamic_update_slice_in_dim(
            old, new.astype(old.dtype), start, 2, allow_negative_indices=False
        )
        for old, new in zip(cache, (rotate(qkv[:, :, -2], *turn), qkv[:, :, -1]), strict=True)
    )
    cache = jax.lax.optimization_barrier(cache)  # Stops XLA from repeating the update.
    mixed = attend(rotate(qkv[:, :, :-2], *turn), cache, layer["sinks"], start, padding, window)
    mixed = mixed.transpose(0, 3, 1, 2, 4).reshape(batch, tokens, -1)
    w, bias = layer["out"]
    x += product(mixed, w) + bias

    w, bias = layer["router"]
    normed = (x * inverse_rms(x, config.norm_eps) * layer["mlp_norm"]).astype(w.dtype)
    experts, weights = route(product(normed, w) + bias, config.experts_per_token)
    options = {"activation": "gpt_oss", "out_dtype": jnp.float32}
    x += jax_fp4.moe(normed, experts=experts, weights=weights, **layer["experts"], **options)
    return x, cache


@functools.partial(jax.jit, static_argnums=0, donate_argnames="cache")
def forward(
    config: Config,
    params: Params,
    cache: Cache,
    tokens: jax.Array,
    start: jax.Array | int,
    padding: jax.Array,
) -> tuple[jax.Array, Cache]:
    """The logits that follow `tokens [batch, count]`, which go in the slots from `start`.

    `padding [batch]` counts the slots before each text. Rotation depends only on distances, so a
    slot's index can be its position. The cache needs one spare slot, for the attention sinks.
    """
    slots = start + jnp.arange(tokens.shape[1])
    angles = slots[:, None] * np.tile(np.float32(config.frequencies), 2)
    signs = np.repeat(np.float32([-1, 1]), config.head_size // 2)
    turn = config.rotary_gain * jnp.cos(angles), config.rotary_gain * signs * jnp.sin(angles)
    turn = jax.lax.optimization_barrier(turn)  # Otherwise every layer computes these again.
    x = params["embedding"][tokens].astype(jnp.float32)
    updated = []
    for window, layer, entries in zip(config.windows, params["layers"], cache, strict=True):
        x, entries = block(config, window, layer, x, entries, start, padding, turn)
        updated.append(entries)
    x = x[:, -1]
    return product(x * params["norm"], params["head"]) * inverse_rms(x, config.norm_eps), updated


@functools.partial(jax.jit, static_argnames=("config", "count"), donate_argnames="cache")
def decode(
    config: Config,
    params: Params,
    cache: Cache,
    last: jax.Array,
    start: jax.Array | int,
    padding: jax.Array,
    count: int,
) -> tuple[jax.Array, Cache]:
    """Greedily decodes `[batch, count]` tokens after `last`, without returning to Python."""

    def step(state: tuple[jax.Array, Cache], slot: jax.Array) -> tuple[Any, jax.Array]:
        last, cache = state
        logits, cache = forward(config, params, cache, last[:, None], slot, padding)
        last = jnp.argmax(logits, axis=-1)
        return (last, cache), last

    (_, cache), tokens = jax.lax.scan(step, (last, cache), start + jnp.arange(count))
    return tokens.T, cache


def generate(
    config: Config,
    params: Params,
    prompts: Sequence[Sequence[int]],
    count: int,
    ends: Collection[int] = (),
) -> list[list[int]]:
    """The greedy reply to each prompt: `count` tokens, or those before one of `ends`."""
    if not prompts or not all(prompts) or count < 1:
        raise ValueError("give prompts of one token or more, and ask for one token or more")
    length, chunk = max(map(len, prompts)), min(DECODE_CHUNK, count)
    padding = np.array([length - len(prompt) for prompt in prompts])
    tokens = np.array([[0] * (length - len(prompt)) + list(prompt) for prompt in prompts])
    cache = empty_cache(config, len(prompts), length + count + chunk, params["norm"].dtype)
    for start in range(0, length, PROMPT_CHUNK):
        piece = tokens[:, start : start + PROMPT_CHUNK]
        logits, cache = forward(config, params, cache, piece, start, padding)

    found = np.asarray(jnp.argmax(logits, axis=-1))[:, None]
    while found.shape[1] < count and not np.isin(found, list(ends)).any(axis=1).all():
        start = length + found.shape[1] - 1
        more, cache = decode(config, params, cache, found[:, -1], start, padding, chunk)
        found = np.hstack([found, more])
    before_the_end = np.isin(found, list(ends)).cumsum(axis=1) == 0
    return [row[keep][:count].tolist() for row, keep in zip(found, before_the_end, strict=True)]


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "folder", type=Path, help="holds config.json, tokenizer.json and the shards"
    )
    parser.add_argument("prompts", nargs="+", help="a user's message for each text of the batch")
    parser.add_argument("--tokens", type=int, default=256, help="the most tokens to generate")
    parser.add_argument("--devices", type=int, default=1, help="how many to spread the model over")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    args = parser.parse_args()

    settings = json.loads((args.folder / "config.json").read_bytes())
    config = Config.from_hugging_face(settings, args.devices)
    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0, only a compiled one encodes.
        tokenizer = tokenizer.compile()
    ends = {tokenizer.token_to_id(end) for end in ("<|return|>", "<|call|>", "<|endoftext|>")}
    params = load_params(config, args.folder, args.dtype)

    chats = [
        f"<|start|>user<|message|>{prompt}<|end|><|start|>assistant" for prompt in args.prompts
    ]
    prompts = [tokenizer.encode(chat).ids for chat in chats]
    replies = generate(config, params, prompts, args.tokens, ends - {None})
    for prompt, reply in zip(args.prompts, replies, strict=True):
        print(f"> {prompt}\n{tokenizer.decode(reply, skip_special_tokens=False)}\n")


if __name__ == "__main__":
    main()
