"""The config.json of a quantised model, with the `quantization_config` that engines read."""

from collections.abc import Collection, Mapping
from typing import Any

from jax_fp4._checkpoints import layer_names
from jax_fp4._checkpoints.dialects.compressed_tensors import STORED_FORMATS
from jax_fp4_kernels.core.format import FORMATS

INPUT_SCALE = ".input_global_scale"

_GPT_OSS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def describe(
    config: dict[str, Any], shapes: Mapping[str, tuple[int, ...]], formats: Mapping[str, str]
) -> dict[str, Any]:
    """`config` for a checkpoint of arrays with these `shapes`, of which `formats` lists the FP4."""
    is_gpt_oss = any(len(shapes[name]) == 3 for name in formats)
    matrices = {name: formats.get(name) for name, shape in shapes.items() if len(shape) >= 2}
    settings = _GPT_OSS if is_gpt_oss else _compressed_tensors(matrices, shapes)
    return _without_quantization(config) | {"quantization_config": settings}


def _without_quantization(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    stale = "quantization_config", "compression_config", "quantization", "expert_dtype"
    return {key: _without_quantization(value) for key, value in config.items() if key not in stale}


def _compressed_tensors(matrices: dict[str, str | None], names: Collection[str]) -> dict[str, Any]:
    # The layers of each format, with and without a scale for quantising their inputs.
    targets: dict[tuple[str, bool], list[str]] = {}
    # A head that is tied to the embedding is a linear layer with no tensor of its own.
    dense = set() if matrices.get("lm_head.weight") else {"lm_head"}
    # transformers decodes experts by the first group whose pattern mentions any experts, even
    # shared ones. So the group of the routed experts must come first.
    for name, format in sorted(matrices.items(), key=lambda pair: ".experts." not in pair[0]):
        layer = name.removesuffix(".weight")
        if format:
            targets.setdefault((format, layer + INPUT_SCALE in names), []).append(layer)
        else:
            dense.add(layer)
    quantized = {layer for layers in targets.values() for layer in layers}
    ignore = layer_names.selectors(dense, quantized)
    if all(map(layer_names.IN_A_BLOCK.search, quantized)):  # Covers tied heads of any name, too.
        ignore.append(layer_names.OUTSIDE_THE_BLOCKS)

    def chosen(layers: list[str]) -> list[str]:
        rest = quantized.difference(layers)
        return layer_names.selectors(layers, rest) if rest else ["Linear"]

    groups = [
        {
            "targets": chosen(layers),
            "format": STORED_FORMATS[format],
            "weights": _rounding(format, dynamic=False),
        }
        | ({"input_activations": _rounding(format, dynamic="local")} if has_input_scale else {})
        for (format, has_input_scale), layers in targets.items()
    ]
    formats = {STORED_FORMATS[format] for format, _ in targets}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ignore,
        # Only transformers reads this. It then decodes the weights while loading them, to the
        # model's dtype. Otherwise it decodes them in the first forward pass, to bfloat16, which
        # breaks float32 models, PEFT and models that read a layer's `weight` directly. It would
        # decode every layer by the first group, though, and leave activations unquantised.
        "dequantize": len(groups) == 1 and "input_activations" not in groups[0],
    }


def _rounding(format: str, dynamic: bool | str) -> dict[str, Any]:
    has_global_scale = FORMATS[format].has_global_scale
    return {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "dynamic": dynamic,
        "group_size": FORMATS[format].block_size,
        "strategy": "tensor_group" if has_global_scale else "group",
        "scale_dtype": "torch.float8_e4m3fn" if has_global_scale else "torch.uint8",
    }
