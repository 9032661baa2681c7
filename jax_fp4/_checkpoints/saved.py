"""The format that `save` writes. Every version must stay readable: add one, never change one.

It is a safetensors file whose metadata has the key "jax_fp4", holding JSON such as

    {"version": 1, "arrays": {"w": {"format": "nvfp4", "shape": [75, 20], "axis": [-2]}}}

Each array listed has the tensors `w.data`, `w.scales` and, if the record has
`"global_scale": true`, `w.global_scale`: its leaves in the plain layout. Other tensors are dense.
"""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from jax_fp4._arrays.array import FP4Array, assemble, block_axes
from jax_fp4._checkpoints.safetensors_file import are_sizes
from jax_fp4._checkpoints.stored import Entry, Stored, fault
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import ceil_div

KEY = "jax_fp4"
VERSION = 1


def metadata(arrays: dict[str, FP4Array]) -> dict[str, str]:
    records = {
        name: {
            "format": w.format,
            "shape": w.shape,
            "axis": block_axes(w),
            "global_scale": w.global_scale is not None,
        }
        for name, w in sorted(arrays.items())
    }
    return {KEY: json.dumps({"version": VERSION, "arrays": records}, separators=(",", ":"))}


def leaves(name: str, w: FP4Array) -> dict[str, Any]:
    """The tensors that store `w`, which is in the plain layout."""
    found = {f"{name}.data": w.data, f"{name}.scales": w.scales}
    return found if w.global_scale is None else found | {f"{name}.global_scale": w.global_scale}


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
        case {"version": 1, "arrays": dict(records)}:
            left = dict(tensors)
            found = [_array(file, name, record, left) for name, record in records.items()]
            return found + [Entry.dense(tensor) for tensor in left.values()]
    raise ValueError(f"{file} has damaged {KEY!r} metadata: {description!r:.200}")


def _are_rising_axes(axes: list[Any], rank: int) -> bool:
    if not axes or any(type(axis) is not int or not -rank <= axis < 0 for axis in axes):
        return False
    return axes == sorted(set(axes))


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
