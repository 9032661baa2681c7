"""The format that `save` writes. Every version must stay readable: add one, never change one.

It is a safetensors file whose metadata has the key "jax_fp4", holding JSON such as

    {"version": 1, "arrays": {"w": {"format": "nvfp4", "shape": [75, 20], "axis": [-2]}}}

Each array listed has the tensors `w.data`, `w.scales` and, if the record has
`"global_scale": true`, `w.global_scale`: its leaves in the plain layout. Other tensors are dense.

Version 2 adds "wrappers", and is written only for a file that has some. Each record there makes the
array `w` from the array `w.base` and the dense tensors `w.PART`. Inner wrappers come first.

    {"w": {"kind": "transformed", "parts": ["input_scale", "rotation", "input_offset"]}}
    {"w": {"kind": "adapted", "parts": ["lora_a", "lora_b"], "scale": 2.0}}

An adapter on a dense base also has "axis", the list of the axes that its products sum over.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_fp4._arrays.adapted import Adapted, DenseWeight
from jax_fp4._arrays.array import FP4Array, assemble, with_layout
from jax_fp4._arrays.methods import as_axis, block_axes
from jax_fp4._arrays.transformed import Transformed
from jax_fp4._checkpoints.safetensors_file import are_sizes
from jax_fp4._checkpoints.stored import Entry, Stored, fault
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import ceil_div

KEY = "jax_fp4"
VERSION = 2  # The newest that is read.


def describe(arrays: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors and the metadata that store `arrays`."""
    tensors: dict[str, Any] = {}
    records: dict[str, Any] = {}
    wrappers: dict[str, Any] = {}
    names = set()

    def add(name: str, w: Any) -> None:
        if name in names:
            raise ValueError(
                f"save: `arrays` has {name!r}, which is also where the weight "
                f"{name.rpartition('.')[0]!r} stores one of its parts. Rename one of them."
            )
        names.add(name)
        if isinstance(w, FP4Array):
            w, is_scaled = with_layout(w, "plain"), w.global_scale is not None
            records[name] = {"format": w.format, "shape": w.shape, "axis": block_axes(w)}
            records[name]["global_scale"] = is_scaled
            for leaf in ("data", "scales", "global_scale")[: 2 + is_scaled]:
                add(f"{name}.{leaf}", getattr(w, leaf))
        elif isinstance(w, Transformed | Adapted):
            if w.base is None:
                raise ValueError(f"save: {name!r} is an adapter without its base. Use lora.save.")
            parts = w.given_parts() if isinstance(w, Transformed) else w.parts()
            record: dict[str, Any] = {"kind": type(w).__name__.lower(), "parts": list(parts)}
            if isinstance(w, Adapted):
                record["scale"] = float(w.scale)
            if is_dense := isinstance(w.base, DenseWeight):
                record["axis"] = block_axes(w)
            for part, x in {"base": w.base.values if is_dense else w.base, **parts}.items():
                add(f"{name}.{part}", x)
            wrappers[name] = record
        else:
            tensors[name] = w

    for name, array in sorted(arrays.items()):
        add(name, array)
    described = {"version": 1, "arrays": records}
    if wrappers:
        described |= {"version": 2, "wrappers": wrappers}
    return tensors, {KEY: json.dumps(described, separators=(",", ":"))}


def entries(file: Path, tensors: dict[str, Stored], description: Any) -> list[Entry]:
    """The arrays of one file, given the value of its metadata's `KEY`."""
    try:
        described = json.loads(description)
    except (TypeError, ValueError, RecursionError):
        described = None
    match described:
        case {"version": int(version)} if version > VERSION:
            first = f" (the first is {next(iter(tensors))!r})" if tensors else ""
            raise ValueError(
                f"{file}: its tensors{first} are in version {version} of the format, and this "
                f"jax_fp4 reads up to version {VERSION}. Upgrade jax_fp4."
            )
        case {"version": 1 | 2, "arrays": dict(records)} if isinstance(
            wrappers := described.get("wrappers", {}), dict
        ):
            left = dict(tensors)
            found = [_array(file, name, record, left) for name, record in records.items()]
            if twice := next((name for name in records if name in left), None):
                raise fault(file, twice, "is both a dense and an FP4 array.")
            found += map(Entry.dense, left.values())
            arrays = {entry.name: entry for entry in found}
            for name, record in wrappers.items():
                arrays[name] = _wrapper(file, name, record, arrays)
            return list(arrays.values())
    raise ValueError(f"{file} has damaged {KEY!r} metadata: {description!r:.200}")


def _are_rising_axes(axes: list[Any], rank: int) -> bool:
    if not axes or any(type(axis) is not int or not -rank <= axis < 0 for axis in axes):
        return False
    return axes == sorted(set(axes))


def _wrapper(file: Path, name: str, record: Any, arrays: dict[str, Entry]) -> Entry:
    """Checks one record of "wrappers", and takes its base and parts out of `arrays`."""
    match record:
        case {"kind": "transformed", "parts": list(names)} if names and all(
            part in ("input_scale", "rotation", "input_offset") for part in names
        ):
            pass
        case {"kind": "adapted", "parts": ["lora_a", "lora_b"] as names, "scale": float()}:
            pass
        case _:
            raise fault(file, name, f"has a damaged description: {record!r:.200}")
    if name in arrays:
        raise fault(file, name, "is described twice.")
    parts = {}
    for part in "base", *names:
        if f"{name}.{part}" not in arrays:
            raise fault(file, f"{name}.{part}", "is missing.")
        parts[part] = arrays.pop(f"{name}.{part}")

    def read() -> Any:
        fields = {part: entry.read() for part, entry in parts.items()}
        try:
            if record["kind"] == "transformed":
                return Transformed(**fields)
            return _adapted(record, **fields)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise fault(file, name, f"has parts that do not fit together: {error}") from None

    stored = tuple(tensor for entry in parts.values() for tensor in entry.parts)
    return Entry(name, stored, parts["base"].shape, parts["base"].kind, read)


def _adapted(record: dict[str, Any], base: Any, lora_a: Any, lora_b: Any) -> Adapted:
    if "axis" in record and _are_rising_axes(record["axis"], base.ndim):
        base = DenseWeight(base, as_axis(tuple(record["axis"])))
    w = Adapted(base, lora_a, lora_b, record["scale"])
    if (lora_a.shape, lora_b.shape) != w.factor_axes(w.shape, lora_a.shape[-1]):
        raise ValueError(f"factors of shapes {lora_a.shape} and {lora_b.shape} for {w.shape}.")
    return w


def _array(file: Path, name: str, record: Any, left: dict[str, Stored]) -> Entry:
    """Checks one record, and takes its tensors out of `left`."""
    match record:
        case {
            "format": str(format),
            "shape": shape,
            "axis": list(axes),
            "global_scale": bool(scaled),
        } if (
            format in (("nvfp4",) if scaled else FORMATS)
            and are_sizes(shape)
            and _are_rising_axes(axes, len(shape))
        ):
            pass
        case _:
            raise fault(file, name, f"has a damaged description: {record!r:.200}")

    outer = tuple(size for axis, size in enumerate(shape, -len(shape)) if axis not in axes)
    blocks = ceil_div(math.prod(shape[axis] for axis in axes), FORMATS[format].block_size)

    def take(leaf: str, dtype: str, *shapes: tuple[int, ...]) -> Stored:
        tensor = left.pop(f"{name}.{leaf}", None)
        if tensor is None:
            raise fault(file, f"{name}.{leaf}", "is missing.")
        if tensor.dtype != np.dtype(dtype) or tensor.shape not in shapes:
            raise tensor.fault(
                f"must be {dtype} {' or '.join(str(list(s)) for s in shapes)} for {format} "
                f"{shape}; got {tensor.dtype} {list(tensor.shape)}."
            )
        return tensor

    parts = [
        take("data", "uint8", (*outer, blocks * FORMATS[format].block_size // 2)),
        take("scales", "uint8", (*outer, blocks)),
    ]
    if scaled:
        parts.append(take("global_scale", "float32", *(outer[:n] for n in range(len(outer) + 1))))

    def read() -> FP4Array:
        values: list[Any] = [part.read() for part in parts]
        global_scale = values[2] if scaled else None
        return assemble(values[0], values[1], global_scale, format, tuple(shape), tuple(axes))

    return Entry(name, tuple(parts), tuple(shape), format, read)
