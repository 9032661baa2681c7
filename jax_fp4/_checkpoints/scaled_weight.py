"""Decodes the layers that are not FP4: an 8-bit weight times its scales, as bfloat16."""

import math
from collections.abc import Iterable

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jax_fp4._checkpoints import fp4_weight
from jax_fp4._checkpoints.stored import Entry, Stored, aligned_empty
from jax_fp4_kernels.core.problem import ceil_div

MX_TILE = (1, 32)


def is_fp8(tensor: Stored) -> bool:
    return tensor.dtype.name in ("float8_e4m3fn", "float8_e5m2")


def entry(
    name: str,
    data: Stored,
    scales: Stored,
    tiles: Iterable[tuple[int, int]] = (),
    *,
    swizzled: bool = False,
) -> Entry:
    """Checks the tensors of a weight `[..., N, K]`, and gives its entry.

    Args:
        scales: factors, as floats or as E8M0's bits. There is one for the tensor, or one for each
            matrix, row or tile.
        tiles: the sizes that a tile may have. The last tiles may be partial, so the number of
            scales alone would not tell.
        swizzled: whether `scales` is MXFP8's, in cuBLAS's tiles.
    """
    if len(data.shape) < 2 or not data.nbytes:
        raise data.fault(f"has scales, but is not a matrix: it is {data.describe()}.")
    *batch, n, k = data.shape
    sizes = [MX_TILE] if swizzled else [(n, k), (1, k), *tiles]
    grids = {(ceil_div(n, rows), ceil_div(k, columns)): (rows, columns) for rows, columns in sizes}
    grid = next((grid for grid in grids if _fits(scales, (*batch, *grid), swizzled)), None)
    if grid is None or not (scales.dtype == np.uint8 or jnp.issubdtype(scales.dtype, jnp.floating)):
        shapes = " or ".join(str([*batch, *grid]) for grid in grids)
        raise scales.fault(
            f"must be floats of shape {shapes} for {data.describe()}; got {scales.describe()}."
        )
    (down, across), (rows, columns) = grid, grids[grid]

    def read() -> np.ndarray:
        steps = scales.read()
        if swizzled:
            steps = fp4_weight.unswizzle(steps, (*batch, down, across))
        if steps.dtype == np.uint8:
            steps = steps.view(ml_dtypes.float8_e8m0fnu)
        steps = np.broadcast_to(steps.reshape(-1, across), (math.prod(batch) * down, across))
        levels = np.arange(256, dtype=np.uint8).view(data.dtype).astype(np.float32)
        values = aligned_empty((math.prod(batch) * n, k), ml_dtypes.bfloat16)
        for span, chunk in data.as_bytes().chunks():
            matrix, row = np.divmod(np.arange(span.start, span.stop), n)
            factors = steps[matrix * down + row // rows].astype(np.float32)
            if across > 1:
                factors = factors.repeat(columns, axis=1)[:, :k]
            values[span] = levels[chunk] * factors
        return values.reshape(data.shape)

    return Entry(name, (data, scales), data.shape, "bfloat16", read)


def _fits(scales: Stored, shape: tuple[int, ...], swizzled: bool) -> bool:
    if swizzled:
        return scales.nbytes == math.prod(fp4_weight.swizzled_shape(shape))
    if math.prod(scales.shape) == 1:
        return shape[-2:] == (1, 1)
    *batch, down, across = shape
    # Some writers drop trailing axes of size one, and ModelOpt adds one after each tile axis.
    spellings = [shape, (*batch, down, 1, across, 1)]
    spellings += [shape[:-drop] for drop in (1, 2) if set(shape[-drop:]) == {1}]
    return scales.shape in spellings
