"""Converts a dense Hugging Face checkpoint to one with FP4 weights."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fp4._arrays.array import FP4Array
from jax_fp4._checkpoints import companions, compressed_folder, engines, files, layer_names
from jax_fp4._checkpoints.checkpoint import quantization_config
from jax_fp4._checkpoints.compressed_folder import Item
from jax_fp4._checkpoints.fp4_weight import LARGEST_NVFP4, host_array
from jax_fp4._checkpoints.linear_layers import Part, choose
from jax_fp4._checkpoints.load import list_entries, progress_bar
from jax_fp4._checkpoints.stored import Entry, Stored
from jax_fp4._ops.quantize.quantize import quantize
from jax_fp4_kernels.core.format import FORMATS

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


@dataclass(frozen=True)
class Converted:
    """What `convert` wrote.

    Attributes:
        copied: the model's other files, such as its tokeniser.
        links: such files that were not copied, because they link to some other place.
    """

    format: str
    copied: list[str]
    links: list[str]


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    format: str | None = None,
    *,
    engine: str | None = None,
    scale_rule: str = "mse",
    skip: Sequence[str] = (),
    revision: str | None = None,
    report: Callable[[Layer], None] = lambda layer: None,
) -> Converted:
    """Writes the folder `output`, whole or not at all, with a shard for each of the source's.

    Args:
        format: by default NVFP4, or MXFP4 where the engine reads only that.
        engine: the reader that the files are for. If None, they must suit every reader.
        skip: shell patterns of the layers to leave dense, besides tables, routers and heads.
        report: called for each layer when it is done.
    """
    output = compressed_folder.new_folder(output)
    engines.check_name(engine)
    if format is not None:  # A wrong rule is refused before anything is downloaded.
        _check_rule(format, scale_rule)

    path = files.locate(source, revision, companions.DOWNLOAD_PATTERNS)
    folder = files.folder_of(path)
    config = _dense_config(folder)
    if files.is_one_of_several(path):
        raise ValueError(f"{path} is one of several shards. Convert their folder.")
    entries = list_entries(path)
    tensors = [_dense_tensor(entry) for entry in entries]
    gpt_oss_form = engines.takes_gpt_oss_form(config, engine, format)
    format = format or engines.default_format([t.name for t in tensors], config, engine)
    _check_rule(format, scale_rule)
    plan = choose(path, tensors, config, format, skip, gpt_oss_form)
    engines.check(plan.output(format, config), engine, "--engine")
    reasons, parts, weights = plan.reasons, plan.parts, plan.weights
    groups = layer_names.joined(weights)
    largest = functools.cache(lambda name: _largest(weights[name]))

    with progress_bar("Converting", entries, None) as bar:

        def items(tensor: Stored) -> Iterator[Item]:
            squares = np.zeros(2)  # Of the change and of the weight, over all the tensor's parts.

            def make(part: Part) -> np.ndarray | FP4Array:
                if part.name in weights:
                    shared = max(map(largest, groups[part.name]))
                    array, sums = _quantized(part, format, scale_rule, shared)
                    squares[:] += sums
                if part is parts[tensor.name][-1]:
                    bar.update(tensor.nbytes)
                    if tensor.name in reasons:
                        error = math.sqrt(squares[0] / (squares[1] or 1))
                        layer = tensor.name.removesuffix(".weight")
                        report(Layer(layer, tensor.shape, error, reasons[tensor.name]))
                return array if part.name in weights else part.read()

            for part in parts[tensor.name]:
                kind = format if part.name in weights else tensor.dtype
                yield Item(part.name, part.shape, kind, functools.partial(make, part))

        shards = [
            [item for tensor in shard for item in items(tensor)]
            for _, shard in itertools.groupby(tensors, lambda tensor: tensor.file)
        ]
        compressed_folder.write(output, shards, config, folder)
    return Converted(format, *companions.find(folder))


def _check_rule(format: str, rule: str) -> None:
    jax.eval_shape(lambda: quantize(jnp.ones((1, 32)), format, scale_rule=rule))


def _dense_config(folder: Path) -> dict[str, Any]:
    file = folder / files.CONFIG
    if not file.is_file() and (folder / "model_index.json").is_file():
        raise FileNotFoundError(
            f"{folder} is a diffusion pipeline. Convert the folder of one of its models, such as "
            f"{folder / 'transformer'}."
        )
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing. The source must be a Hugging Face checkpoint.")
    source, declared = quantization_config(folder)
    if declared:
        raise ValueError(f"{source} describes a quantised model. Convert its dense original.")
    config = files.read_json(file)
    if config.get("model_type") in _CONV1D_MODELS:
        raise ValueError(
            f"{file}: {config['model_type']!r} models use Conv1D layers, and compressed-tensors "
            "quantises only Linear ones. Use jax_fp4.quantize_tree and jax_fp4.save instead."
        )
    return config


def _dense_tensor(entry: Entry) -> Stored:
    tensor = entry.parts[0]
    is_narrow = tensor.dtype.itemsize == 1 and tensor.name.endswith(".weight")
    if entry.error or entry.kind != tensor.dtype.name or is_narrow:
        raise tensor.fault(f"is already quantised ({tensor.dtype}). Convert the dense original.")
    return tensor


def _largest(part: Part) -> np.float32:
    """The largest magnitude."""
    found = np.max([np.abs(run.astype(np.float32)).max() for run in part.runs()])
    if not np.isfinite(found):
        raise part.tensor.fault("holds NaN or infinity. Repair it, or skip that layer.")
    return found


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(w: jax.Array, format: str, rule: str | None, factor: jax.Array | None) -> FP4Array:
    return quantize(w, format, scale_rule=rule, global_scale=factor)


@jax.jit  # Compiled separately, or XLA would repeat `_quantize` inside the sum.
def _squares(q: FP4Array, w: jax.Array, unit: jax.Array) -> jax.Array:
    w = w.astype(jnp.float32)
    return jnp.stack([jnp.square(x / unit).sum() for x in (q.dequantize() - w, w)])


def _quantized(
    part: Part, format: str, rule: str | None, largest: np.float32
) -> tuple[FP4Array, np.ndarray]:
    """The weight, and the sums of the squares of its change and of its values."""
    unit = largest or np.float32(LARGEST_NVFP4)  # Keeps the squares within float32's range.
    factor = None
    if FORMATS[format].has_global_scale:
        factor = max(unit / LARGEST_NVFP4, np.finfo(np.float32).tiny)
    runs = []
    for run in map(jnp.asarray, part.runs()):
        q = _quantize(run, format, rule, factor)
        runs.append(jax.device_get((q, _squares(q, run, unit))))
    data = np.concatenate([q.data for q, _ in runs]).reshape(*part.shape[:-1], -1)
    scales = np.concatenate([q.scales for q, _ in runs]).reshape(*part.shape[:-1], -1)
    w = host_array(data, scales, format, factor)
    return w, np.array([sums for _, sums in runs], np.float64).sum(0) * float(unit) ** 2
