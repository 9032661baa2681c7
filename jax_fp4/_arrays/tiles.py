"""Conversions between plain leaves and tiled ones, whose last axis holds one tile."""

import math

import jax

from jax_fp4._arrays.formats import pad_to
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import Operand, ceil_div, round_up

LAYOUTS = ("plain", "blocked", "aiter")


def leaf_shapes(
    format: str, layout: str, rows: int, k: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of one matrix's data and scales."""
    data, scales = Operand(format, layout).buffers("", 1, rows, k)
    return data.shape[1:], scales.shape[1:]


def granule(format: str, layout: str) -> tuple[int, int]:
    """The multiples of rows and of K that need no padding. A matrix can be cut only at these."""
    block = FORMATS[format].block_size
    return {"plain": (1, block), "blocked": (128, 4 * block), "aiter": (256, 8 * block)}[layout]


def _shuffle(
    x: jax.Array, rank: int, split: tuple[int, ...], order: tuple[int, ...], shape: tuple[int, ...]
) -> jax.Array:
    """Reshapes the last `rank` axes to `split`, permutes those, and reshapes them to `shape`."""
    batch = x.shape[: x.ndim - rank]
    permutation = (*range(len(batch)), *(len(batch) + i for i in order))
    return x.reshape(*batch, *split).transpose(permutation).reshape(*batch, *shape)


def tile_blocked(scales: jax.Array) -> jax.Array:
    down, across = ceil_div(scales.shape[-2], 128), ceil_div(scales.shape[-1], 4)
    padded = pad_to(scales, 128 * down, 4 * across)
    return _shuffle(padded, 2, (down, 4, 32, across, 4), (0, 3, 2, 1, 4), (down, across, 512))


def untile_blocked(tiles: jax.Array, rows: int, columns: int) -> jax.Array:
    down, across = tiles.shape[-3:-1]
    padded = _shuffle(tiles, 3, (down, across, 32, 4, 4), (0, 3, 2, 1, 4), (128 * down, 4 * across))
    return padded[..., :rows, :columns]


def tile_aiter_scales(scales: jax.Array) -> jax.Array:
    down, across = round_up(scales.shape[-2], 256) // 32, ceil_div(scales.shape[-1], 8)
    padded = pad_to(scales, 32 * down, 8 * across, fill=127)
    return _shuffle(padded, 2, (down, 2, 16, across, 2, 4), (0, 3, 5, 2, 4, 1), (down, across, 256))


def untile_aiter_scales(tiles: jax.Array, rows: int, columns: int) -> jax.Array:
    down, across = tiles.shape[-3:-1]
    split = (down, across, 4, 16, 2, 2)
    padded = _shuffle(tiles, 3, split, (0, 5, 3, 1, 4, 2), (32 * down, 8 * across))
    return padded[..., :rows, :columns]


def tile_aiter_data(data: jax.Array) -> jax.Array:
    down, across = ceil_div(data.shape[-2], 16), 2 * ceil_div(data.shape[-1], 32)
    padded = pad_to(data, 16 * down, 16 * across)
    return _shuffle(padded, 2, (down, 16, across, 16), (0, 2, 1, 3), (down, across, 256))


def untile_aiter_data(tiles: jax.Array, rows: int, columns: int) -> jax.Array:
    down, across = tiles.shape[-3:-1]
    padded = _shuffle(tiles, 3, (down, across, 16, 16), (0, 2, 1, 3), (16 * down, 16 * across))
    return padded[..., :rows, :columns]


def from_plain(data: jax.Array, scales: jax.Array, layout: str) -> tuple[jax.Array, jax.Array]:
    if layout == "blocked":
        return data, tile_blocked(scales)
    if layout == "aiter":
        return tile_aiter_data(data), tile_aiter_scales(scales)
    return data, scales


def to_plain(
    data: jax.Array, scales: jax.Array, format: str, layout: str, rows: int, k: int
) -> tuple[jax.Array, jax.Array]:
    data_shape, scales_shape = leaf_shapes(format, "plain", rows, k)
    if layout == "blocked":
        return data, untile_blocked(scales, *scales_shape)
    if layout == "aiter":
        return untile_aiter_data(data, *data_shape), untile_aiter_scales(scales, *scales_shape)
    return data, scales


def convert(
    data: jax.Array, scales: jax.Array, format: str, old: str, new: str, rows: int, k: int
) -> tuple[jax.Array, jax.Array]:
    """The leaves in another layout. Shards stay where they are if they hold whole tiles."""

    def run(data: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
        return from_plain(*to_plain(data, scales, format, old, rows, k), new)

    sharding = jax.typeof(data).sharding
    if not any(sharding.spec):
        return run(data, scales)

    # JAX cannot infer an explicit sharding through these reshapes, so the result's is given.
    def kept(entry: str | tuple[str, ...] | None, size: int, multiple: int) -> object:
        names = (entry,) if isinstance(entry, str) else entry or ()
        count = math.prod(sharding.mesh.shape[name] for name in names)
        return None if size % (count * multiple) else entry

    *batch, down, across = tuple(sharding.spec)[: data.ndim - (old == "aiter")]
    spec = jax.P(*batch, *map(kept, (down, across), (rows, k), granule(format, new)))
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.jit(jax.sharding.auto_axes(run, out_sharding=(spec, spec)))(data, scales)
