"""NVFP4 weights as torchao stores them, which is the form of them that diffusers reads.

The weight `L.weight` becomes the tensors `L._weight_qdata`, `L._weight_scale` and
`L._weight_per_tensor_scale`. The header of every shard describes every array of the model.
"""

import json
from collections.abc import Collection, Iterable

PARTS = ("qdata", "scale", "per_tensor_scale")
SETTINGS = {
    "quant_method": "torchao",
    "quant_type": {"default": {"_type": "NVFP4WeightOnlyConfig", "_version": 1, "_data": {}}},
}

_WEIGHT = {
    "_type": "NVFP4Tensor",
    "_data": {
        "block_size": 16,
        "is_swizzled_scales": False,
        "use_triton_kernel": False,
        "act_quant_kwargs": None,
        "orig_dtype": {"_type": "torch.dtype", "_data": "bfloat16"},
    },
    "_tensor_data_names": PARTS,
}


def tensor_names(weight: str) -> list[str]:
    return [f"{weight.removesuffix('weight')}_weight_{part}" for part in PARTS]


def metadata(names: Iterable[str], quantized: Collection[str]) -> dict[str, str]:
    records = {name: _WEIGHT if name in quantized else {"_type": "Tensor"} for name in names}
    described = {name: json.dumps(record) for name, record in records.items()}
    return described | {"tensor_names": json.dumps(list(records))}
