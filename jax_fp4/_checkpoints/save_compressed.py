"""`save_compressed_tensors`: writes arrays from JAX as a folder that other engines read."""

import functools
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_fp4._arrays.adapted import Adapted
from jax_fp4._arrays.array import FP4Array, with_layout
from jax_fp4._arrays.transformed import Transformed
from jax_fp4._checkpoints import (
    companions,
    compressed_folder,
    engines,
    files,
    layer_names,
    leftovers,
    original,
    shared_scale,
)
from jax_fp4._checkpoints.compressed_config import INPUT_SCALE
from jax_fp4._checkpoints.compressed_folder import Item
from jax_fp4._checkpoints.fp4_weight import host_array
from jax_fp4._checkpoints.safetensors_file import to_host
from jax_fp4._checkpoints.save import storable
from jax_fp4_kernels.core.format import FORMATS

_CALLER = "save_compressed_tensors"
_SHARD_BYTES = 5 * 10**9

_Part = tuple[Any, tuple[Any, ...]]  # One of the given arrays, and an index into it.


def save_compressed_tensors(
    path: str | os.PathLike[str],
    arrays: Mapping[str, FP4Array | jax.Array | np.ndarray],
    config: Mapping[str, Any] | str | os.PathLike[str],
    *,
    engine: str | None = None,
    revision: str | None = None,
) -> None:
    """Writes a compressed-tensors checkpoint, whole or not at all. No value is changed.

    gpt-oss is written in its published form instead, and a diffusers model in torchao's, since
    those are the forms that their readers take.

    Args:
        path: the folder to write, which must be new or empty.
        arrays: a flat mapping under the model's Hugging Face names, as `load` gives. An FP4 weight
            is a linear layer's `L.weight`, either `[N, K]` or `[K, N]`: its block axis tells which.
            Stacked experts, `X.experts.Y`, become a linear layer for each. An NVFP4 layer with
            `L.input_global_scale`, or ModelOpt's `L.input_scale`, is marked as W4A4.
        config: the folder or Hugging Face id of the original model. Its config.json, tokeniser and
            licence are copied, and `arrays` must have its names and shapes. Or only the contents of
            its config.json.
        engine: "jax", "vllm", "sglang", "transformers" or "diffusers". It is needed only where
            these readers need the model written in different ways, as they do for experts.
        revision: the branch, tag or commit of a Hugging Face id.

    Raises:
        ValueError: if the engine would misread the arrays. For example, vLLM decodes q, k and v
            with one global scale, so theirs must merge exactly. Those from `quantize_for` and
            `calibrate` do.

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
    engines.check_name(engine)
    folder = compressed_folder.new_folder(path)
    checked = {name: _checked(name, array) for name, array in arrays.items()}
    if not any(isinstance(array, FP4Array) for array in checked.values()):
        raise ValueError(f"{_CALLER}: `arrays` holds no FP4Array. Quantise the weights first.")
    source = None if isinstance(config, Mapping) else _source(config, revision)
    settings = dict(config) if isinstance(config, Mapping) else {}
    if source is not None:
        settings = files.read_json(source / files.CONFIG, as_written=True)

    if engine != "jax" and "gpt_oss" in engines.model_types(settings):
        _require_gpt_oss_form(checked)
        parts = {name: (array, ()) for name, array in checked.items()}
    else:
        parts = _unstacked(checked, settings.get("model_type"))
    items = _items(parts, engine)
    if source is not None:
        original.check(items, source)
    stacks = (name for name in checked.keys() - parts.keys() if name.endswith("_proj"))
    formats = {item.name: item.format for item in items if len(item.shape) >= 2}
    engines.check(engines.Output(formats, settings, splits_stacks=any(stacks)), engine, "`engine=`")

    shards: list[list[Item]] = [[]]
    room = _SHARD_BYTES
    for item in items:
        if item.nbytes > room and shards[-1]:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(item)
        room -= item.nbytes
    compressed_folder.write(folder, shards, settings, source, engine)


def _items(parts: Mapping[str, _Part], engine: str | None) -> list[Item]:
    scaled = [name for name, (w, _) in parts.items() if _has_global_scale(w)]
    groups = layer_names.joined(scaled) if engines.joins_layers(engine) else {}

    @functools.cache
    def global_scale(*names: str) -> np.float32:
        found = shared_scale.find([_host_weight(*parts[name]) for name in names])
        if found is not None:
            return found
        advice = "Quantise it with one `global_scale` for all its rows."
        if len(names) > 1:
            advice = (
                "vLLM and SGLang decode these as one layer. Quantise them with `quantize_for`, "
                'with `calibrate` or with one `global_scale`. Or pass engine="transformers" or '
                '"jax".'
            )
        raise ValueError(
            f"{_CALLER}: the global scales of {', '.join(names)} cannot be merged into one "
            f"without changing values. {advice}"
        )

    def weight(name: str) -> FP4Array:
        w = _host_weight(*parts[name])
        if not _has_global_scale(w):
            return w
        shared = global_scale(*groups.get(name, [name]))
        return host_array(
            np.asarray(w.data), shared_scale.block_scales(w, shared), w.format, shared
        )

    items = []
    for name, (array, index) in parts.items():
        shape = np.broadcast_to(False, array.shape)[index].shape
        if isinstance(array, FP4Array):
            items.append(Item(name, shape, array.format, functools.partial(weight, name)))
        elif name.endswith((".input_scale", INPUT_SCALE)):
            items.append(_input_scale(name, _part(array, index), scaled))
        else:
            items.append(Item(name, shape, array.dtype, functools.partial(_part, array, index)))
    return items


def _source(model: Any, revision: str | None) -> Path:
    folder = files.folder_of(files.locate(model, revision, companions.DOWNLOAD_PATTERNS))
    if not (folder / files.CONFIG).is_file():
        raise FileNotFoundError(f"{_CALLER}: `config` names {folder}, which has no config.json.")
    return folder


def _checked(name: str, array: Any) -> Any:
    """Checks that `array` can be written, and gives an FP4 weight as plain `[..., N, K]`."""
    where = f"{_CALLER}: `arrays[{name!r}]`"
    if leftovers.TRANSFORM.search(name):
        raise ValueError(f"{where} would be ignored by engines. Fold it into the weights first.")
    if isinstance(array, Adapted):
        raise ValueError(
            f"{where} has an adapter. Write that with lora.save and export its base, or quantise "
            "the result of lora.merge."
        )
    if isinstance(array, Transformed):
        raise ValueError(
            f"{where} scales or rotates its input, which these files cannot tell an engine. "
            "Calibrate without `quantize_a`, or store it with jax_fp4.save."
        )
    if not isinstance(array, FP4Array):
        return storable(_CALLER, name, array)
    storable(_CALLER, name, array.data)
    is_stack = array.ndim == 3 and layer_names.STACKED.fullmatch(name)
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


def _require_gpt_oss_form(arrays: dict[str, Any]) -> None:
    for name, array in arrays.items():
        wanted = "mxfp4" if name.endswith(("experts.gate_up_proj", "experts.down_proj")) else None
        if (array.format if isinstance(array, FP4Array) else None) != wanted:
            raise ValueError(
                f"{_CALLER}: engines read gpt-oss only with MXFP4 `experts.gate_up_proj` and "
                f"`experts.down_proj`, and all else dense, so `arrays[{name!r}]` must be "
                f'{wanted or "dense"}. For files that only jax_fp4 reads, pass engine="jax".'
            )


def _unstacked(arrays: dict[str, Any], model_type: object) -> dict[str, _Part]:
    """The arrays to write, with each stack of FP4 experts split into linear layers."""
    parts: dict[str, _Part] = {}
    names = {name: layer_names.STACKED.fullmatch(name) for name in arrays}
    counts = {
        parsed["layer"]: len(arrays[name])
        for name, parsed in names.items()
        if parsed and isinstance(arrays[name], FP4Array) and arrays[name].ndim == 3
    }
    for name, array in arrays.items():
        parsed = names[name]
        is_routers_bias = name.endswith("bias") and array.ndim < 2
        if not parsed or parsed["layer"] not in counts or is_routers_bias:
            parts[name] = array, ()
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
        layers = layer_names.expert_rows(parsed["part"], array.shape[has_rows], model_type)
        for i in range(len(array)):
            for layer, rows in layers.items():
                own = f"{parsed['layer']}.{i}.{layer}.{leaf}"
                if own in arrays or own in parts:
                    raise ValueError(f"Two arrays would both be stored as {own!r}. Keep one.")
                parts[own] = array, (i, rows)[: 1 + has_rows]
    return parts


def _part(array: Any, index: tuple[Any, ...]) -> Any:
    if not index:
        return array
    if isinstance(array, jax.Array) and any(jax.typeof(array).sharding.spec):
        # Indexing an axis that an explicit mesh shards needs the result's sharding.
        whole = array.sharding.update(spec=jax.P())  # type: ignore[attr-defined]
        return to_host(array.at[index[0]].get(out_sharding=whole))[index[1:]]
    return to_host(array[index[0]])[index[1:]]


def _has_global_scale(array: Any) -> bool:
    return isinstance(array, FP4Array) and FORMATS[array.format].has_global_scale


def _host_weight(w: FP4Array, index: tuple[Any, ...]) -> FP4Array:
    """`w[index]`, with NumPy leaves."""
    data, scales = to_host(_part(w.data, index)), to_host(_part(w.scales, index))
    factor = None if w.global_scale is None else np.asarray(w.global_scale)
    return host_array(
        data, scales, w.format, None if factor is None else factor[index[: factor.ndim]]
    )


def _input_scale(name: str, scale: Any, nvfp4_weights: Collection[str]) -> Item:
    layer = name.rpartition(".")[0]
    if f"{layer}.weight" not in nvfp4_weights or scale.size != 1:
        raise ValueError(
            f"{_CALLER}: {name!r} is not the one activation scale of an NVFP4 layer, which is all "
            "that can be described to engines. Leave it out of `arrays`."
        )
    value = np.asarray(scale, np.float32).reshape(1)
    divisor = value if name.endswith(INPUT_SCALE) else 1 / value
    return Item(layer + INPUT_SCALE, (1,), divisor.dtype, lambda: divisor)
