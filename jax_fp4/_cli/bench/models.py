"""The sizes of public models' layers, as their `config.json` files give them."""

from typing import NamedTuple


class Layer(NamedTuple):
    """Weights `[k, n]`. Tensor parallelism shards `axis`, unless that is None."""

    model: str
    name: str
    n: int
    k: int
    axis: str | None


class Transformer(NamedTuple):
    """A decoder layer. `head` is the size of a head, and each token goes to `chosen` experts."""

    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head: int
    experts: int = 1
    chosen: int = 1


TRANSFORMERS = {
    "Llama-3.2-1B": Transformer(2048, 8192, 32, 8, 64),
    "Llama-3.2-3B": Transformer(3072, 8192, 24, 8, 128),
    "Llama-3-8B": Transformer(4096, 14336, 32, 8, 128),
    "Llama-3-70B": Transformer(8192, 28672, 64, 8, 128),
    "Qwen2.5-7B": Transformer(3584, 18944, 28, 4, 128),
    "Qwen2.5-72B": Transformer(8192, 29568, 64, 8, 128),
    "Qwen3-4B": Transformer(2560, 9728, 32, 8, 128),
    "Qwen3-14B": Transformer(5120, 17408, 40, 8, 128),
    "Qwen3-32B": Transformer(5120, 25600, 64, 8, 128),
    "Mistral-Small-24B": Transformer(5120, 32768, 32, 8, 128),
    "Gemma-2-9B": Transformer(3584, 14336, 16, 8, 256),
    "Gemma-3-12B": Transformer(3840, 15360, 16, 8, 256),
    "Gemma-3-27B": Transformer(5376, 21504, 32, 16, 128),
    "Phi-4": Transformer(5120, 17920, 40, 10, 128),
    "GLM-4-9B": Transformer(4096, 13696, 32, 2, 128),
    "gpt-oss-20b": Transformer(2880, 2880, 64, 8, 64),
    "Qwen3-30B-A3B": Transformer(2048, 768, 32, 4, 128, experts=128, chosen=8),
}


def _linear_layers(model: str, t: Transformer) -> list[Layer]:
    """A model's layers, with q, k and v joined and gate and up joined, as servers run them."""
    return [
        Layer(model, "qkv", (t.heads + 2 * t.kv_heads) * t.head, t.hidden, "n"),
        Layer(model, "out", t.hidden, t.heads * t.head, "k"),
        Layer(model, "gate_up", 2 * t.ffn, t.hidden, "n"),
        Layer(model, "down", t.hidden, t.ffn, "k"),
    ]


LAYERS = (
    *(x for name, t in TRANSFORMERS.items() if t.experts == 1 for x in _linear_layers(name, t)),
    Layer("DeepSeek-V3", "qkv_a", 2112, 7168, None),
    Layer("DeepSeek-V3", "q_b", 24576, 1536, "n"),
    Layer("DeepSeek-V3", "out", 7168, 16384, "k"),
    Layer("DeepSeek-V3", "gate_up", 36864, 7168, "n"),
    Layer("DeepSeek-V3", "down", 7168, 18432, "k"),
)


class Gated(NamedTuple):
    """A gated layer, in the format that its model is published or commonly served in."""

    model: str
    format: str
    hidden: int
    ffn: int
    experts: int = 1
    chosen: int = 1


MLP = Gated("Llama-3-8B", "nvfp4", 4096, 14336)
MIXTURES = (
    Gated("gpt-oss-20b", "mxfp4", 2880, 2880, 32, 4),
    Gated("Qwen3-30B-A3B", "nvfp4", 2048, 768, 128, 8),
)


def shards() -> list[Layer]:
    """Every layer, and its 2-way and 4-way shards if they hold whole blocks of both formats."""
    found = list(LAYERS)
    for layer in LAYERS:
        for ways in (2, 4) if layer.axis else ():
            n, k = (layer.n // ways, layer.k) if layer.axis == "n" else (layer.n, layer.k // ways)
            if k % 32 == 0:
                found.append(layer._replace(name=f"{layer.name}/{ways}", n=n, k=k))
    return found
