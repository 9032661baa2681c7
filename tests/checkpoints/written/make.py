"""Remakes the checkpoints beside this file with their own writers, from random weights.

    pip install torchao transformers accelerate comfy-kitchen 'mlx[cpu]' nvidia-modelopt amd-quark
    python tests/checkpoints/written/make.py [NAME ...]

Each folder gets `values.npz`, its weights as that writer decodes them. These were made with
comfy-kitchen 0.2.44, mlx 0.32.5, nvidia-modelopt 0.49, amd-quark 0.13 and torchao 0.18.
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


def llama():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, architectures=["LlamaForCausalLM"], **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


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


if __name__ == "__main__":
    for name in sys.argv[1:] or ["comfyui", "mlx", "modelopt", "quark", "torchao"]:
        folder = Path(__file__).parent / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        torch.manual_seed(0)
        values = {layer: np.array(w.tolist(), "f4") for layer, w in globals()[name](folder).items()}
        np.savez_compressed(folder / "values.npz", **values)
        (folder / "generation_config.json").unlink(missing_ok=True)
