"""Rounds weights to FP4 so that their products with inputs of a known Hessian change least.

This is GPTQ, in the form that needs one Cholesky factor and no inverse: the weights of each input
channel are rounded after the errors of the channels before it have been fed forward into them.
Blocks stay whole, so the result is an ordinary `FP4Array`. They go in order of their most active
channel, as do the channels inside each. A block is rounded once under each candidate scale, and
keeps the outcome that costs least.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fp4._arrays.formats import element_values, pack, pad_to, scale_values
from jax_fp4._reference.quantize import SEARCH, global_scale
from jax_fp4._reference.rounding import INFINITY_BITS, bits_of, e2m1_code, e4m3_code, from_bits
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import round_up

Parts = tuple[jax.Array, jax.Array, jax.Array | None]


def fit(w: jax.Array, hessian: jax.Array, tokens: jax.Array, format: str) -> Parts:
    """The plain data, scales and global scale of `w [N, K]`.

    Args:
        hessian: `x.T @ x`, for the inputs `x [tokens, K]`. It may be singular, or zero.
    """
    block, n = FORMATS[format].block_size, w.shape[0]
    k = round_up(w.shape[1], block)
    factor = _global_scale(w) if format == "nvfp4" else None
    hessian = pad_to(hessian, k, k)
    order = _block_order(jnp.diagonal(hessian).reshape(-1, block))
    feedback, costs = _factorize(_regularized(hessian[order][:, order], tokens))
    channels = pad_to(w.astype(jnp.float32), k).T[order]

    def round_block(errors: jax.Array, start: jax.Array) -> Any:
        original, rows, cost = (
            lax.dynamic_slice_in_dim(x, start, block) for x in (channels, feedback, costs)
        )
        within = lax.dynamic_slice_in_dim(rows, start, block, axis=1)
        corrected = original + rows @ errors  # Those of later channels are still zero.
        error, *rounded = _round_block(original, corrected, within, cost, format, factor)
        return lax.dynamic_update_slice_in_dim(errors, error, start, 0), tuple(rounded)

    _, (codes, scales) = lax.scan(round_block, jnp.zeros_like(channels), jnp.arange(0, k, block))
    undo = jnp.argsort(order)
    return pack(codes.reshape(k, n)[undo].T), scales[undo[::block] // block].T, factor


def _global_scale(w: jax.Array) -> jax.Array:
    """The power of two above 1.5 times the usual one, since corrected weights may grow.

    As a power of two, it can be merged with another weight's without rounding any block scale.
    """
    return from_bits((bits_of(1.5 * global_scale(w, "nvfp4", 0)) + (1 << 23)) & INFINITY_BITS)


def _block_order(activity: jax.Array) -> jax.Array:
    """The channels of `activity [blocks, block]`, in the order in which they are rounded."""
    blocks = jnp.argsort(-activity.max(1))
    return (blocks[:, None] * activity.shape[1] + jnp.argsort(-activity[blocks], axis=1)).ravel()


def _regularized(hessian: jax.Array, tokens: jax.Array) -> jax.Array:
    """`hessian`, in units of a typical channel, drawn towards its diagonal and towards that unit.

    Correlations carry over to other inputs less well than the channels' sizes do, and the fewer
    the tokens, the less either is known. The usual damping, by the mean alone, left a quarter more
    KL in SmolLM2. Whatever the rank, the correlations' condition number stays below 4 K.
    """
    diagonal, tokens = jnp.diagonal(hessian), jnp.maximum(tokens, 1)
    median = jnp.nanmedian(jnp.where(diagonal > 0, diagonal, jnp.nan))
    typical = jnp.minimum(diagonal.mean(), 4 * median)  # A few outlier channels can set the mean.
    unit = jnp.where(typical > 0, typical, 1)
    hessian, diagonal = hessian / unit, diagonal / unit
    # Making up for a huge channel's error would take ruinous changes to the others' weights.
    cap = lax.rsqrt(jnp.maximum(diagonal / len(hessian), 1))
    damping = 0.25 + len(hessian) / tokens
    damped = diagonal + damping * (diagonal + 0.25 + 16 / tokens)
    return jnp.where(jnp.eye(len(hessian), dtype=bool), damped[None], hessian * jnp.outer(cap, cap))


def _factorize(hessian: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Lower triangular `L` with ones on its diagonal, and `d`, where `hessian = L.T diag(d) L`."""
    lower = jnp.flip(lax.linalg.cholesky(jnp.flip(hessian), symmetrize_input=False)).T
    diagonal = jnp.diagonal(lower)
    return lower / diagonal[:, None], diagonal**2


def _round_block(
    original: jax.Array,
    corrected: jax.Array,
    feedback: jax.Array,
    costs: jax.Array,
    format: str,
    factor: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The errors and codes `[block, N]` and the scales `[N]` of one block of channels."""
    largest = jnp.abs(corrected).max(0)
    steps, low, high = SEARCH[format]
    if factor is None:
        usual, low = (bits_of(largest) >> 23) - 2, 1  # Byte 0 is subnormal, and may be flushed.
    else:
        usual = e4m3_code(jnp.maximum(largest / 6 / factor, 2**-6))
    tried = jnp.clip(usual[None] + np.array(steps, np.int32)[:, None], low, high).astype(jnp.uint8)
    sizes = scale_values(tried, format) * (1 if factor is None else factor)

    def round_channel(i: jax.Array, state: Any) -> Any:
        errors, loss = state
        wanted = corrected[i][None] + jnp.tensordot(feedback[i], errors, 1)
        got = element_values(_codes(wanted / sizes)) * sizes
        miss = (wanted - got) / sizes[:1]  # Relative, so that its square cannot underflow.
        return errors.at[i].set(original[i][None] - got), loss + costs[i] * miss**2

    start = jnp.zeros_like(sizes, shape=(len(original), *sizes.shape)), jnp.zeros_like(sizes)
    errors, loss = lax.fori_loop(0, len(original), round_channel, start)
    best = loss.argmin(0)[None]
    error = jnp.take_along_axis(errors, best[None], 1)[:, 0]
    codes = _codes((original - error) / jnp.take_along_axis(sizes, best, 0))
    finite = jnp.isfinite(corrected).all(0)
    scales = jnp.where(finite, jnp.take_along_axis(tried, best, 0)[0], FORMATS[format].nan_scale)
    return error, jnp.where(finite[None], codes, 0), scales


def _codes(scaled: jax.Array) -> jax.Array:
    return (e2m1_code(jnp.abs(scaled)) + jnp.where(scaled < 0, 8, 0)).astype(jnp.uint8)
