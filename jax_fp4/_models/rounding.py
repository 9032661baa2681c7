"""Rounds the weights that share one input: it chooses their transform, and then runs GPTQ.

A transform only matters if the activations are quantised too. Smoothing moves the size of an
outlier channel from the input into the weights, and a Hadamard rotation spreads it over its block.
Either can also do harm, so each candidate is tried on a sample of the inputs.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fp4._arrays.array import FP4Array, assemble
from jax_fp4._arrays.transformed import Transformed
from jax_fp4._backend.verify import NO_TUNING
from jax_fp4._models import global_scales, gptq
from jax_fp4._ops.matmul.straight_through import as_multiplied
from jax_fp4._ops.quantize.quantize import Quantizer, quantize
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import ceil_div

SAMPLE_ROWS = 256
_SAMPLED_OUTPUTS = 512  # Candidates are tried on at most this many rows of the weights.
# A channel is divided by one of these powers of the ratio of its input's RMS to its weights' RMS,
# and the candidate's error is multiplied by the factor beside it. A half usually gives the product
# its least error, but the model a worse KL than a quarter does, so it must win by a margin.
_STRENGTHS = {0.0: 1.0, 0.25: 1.0, 0.5: 1.4}
# Candidates are tried with plain rounding. GPTQ leaves about this share of its squared error.
_LEFT_BY_GPTQ = 0.5


class Inputs(NamedTuple):
    """What is known of the inputs `x [tokens, K]` of some weights.

    Attributes:
        hessian: float32 `[K, K]`, `x.T @ x`.
        tokens: the number of rows of `x`.
        sample: float32 `[rows, K]`, about `SAMPLE_ROWS` rows of `x`. Only a transform needs it.
    """

    hessian: Any
    tokens: Any
    sample: Any = None


def round_weights(weights: Sequence[Any], inputs: Inputs, format: str) -> list[FP4Array]:
    """FP4 weights `[N, K]` for dense ones that all multiply the same unquantised `inputs`."""
    return _compiled_fit(list(weights), inputs, None, format)[0]


def fit(
    weights: Sequence[jax.Array],
    inputs: Inputs,
    quantizer: Quantizer | None,
    format: str,
) -> tuple[list[Any], tuple[Any, Any]]:
    """FP4 weights `[N, K]`, and their input scale and rotation, which are None without `quantizer`.

    The weights share a global scale as `global_scales.shared` says.
    """
    w, hessian = jnp.concatenate(weights).astype(jnp.float32), inputs.hessian
    scale = rotation = None
    if quantizer is not None:
        scale, rotation = _best_transform(w, inputs, quantizer, format)
        w = _rotated(w / scale[None], rotation)
        hessian = _rotated(_rotated(hessian * jnp.outer(scale, scale), rotation).T, rotation)
    edges = list(itertools.accumulate(map(len, weights)))[:-1]
    factors: list[Any] = [None] * len(weights)
    by_row = None
    if FORMATS[format].has_global_scale:
        factors = global_scales.shared([gptq.global_scale_of(x) for x in jnp.split(w, edges)])
        by_row = jnp.concatenate(list(map(jnp.full, map(len, weights), factors)))
    data, scales, _ = gptq.fit(w, hessian, inputs.tokens, format, by_row)
    parts = zip(jnp.split(data, edges), jnp.split(scales, edges), factors, weights, strict=True)
    return [assemble(d, s, factor, format, x.shape) for d, s, factor, x in parts], (scale, rotation)


_compiled_fit = jax.jit(fit, static_argnums=3, compiler_options=NO_TUNING)


def with_transform(weights: Sequence[Any], scale: Any, rotation: Any) -> list[Any]:
    """`weights`, with those parts of the transform that change anything."""
    if scale is not None and (np.asarray(scale) == 1).all():
        scale = None
    if rotation is not None and (np.asarray(rotation) == np.eye(rotation.shape[-1])).all():
        rotation = None
    if scale is None and rotation is None:
        return list(weights)
    # Each weight gets its own arrays, since one buffer cannot be donated twice.
    return [Transformed(w, *jax.tree.map(jnp.copy, (scale, rotation))) for w in weights]


def largest_input(largest: jax.Array, scale: Any, rotation: Any) -> jax.Array:
    """A bound on the transformed input, from the largest magnitude `[K]` of each channel."""
    if scale is None:
        return largest.max()
    return _rotated((largest * jnp.abs(scale))[None], jnp.abs(rotation)).max()


def _rotated(x: jax.Array, rotation: jax.Array) -> jax.Array:
    """`x @ blockdiag(rotation)`."""
    runs = x.reshape(-1, len(rotation))
    return jnp.matmul(runs, rotation, precision="highest").reshape(x.shape)


def _best_transform(
    w: jax.Array, inputs: Inputs, quantizer: Quantizer, format: str
) -> tuple[jax.Array, jax.Array]:
    """The input scale `[K]` and rotation `[R, R]` under which the product's error is least."""
    size = FORMATS.get(quantizer.format, FORMATS[format]).block_size
    size = size if w.shape[1] % size == 0 else 1
    ratio = _log_sizes(jnp.diagonal(inputs.hessian)) - _log_sizes(jnp.square(w).sum(0))
    # Without random signs, a Hadamard matrix gathers an input's mean in one channel of each block.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), w.shape[1])
    mixers: list[Any] = [(1, np.eye(size))]
    if size > 1:
        mixers += [(1, _hadamard(size)), (signs, _hadamard(size))]
    pairs = list(itertools.product(_STRENGTHS, mixers))
    scales = jnp.stack([jnp.exp(-strength * ratio) * sign for strength, (sign, _) in pairs])
    rotations = jnp.asarray([rotation for _, (_, rotation) in pairs], jnp.float32)

    # Every token counts alike. Otherwise the few with huge activations would decide alone.
    norms = jnp.linalg.norm(inputs.sample, axis=1, keepdims=True)
    norms, w = jnp.where(norms > 0, norms, 1), w[:: ceil_div(len(w), _SAMPLED_OUTPUTS)]
    quantizer = Quantizer(quantizer.format, scale_rule=quantizer.scale_rule)

    def error(candidate: tuple[jax.Array, jax.Array]) -> jax.Array:
        scale, rotation = candidate
        a, b = _rotated(inputs.sample * scale[None], rotation), _rotated(w / scale[None], rotation)
        rounded = as_multiplied(a, quantizer)
        rounded = rounded if isinstance(rounded, jax.Array) else rounded.dequantize()
        of_inputs = ((rounded - a) / norms) @ b.T
        of_weights = (a / norms) @ (quantize(b, format).dequantize() - b).T
        return jnp.square(of_inputs).sum() + _LEFT_BY_GPTQ * jnp.square(of_weights).sum()

    margins = np.array([_STRENGTHS[strength] for strength, _ in pairs], np.float32)
    best = jnp.nan_to_num(margins * lax.map(error, (scales, rotations)), nan=jnp.inf).argmin()
    return scales[best], rotations[best]


def _log_sizes(squares: jax.Array) -> jax.Array:
    """The logarithm of each channel's RMS over the typical one's, from their sums of squares.

    It has a floor, so that a channel that happened to be quiet is not amplified without limit.
    """
    typical = jnp.nanmedian(jnp.where((squares > 0) & jnp.isfinite(squares), squares, jnp.nan))
    return 0.5 * jnp.log(jnp.maximum(jnp.nan_to_num(squares / typical, nan=1, posinf=1), 0.01))


def _hadamard(size: int) -> np.ndarray:
    """Sylvester's orthonormal Hadamard matrix."""
    index = np.arange(size)
    return (-1.0) ** np.bitwise_count(index[:, None] & index) / np.sqrt(size)
