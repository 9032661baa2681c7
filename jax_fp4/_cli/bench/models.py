"""The sizes of public models' layers, as their `config.json` files give them."""

from typing import NamedTuple


class Layer(NamedTuple):
    """Weights `[k, n]`. Tensor parallelism cuts `axis`, or with None keeps them whole."""

    model: str
    name: str
    n: int
    k: int
    axis: str | None


def _transformer(model: str, hidden: int, ffn: int, heads: int, kv: int, head: int) -> list[Layer]:
    """With q, k and v fused, and gate and up, as servers run them."""
    return [
        Layer(model, "qkv", (heads + 2 * kv) * head, hidden, "n"),
        Layer(model, "out", hidden, heads * head, "k"),
        Layer(model, "gate_up", 2 * ffn, hidden, "n"),
        Layer(model, "down", hidden, ffn, "k"),
    ]


LAYERS = (
    *_transformer("Llama-3.2-1B", 2048, 8192, 32, 8, 64),
    *_transformer("Llama-3.2-3B", 3072, 8192, 24, 8, 128),
    *_transformer("Llama-3-8B", 4096, 14336, 32, 8, 128),
    *_transformer("Llama-3-70B", 8192, 28672, 64, 8, 128),
    *_transformer("Qwen2.5-7B", 3584, 18944, 28, 4, 128),
    *_transformer("Qwen2.5-72B", 8192, 29568, 64, 8, 128),
    *_transformer("Qwen3-4B", 2560, 9728, 32, 8, 128),
    *_transformer("Qwen3-14B", 5120, 17408, 40, 8, 128),
    *_transformer("Qwen3-32B", 5120, 25600, 64, 8, 128),
    *_transformer("Mistral-Small-24B", 5120, 32768, 32, 8, 128),
    *_transformer("Gemma-2-9B", 3584, 14336, 16, 8, 256),
    *_transformer("Gemma-3-12B", 3840, 15360, 16, 8, 256),
    *_transformer("Gemma-3-27B", 5376, 21504, 32, 16, 128),
    *_transformer("Phi-4", 5120, 17920, 40, 10, 128),
    *_transformer("GLM-4-9B", 4096, 13696, 32, 2, 128),
    *_transformer("gpt-oss-20b", 2880, 2880, 64, 8, 64),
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
    """Every layer whole, and cut 2 and 4 ways wherever that cuts no block of either format."""
    found = list(LAYERS)
    for layer in LAYERS:
        for ways in (2, 4) if layer.axis else ():
            n, k = (layer.n // ways, layer.k) if layer.axis == "n" else (layer.n, layer.k // ways)
            if k % 32 == 0:
                found.append(layer._replace(name=f"{layer.name}/{ways}", n=n, k=k))
    return found
