"""`save_compressed_tensors`: arrays from JAX to a folder that vLLM and transformers read."""

import functools
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jax_fp4._arrays.array import FP4Array, with_layout
from jax_fp4._checkpoints import compressed_folder, engines, files, leftovers
from jax_fp4._checkpoints.compressed_folder import INPUT_SCALE, Item
from jax_fp4._checkpoints.fp4_weight import host_array
from jax_fp4._checkpoints.safetensors_file import to_host
from jax_fp4._checkpoints.save import storable
from jax_fp4._checkpoints.stored import CheckpointWarning
from jax_fp4_kernels.core.format import FORMATS

_CALLER = "save_compressed_tensors"
_SHARD_BYTES = 5 * 10**9
_E4M3 = ml_dtypes.float8_e4m3fn


def save_compressed_tensors(
    path: str | os.PathLike[str],
    arrays: Mapping[str, FP4Array | jax.Array | np.ndarray],
    config: Mapping[str, Any] | str | os.PathLike[str],
    *,
    revision: str | None = None,
) -> None:
    """Writes a compressed-tensors checkpoint, whole or not at all.

    Args:
        path: the folder to write, which must be new or empty.
        arrays: a flat mapping under the model's Hugging Face names, as `load` gives. An FP4 weight
            is a linear layer's `L.weight`, either `[N, K]` or `[K, N]`: its block axis tells which.
            Stacked experts, `X.experts.Y`, become a linear layer for each. An NVFP4 layer with
            `L.input_global_scale`, or ModelOpt's `L.input_scale`, is marked as W4A4.
        config: the contents of the model's config.json; or the folder or Hugging Face id of the
            original model, whose config.json, tokeniser and licence are copied.
        revision: the branch, tag or commit of a Hugging Face id.

    Warns:
        CheckpointWarning: if block scales had to be rounded again. Layers that engines join, such
            as q, k and v, must share one global scale, and so must all the rows of a layer.

    Example:
        >>> import tempfile, jax.numpy as jnp, jax_fp4
        >>> arrays = {"layers.0.up_proj.weight": jax_fp4.quantize(jnp.ones((8, 64)), "nvfp4")}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jax_fp4.save_compressed_tensors(folder, arrays, {"model_type": "llama"})
        ...     jax_fp4.load(folder)
        {'layers.0.up_proj.weight': FP4Array(nvfp4[8, 64], axis=-1)}
    """
    if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
        raise TypeError(f"{_CALLER}: `arrays` must be a flat mapping from names to arrays.")
    if not isinstance(config, Mapping | str | os.PathLike):
        raise TypeError(
            f"{_CALLER}: `config` must be a mapping, a folder or a Hugging Face id; got "
            f"{type(config).__name__}. For a transformers configuration, pass `config.to_dict()`."
        )
    folder = compressed_folder.new_folder(path)
    checked = {name: _checked(name, array) for name, array in arrays.items()}
    if not any(isinstance(array, FP4Array) for array in checked.values()):
        raise ValueError(f"{_CALLER}: `arrays` holds no FP4Array. Quantise the weights first.")
    source = None if isinstance(config, Mapping) else _source(config, revision)
    settings = dict(config) if isinstance(config, Mapping) else {}
    if source is not None:
        settings = files.read_json(source / files.CONFIG)

    parts = list(_unstacked(checked, settings.get("model_type")))
    scales = {name: _global_scales(w, index) for name, w, index in parts if _is_nvfp4(w)}
    shared = {
        name: max(scales[member].max() for member in group)
        for name, group in engines.joined(scales).items()
    }
    changes: dict[str, float] = {}

    def weight(name: str, w: FP4Array, index: tuple[Any, ...]) -> FP4Array:
        data, steps = to_host(_part(w.data, index)), to_host(_part(w.scales, index))
        if name not in scales:
            return host_array(data, steps, w.format)
        if (scales[name] != shared[name]).any():
            steps, changes[name] = _rescaled(steps, scales[name] / shared[name])
        return host_array(data, steps, w.format, shared[name])

    shards: list[list[Item]] = [[]]
    room = _SHARD_BYTES
    for name, array, index in parts:
        shape = np.broadcast_to(False, array.shape)[index].shape
        if isinstance(array, FP4Array):
            item = Item(name, shape, array.format, functools.partial(weight, name, array, index))
        elif name.endswith((".input_scale", INPUT_SCALE)):
            item = _input_scale(name, _part(array, index), scales)
        else:
            item = Item(name, shape, array.dtype, functools.partial(_part, array, index))
        if item.nbytes > room and shards[-1]:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(item)
        room -= item.nbytes
    compressed_folder.write(folder, shards, settings, source)
    if any(changes.values()):
        worst = max(changes, key=changes.__getitem__)
        warnings.warn(
            f"{_CALLER}: {sum(map(bool, changes.values()))} weights had their block scales rounded "
            f"again, to share a global scale; {worst!r} changed most, by {changes[worst]:.1%}. To "
            "avoid that, quantise q, k and v with one `global_scale`, and so gate and up.",
            CheckpointWarning,
            stacklevel=2,
        )


def _source(model: Any, revision: str | None) -> Path:
    found = files.locate(model, revision, compressed_folder.COMPANIONS, weights=False)
    folder = found if found.is_dir() else found.parent
    if not (folder / files.CONFIG).is_file():
        raise FileNotFoundError(f"{_CALLER}: `config` names {folder}, which has no config.json.")
    return folder


def _checked(name: str, array: Any) -> Any:
    """`array`; an FP4 one as plain `[..., N, K]`."""
    where = f"{_CALLER}: `arrays[{name!r}]`"
    if leftovers.TRANSFORM.search(name):
        raise ValueError(f"{where} would be ignored by engines. Fold it into the weights first.")
    if not isinstance(array, FP4Array):
        return storable(_CALLER, name, array)
    storable(_CALLER, name, array.data)
    is_stack = array.ndim == 3 and engines.STACKED.fullmatch(name)
    is_linear = array.ndim == 2 and name.endswith(".weight") and "embed" not in name
    if not (is_stack or is_linear) or array.axis not in (-1, -2):
        raise ValueError(
            f"{where} is {array}. Engines take FP4 only as a linear layer's matrix, named "
            "'L.weight', or as experts' matrices, named 'X.experts.Y'. Rename or dequantize it."
        )
    w = with_layout(array if array.axis == -1 else array.mT, "plain")
    if w.shape[-1] % FORMATS[w.format].block_size:
        raise ValueError(f"{where} has K = {w.shape[-1]}, not whole blocks. Dequantize it.")
    return w


def _unstacked(
    arrays: dict[str, Any], model_type: object
) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """The name of each array to write, the array that holds it, and its index there."""
    names = {name: engines.STACKED.fullmatch(name) for name in arrays}
    counts = {
        parsed["layer"]: len(arrays[name])
        for name, parsed in names.items()
        if parsed and isinstance(arrays[name], FP4Array) and arrays[name].ndim == 3
    }
    for name, array in arrays.items():
        parsed = names[name]
        is_routers_bias = name.endswith("bias") and array.ndim < 2
        if not parsed or parsed["layer"] not in counts or is_routers_bias:
            yield name, array, ()
            continue
        if array.shape[:1] != (counts[parsed["layer"]],) or (
            parsed["leaf"] is None and not isinstance(array, FP4Array)
        ):
            raise ValueError(
                f"{_CALLER}: `arrays[{name!r}]` of shape {array.shape} is beside stacked FP4 "
                "experts. Quantise it too, or store it for each expert as 'X.experts.{i}.Y'."
            )
        leaf = (parsed["leaf"] or ".weight")[1:]
        has_rows = leaf in ("weight", "bias")
        layers = engines.expert_rows(parsed["part"], array.shape[has_rows], model_type)
        for i in range(len(array)):
            for layer, rows in layers.items():
                yield f"{parsed['layer']}.{i}.{layer}.{leaf}", array, (i, rows)[: 1 + has_rows]


def _part(array: Any, index: tuple[Any, ...]) -> Any:
    if not index:
        return array
    if isinstance(array, jax.Array) and any(jax.typeof(array).sharding.spec):
        # An axis that an explicit mesh shards cannot simply be indexed.
        whole = array.sharding.update(spec=jax.P())  # type: ignore[attr-defined]
        return to_host(array.at[index[0]].get(out_sharding=whole))[index[1:]]
    return to_host(array[index[0]])[index[1:]]


def _is_nvfp4(array: Any) -> bool:
    return isinstance(array, FP4Array) and array.format == "nvfp4"


def _global_scales(w: FP4Array, index: tuple[Any, ...]) -> np.ndarray:
    """That of the matrix `w[index]`, or of each of its rows, as a column."""
    scale = np.asarray(1 if w.global_scale is None else w.global_scale, np.float32)
    return scale[index[: scale.ndim]].reshape(-1, 1)


def _rescaled(steps: np.ndarray, ratio: np.ndarray) -> tuple[np.ndarray, float]:
    """E4M3 bits times `ratio`, which is at most one, and the relative change from rounding."""
    exact = steps.view(_E4M3).astype(np.float32) * ratio
    rounded = exact.astype(_E4M3)
    change = np.linalg.norm(rounded.astype(np.float32) - exact) / (np.linalg.norm(exact) or 1)
    return rounded.view(np.uint8), float(change)


def _input_scale(name: str, scale: Any, nvfp4_weights: Mapping[str, Any]) -> Item:
    layer = name.rpartition(".")[0]
    if f"{layer}.weight" not in nvfp4_weights or scale.size != 1:
        raise ValueError(
            f"{_CALLER}: {name!r} is not the one activation scale of an NVFP4 layer, which is all "
            "that can be described to engines. Leave it out of `arrays`."
        )
    value = np.asarray(scale, np.float32).reshape(1)
    divisor = value if name.endswith(INPUT_SCALE) else 1 / value
    return Item(layer + INPUT_SCALE, (1,), divisor.dtype, lambda: divisor)
