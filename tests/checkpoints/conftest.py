import json
import os
import types

import ml_dtypes
import numpy as np
import pytest

import oracle

# No test may reach the hub. Where the `kernels` package is installed, transformers would otherwise
# download kernels for gpt-oss instead of decoding its weights.
os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}

LAYER = "model.layers.0.up"
E4M3 = ml_dtypes.float8_e4m3fn


def compressed_tensors(format):
    group = {"weights": {"type": "float", "num_bits": 4, "group_size": oracle.BLOCK[format]}}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{format}-pack-quantized",
        "config_groups": {"group_0": group},
    }


def stored_as(scheme):
    """The tensors and the quantization_config of a one-layer checkpoint, and its weight."""
    format = "nvfp4" if scheme in ("modelopt", "ct_nvfp4") else "mxfp4"
    shape = (3, 8, 64) if scheme == "gpt_oss" else (8, 64)
    data, scales, g = oracle.random_parts(0, shape, format)
    if scheme == "modelopt":
        tensors = {"weight": data, "weight_scale": scales.view(E4M3), "weight_scale_2": g}
        tensors["input_scale"] = np.array(0.25, np.float32)
        config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    elif scheme == "ct_nvfp4":
        tensors = {"weight_packed": data, "weight_scale": scales.view(E4M3)}
        tensors["weight_global_scale"] = 1 / g[None]
        tensors["input_global_scale"] = np.array([4], np.float32)
        config = compressed_tensors(format)
    elif scheme == "ct_mxfp4":
        tensors, config = (
            {"weight_packed": data, "weight_scale": scales},
            compressed_tensors(format),
        )
    elif scheme == "quark":
        tensors = {"weight": data, "weight_scale": scales}
        weight = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}
        config = {"quant_method": "quark", "global_quant_config": {"weight": weight}}
    else:
        tensors = {"weight_blocks": data.reshape(3, 8, 2, 16), "weight_scales": scales}
        config = {"quant_method": "mxfp4"}
    tensors = {f"{LAYER}.{name}": tensor for name, tensor in tensors.items()}
    tensors["lm_head.weight"] = oracle.random_dense(1, (4, 64))[0]
    return tensors, config, oracle.decode(data, scales, format, g)


@pytest.fixture
def checkpoint(tmp_path):
    """Makes a checkpoint of a scheme. Change `.tensors` or `.config`, then call `.write()`."""
    save_file = pytest.importorskip("safetensors.numpy").save_file

    def make(scheme):
        made = types.SimpleNamespace(folder=tmp_path / scheme, name=f"{LAYER}.weight")
        made.tensors, made.config, made.values = stored_as(scheme)

        def write(shards=1):
            made.folder.mkdir(exist_ok=True)
            config = {"quantization_config": made.config} if made.config else {}
            (made.folder / "config.json").write_text(json.dumps(config, indent=1))
            places = {}
            for i in range(shards):
                file = f"model{f'-{i + 1:05}-of-{shards:05}' * (shards > 1)}.safetensors"
                tensors = dict(list(made.tensors.items())[i::shards])
                save_file(tensors, made.folder / file)
                places |= dict.fromkeys(tensors, file)
            if shards > 1:
                index = json.dumps({"weight_map": places})
                (made.folder / "model.safetensors.index.json").write_text(index)
            return made.folder

        made.write = write
        return made

    return make
