"""Rounds weights to FP4 so that their products with inputs of a known Hessian change least.

This is GPTQ, in the form that needs one Cholesky factor and no inverse. The weights of each input
channel are rounded after the errors of the earlier channels have been fed forward into them.
Blocks stay whole, so the result is an ordinary `FP4Array`. Blocks are rounded in the order of their
most active channel, and so are the channels inside a block. Each block is rounded once under each
candidate scale, and keeps the outcome with the least loss.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fp4._arrays.formats import element_values, pack, pad_to, scale_values
from jax_fp4._models.global_scales import power_of_two
from jax_fp4._reference.quantize import SEARCH
from jax_fp4._reference.rounding import bits_of, e2m1_code, e4m3_code
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import round_up

Parts = tuple[jax.Array, jax.Array, jax.Array | None]


def fit(
    w: jax.Array,
    hessian: jax.Array,
    tokens: jax.Array,
    format: str,
    factor: Any = None,
    offset: Any = None,
) -> Parts:
    """The plain data, scales and global scale of `w [N, K]`.

    Args:
        hessian: `x.T @ x`, for the inputs `x [tokens, K]`. It may be singular, or zero.
        factor: the global scale, as a scalar or one for each row. By default `global_scale_of(w)`.
        offset: `[K]`, the part of the inputs' mean that is expected in other inputs too.
    """
    block, n = FORMATS[format].block_size, w.shape[0]
    k = round_up(w.shape[1], block)
    if factor is None and FORMATS[format].has_global_scale:
        factor = global_scale_of(w)
    by_row = None if factor is None else jnp.broadcast_to(factor, (n,))
    hessian = pad_to(hessian, k, k)
    order = _block_order(jnp.diagonal(hessian).reshape(-1, block))
    steady = 0 if offset is None else tokens * pad_to(offset, k)[order] ** 2
    feedback, costs = _factorize(_regularized(hessian[order][:, order], tokens, steady))
    channels = pad_to(w.astype(jnp.float32), k).T[order]

    def round_block(errors: jax.Array, start: jax.Array) -> Any:
        original, rows, cost = (
            lax.dynamic_slice_in_dim(x, start, block) for x in (channels, feedback, costs)
        )
        within = lax.dynamic_slice_in_dim(rows, start, block, axis=1)
        corrected = original + rows @ errors  # The errors of later channels are still zero.
        error, *rounded = _round_block(original, corrected, within, cost, format, by_row)
        return lax.dynamic_update_slice_in_dim(errors, error, start, 0), tuple(rounded)

    _, (codes, scales) = lax.scan(round_block, jnp.zeros_like(channels), jnp.arange(0, k, block))
    undo = jnp.argsort(order)
    return pack(codes.reshape(k, n)[undo].T), scales[undo[::block] // block].T, factor


def global_scale_of(w: jax.Array) -> jax.Array:
    """A power of two that leaves room for the corrected weights to grow by half."""
    sizes = jnp.abs(w.astype(jnp.float32))
    return power_of_two(1.5 * jnp.where(jnp.isfinite(sizes), sizes, 0).max(initial=0))


def median_of_positive(x: jax.Array) -> jax.Array:
    """The median of the finite, positive elements, or NaN if there are none."""
    return jnp.nanmedian(jnp.where((x > 0) & jnp.isfinite(x), x, jnp.nan))


def _block_order(activity: jax.Array) -> jax.Array:
    """The channels of `activity [blocks, block]`, in the order in which they are rounded."""
    blocks = jnp.argsort(-activity.max(1))
    return (blocks[:, None] * activity.shape[1] + jnp.argsort(-activity[blocks], axis=1)).ravel()


def _regularized(hessian: jax.Array, tokens: jax.Array, steady: Any) -> jax.Array:
    """The damped Hessian, divided by the diagonal entry of a typical channel.

    Correlations carry over to other inputs less well than the channels' sizes do, so the damping is
    mostly a share of each channel's own diagonal entry. It is larger when there were few tokens.
    The usual damping, by the diagonal's mean alone, left a quarter more KL in SmolLM2. Whatever the
    rank, the condition number of the correlation matrix stays below 64 K.

    Args:
        steady: the part of the diagonal that does carry over, and so calls for no damping.
    """
    diagonal, tokens = jnp.diagonal(hessian), jnp.maximum(tokens, 1)
    varying = jnp.maximum(diagonal - steady, diagonal / 16)
    # A few outlier channels can set the mean.
    typical = jnp.minimum(varying.mean(), 4 * median_of_positive(varying))
    unit = jnp.where(typical > 0, typical, 1)
    hessian, diagonal, varying = hessian / unit, diagonal / unit, varying / unit
    # A huge channel's correlations are capped. Making up for its error would ruin other weights.
    cap = lax.rsqrt(jnp.maximum(diagonal / len(hessian), 1))
    damping = 0.25 + len(hessian) / tokens
    damped = diagonal + damping * (varying + 0.25 + 16 / tokens)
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
    sizes = scale_values(tried, format) * (1 if factor is None else factor[None])

    def round_channel(i: jax.Array, state: Any) -> Any:
        errors, loss = state
        wanted = corrected[i][None] + jnp.tensordot(feedback[i], errors, 1)
        got = element_values(_codes(wanted / sizes)) * sizes
        miss = (wanted - got) / sizes[:1]  # Scaled, so that its square cannot underflow.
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
