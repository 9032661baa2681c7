"""The byte orders that NVIDIA's and AMD's kernels read, for exchanging buffers with other tools.

Each function takes arrays of one-byte elements, keeps their dtype, and treats leading axes as a
batch. To multiply with such buffers, pass them to `FP4Array.from_parts` as they are.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fp4._arrays import tiles
from jax_fp4._arrays.parts import split_tiles
from jax_fp4_kernels.core.problem import ceil_div, round_up

__all__ = [
    "from_blocked",
    "shuffle_scales",
    "shuffle_weights",
    "to_blocked",
    "unshuffle_scales",
    "unshuffle_weights",
]


def to_blocked(s: ArrayLike) -> jax.Array:
    """Scales `[..., R, C]` as NVIDIA's 128 by 4 tiles, zero-padded, flat for each matrix.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> jax_fp4.layouts.to_blocked(jnp.ones((100, 6), jnp.uint8)).shape
        (1024,)
    """
    s = _one_byte("to_blocked", "s", s)
    _matrix_shape("to_blocked", "s", s.shape)
    tiled = tiles.tile_blocked(s.view(jnp.uint8))
    return tiled.reshape(*s.shape[:-2], math.prod(tiled.shape[-3:])).view(s.dtype)


def from_blocked(s: ArrayLike, shape: Sequence[int]) -> jax.Array:
    """Undoes `to_blocked`, and gives plain scales of `shape`, which is `[..., rows, K/block]`.

    It also reads GPU MODE's 6-D view.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> jax_fp4.layouts.from_blocked(jnp.ones(1024, jnp.uint8), (100, 6)).shape
        (100, 6)
    """
    s = _one_byte("from_blocked", "s", s)
    *batch, rows, columns = _matrix_shape("from_blocked", "shape", shape)
    grid = (ceil_div(rows, 128), ceil_div(columns, 4), 512)
    tiled = split_tiles("from_blocked", "s", s.view(jnp.uint8), tuple(batch), grid)
    return tiles.untile_blocked(tiled, rows, columns).view(s.dtype)


def shuffle_scales(s: ArrayLike) -> jax.Array:
    """aiter's `e8m0_shuffle` of `[..., R, C]`, padded with 127 to multiples of 256 by 8.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> jax_fp4.layouts.shuffle_scales(jnp.ones((100, 6), jnp.uint8)).shape
        (256, 8)
    """
    s = _one_byte("shuffle_scales", "s", s)
    *batch, rows, columns = _matrix_shape("shuffle_scales", "s", s.shape)
    tiled = tiles.tile_aiter_scales(s.view(jnp.uint8))
    return tiled.reshape(*batch, round_up(rows, 256), round_up(columns, 8)).view(s.dtype)


def unshuffle_scales(s: ArrayLike, shape: Sequence[int]) -> jax.Array:
    """Undoes `shuffle_scales`, and gives plain scales of `shape`, which is `[..., rows, K/32]`.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> jax_fp4.layouts.unshuffle_scales(jnp.ones((256, 8), jnp.uint8), (100, 6)).shape
        (100, 6)
    """
    s = _one_byte("unshuffle_scales", "s", s)
    *batch, rows, columns = _matrix_shape("unshuffle_scales", "shape", shape)
    grid = (round_up(rows, 256) // 32, ceil_div(columns, 8), 256)
    tiled = split_tiles("unshuffle_scales", "s", s.view(jnp.uint8), tuple(batch), grid)
    return tiles.untile_aiter_scales(tiled, rows, columns).view(s.dtype)


def shuffle_weights(d: ArrayLike) -> jax.Array:
    """aiter's `shuffle_weight(layout=(16, 16))` of packed data `[..., N, K/2]`.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> data = jnp.indices((16, 32), jnp.uint8)[0]  # Each byte holds its row.
        >>> jax_fp4.layouts.shuffle_weights(data)[0, ::16].tolist()
        [0, 1]
    """
    d = _whole_tiles("shuffle_weights", d)
    return tiles.tile_aiter_data(d).reshape(d.shape)


def unshuffle_weights(d: ArrayLike) -> jax.Array:
    """Undoes `shuffle_weights`. The input and the result are both uint8 `[..., rows, K/2]`.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> shuffled = jax_fp4.layouts.shuffle_weights(jnp.indices((16, 32), jnp.uint8)[0])
        >>> jax_fp4.layouts.unshuffle_weights(shuffled)[0, ::16].tolist()
        [0, 0]
    """
    d = _whole_tiles("unshuffle_weights", d)
    *batch, rows, columns = d.shape
    return tiles.untile_aiter_data(d.reshape(*batch, rows // 16, columns // 16, 256), rows, columns)


def _one_byte(caller: str, argument: str, x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    if jax.dtypes.itemsize_bits(x.dtype) != 8:
        raise TypeError(f"{caller}: `{argument}` must be uint8 or a float8 type; got {x.dtype}.")
    return x


def _matrix_shape(caller: str, argument: str, shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) < 2:
        raise ValueError(f"{caller}: `{argument}` must be [..., rows, columns]; got {shape}.")
    return tuple(shape)


def _whole_tiles(caller: str, d: ArrayLike) -> jax.Array:
    d = _one_byte(caller, "d", d)
    *_, rows, columns = _matrix_shape(caller, "d", d.shape)
    if rows % 16 or columns % 32:
        raise ValueError(
            f"{caller}: `d` must be [..., N, K/2] with N a multiple of 16 and K of 64; got shape "
            f"{d.shape}. jax_fp4.prepare(w, target='gfx950') pads any shape."
        )
    return d
