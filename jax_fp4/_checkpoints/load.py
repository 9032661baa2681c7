"""`load`: any supported checkpoint to arrays on devices, one tensor at a time."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from tqdm.auto import tqdm

from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.shardings import shardings
from jax_fp4._checkpoints import files, gguf_file, safetensors_file, saved, schemes
from jax_fp4._checkpoints.stored import Entry, Stored, fault

Placement = Any  # A Sharding, a PartitionSpec, a device or None.


def load(
    path: str | os.PathLike[str],
    *,
    sharding: Placement | Callable[[str, tuple[int, ...]], Placement] = None,
    revision: str | None = None,
    progress: bool | None = None,
) -> dict[str, FP4Array | jax.Array]:
    """Reads a checkpoint as a flat dict of `FP4Array` and dense arrays.

    It reads what `save` writes, ModelOpt NVFP4, compressed-tensors NVFP4 and MXFP4, Quark MXFP4,
    gpt-oss, GGUF and dense safetensors. Another tool's FP4 weight has shape `[..., N, K]` and the
    dense weight's name, so a layer is `x @ w.T`. Other tensors, activation scales among them, come
    as they are stored. Every header is checked before any tensor is read.

    Args:
        path: a safetensors or GGUF file, a folder, a Hugging Face id such as "owner/model", or
            "owner/model/file.gguf".
        sharding: where the arrays go: a `Sharding`, a `PartitionSpec` of the current mesh or a
            device, as for the dense weight; or a function from an array's name and shape to one
            of these. None is the default device.
        revision: the branch, tag or commit of a Hugging Face id.
        progress: whether to show a progress bar. By default a terminal gets one after a second.
    """
    entries = list_entries(files.locate(path, revision))
    arrays = {}
    with progress_bar("Loading", entries, progress) as bar:
        for entry in entries:
            arrays[entry.name] = _place(entry, sharding)
            bar.update(entry.nbytes)
    return dict(sorted(arrays.items()))


def progress_bar(title: str, entries: Iterable[Entry], show: bool | None) -> tqdm:
    return tqdm(
        desc=title,
        total=sum(entry.nbytes for entry in entries),
        unit="B",
        unit_scale=True,
        disable=None if show is None else not show,
        delay=0 if show else 1,
    )


def list_entries(path: Path) -> list[Entry]:
    """What the checkpoint at a local path holds, in the order that reads each file forwards."""
    entries = gguf_file.entries(path) if gguf_file.is_gguf(path) else _safetensors_entries(path)
    homes: dict[str, Stored] = {}
    for entry in entries:
        first = entry.parts[0]
        other = homes.setdefault(entry.name, first)
        if other is not first:
            raise first.fault(
                f"and tensor {other.name!r} of {other.file} would both load as {entry.name!r}."
            )
    return sorted(entries, key=lambda entry: (entry.parts[0].file, entry.parts[0].offset))


def _safetensors_entries(path: Path) -> list[Entry]:
    entries = []
    foreign: dict[str, Stored] = {}  # A weight and its scales may lie in different shards.
    for file, promised in files.shards(path).items():
        tensors, metadata = safetensors_file.read_header(file)
        for name in promised:
            if name not in tensors:
                raise fault(file, name, "is missing, though the index says that it is there.")
        if saved.KEY in metadata:
            entries += saved.entries(file, tensors, metadata[saved.KEY])
        else:
            files.merge(foreign, tensors.values())
    if foreign:
        entries += schemes.entries(foreign, path if path.is_dir() else path.parent)
    return entries


def _place(entry: Entry, sharding: Any) -> FP4Array | jax.Array:
    """Reads one array and moves it. Its host copy is free once this returns."""
    array = entry.read()
    if isinstance(array, np.ndarray):
        _check_fits(entry, array)
    if callable(sharding):
        sharding = sharding(entry.name, array.shape)
    if sharding is None or isinstance(sharding, jax.Device):
        return jax.block_until_ready(jax.device_put(array, sharding))
    sharding = _as_sharding(sharding)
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


def _check_fits(entry: Entry, array: np.ndarray) -> None:
    """JAX narrows 64-bit types by default, which would wrap large integers without a word."""
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow != array.dtype and array.dtype.kind in "iu" and array.size:
        limits = np.iinfo(narrow)
        if array.min() < limits.min or array.max() > limits.max:
            raise entry.parts[0].fault(f"does not fit {narrow}. Turn on JAX's jax_enable_x64.")
