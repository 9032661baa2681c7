"""How other tools store an FP4 weight in safetensors, and which tool wrote a checkpoint."""

import functools
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jax_fp4._arrays.array import FP4Array
from jax_fp4._checkpoints.files import read_json
from jax_fp4._checkpoints.stored import Entry, Stored, host_array, read_global_scale
from jax_fp4_kernels.core.problem import BLOCK


@dataclass(frozen=True)
class Scheme:
    """The tensors of one weight, as suffixes to the dense weight's name.

    Attributes:
        divides: whether values are divided by the global scale.
        block_axis: whether the data is `[..., N, blocks, bytes]`, and not `[..., N, K/2]`.
    """

    title: str
    format: str
    data: str
    scales: str
    global_scale: str | None = None
    divides: bool = False
    block_axis: bool = False


MODELOPT = Scheme("ModelOpt NVFP4", "nvfp4", "", "_scale", "_scale_2")
QUARK = Scheme("Quark MXFP4", "mxfp4", "", "_scale")
GPT_OSS = Scheme("gpt-oss MXFP4", "mxfp4", "_blocks", "_scales", block_axis=True)
GPT_OSS_ORIGINAL = replace(GPT_OSS, data=".blocks", scales=".scales")
COMPRESSED_TENSORS = {
    "nvfp4-pack-quantized": Scheme(
        "compressed-tensors NVFP4", "nvfp4", "_packed", "_scale", "_global_scale", divides=True
    ),
    "mxfp4-pack-quantized": Scheme("compressed-tensors MXFP4", "mxfp4", "_packed", "_scale"),
}

_SCALE_DTYPES = {"nvfp4": ("float8_e4m3fn",), "mxfp4": ("uint8", "float8_e8m0fnu")}
# A tensor with such a name changes what a weight means, so none may be left over.
_WEIGHT_PART = re.compile(
    r".*(weight_(packed|scale|scale_2|scale_inv|global_scale|zero_point|g_idx)|pre_quant_scale)"
)
_SUPPORTED = "ModelOpt NVFP4, compressed-tensors NVFP4 and MXFP4, Quark MXFP4 and gpt-oss"


class _UnknownScheme(Exception):
    """Its message is the setting that is not understood."""


def entries(tensors: dict[str, Stored], folder: Path) -> list[Entry]:
    """The arrays that `tensors` make, by the configuration in `folder`."""
    declared = declared_config(folder)
    if declared is None:
        schemes = _schemes_by_name(tensors)
        context = f"no quantization_config in {folder / 'config.json'} says how to read it"
    else:
        file, config = declared
        try:
            schemes = _schemes_by_config(config)
        except _UnknownScheme as setting:
            packed = [t.name for t in tensors.values() if t.dtype.kind in "iu"]
            packed += [t.name for t in tensors.values() if t.dtype.itemsize == 1]
            raise ValueError(
                f"{file}: {setting}, so {f'tensor {packed[0]!r}' if packed else 'the weights'} "
                f"cannot be decoded. The schemes that are read are {_SUPPORTED}."
            ) from None
        context = f"{file} declares {' and '.join(scheme.title for scheme in schemes)}"

    left = dict(tensors)
    found = []
    for data in tensors.values():
        fitting = [scheme for scheme in schemes if _is_data(data, scheme, tensors)]
        if fitting:
            # Where a model mixes formats, the dtype of a weight's scales tells which it has.
            scheme = max(fitting, key=functools.partial(_has_scales, data, tensors))
            found.append(_weight(data, scheme, tensors))
            for part in found[-1].parts:
                left.pop(part.name, None)
    for tensor in left.values():
        if _is_part(tensor, schemes, declared is not None):
            raise tensor.fault(
                f"is part of a quantised weight, but {context}. Either the weight's other tensors "
                "are missing, or the configuration is not this checkpoint's own."
            )
    return found + [Entry.dense(tensor) for tensor in left.values()]


def declared_config(folder: Path) -> tuple[Path, Any] | None:
    """The file in `folder` that describes a quantisation, and the description."""
    file = folder / "config.json"
    if file.exists():
        config = read_json(file)
        for section in config, _dig(config, "text_config"):
            if found := _dig(section, "quantization_config"):
                return file, found
    file = folder / "hf_quant_config.json"
    if not file.exists():
        return None
    config = read_json(file)
    return file, config.get("quantization", config)


def _dig(config: Any, *keys: str) -> Any:
    for key in keys:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def _expect(config: Any, **allowed: tuple[Any, ...]) -> None:
    for key, values in allowed.items():
        if _dig(config, key) not in values:
            wanted = " or ".join(repr(value) for value in values if value is not None)
            raise _UnknownScheme(f"{key} is {_dig(config, key)!r:.100} and not {wanted}")


def _sections(config: Any, key: str) -> list[Any]:
    found = _dig(config, key) or {}
    if not isinstance(found, dict):
        raise _UnknownScheme(f"{key} is {found!r:.100}")
    return list(found.values())


def _schemes_by_config(config: Any) -> list[Scheme]:
    method = _dig(config, "quant_method")
    if method in ("modelopt", "modelopt_fp4") or (method is None and _dig(config, "quant_algo")):
        _expect(config, quant_algo=("NVFP4", "W4A16_NVFP4"), group_size=(16, None))
        return [MODELOPT]
    if method == "mxfp4":
        return [GPT_OSS]
    if method == "quark":
        overrides = _sections(config, "layer_quant_config")
        overrides += _sections(config, "layer_type_quant_config")
        weights = [_dig(layer, "weight") for layer in overrides if _dig(layer, "weight")]
        for weight in _dig(config, "global_quant_config", "weight"), *weights:
            _expect(weight, dtype=("fp4",), group_size=(32,), scale_format=("e8m0",))
        return [QUARK]
    if method == "compressed-tensors":
        return _compressed_tensors_schemes(config)
    raise _UnknownScheme(f"quant_method is {method!r:.100}")


def _compressed_tensors_schemes(config: dict[str, Any]) -> list[Scheme]:
    if config.get("transform_config"):
        raise _UnknownScheme("transform_config rotates the weights")
    _expect(config.get("sparsity_config"), format=("dense", None))
    groups = [group for group in _sections(config, "config_groups") if _dig(group, "weights")]
    schemes = []
    for group in groups or [config]:
        section = group if group.get("format") else config
        _expect(section, format=tuple(COMPRESSED_TENSORS))
        schemes.append(COMPRESSED_TENSORS[section["format"]])
        _expect(
            group.get("weights"),
            type=("float", None),
            num_bits=(4, None),
            group_size=(BLOCK[schemes[-1].format], None),
        )
    return list(dict.fromkeys(schemes))


def _schemes_by_name(tensors: dict[str, Stored]) -> list[Scheme]:
    """The schemes that tensor names prove. Those of the other MXFP4 writers are INT4's too."""
    schemes = [GPT_OSS, GPT_OSS_ORIGINAL]
    for scheme in MODELOPT, COMPRESSED_TENSORS["nvfp4-pack-quantized"]:
        if any(name.endswith(f"weight{scheme.global_scale}") for name in tensors):
            return [*schemes, scheme]
    return schemes


def _is_data(tensor: Stored, scheme: Scheme, tensors: dict[str, Stored]) -> bool:
    if scheme.block_axis:
        packed = tensor.dtype == np.uint8 and tensor.shape[2:][-1:] == (16,)
        return packed and tensor.name.endswith(scheme.data)
    if not tensor.name.endswith(f"weight{scheme.data}"):
        return False
    # Where the data keeps the dense weight's name, layers that were left dense have that name too.
    return bool(scheme.data) or tensor.dtype == np.uint8 or tensor.name + scheme.scales in tensors


def _is_part(tensor: Stored, schemes: list[Scheme], declared: bool) -> bool:
    if declared and GPT_OSS in schemes and tensor.name.endswith((GPT_OSS.data, GPT_OSS.scales)):
        return True
    return _WEIGHT_PART.fullmatch(tensor.name) is not None


def _has_scales(data: Stored, tensors: dict[str, Stored], scheme: Scheme) -> bool:
    scales = tensors.get(data.name.removesuffix(scheme.data) + scheme.scales)
    return scales is not None and scales.dtype.name in _SCALE_DTYPES[scheme.format]


def _weight(data: Stored, scheme: Scheme, tensors: dict[str, Stored]) -> Entry:
    name = data.name.removesuffix(scheme.data)

    def companion(suffix: str) -> Stored:
        if name + suffix not in tensors:
            raise data.fault(
                f"is {scheme.title} data, but tensor {name + suffix!r} is missing. If the "
                "checkpoint has shards, load their folder; and check that config.json is its own."
            )
        return tensors[name + suffix]

    block = BLOCK[scheme.format]
    shape = data.shape
    if scheme.block_axis:
        shape = (*shape[:-2], shape[-2] * shape[-1])
    if data.dtype != np.uint8 or len(shape) < 2 or 2 * shape[-1] % block:
        raise data.fault(
            f"must be uint8 [..., N, K/2] with K a multiple of {block} for {scheme.title}; "
            f"got {data.dtype} {list(data.shape)}."
        )
    scales = companion(scheme.scales)
    expected = (*shape[:-1], 2 * shape[-1] // block)
    if scales.shape != expected or not _has_scales(data, tensors, scheme):
        raise scales.fault(
            f"must be {_SCALE_DTYPES[scheme.format][0]} {list(expected)} for {scheme.title} data "
            f"of shape {list(data.shape)}; got {scales.dtype} {list(scales.shape)}."
        )
    factor = None if scheme.global_scale is None else companion(scheme.global_scale)
    if factor is not None and (factor.shape not in ((), (1,), shape[:-2]) or factor.dtype != "f4"):
        raise factor.fault(
            f"must be one float32 for each matrix of {data.name!r}; "
            f"got {factor.dtype} {list(factor.shape)}."
        )

    def read() -> FP4Array:
        global_scale = None
        if factor is not None:
            # One for each matrix, even where they are equal, so that scan and vmap can slice it.
            global_scale = np.resize(read_global_scale(factor, divides=scheme.divides), shape[:-2])
        return host_array(
            data.read().reshape(shape), scales.read().view(np.uint8), global_scale, scheme.format
        )

    return Entry(name, (data, scales) if factor is None else (data, scales, factor), read)
