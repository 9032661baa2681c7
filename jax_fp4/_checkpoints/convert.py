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
from jax_fp4._checkpoints.calibration import Calibration
from jax_fp4._checkpoints.checkpoint import quantization_config
from jax_fp4._checkpoints.compressed_folder import Item
from jax_fp4._checkpoints.fp4_weight import LARGEST_NVFP4, host_array
from jax_fp4._checkpoints.linear_layers import CONV1D_MODELS, Part, Plan, choose
from jax_fp4._checkpoints.load import list_entries, progress_bar
from jax_fp4._checkpoints.stored import Entry, Stored
from jax_fp4._ops.quantize.quantize import quantize
from jax_fp4_kernels.core.format import FORMATS

_SMALLEST_FLOAT32 = np.finfo(np.float32).tiny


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
    calibration: Calibration | None = None,
    revision: str | None = None,
    report: Callable[[Layer], None] = lambda layer: None,
) -> Converted:
    """Writes the folder `output`, whole or not at all, with a shard for each of the source's.

    Args:
        format: by default NVFP4, or MXFP4 where the engine reads only that.
        engine: the reader that the files are for. If None, they must suit every reader.
        skip: shell patterns of the layers to leave dense, besides tables, routers and heads.
        calibration: if given, it rounds the weights, and `scale_rule` is not used.
        report: called for each layer when it is done.
    """
    output = compressed_folder.new_folder(output)
    engines.check_name(engine)
    if format is not None:  # A wrong rule is refused before anything is downloaded.
        _check_rule(format, scale_rule)

    path = files.locate(source, revision, companions.DOWNLOAD_PATTERNS)
    folder = files.folder_of(path)
    config = _dense_config(folder, engine)
    if files.is_one_of_several(path):
        raise ValueError(f"{path} is one of several shards. Convert their folder.")
    entries = list_entries(path)
    tensors = [_dense_tensor(entry) for entry in entries]
    gpt_oss_form = engines.takes_gpt_oss_form(config, engine, format)
    format = format or engines.default_format([t.name for t in tensors], config, engine)
    _check_rule(format, scale_rule)
    plan = choose(path, tensors, config, format, skip, gpt_oss_form)
    engines.check(plan.output(format, config), engine, "--engine")
    largest = functools.cache(lambda name: _largest(plan.weights[name]))
    groups = layer_names.joined(plan.weights)
    rounded = {}
    if calibration:
        for name in plan.weights:  # Refuses a NaN before the slow part.
            largest(name)
        rounded = calibration.round_weights(folder, plan, format)

    def in_fp4(part: Part) -> tuple[FP4Array, np.ndarray]:
        shared = max(map(largest, groups[part.name]))
        if (w := rounded.pop(part.name, None)) is not None:
            return w, _squares_of_change(w, part.read(), shared)
        return _quantized(part, format, scale_rule, shared)

    with progress_bar("Converting", entries, None) as bar:

        def finished(tensor: Stored, error: float) -> None:
            bar.update(tensor.nbytes)
            if tensor.name in plan.reasons:
                name = tensor.name.removesuffix(".weight")
                report(Layer(name, tensor.shape, error, plan.reasons[tensor.name]))

        shards = [
            [item for tensor in shard for item in _items(tensor, plan, format, in_fp4, finished)]
            for _, shard in itertools.groupby(tensors, lambda tensor: tensor.file)
        ]
        compressed_folder.write(output, shards, config, folder, engine)
    return Converted(format, *companions.find(folder))


def _items(
    tensor: Stored,
    plan: Plan,
    format: str,
    in_fp4: Callable[[Part], tuple[FP4Array, np.ndarray]],
    finished: Callable[[Stored, float], None],
) -> Iterator[Item]:
    """The arrays that `tensor` becomes. `finished` gets their error once the last is computed."""
    parts = plan.parts[tensor.name]
    squares = np.zeros(2)  # Of the change and of the weight, summed over the parts.

    def make(part: Part) -> np.ndarray | FP4Array:
        array, sums = in_fp4(part) if part.name in plan.weights else (part.read(), 0)
        squares[:] += sums
        if part is parts[-1]:
            finished(tensor, math.sqrt(squares[0] / (squares[1] or 1)))
        return array

    for part in parts:
        kind = format if part.name in plan.weights else tensor.dtype
        yield Item(part.name, part.shape, kind, functools.partial(make, part))


def _check_rule(format: str, rule: str) -> None:
    jax.eval_shape(lambda: quantize(jnp.ones((1, 32)), format, scale_rule=rule))


def _dense_config(folder: Path, engine: str | None) -> dict[str, Any]:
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
    config = files.read_json(file, as_written=True)
    if config.get("model_type") in CONV1D_MODELS and engine != "jax":
        raise ValueError(
            f"{file}: {config['model_type']!r} models use Conv1D layers, and other engines read "
            "FP4 only in Linear ones. For files that only jax_fp4 reads, pass --engine jax."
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


def _squares_of_change(q: FP4Array, w: Any, largest: np.float32) -> np.ndarray:
    """The sums of the squares of `q - w` and of `w`."""
    unit = largest or np.float32(1)  # Dividing by this keeps the squares within float32's range.
    return np.asarray(_squares(q, w, unit), np.float64) * float(unit) ** 2


def _quantized(
    part: Part, format: str, rule: str, largest: np.float32
) -> tuple[FP4Array, np.ndarray]:
    """The weight, and the sums of the squares of its change and of its values."""
    factor = None
    if FORMATS[format].has_global_scale:
        factor = max(largest / LARGEST_NVFP4 if largest else np.float32(1), _SMALLEST_FLOAT32)
    runs, sums = [], np.zeros(2)
    for run in map(jnp.asarray, part.runs()):
        q = _quantize(run, format, rule, factor)
        sums += _squares_of_change(q, run, largest)
        runs.append(jax.device_get(q))
    data = np.concatenate([q.data for q in runs]).reshape(*part.shape[:-1], -1)
    scales = np.concatenate([q.scales for q in runs]).reshape(*part.shape[:-1], -1)
    return host_array(data, scales, format, factor), sums
