"""A dense Hugging Face checkpoint to a compressed-tensors one, with FP4 weights."""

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
from jax_fp4._checkpoints import compressed_folder, engines, files
from jax_fp4._checkpoints.checkpoint import quantization_config
from jax_fp4._checkpoints.compressed_folder import Item
from jax_fp4._checkpoints.fp4_weight import LARGEST_NVFP4, host_array
from jax_fp4._checkpoints.linear_layers import Part, choose
from jax_fp4._checkpoints.load import list_entries, progress_bar
from jax_fp4._checkpoints.stored import Entry, Stored
from jax_fp4._ops.quantize.quantize import quantize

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
    output = compressed_folder.new_folder(output)
    # Refuses a wrong format or rule before anything is downloaded.
    jax.eval_shape(lambda: quantize(jnp.ones((1, 32)), format, scale_rule=scale_rule))

    path = files.locate(source, revision, compressed_folder.COMPANIONS)
    folder = path if path.is_dir() else path.parent
    config = _dense_config(folder)
    entries = list_entries(path)
    tensors = [_dense_tensor(entry) for entry in entries]
    reasons, parts = choose(path, tensors, config, format, skip)
    weights = {p.name: p for name, why in reasons.items() if why is None for p in parts[name]}
    groups = engines.joined(weights)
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


def _dense_config(folder: Path) -> dict[str, Any]:
    file = folder / files.CONFIG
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


@jax.jit  # Apart from `_quantize`, which XLA would otherwise repeat inside the sum.
def _squares(q: FP4Array, w: jax.Array, unit: jax.Array) -> jax.Array:
    w = w.astype(jnp.float32)
    return jnp.stack([jnp.square(x / unit).sum() for x in (q.dequantize() - w, w)])


def _quantized(
    part: Part, format: str, rule: str | None, largest: np.float32
) -> tuple[FP4Array, np.ndarray]:
    """The weight, and the sums of the squares of its change and of its values."""
    unit = largest or np.float32(LARGEST_NVFP4)  # Keeps the squares within float32's range.
    factor = max(unit / LARGEST_NVFP4, np.finfo(np.float32).tiny) if format == "nvfp4" else None
    runs = []
    for run in map(jnp.asarray, part.runs()):
        q = _quantize(run, format, rule, factor)
        runs.append(jax.device_get((q, _squares(q, run, unit))))
    data, scales = (
        np.concatenate([getattr(q, leaf) for q, _ in runs]) for leaf in ("data", "scales")
    )
    w = host_array(data, scales, format, factor)
    return w, np.sum([sums for _, sums in runs], 0, np.float64) * float(unit) ** 2
