"""NVFP4 global scales that let an engine join weights without changing any value.

Engines such as vLLM join q, k and v into one matrix with one global scale. That is exact if the
scales are equal. If they differ by a power of two it is exact too, unless a block scale underflows.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_fp4._reference.rounding import INFINITY_BITS, bits_of, from_bits

_LARGEST_VALUE = 6 * 448  # The largest element times the largest block scale.
_LEAST = 2.0**-120  # The quantiser's reciprocal of a global scale must stay finite.
# A weight shares a scale at most this many times its own. Each doubling costs it one of the 14
# binades of its block scales, which only its smallest blocks need.
_MOST_SHARED = 16


def power_of_two(largest: jax.Array) -> jax.Array:
    """The least power of two under which a magnitude of `largest` does not saturate."""
    wanted = jnp.maximum(largest / _LARGEST_VALUE, _LEAST)
    return from_bits((bits_of(wanted) + (1 << 23) - 1) & INFINITY_BITS)


@jax.jit
def shared(scales: Sequence[jax.Array]) -> list[jax.Array]:
    """The largest of `scales` in place of each, entry by entry, but for any that is far smaller."""

    def one(own: jax.Array) -> jax.Array:
        largest = jnp.stack([x for x in scales if x.shape == own.shape]).max(0)
        is_zeros = own == _LEAST
        return jnp.where(is_zeros | (own * _MOST_SHARED >= largest), largest, own)

    return list(map(one, scales))
