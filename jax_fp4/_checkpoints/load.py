"""`load`: any supported checkpoint to arrays on devices, one tensor at a time."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from tqdm.auto import tqdm

from jax_fp4._arrays.paths import Filter, choose, matching
from jax_fp4._arrays.shardings import shardings
from jax_fp4._arrays.weights import WEIGHTS
from jax_fp4._checkpoints import (
    counts,
    dialects,
    experts,
    files,
    gguf_file,
    safetensors_file,
    saved,
)
from jax_fp4._checkpoints.checkpoint import Checkpoint
from jax_fp4._checkpoints.layout import LAYOUTS, UNSCALED_FP8
from jax_fp4._checkpoints.stored import Entry, Stored, fault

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
) -> dict[str, Any]:
    """Reads a checkpoint as a flat dict of `FP4Array` and dense arrays.

    It reads what `save` writes, dense safetensors, and the FP4 checkpoints of ModelOpt,
    compressed-tensors, AutoRound, Quark, gpt-oss, DeepSeek, Inkling, MLX, torchao, ComfyUI and
    GGUF. Another tool's FP4 weight has shape `[..., N, K]` and the dense weight's name, so a layer
    is `x @ w.T`. That holds for a layer that scales or rotates its input too, whose weight is a
    `Transformed`. Scaled 8-bit weights are decoded to bfloat16. Other tensors, such as activation
    scales, come as they are stored. Every header is checked before any weight is read.

    MLX's integer layers are decoded to bfloat16, and GGUF's other types to float32. Rows keep their
    writer's order and padding: gpt-oss and Inkling interleave gate and up, MiMo groups `qkv_proj`
    by key head, and ModelOpt's fused FP8 experts stay `[E, K, N]`.

    Arrays move to their devices one at a time, so the host needs less than twice the largest. With
    `stack_experts`, a process reads only the FP4 experts that its own devices hold.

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
        layout: for a file that does not record how it is stored. NVFP4 under ModelOpt's names is
            "modelopt", "modelopt_swizzled" or "comfyui". FP8 weights that have no scales are
            "unscaled_fp8".
        revision: the branch, tag or commit of a Hugging Face id.
        progress: whether to show a progress bar. By default a terminal gets one after a second.

    Raises:
        ValueError: if a file is damaged, does not say how it is stored, or has a tensor that would
            change a layer's result and is not understood. The message says what to do.
        FileNotFoundError: if a shard is missing.

    Example:
        >>> import tempfile, jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((8, 64)), "nvfp4")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jax_fp4.save(f"{folder}/m.safetensors", {"up.weight": w, "up.bias": jnp.ones(8)})
        ...     jax_fp4.load(folder, include="weight")
        {'up.weight': FP4Array(nvfp4[8, 64], axis=-1)}
    """
    if layout not in (None, *LAYOUTS, UNSCALED_FP8):
        raise ValueError(
            f"load: `layout` must be one of {[*LAYOUTS, UNSCALED_FP8]}; got {layout!r}."
        )
    local = files.locate(path, revision)
    entries = list_entries(local, layout)
    if stack_experts:
        declared = counts.experts(files.read_config(files.folder_of(local)))
        entries = _distinct(experts.stacked(entries, declared, files.is_one_of_several(local)))
    names = [entry.name for entry in entries]
    if include is not None or exclude is not None:
        chosen = choose("load", "arrays", names, include, exclude)
        entries = [entry for entry in entries if entry.name in chosen]
    excluded = () if exclude is None else matching("load", "exclude", "arrays", names, exclude)
    _require_readable(entries, excluded)
    arrays = {}
    with progress_bar("Loading", entries, progress) as bar:
        for entry in entries:
            arrays[entry.name] = _place(entry, sharding)
            bar.update(entry.nbytes)
    return dict(sorted(arrays.items()))


def _require_readable(entries: list[Entry], excluded: Collection[str]) -> None:
    """Raises the error of the largest entry that has one, which is a weight and not its scales."""
    refused = [entry for entry in entries if entry.error]
    if refused and (error := max(refused, key=lambda entry: entry.nbytes).error):
        raise error
    for entry in entries:
        if other := next((name for name in entry.unapplied if name not in excluded), None):
            pattern = re.escape(other.rpartition(".")[2]) + "$"
            raise fault(
                entry.parts[0].file,
                entry.name,
                f"comes with {other!r}, which may change the layer's result, and jax_fp4 does not "
                f"know how to apply it. If it has no effect, or you apply it yourself, pass "
                f"exclude={pattern!r}. You can read it by itself with `include`.",
            )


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
    if is_gguf:
        _refuse_layout(path, layout)
    entries = _distinct(gguf_file.entries(path) if is_gguf else _safetensors_entries(path, layout))
    return sorted(entries, key=lambda entry: (entry.parts[0].file, entry.parts[0].offset))


def _refuse_layout(file: Path, layout: str | None) -> None:
    if layout is not None:
        raise ValueError(f"{file} records its own layout. Leave out layout={layout!r}.")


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
            _refuse_layout(file, layout)
            entries += saved.entries(file, tensors, metadata[saved.KEY])
        else:
            files.merge(foreign, files.current(tensors, homes))
            headers |= metadata
    if path.is_dir() and not homes:
        counts.check_series(shards, [entry.parts[0] for entry in entries] + [*foreign.values()])
    if foreign:
        entries += dialects.entries(Checkpoint(foreign, headers, path, layout))
    return entries


def _place(entry: Entry, sharding: Any) -> Any:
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
        targets = shardings(array, sharding) if isinstance(array, WEIGHTS) else sharding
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


def _fitting(entry: Entry, array: Any) -> Any:
    """JAX narrows 64-bit types by default, which would silently wrap large integers."""
    if isinstance(array, WEIGHTS):
        return array
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow != array.dtype and array.dtype.kind in "iu" and array.size:
        limits = np.iinfo(narrow)
        if array.min() < limits.min or array.max() > limits.max:
            raise entry.parts[0].fault(f"does not fit {narrow}. Turn on JAX's jax_enable_x64.")
    return array
