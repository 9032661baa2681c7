"""`load`: any supported checkpoint to arrays on devices, one tensor at a time."""

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from tqdm.auto import tqdm

from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.paths import Filter, choose
from jax_fp4._arrays.shardings import shardings
from jax_fp4._checkpoints import dialects, experts, files, gguf_file, safetensors_file, saved
from jax_fp4._checkpoints.checkpoint import Checkpoint
from jax_fp4._checkpoints.stored import CheckpointWarning, Entry, Stored, fault

Placement = Any  # A Sharding, a PartitionSpec, a device or None.


def load(
    path: str | os.PathLike[str],
    *,
    sharding: Placement | Callable[[str, tuple[int, ...]], Placement] = None,
    stack_experts: bool = False,
    include: Filter = None,
    exclude: Filter = None,
    layout: str | None = None,
    revision: str | None = None,
    progress: bool | None = None,
) -> dict[str, FP4Array | jax.Array]:
    """Reads a checkpoint as a flat dict of `FP4Array` and dense arrays.

    It reads what `save` writes, dense safetensors, and the FP4 checkpoints of ModelOpt,
    compressed-tensors, Quark, gpt-oss, DeepSeek, Inkling, MLX, torchao, ComfyUI and GGUF. Another
    tool's FP4 weight has shape `[..., N, K]` and the dense weight's name, so a layer is `x @ w.T`.
    Scaled 8-bit weights beside it are decoded to bfloat16. Other tensors, activation scales among
    them, come as they are stored. Every header is checked before any weight is read.

    Args:
        path: a safetensors or GGUF file, a folder, a Hugging Face id such as "owner/model", or
            "owner/model/file.gguf".
        sharding: where the arrays go: a `Sharding`, a `PartitionSpec` of the current mesh or a
            device, as for the dense weight; or a function from an array's name and shape to one
            of these. None is the default device.
        stack_experts: whether the arrays `X.experts.{i}.Y` become one, `X.experts.Y`.
        include: a regular expression to search the result's names for, several of them, or a
            function of the name. Only those arrays are read.
        exclude: the same, for the arrays to leave out.
        layout: for NVFP4 under ModelOpt's names in a file that does not record its layout:
            "modelopt", "modelopt_swizzled" or "comfyui". It overrides what a file does record.
        revision: the branch, tag or commit of a Hugging Face id.
        progress: whether to show a progress bar. By default a terminal gets one after a second.

    Warns:
        CheckpointWarning: if a tensor that changes a layer's result is handed back unapplied, or
            if the file does not prove its layout.
    """
    if layout is not None and layout not in dialects.LAYOUTS:
        raise ValueError(f"load: `layout` must be one of {dialects.LAYOUTS}; got {layout!r}.")
    entries = list_entries(files.locate(path, revision), layout)
    if stack_experts:
        entries = _distinct(experts.stacked(entries))
    if include is not None or exclude is not None:
        chosen = choose("load", "arrays", [entry.name for entry in entries], include, exclude)
        entries = [entry for entry in entries if entry.name in chosen]
    vet(entries)
    arrays = {}
    with progress_bar("Loading", entries, progress) as bar:
        for entry in entries:
            arrays[entry.name] = _place(entry, sharding)
            bar.update(entry.nbytes)
    return dict(sorted(arrays.items()))


def vet(entries: list[Entry]) -> None:
    """Raises the error of the largest entry that has one, or gives each kind of warning once."""
    refused = [entry for entry in entries if entry.error]
    if refused and (error := max(refused, key=lambda entry: entry.nbytes).error):
        raise error
    cautioned: dict[str, list[Entry]] = {}
    for entry in entries:
        for caution in entry.cautions:
            cautioned.setdefault(caution, []).append(entry)
    for caution, (first, *others) in cautioned.items():
        more = f" The same holds for {len(others)} more." if others else ""
        message = f"{first.parts[0].file}: tensor {first.name!r} {caution}{more}"
        warnings.warn(message, CheckpointWarning, stacklevel=3)


def progress_bar(title: str, entries: Iterable[Entry], show: bool | None) -> tqdm:
    return tqdm(
        desc=title,
        total=sum(entry.nbytes for entry in entries),
        unit="B",
        unit_scale=True,
        disable=None if show is None else not show,
        delay=0 if show else 1,
    )


def list_entries(path: Path, layout: str | None = None) -> list[Entry]:
    """What the checkpoint at a local path holds, in the order that reads each file forwards."""
    is_gguf = gguf_file.is_gguf(path)
    entries = _distinct(gguf_file.entries(path) if is_gguf else _safetensors_entries(path, layout))
    return sorted(entries, key=lambda entry: (entry.parts[0].file, entry.parts[0].offset))


def _distinct(entries: list[Entry]) -> list[Entry]:
    homes: dict[str, Stored] = {}
    for entry in entries:
        first = entry.parts[0]
        other = homes.setdefault(entry.name, first)
        if other is not first:
            raise first.fault(
                f"and tensor {other.name!r} of {other.file} would both load as {entry.name!r}."
            )
    return entries


def _safetensors_entries(path: Path, layout: str | None) -> list[Entry]:
    entries = []
    foreign: dict[str, Stored] = {}  # A weight and its scales may lie in different shards.
    headers: dict[str, Any] = {}
    shards = files.shards(path)
    homes = {name: file for file, promised in shards.items() for name in promised}
    for file, promised in shards.items():
        tensors, metadata = safetensors_file.read_header(file)
        for name in promised:
            if name not in tensors:
                raise fault(file, name, "is missing, though the index says that it is there.")
        if saved.KEY in metadata:
            entries += saved.entries(file, tensors, metadata[saved.KEY])
        else:
            files.merge(foreign, files.current(tensors, homes))
            headers |= metadata
    if path.is_dir():
        files.check_first_shard(shards, foreign)
    if foreign:
        folder = path if path.is_dir() else path.parent
        entries += dialects.entries(Checkpoint(foreign, headers, folder, layout))
    return entries


def _place(entry: Entry, sharding: Any) -> FP4Array | jax.Array:
    """Reads one array and moves it. Its host copy is free once this returns."""
    if callable(sharding):
        sharding = sharding(entry.name, entry.shape)
    if sharding is None or isinstance(sharding, jax.Device):
        return jax.block_until_ready(jax.device_put(_fitting(entry, entry.read()), sharding))
    sharding = _as_sharding(sharding)
    array = _fitting(entry, experts.read_local(entry, sharding) if entry.experts else entry.read())
    try:
        if isinstance(sharding, NamedSharding) and len(sharding.spec) > array.ndim:
            raise ValueError("it has too few axes.")
        targets = shardings(array, sharding) if isinstance(array, FP4Array) else sharding
        # Unlike device_put, this needs no exchange between the processes of a mesh.
        placed = jax.tree.map(
            lambda leaf, target: jax.make_array_from_callback(leaf.shape, target, leaf.__getitem__),
            array,
            targets,
        )
    except ValueError as error:
        raise fault(
            entry.parts[0].file,
            entry.name,
            f"of shape {array.shape} cannot take `sharding` {sharding}: {error}\nTo place each "
            "array differently, pass a function of its name and shape.",
        ) from None
    return jax.block_until_ready(placed)


def _as_sharding(placement: Any) -> Sharding:
    if isinstance(placement, Sharding):
        return placement
    if isinstance(placement, PartitionSpec) and not jax.sharding.get_mesh().empty:
        return NamedSharding(jax.sharding.get_mesh(), placement)
    raise TypeError(
        "load: `sharding` must be, or return, a Sharding, a device, None or, under jax.set_mesh, "
        f"a PartitionSpec; got {placement!r}."
    )


def _fitting(entry: Entry, array: np.ndarray | FP4Array) -> np.ndarray | FP4Array:
    """JAX narrows 64-bit types by default, which would wrap large integers without a word."""
    if isinstance(array, FP4Array):
        return array
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow != array.dtype and array.dtype.kind in "iu" and array.size:
        limits = np.iinfo(narrow)
        if array.min() < limits.min or array.max() > limits.max:
            raise entry.parts[0].fault(f"does not fit {narrow}. Turn on JAX's jax_enable_x64.")
    return array
