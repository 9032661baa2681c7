"""Writes a compressed-tensors checkpoint: shards, their index, config.json and a tokeniser."""

import fnmatch
import json
import math
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from jax import ShapeDtypeStruct

from jax_fp4._arrays.array import FP4Array
from jax_fp4._checkpoints import engines, files, safetensors_file
from jax_fp4._checkpoints.dialects.compressed_tensors import STORED_FORMATS
from jax_fp4_kernels.core.atomic import remove_abandoned_stages, staged_folder
from jax_fp4_kernels.core.format import FORMATS

# Tokenisers, templates and licences go along unchanged. Code and other weights do not.
COMPANIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "LICENSE*", "NOTICE*")
_OF_OTHER_WEIGHTS = (files.MODELOPT_CONFIG, "adapter_config.json")
INPUT_SCALE = ".input_global_scale"


@dataclass(frozen=True)
class Item:
    """One array to write, which is made only when its turn comes.

    Attributes:
        kind: its FP4 format, or its dtype.
        make: gives it. An FP4 weight is plain `[N, K]` with NumPy leaves, and NVFP4 has one global
            scale.
    """

    name: str
    shape: tuple[int, ...]
    kind: str | np.dtype[Any]
    make: Callable[[], Any]

    @property
    def format(self) -> str | None:
        return self.kind if isinstance(self.kind, str) else None

    @property
    def likes(self) -> dict[str, ShapeDtypeStruct]:
        """The tensors that store it."""
        if self.format is None:
            return {self.name: ShapeDtypeStruct(self.shape, self.kind)}
        (n, k), is_nvfp4 = self.shape, self.format == "nvfp4"
        scale_dtype = ml_dtypes.float8_e4m3fn if is_nvfp4 else np.uint8
        return {
            f"{self.name}_packed": ShapeDtypeStruct((n, k // 2), np.uint8),
            f"{self.name}_scale": ShapeDtypeStruct(
                (n, k // FORMATS[self.format].block_size), scale_dtype
            ),
        } | ({f"{self.name}_global_scale": ShapeDtypeStruct((1,), np.float32)} if is_nvfp4 else {})

    @property
    def nbytes(self) -> int:
        return sum(math.prod(like.shape) * like.dtype.itemsize for like in self.likes.values())

    def tensors(self) -> list[tuple[str, Any]]:
        array = self.make()
        if not isinstance(array, FP4Array):
            return [(self.name, array)]
        divisor = [] if array.global_scale is None else [np.float32(1) / array.global_scale]
        return list(zip(self.likes, [array.data, array.scales, *divisor], strict=True))


def new_folder(path: str | os.PathLike[str]) -> Path:
    folder = Path(path).expanduser().resolve()
    remove_abandoned_stages(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists. Name a new or empty folder for the output.")
    return folder


def model_types(config: dict[str, Any]) -> list[Any]:
    sections = (section for section in (config, *config.values()) if isinstance(section, dict))
    return [section.get("model_type") for section in sections]


def write(
    folder: Path, shards: Sequence[Sequence[Item]], config: dict[str, Any], source: Path | None
) -> None:
    """Writes `folder`, whole or not at all, with the companions of the folder `source`."""
    items = [item for shard in shards for item in shard]
    names = [f"model-{i:05}-of-{len(shards):05}.safetensors" for i in range(1, len(shards) + 1)]
    places: dict[str, str] = {}
    for name, shard in zip(names, shards, strict=True):
        for tensor in (tensor for item in shard for tensor in item.likes):
            if tensor in places:
                raise ValueError(f"Two arrays would both be stored as {tensor!r}. Keep one.")
            places[tensor] = name
    described = _without_quantization(config) | {"quantization_config": _description(items)}
    texts = {files.CONFIG: json.dumps(described, indent=2)}
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(i.nbytes for i in items)}, "weight_map": places}
        texts[files.INDEX] = json.dumps(index, indent=2, sort_keys=True)

    with staged_folder(folder, last=files.CONFIG) as stage:
        for name, shard in zip(names if len(shards) > 1 else [files.SINGLE], shards, strict=True):
            likes = {tensor: like for item in shard for tensor, like in item.likes.items()}
            tensors = (pair for item in shard for pair in item.tensors())
            with (stage / name).open("xb") as stream:
                safetensors_file.write(stream, likes, tensors, {"format": "pt"})
        for file in source.iterdir() if source else []:
            if file.is_file() and _is_companion(file.name):
                shutil.copyfile(file, stage / file.name)
        for name, text in texts.items():
            (stage / name).write_text(text + "\n")


def _is_companion(name: str) -> bool:
    if name.startswith(".") or name.endswith(".index.json") or name in _OF_OTHER_WEIGHTS:
        return False
    return any(fnmatch.fnmatch(name, pattern) for pattern in COMPANIONS)


def _without_quantization(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    stale = "quantization_config", "compression_config", "quantization", "expert_dtype"
    return {key: _without_quantization(value) for key, value in config.items() if key not in stale}


def _description(items: list[Item]) -> dict[str, Any]:
    """The `quantization_config`."""
    names = {item.name for item in items}
    matrices = {item.name: item.format for item in items if len(item.shape) >= 2}
    engines.warn_of_mixed_groups(matrices)
    targets: dict[tuple[str, bool], list[str]] = {}
    # A head that is tied to the embedding is a linear layer with no tensor of its own.
    dense = set() if matrices.get("lm_head.weight") else {"lm_head"}
    # transformers decodes experts by the first group whose pattern mentions any, shared or not.
    for name, format in sorted(matrices.items(), key=lambda pair: ".experts." not in pair[0]):
        layer = name.removesuffix(".weight")
        if format:
            targets.setdefault((format, layer + INPUT_SCALE in names), []).append(layer)
        else:
            dense.add(layer)
    quantized = {layer for layers in targets.values() for layer in layers}
    ignore = engines.selectors(dense, quantized)
    if all(map(engines.IN_A_BLOCK.search, quantized)):  # Covers tied heads of any name, too.
        ignore.append(engines.OUTSIDE_THE_BLOCKS)

    def chosen(layers: list[str]) -> list[str]:
        rest = quantized.difference(layers)
        return engines.selectors(layers, rest) if rest else ["Linear"]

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
    }


def _rounding(format: str, dynamic: bool | str) -> dict[str, Any]:
    return {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "dynamic": dynamic,
        "group_size": FORMATS[format].block_size,
        "strategy": "tensor_group" if format == "nvfp4" else "group",
        "scale_dtype": "torch.float8_e4m3fn" if format == "nvfp4" else "torch.uint8",
    }
