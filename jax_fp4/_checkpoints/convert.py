"""A dense Hugging Face checkpoint to a compressed-tensors one, with FP4 weights."""

import fnmatch
import functools
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jax_fp4._arrays.array import FP4Array
from jax_fp4._checkpoints import files, safetensors_file, schemes
from jax_fp4._checkpoints.atomic import staged
from jax_fp4._checkpoints.load import list_entries, progress_bar
from jax_fp4._checkpoints.stored import Entry, Stored
from jax_fp4._ops.quantize.quantize import quantize
from jax_fp4_kernels.core.problem import BLOCK

# Tokenisers, templates and licences go along unchanged. Code and other weights do not.
_COMPANIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "LICENSE*", "NOTICE*")
# A checkpoint does not record its modules' classes, so linear layers are known by their names.
_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")
_TABLE_OR_ROUTER = re.compile(r"embed|relative_attention_bias|(^|[._])router(\.|$)|[._]gate$")
# These store `[K, N]` in a module that compressed-tensors does not quantise.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


@dataclass(frozen=True)
class Layer:
    """What became of one tensor of two axes or more.

    Attributes:
        error: the norm of the change over the norm of the weight.
        kept_because: why it stays dense, or None if it was quantised.
    """

    name: str
    shape: tuple[int, ...]
    error: float = 0.0
    kept_because: str | None = None


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    format: str,
    *,
    scale_rule: str | None = None,
    skip: Sequence[str] = (),
    revision: str | None = None,
    report: Callable[[Layer], None] = lambda layer: None,
) -> None:
    """Writes the folder `output`, whole or not at all, with a shard for each of the source's.

    Args:
        skip: shell patterns of the layers to leave dense, besides tables, routers and heads.
        report: told of each layer as it is done.
    """
    output = Path(output).expanduser().resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise FileExistsError(f"{output} exists. Name a new or empty folder for the output.")
    # Refuses a wrong format or rule before anything is downloaded.
    jax.eval_shape(lambda: quantize(jnp.ones((1, 32)), format, scale_rule=scale_rule))

    path = files.locate(source, revision, _COMPANIONS)
    folder = path if path.is_dir() else path.parent
    config = _dense_config(folder)
    entries = list_entries(path)
    reasons = _choose(path, [entry.parts[0] for entry in entries], format, skip)
    shards = [list(group) for _, group in itertools.groupby(entries, lambda e: e.parts[0].file)]
    stored_format = f"{format}-pack-quantized"

    output.parent.mkdir(parents=True, exist_ok=True)
    with staged(output) as stage, progress_bar("Converting", entries, None) as bar:

        def converted(entry: Entry) -> dict[str, np.ndarray]:
            tensor, reason = entry.parts[0], reasons.get(entry.name)
            if entry.name in reasons and reason is None:
                tensors, error = _pack(
                    tensor, schemes.COMPRESSED_TENSORS[stored_format], scale_rule
                )
            else:
                tensors, error = {entry.name: tensor.read()}, 0.0
            if entry.name in reasons:
                report(Layer(entry.name.removesuffix(".weight"), tensor.shape, error, reason))
            bar.update(entry.nbytes)
            return tensors

        stage.mkdir()
        _write_shards(stage, shards, converted)
        for file in folder.iterdir():
            if file.is_file() and _is_companion(file.name):
                shutil.copyfile(file, stage / file.name)
        kept = {name.removesuffix(".weight") for name, reason in reasons.items() if reason}
        # A head that is tied to the embedding is a linear layer with no tensor of its own.
        config["quantization_config"] = _description(format, stored_format, kept | {"lm_head"})
        (stage / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _dense_config(folder: Path) -> dict[str, Any]:
    file = folder / "config.json"
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing. The source must be a Hugging Face checkpoint.")
    if declared := schemes.declared_config(folder):
        raise ValueError(f"{declared[0]} describes a quantised model. Convert its dense original.")
    config = files.read_json(file)
    if config.get("model_type") in _CONV1D_MODELS:
        raise ValueError(
            f"{file}: {config['model_type']!r} models use Conv1D layers, and compressed-tensors "
            "quantises only Linear ones. Use jax_fp4.quantize_tree and jax_fp4.save instead."
        )
    return config


def _is_companion(name: str) -> bool:
    if name.startswith(".") or name.endswith(".index.json"):
        return False
    return any(fnmatch.fnmatch(name, pattern) for pattern in _COMPANIONS)


def _choose(
    path: Path, tensors: list[Stored], format: str, skip: Sequence[str]
) -> dict[str, str | None]:
    """For each tensor of two axes or more, why it stays dense, or None to quantise it."""
    matrices = [tensor for tensor in tensors if len(tensor.shape) >= 2]
    layers = [tensor.name.removesuffix(".weight") for tensor in matrices]
    for pattern in skip:
        if not fnmatch.filter(layers, pattern):
            raise ValueError(
                f"The pattern {pattern!r} matches no layer of {path}. It must match a whole "
                f"name, as '*.down_proj' does; the last layer here is {max(layers, default='')!r}."
            )

    def reason(tensor: Stored, layer: str) -> str | None:
        if tensor.dtype.itemsize == 1 and tensor.name.endswith((".weight", ".data", "_packed")):
            raise tensor.fault(f"is {tensor.dtype}: already quantised. Convert the dense original.")
        if any(fnmatch.fnmatch(layer, pattern) for pattern in skip):
            return "skipped"
        floating = tensor.dtype.name in ("bfloat16", "float16", "float32")
        if len(tensor.shape) != 2 or layer == tensor.name or not floating or not tensor.nbytes:
            return "not a linear layer"
        if not _IN_A_BLOCK.search(layer):
            return "outside the numbered blocks"
        if _TABLE_OR_ROUTER.search(layer):
            return "a table or a router"
        if tensor.shape[1] % BLOCK[format]:
            return f"K is not a multiple of {BLOCK[format]}"
        return None

    reasons = {t.name: reason(t, layer) for t, layer in zip(matrices, layers, strict=True)}
    if all(reasons.values()):
        found = "; ".join(sorted({str(why) for why in reasons.values()})) or "no matrices"
        raise ValueError(f"{path} has no linear layer to quantise ({found}).")
    return reasons


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(w: jax.Array, format: str, rule: str | None) -> tuple[FP4Array, jax.Array]:
    q = quantize(w, format, scale_rule=rule)
    w = w.astype(jnp.float32)
    largest = jnp.abs(w).max()  # Keeps the squares within float32's range.
    error = jnp.linalg.norm((q.dequantize() - w) / largest) / jnp.linalg.norm(w / largest)
    return q, jnp.where(largest == 0, 0, error)


def _pack(
    tensor: Stored, scheme: schemes.Scheme, rule: str | None
) -> tuple[dict[str, np.ndarray], float]:
    q, error = jax.device_get(_quantize(tensor.read(), scheme.format, rule))
    if not np.isfinite(error):
        raise tensor.fault("holds NaN or infinity. Repair it, or skip that layer.")
    found = {tensor.name + scheme.data: q.data, tensor.name + scheme.scales: q.scales}
    if scheme.global_scale is not None:
        found[tensor.name + scheme.scales] = q.scales.view(ml_dtypes.float8_e4m3fn)
        found[tensor.name + scheme.global_scale] = 1 / q.global_scale.reshape(1)  # It divides.
    return found, float(error)


def _write_shards(
    folder: Path, shards: list[list[Entry]], converted: Callable[[Entry], dict[str, np.ndarray]]
) -> None:
    places: dict[str, str] = {}
    total = 0
    for number, entries in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors: dict[str, np.ndarray] = {}
        for entry in entries:
            tensors |= converted(entry)
        with (folder / (name if len(shards) > 1 else files.SINGLE)).open("xb") as stream:
            safetensors_file.write(stream, tensors, {"format": "pt"})
        places |= dict.fromkeys(tensors, name)
        total += sum(tensor.nbytes for tensor in tensors.values())
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / files.INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _description(format: str, stored_format: str, kept: set[str]) -> dict[str, Any]:
    """The `quantization_config` of a model whose activations are not quantised."""
    weights = {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "dynamic": False,
        "group_size": BLOCK[format],
        "strategy": "tensor_group" if format == "nvfp4" else "group",
        "scale_dtype": "torch.float8_e4m3fn" if format == "nvfp4" else "torch.uint8",
    }
    return {
        "quant_method": "compressed-tensors",
        "format": stored_format,
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "format": stored_format, "weights": weights}
        },
        "ignore": sorted(kept),
    }
