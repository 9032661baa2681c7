"""Builds an FP4 weight from the tensors that another tool stores it in."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fp4._arrays import tiles
from jax_fp4._arrays.array import FP4Array, assemble
from jax_fp4._checkpoints.stored import Entry, Stored, aligned_empty
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import round_up

LARGEST_NVFP4 = 6 * 448  # The largest value under a global scale of one.


def scale_dtypes(format: str) -> tuple[str, ...]:
    """The types that files give a format's scales. Most writers store E8M0 as its bits."""
    dtype = FORMATS[format].scale_dtype
    return ("uint8", dtype) if dtype == "float8_e8m0fnu" else (dtype,)


def format_of(scales: Stored, formats: list[str]) -> str:
    """The one of `formats` that `scales` can belong to, or else the first."""
    return max(formats, key=lambda format: scales.dtype.name in scale_dtypes(format))


def entry(
    name: str,
    format: str,
    data: Stored,
    scales: Stored,
    factor: Stored | None = None,
    *,
    divides: bool = False,
    unit: float = 1,
    swizzled: bool = False,
    high_first: bool = False,
    transposed: bool = False,
) -> Entry:
    """Checks the tensors of a weight `[..., N, K]`, and gives its entry.

    Args:
        data: uint8 `[..., N, K/2]`.
        factor: the global scale, times `unit`; or its reciprocal, if it `divides`.
        swizzled: whether `scales` is in cuBLAS's tiles.
        high_first: whether a byte's even element is in its high nibble.
        transposed: whether the last two axes of `data` and `scales` are swapped.
    """

    def swap(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], *shape[-2:][::-1]) if transposed else shape

    block = FORMATS[format].block_size
    if data.dtype != np.uint8 or len(data.shape) < 2 or 2 * swap(data.shape)[-1] % block:
        raise data.fault(
            f"must be uint8 [..., N, K/2] with K a multiple of {block} for {format}; "
            f"got {data.describe()}."
        )
    *rows, half = swap(data.shape)
    shape, plain = (*rows, 2 * half), (*rows, 2 * half // block)
    expected = swizzled_shape(plain) if swizzled else swap(plain)
    fits = scales.nbytes == math.prod(expected) if swizzled else scales.shape == expected
    if not fits or scales.dtype.name not in scale_dtypes(format):
        raise scales.fault(
            f"must be {scale_dtypes(format)[0]} {list(expected)} for {format} data of shape "
            f"{list(data.shape)}; got {scales.describe()}."
        )
    if factor is not None:
        check_global_scale(factor, data.name, shape)

    def read() -> FP4Array:
        codes = _read_transposed(data) if transposed else data.read()
        steps = _read_transposed(scales) if transposed else scales.read().view(np.uint8)
        if high_first:
            for row in codes.reshape(math.prod(rows), half):
                row[:] = (row << 4) | (row >> 4)
        w = host_array(codes, unswizzle(steps, plain) if swizzled else steps, format)
        return w if factor is None else with_global_scale(w, factor, divides=divides, unit=unit)

    parts = (data, scales) if factor is None else (data, scales, factor)
    return Entry(name, parts, shape, format, read)


def as_e4m3(tensor: Stored) -> Stored:
    """Retypes uint8 as E4M3, for writers that store the bits of their scales."""
    if tensor.dtype != np.uint8:
        return tensor
    return dataclasses.replace(tensor, dtype=np.dtype(jnp.float8_e4m3fn))


def host_array(
    data: np.ndarray, scales: np.ndarray, format: str, global_scale: Any = None
) -> FP4Array:
    """A weight `[..., N, K]` that keeps its NumPy leaves. `from_parts` would move them."""
    shape = (*data.shape[:-1], 2 * data.shape[-1])
    return assemble(data, scales, global_scale, format, shape)  # type: ignore[arg-type]


def swizzled_shape(plain: tuple[int, ...]) -> tuple[int, int]:
    """The padded size of scales in cuBLAS's tiles. A batch is tiled as one tall matrix."""
    return round_up(math.prod(plain[:-1]), 128), round_up(plain[-1], 4)


def unswizzle(scales: np.ndarray, plain: tuple[int, ...]) -> np.ndarray:
    rows, columns = swizzled_shape(plain)
    grid = scales.reshape(rows // 128, columns // 4, 512)
    found = tiles.untile_blocked(grid, math.prod(plain[:-1]), plain[-1])  # type: ignore[arg-type]
    return np.ascontiguousarray(found).reshape(plain)


def check_global_scale(factor: Stored, weight: str, shape: tuple[int, ...]) -> None:
    batch = shape[:-2]
    fits = math.prod(factor.shape) == 1 or factor.shape in (batch, (*batch, 1), (*batch, 1, 1))
    if not fits or not jnp.issubdtype(factor.dtype, jnp.floating):
        raise factor.fault(
            f"must be one float for each matrix of {weight!r}; got {factor.describe()}."
        )


def with_global_scale(
    w: FP4Array, factor: Stored, *, divides: bool = False, unit: float = 1
) -> FP4Array:
    """`w` with a global scale for each matrix, even if all are equal, so `scan` can slice it."""
    stored = np.resize(factor.read().astype(np.float32), w.shape[:-2])
    with np.errstate(all="ignore"):
        scale = np.asarray((1 / stored if divides else stored) / np.float32(unit))
    for matrix in map(tuple, np.argwhere(~(np.isfinite(scale) & (scale > 0)))):
        # Writers derive the scales from the largest value, which for a pruned expert is zero.
        if (w.data[matrix] & 0x77).any():
            raise factor.fault(f"must be positive and finite; got {stored[matrix]}.")
        scale[matrix] = 1
        np.asarray(w.scales)[matrix] = 0
    return dataclasses.replace(w, global_scale=scale)  # type: ignore[arg-type]


def _read_transposed(tensor: Stored) -> np.ndarray:
    *batch, rows, columns = tensor.shape
    matrices = dataclasses.replace(tensor.as_bytes(), shape=(math.prod(batch), rows, columns))
    found = aligned_empty((math.prod(batch), columns, rows))
    for i, matrix in enumerate(found):
        matrix[:] = matrices.at(i).read().T
    return found.reshape(*batch, columns, rows)
