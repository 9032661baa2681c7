"""Remakes the checkpoints beside this file with their own writers, from random weights.

    pip install torchao transformers accelerate comfy-kitchen 'mlx[cpu]' nvidia-modelopt amd-quark
    pip install compressed-tensors
    python tests/checkpoints/written/make.py [NAME ...]

Each folder gets `values.npz`, its weights as that writer decodes them. These were made with
comfy-kitchen 0.2.44, mlx 0.32.5, nvidia-modelopt 0.49, amd-quark 0.13, torchao 0.18 and
compressed-tensors 0.21.
"""

import copy
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

LAYERS = ["model.layers.0.mlp.down_proj.weight", "model.layers.0.self_attn.o_proj.weight"]


def weight(*shape):
    return torch.randn(shape) * torch.rand(*shape[:-1], 1) * (torch.rand(shape[-1]) + 0.1) / 20


def llama(inner=64, family="Llama"):
    import transformers

    sizes = {
        "hidden_size": 32,
        "intermediate_size": inner,
        "num_attention_heads": 2,
        "vocab_size": 8,
    }
    config = getattr(transformers, f"{family}Config")(
        num_hidden_layers=1, architectures=[f"{family}ForCausalLM"], **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def mlx(folder):
    import mlx.core as mx

    modes = [("mxfp4", 32, 4), ("nvfp4", 16, 4), ("mxfp8", 32, 8)]
    tensors, values, config = {}, {}, {"group_size": 32, "bits": 4, "mode": "mxfp4"}
    for mode, group, bits in modes + [("affine", 64, bits) for bits in (2, 3, 4, 5, 6, 8)]:
        w = mx.array(weight(*(() if mode == "nvfp4" else (2,)), 3, 128).numpy())
        layer, options = f"{mode}_{bits}", {"group_size": group, "bits": bits, "mode": mode}
        config[layer] = dict(options)
        if mode == "nvfp4":
            options["global_scale"] = tensors[f"{layer}.global_scale"] = mx.abs(w).max()
        parts = mx.quantize(w, **options)
        for name, part in zip(("weight", "scales", "biases"), parts, strict=False):
            tensors[f"{layer}.{name}"] = part
        values[f"{layer}.weight"] = mx.dequantize(*parts, **options, dtype=mx.float32)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps({"quantization": config}))
    return values


def comfyui(folder):
    from comfy_kitchen.tensor import QuantizedTensor

    tensors, values = {}, {}
    for format, layout, shape in [
        ("nvfp4", "TensorCoreNVFP4Layout", (144, 80)),
        ("mxfp8", "TensorCoreMXFP8Layout", (64, 64)),
        ("float8_e4m3fn", "TensorCoreFP8Layout", (4, 64)),
        ("int8_tensorwise", "TensorWiseINT8Layout", (4, 64)),
    ]:
        q = QuantizedTensor.from_float(weight(*shape), layout)
        marker = json.dumps({"format": format}).encode()
        tensors |= q.state_dict(f"{format}.weight")
        tensors[f"{format}.comfy_quant"] = torch.tensor(list(marker), dtype=torch.uint8)
        values[f"{format}.weight"] = q.dequantize()
    save_file(tensors, folder / "model.safetensors")
    return values


def torchao(folder):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import Float8Tensor

    weights = {"fp8.weight": Float8Tensor.from_hp(weight(4, 64))}
    for swizzled in False, True:
        options = {"is_swizzled_scales": swizzled}
        for name, dtype in ("mxfp4", torch.float4_e2m1fn_x2), ("mxfp8", torch.float8_e4m3fn):
            weights[f"{name}_{swizzled}.weight"] = MXTensor.to_mx(weight(40, 64), dtype, **options)
        options["per_tensor_scale"] = torch.tensor(1e-4) if swizzled else None
        weights[f"nvfp4_{swizzled}.weight"] = NVFP4Tensor.to_nvfp4(weight(40, 80), **options)
    tensors, metadata = flatten_tensor_state_dict(weights)
    save_file(tensors, folder / "model.safetensors", metadata)
    return {name: w.dequantize(torch.float32) for name, w in weights.items()}


def modelopt(folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.nn import TensorQuantizer
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    TensorQuantizer._fake_quantize = lambda self, x: x  # It needs CUDA, and export does not use it.
    recipe, model = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG), llama()
    for part in "weight", "input":
        fp8 = {"num_bits": (4, 3), "axis": None}
        recipe["quant_cfg"].append({"quantizer_name": f"*self_attn*{part}_quantizer", "cfg": fp8})
    mtq.quantize(model, recipe, lambda model: model(torch.arange(8)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    state, (four, eight) = model.state_dict(), LAYERS
    scales = {"scale": state[f"{four}_scale"], "double_scale": state[f"{four}_scale_2"]}
    packed = NVFP4QTensor(torch.Size((32, 64)), torch.float32, state[four])
    return {
        four: packed.dequantize(block_sizes={-1: 16}, **scales),
        eight: from_quantized_weight(state[eight], state[f"{eight}_scale"], "fp8", torch.float32),
    }


def quark(folder):
    sys.modules["aiter"] = None  # Optional to Quark, and it cannot be imported without ROCm.
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    recipe = LLMTemplate.get("llama").get_config("nvfp4", layer_config={"*self_attn*": "fp8"})
    quantizer = ModelQuantizer(recipe)
    batches = torch.utils.data.DataLoader(torch.arange(8)[None])
    model = quantizer.quantize_model(llama(), batches)
    layers = {name: model.get_submodule(name.removesuffix(".weight")) for name in LAYERS}
    values = {name: layer.get_quant_weight(layer.weight).clone() for name, layer in layers.items()}
    export_safetensors(quantizer.freeze(model), str(folder))
    return values


def responses(model, names=(*LAYERS, "model.layers.0.mlp.up_proj.weight")):
    """Each layer's weight with its transform folded in: what the layer gives for unit inputs."""
    layers = {name: model.get_submodule(name.removesuffix(".weight")) for name in names}
    return {name: layer(torch.eye(layer.in_features)).T for name, layer in layers.items()}


def modelopt_awq(folder, recipe="NVFP4_AWQ_LITE_CFG"):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.nn import TensorQuantizer
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def rounded(quantizer, x):
        """Its own rounding needs CUDA, so this rounds as its export does, and only weights."""
        if not any(quantizer is getattr(m, "weight_quantizer", None) for m in model.modules()):
            return x
        amax = x.abs().max() if quantizer.amax is None else quantizer.amax
        packed, scale, factor = NVFP4QTensor.quantize(x, 16, None, amax.float() / (6 * 448))
        return packed.dequantize(block_sizes={-1: 16}, scale=scale, double_scale=factor)

    TensorQuantizer._fake_quantize = rounded
    # For Llama itself, the export would fold each input scale into the layer before.
    recipe, model = copy.deepcopy(getattr(mtq, recipe)), llama(family="Arcee")
    if "lowrank" in recipe["algorithm"]:
        recipe["algorithm"]["lowrank"] = 4
    mtq.quantize(model, recipe, lambda model: model(torch.arange(8)[None]))
    values = responses(model, LAYERS)  # The export smooths the other layers again.
    export_hf_checkpoint(model, export_dir=folder)
    return values


def modelopt_svdquant(folder):
    return modelopt_awq(folder, "NVFP4_SVDQUANT_DEFAULT_CFG")


def quark_rotation(folder):
    sys.modules["aiter"] = None
    from quark.torch import ModelQuantizer, export_safetensors
    from quark.torch.quantization.config import config as quark

    at = "model.layers.layer_id"
    norms = {
        "input_layernorm": [f"self_attn.{part}_proj" for part in "qkv"],
        "post_attention_layernorm": ["mlp.up_proj", "mlp.gate_proj"],
    }
    layers = [
        {
            "prev_modules": [f"{at}.self_attn.o_proj"],
            "norm_module": f"{at}.{norm}",
            "next_modules": [f"{at}.{name}" for name in names],
        }
        for norm, names in norms.items()
    ]
    rotation = quark.RotationConfig(
        scaling_layers={"first_layer": layers, "middle_layers": layers, "last_layer": []},
        model_decoder_layers="model.layers",
        online_r1_rotation=True,
        r4=True,
    )
    weights = quark.OCP_MXFP4Spec(ch_axis=-1, is_dynamic=False).to_quantization_spec()
    recipe = quark.QConfig(
        quark.QLayerConfig(weight=weights), exclude=["lm_head"], algo_config=[rotation]
    )
    quantizer = ModelQuantizer(recipe)
    # A Hadamard matrix of size 96 is not symmetric, so a transposed one would be noticed.
    model = quantizer.quantize_model(llama(96), torch.utils.data.DataLoader(torch.arange(8)[None]))
    values = responses(model)
    export_safetensors(quantizer.freeze(model), str(folder))
    return values


def compressed_hadamard(folder):
    from compressed_tensors import ModelCompressor, quantization, transform
    from compressed_tensors.quantization.utils import calculate_qparams

    def group(targets, inverse, **options):
        uses = [
            transform.TransformArgs(targets=targets, location=place, inverse=flip, ignore="lm_head")
            for place, flip in (("input", inverse), ("weight_input", not inverse))
        ]
        return transform.TransformScheme(apply=uses, **options)

    model = llama()
    groups = {
        "u": group(["re:.*attn.*proj"], True, type="random-hadamard", head_dim=16, randomize=True),
        "v": group(["re:.*mlp.*proj"], False, type="hadamard", head_dim=32),
    }
    transform.apply_transform_config(model, transform.TransformConfig(config_groups=groups))
    scheme = quantization.preset_name_to_scheme("MXFP4A16", ["Linear"])
    recipe = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, recipe)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            blocks = layer.weight.unflatten(1, (-1, 32))
            scales, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights)
            layer.weight_scale.data = scales
    values = responses(model)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return values


WRITERS = [comfyui, mlx, modelopt, quark, torchao]
WRITERS += [modelopt_awq, modelopt_svdquant, quark_rotation, compressed_hadamard]

if __name__ == "__main__":
    for name in sys.argv[1:] or [writer.__name__ for writer in WRITERS]:
        folder = Path(__file__).parent / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        torch.manual_seed(0)
        values = {layer: np.array(w.tolist(), "f4") for layer, w in globals()[name](folder).items()}
        np.savez_compressed(folder / "values.npz", **values)
        (folder / "generation_config.json").unlink(missing_ok=True)
