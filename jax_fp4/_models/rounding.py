"""Rounds the weights that share one input.

If that input will be quantised too, this first chooses its transform and corrects the weights for
its rounding errors. Then it runs GPTQ.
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
from jax_fp4._models import global_scales, gptq, input_transform
from jax_fp4._models.input_transform import Transform
from jax_fp4._ops.quantize.quantize import Quantizer
from jax_fp4_kernels.core.format import FORMATS

_MOST_NOISY_CHANNELS = 64


class Inputs(NamedTuple):
    """What is known of the inputs `x [tokens, K]` of some weights.

    Attributes:
        hessian: float32 `[K, K]`, `x.T @ x`.
        tokens: the number of rows of `x`.
        sums: float32 `[K]`, the sum of the rows of `x`.
        sample: float32 `[rows, K]`, some rows of `x`, padded with zeros. This and `sums` are needed
            only if the inputs will be quantised.
    """

    hessian: Any
    tokens: Any
    sums: Any = None
    sample: Any = None


def round_weights(weights: Sequence[Any], inputs: Inputs, format: str) -> list[FP4Array]:
    """FP4 weights `[N, K]` for dense ones that all multiply the same unquantised `inputs`."""
    return _compiled_fit(list(weights), inputs, None, format)[0]


def fit(
    weights: Sequence[jax.Array], inputs: Inputs, quantizer: Quantizer | None, format: str
) -> tuple[list[Any], Transform | None]:
    """FP4 weights `[N, K]` and, if `quantizer` will round their input, the transform to apply.

    The weights share a global scale as `global_scales.shared` says.
    """
    w, hessian = jnp.concatenate(weights).astype(jnp.float32), inputs.hessian
    transform = offset = None
    if quantizer is not None:
        offset = input_transform.choose_offset(inputs.sample)
        squares = jnp.diagonal(hessian) - offset * (2 * inputs.sums - inputs.tokens * offset)
        transform = input_transform.choose(w, inputs.sample, offset, squares, quantizer, format)
        errors = transform.rounding_error(inputs.sample, quantizer)
        w = _with_wiener_filter(w, inputs, errors)
        w = transform.of_weights(_with_gain(w, transform, inputs, squares, errors))
        hessian = transform.of_inputs(transform.of_inputs(hessian).T)
        offset = transform.of_inputs(offset[None])[0]
    edges = list(itertools.accumulate(map(len, weights)))[:-1]
    factors: list[Any] = [None] * len(weights)
    by_row = None
    if FORMATS[format].has_global_scale:
        factors = global_scales.shared([gptq.global_scale_of(x) for x in jnp.split(w, edges)])
        by_row = jnp.concatenate(list(map(jnp.full, map(len, weights), factors)))
    data, scales, _ = gptq.fit(w, hessian, inputs.tokens, format, by_row, offset)
    parts = zip(jnp.split(data, edges), jnp.split(scales, edges), factors, weights, strict=True)
    return [assemble(d, s, factor, format, x.shape) for d, s, factor, x in parts], transform


_compiled_fit = jax.jit(fit, static_argnums=3, compiler_options=NO_TUNING)


def with_transform(weights: Sequence[Any], transform: Transform | None) -> list[Any]:
    """`weights`, with those parts of the transform that change anything."""
    if transform is None:
        return list(weights)
    scale, rotation, offset = transform
    parts = (
        None if (np.asarray(scale) == 1).all() else scale,
        None if (np.asarray(rotation) == np.eye(rotation.shape[-1])).all() else rotation,
        offset if np.asarray(offset).any() else None,
    )
    if not jax.tree.leaves(parts):
        return list(weights)
    # Each weight gets its own arrays, since one buffer cannot be donated twice.
    return [Transformed(w, *jax.tree.map(jnp.copy, parts)) for w in weights]


def _with_gain(
    w: jax.Array, transform: Transform, inputs: Inputs, squares: jax.Array, errors: jax.Array
) -> jax.Array:
    """`w`, times the factor that best restores the size of the rounded inputs.

    MXFP4's clipping shrinks them a little. The offset is not rounded, so its product must stay.

    Args:
        squares: each channel's sum of squares, after the offset.
        errors: the rounding errors of `inputs.sample`.
    """
    factors, offset = input_transform.token_factors(inputs.sample), transform.offset
    rounded = transform.of_inputs(inputs.sample - offset[None] + errors) * factors
    gain = -(rounded * transform.of_inputs(errors) * factors).sum() / jnp.square(rounded).sum()
    # `x @ reader` estimates how much of the offset `x` holds, from the steadiest channels.
    reader = inputs.tokens * offset / (squares + 1e-4 * jnp.diagonal(inputs.hessian))
    reader = jnp.where(jnp.isfinite(reader), reader, 0)
    reader /= 1 + reader @ offset
    return w + jnp.where(jnp.isfinite(gain), gain, 0) * (w - jnp.outer(w @ offset, reader))


def _with_wiener_filter(w: jax.Array, inputs: Inputs, errors: jax.Array) -> jax.Array:
    """`w`, changed so that it cancels the predictable part of the inputs' rounding errors.

    Outlier channels have the largest errors, and are often so correlated that the other channels
    show what their values were. A linear estimate of their errors is folded into the weights.

    Args:
        errors: the rounding errors of `inputs.sample`.
    """
    k, tokens = w.shape[1], jnp.maximum(inputs.tokens, 1)
    # The Hessian and the sample are scaled so that a typical channel's sum of squares is one.
    typical = gptq.median_of_positive(jnp.diagonal(inputs.hessian))
    factors = input_transform.token_factors(inputs.sample)
    factors *= jnp.sqrt(tokens / (factors > 0).sum()) * lax.rsqrt(typical)
    hessian = inputs.hessian / typical
    rounded, errors = (inputs.sample + errors) * factors, errors * factors

    # Only the noise well above the usual level is worth the bias that a filter adds.
    noise = jnp.square(errors).sum(0)
    count = min(k, _MOST_NOISY_CHANNELS)
    excess, noisy = lax.top_k(jnp.maximum(noise - 3 * jnp.median(noise), 0), count)
    selector = jax.nn.one_hot(noisy, k, axis=0) * (excess > 0)[None]
    # Correlations with ordinary channels depend on the calibration text's subject, so those are
    # damped heavily. All are damped more when there were few tokens.
    damping = jnp.where(selector.any(1), 0.02, 1 + 2 * k / tokens)
    damping += (1e-4 + 0.1 * (count / tokens) ** 2) * jnp.diagonal(hessian)
    covariance = hessian + jnp.diag(damping + (selector * excess[None]).sum(1))
    estimator = jax.scipy.linalg.solve(covariance, selector * excess[None], assume_a="pos")
    # Clipping makes a part of a channel's error proportional to its own value.
    own, left = rounded[:, noisy], errors[:, noisy] - rounded @ estimator
    gains = (own * left).sum(0) / (jnp.square(own).sum(0) * (1 + 64 / tokens))
    estimator += selector * jnp.clip(gains, -0.1, 0.1)[None]
    # The estimate is NaN for weights that had no inputs.
    return w - w[:, noisy] @ jnp.where(jnp.isfinite(estimator), estimator, 0).T
