"""What the benchmark times: sets of cases, and who competes in each."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from jax_fp4._cli.bench import models
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import ceil_div

PEERS = ("cublas", "humming", "humming:fp8")
_PRODUCT = (
    *("dense", "scaled_dot", "floor", *PEERS),
    *("ours", "ours:prepared", "ours:fp4", "ours:quantize", "ours:fp8", "ours:float16"),
)
_BRIEF = ("dense", "floor", "ours")
_WIDE = ("dense", "cublas", "humming", "ours", "ours:prepared")
_EXPERTS = ("dense", "floor", "cublas", "humming", "ours")
_LAYERS = ("dense", "ours", "ours:composed")
_DECODER = ("dense", "ours", "ours:by-hand", "ours:fp8")
_SCAN = ("dense", "dense:scan", "ours", "ours:scan", "ours:scan-unroll")
_CONVERT = ("copy", "ours:to-fp4", "ours:to-fp4-given", "ours:from-fp4")
_LATENCY = ("ours:cold", "ours:warm")
CONTENDERS = tuple(dict.fromkeys((*_PRODUCT, *_LAYERS, *_DECODER, *_SCAN, *_CONVERT, *_LATENCY)))

_DECODER_FORMAT = "nvfp4"
_NEEDS_FORMAT = {"humming:fp8": "mxfp4", "ours:to-fp4-given": "nvfp4"}


@dataclass(frozen=True)
class Case:
    """One benchmark: activations `[batch, m, k]` times weights `[batch, n, k]`.

    `batch` is also the number of experts, or of stacked layers. In the sets "layers", "decode" and
    "prefill", `m` is the number of tokens, and `n` and `k` describe the gate and up weights. In the
    last two, `label` names the model. `chosen` is the number of experts that each token goes to.
    """

    set: str
    format: str
    batch: int
    m: int
    n: int
    k: int
    label: str = ""
    chosen: int = 1

    @property
    def down(self) -> "Case":
        """The second product of a gated layer."""
        return replace(self, n=self.k, k=self.n // 2)

    @property
    def shape(self) -> str:
        sizes = (self.batch, self.m, self.n, self.k)
        return ",".join(map(str, sizes[self.batch == 1 :]))

    @property
    def packed_bytes(self) -> int:
        """The size of the weights, with their block scales."""
        block = FORMATS[self.format].block_size
        return self.batch * self.n * ceil_div(self.k, block) * (block // 2 + 1)

    @property
    def fewest_calls(self) -> int:
        """Enough calls in one timing to hide the clock's launch, but too few to heat the GPU."""
        return 4 if self.m >= 1024 else 16

    @property
    def contenders(self) -> tuple[str, ...]:
        names = {
            "wide": _WIDE,
            "fp8": ("dense", "cublas", "ours:fp8"),
            "models": _BRIEF,
            "experts": _EXPERTS,
            "layers": _LAYERS,
            "decode": _DECODER,
            "prefill": _DECODER,
            "backward": ("dense", "ours"),
            "scan": _SCAN,
            "convert": _CONVERT,
            "latency": _LATENCY,
        }.get(self.set, _PRODUCT)
        if self.set == "prefill" and self.format != _DECODER_FORMAT:
            return ("ours:fp8",)  # The format matters most to the FP8 tensor cores.
        if self.chosen > 1 and (self.set != "experts" or self.batch > 32):
            names = names[1:]  # XLA's `ragged_dot` runs every expert, so it is unfair.
        return tuple(n for n in names if _NEEDS_FORMAT.get(n, self.format) == self.format)


def products(name: str, formats: Iterable[str], shapes: Sequence[Sequence[int]]) -> list[Case]:
    """Cases from shapes given as (M, N, K) or (L, M, N, K)."""
    full = [(1, *shape)[-4:] for shape in shapes]
    return [Case(name, f, batch, m, n, k) for f in formats for batch, m, n, k in full]


_NV, _MX, _BOTH = ("nvfp4",), ("mxfp4",), ("mxfp4", "nvfp4")

WIDE_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 200, 256, 384, 512, 3000)
_WIDE_MODELS = 16


def wide(seed: int) -> list[Case]:
    """128 cases: one layer or shard of each of 16 models, at half of `WIDE_ROWS`.

    Each M gets four layers in each format.
    """
    rng, shards = random.Random(seed), models.shards()
    chosen = rng.sample(sorted({layer.model for layer in shards}), _WIDE_MODELS)
    found = []
    for i, model in enumerate(chosen):
        if i % 2 == 0:
            rows = rng.sample(WIDE_ROWS, len(WIDE_ROWS))
        _, name, n, k, _ = rng.choice([layer for layer in shards if layer.model == model])
        format, label = _BOTH[i // 2 % 2], f"{model} {name}"
        found += [Case("wide", format, 1, m, n, k, label) for m in sorted(rows[i % 2 :: 2])]
    return found


def fp8(seed: int) -> list[Case]:
    """Many rows by a layer of 30 MB or more from each of six models, in both formats."""
    rng, large = random.Random(seed), [x for x in models.shards() if x.n * x.k / 2 >= 30e6]
    chosen = rng.sample(sorted({layer.model for layer in large}), 6)
    layers = [rng.choice([x for x in large if x.model == model]) for model in chosen]
    return [
        Case("fp8", format, 1, m, n, k, f"{model} {name}")
        for model, name, n, k, _ in layers
        for format in _BOTH
        for m in (512, 3000)
    ]


_MODEL_FORMATS = {"Llama-3-8B": "nvfp4", "Qwen2.5-7B": "nvfp4", "gpt-oss-20b": "mxfp4"}

_TOKENS = (1, 16, 64, 256, 2048)
_DECODERS = ("Llama-3.2-3B", "Llama-3-8B", "Qwen3-14B", "Qwen3-30B-A3B")
_DEPTH = 16


def _decoders(name: str, formats: Sequence[str], tokens: Sequence[int]) -> list[Case]:
    return [
        Case(name, format, _DEPTH, m, 2 * t.ffn, t.hidden, model, t.chosen)
        for model, t in models.TRANSFORMERS.items()
        if model in _DECODERS
        for m in tokens
        for format in formats
    ]


SETS = {
    "gemv": products("gemv", _NV, [(1, 7168, 16384), (8, 1, 4096, 7168), (4, 1, 7168, 2048)]),
    "gemm": products("gemm", _NV, [(128, 7168, 16384), (128, 4096, 7168), (128, 7168, 2048)]),
    "amd": products(
        "amd",
        _MX,
        [
            (4, 2880, 512),
            (16, 2112, 7168),
            (32, 4096, 512),
            (32, 2880, 512),
            (64, 7168, 2048),
            (256, 3072, 1536),
        ],
    ),
    "sweep": products("sweep", _BOTH, [(m, 8192, 8192) for m in (1, 16, 64, 256, 1024, 4096)]),
    "cpu": products("cpu", _BOTH, [(m, 4096, 4096) for m in (1, 16, 64, 512)]),
    "wide": wide(0),
    "fp8": fp8(0),
    "models": [
        Case("models", _MODEL_FORMATS[model], 1, m, n, k, f"{model} {name}")
        for model, name, n, k, _ in models.LAYERS
        if model in _MODEL_FORMATS and n != k
        for m in (1, 64, 2048)
    ],
    "convert": products("convert", _BOTH, [(1, 8192, 8192)]),
    "latency": products("latency", _NV, [(m, 4096, 4096) for m in (1, 64, 2048)]),
    "backward": products("backward", _BOTH, [(4096, 8192, 8192)]),
    "scan": products("scan", _NV, [(32, 1, 4096, 4096)]),
    "experts": [
        Case("experts", g.format, g.experts, tokens * g.chosen, n, k, f"{g.model} {name}", g.chosen)
        for g in models.MIXTURES
        for name, n, k in (("gate_up", 2 * g.ffn, g.hidden), ("down", g.hidden, g.ffn))
        for tokens in _TOKENS
    ],
    "layers": [
        Case("layers", g.format, g.experts, tokens, 2 * g.ffn, g.hidden, g.model, g.chosen)
        for g in (models.MLP, *models.MIXTURES)
        for tokens in _TOKENS
    ],
    "decode": _decoders("decode", [_DECODER_FORMAT], (1, 16, 64)),
    "prefill": _decoders("prefill", _BOTH, (2048,)),
}
STANDARD = ("gemv", "gemm", "amd", "sweep")
