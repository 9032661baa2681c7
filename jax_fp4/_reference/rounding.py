"""Float32 rounding steps of the quantisers, written so that every backend gives the same bits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

INFINITY_BITS = 0x7F800000
_FRACTION = 0x7FFFFF
_WEYL_STEP = np.uint32(0x9E3779B9)


def bits_of(x: ArrayLike) -> jax.Array:
    return lax.bitcast_convert_type(jnp.asarray(x, jnp.float32), jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def widened_bits(x: jax.Array) -> jax.Array:
    """The float32 bits of a dense array."""
    if x.dtype == jnp.bfloat16:  # XLA may cancel a cast against the one that rounded `x`.
        return lax.bitcast_convert_type(x, jnp.int16).astype(jnp.int32) << 16
    return bits_of(x)


def divide(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """`a / b` correctly rounded, for finite `a >= 0` and normal `b > 0`. Subnormals become zero.

    XLA's own division is approximate on GPUs, and everywhere becomes a multiplication when `b` is
    a constant. So it gives only an estimate here, which the integer remainder corrects.
    """
    a, b = jnp.broadcast_arrays(bits_of(a), bits_of(b))
    top, bottom = (a & _FRACTION) + (1 << 23), (b & _FRACTION) + (1 << 23)
    smaller = (top < bottom).astype(jnp.int32)
    top <<= smaller

    def remainder(quotient: jax.Array) -> jax.Array:
        return (top << 24) - quotient * bottom  # Both terms wrap, but their difference is small.

    divisor = bottom.astype(jnp.float32)
    quotient = (top.astype(jnp.float32) / divisor * 2**24).astype(jnp.int32)
    quotient += jnp.round(remainder(quotient).astype(jnp.float32) / divisor).astype(jnp.int32)
    quotient -= (remainder(quotient) < 0).astype(jnp.int32)

    # The quotient has one bit to spare, and a division never ends in a tie.
    exponent = (a >> 23) - (b >> 23) + 127 - smaller
    bits = ((exponent - 1) << 23) + ((quotient + 1) >> 1)
    bits = jnp.where(exponent > 254, INFINITY_BITS, bits)
    return from_bits(jnp.where((exponent < 1) | (a >> 23 == 0), 0, bits))


def e4m3_code(size: jax.Array, *, up: bool = False) -> jax.Array:
    """The int32 E4M3 code of `size >= 0`, saturating at 448. Ties go to even."""
    size = jnp.minimum(size, 448)
    bits = bits_of(size)
    carry = 0xFFFFF if up else 0x7FFFF + ((bits >> 20) & 1)
    normal = ((bits + carry) >> 20) - (120 << 3)
    subnormal = (jnp.ceil if up else jnp.round)(size * 512).astype(jnp.int32)
    return jnp.where(size < 2**-6, subnormal, normal)


def e2m1_code(size: jax.Array, noise: jax.Array | None = None) -> jax.Array:
    """The int32 E2M1 code of `size >= 0`, saturating at 6.

    Ties go to even. With `noise`, a size rounds up where the noise is below its distance from the
    value below, as a fraction of the step.
    """
    # The values are evenly spaced from 0 to 2, to 4 and to 6, and each run starts at an even code.
    size = jnp.where(size > 0, jnp.minimum(size, 6), 0)  # Also clears the NaN of 0 * Inf.
    steps = jnp.where(size < 2, size * 2, jnp.where(size < 4, size, size * 0.5))
    below = jnp.floor(steps)
    if noise is None:
        whole = jnp.round(steps)
    else:
        whole = below + (noise < steps - below).astype(jnp.float32)
    return (whole + jnp.where(size < 2, 0, jnp.where(size < 4, 2, 4))).astype(jnp.int32)


def uniform_noise(seeds: jax.Array, k: int) -> jax.Array:
    """`[..., k]` multiples of 2^-16 in [0, 1), from an int32 seed for each row.

    Each pair of elements shares a word: a Weyl sequence through MurmurHash3's finaliser.
    """
    position = lax.broadcasted_iota(jnp.uint32, (*seeds.shape, k), seeds.ndim)
    word = lax.bitcast_convert_type(skip_ahead(seeds[..., None], position), jnp.uint32)
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    word ^= word >> 16
    return ((~word >> (16 * (position & 1))) & 0xFFFF).astype(jnp.float32) * 2**-16


def skip_ahead(seeds: jax.Array, elements: jax.Array) -> jax.Array:
    """The seeds of rows that start this even number of elements later."""
    steps = (elements.astype(jnp.uint32) >> 1) * _WEYL_STEP
    return seeds + lax.bitcast_convert_type(steps, jnp.int32)
