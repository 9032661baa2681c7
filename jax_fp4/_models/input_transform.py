"""Chooses how to centre, scale and rotate the input of some weights, so that rounding loses least.

Rounding errors grow with the values that are rounded, so the input's mean is subtracted first.
Smoothing then moves the size of an outlier channel from the input into the weights, and a Hadamard
rotation spreads it over its block. Either can also do harm, so each candidate is tried on a sample
of the inputs. In this file a weight `w` is `[N, K]`, and a sample is `[rows, K]`. Rows of zeros in
a sample are ignored.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fp4._models.gptq import median_of_positive
from jax_fp4._ops.matmul.straight_through import as_multiplied
from jax_fp4._ops.quantize.quantize import Quantizer, quantize
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import ceil_div

SAMPLE_ROWS = 512
_SAMPLED_OUTPUTS = 512  # Candidates are tried on at most this many rows of the weights.
# Candidates are tried with plain rounding. GPTQ leaves about this share of its squared error.
_LEFT_BY_GPTQ = 0.5
# Smoothing divides a channel by a power of the ratio of its RMS in the input to its RMS in the
# weights. These are the exponents, each with a factor for its candidates' errors. A half usually
# gives the product its least error but the model a worse KL divergence, because a model depends
# most on the outputs that its outlier channels feed. So it must win by a margin.
_STRENGTHS = {0.0: 1.0, 0.25: 1.0, 0.5: 1.4}
# A block scale that is a power of two fits some magnitudes better than others, so each block of
# channels is also tried with these gains.
_GAINS = np.exp2(np.arange(4, dtype=np.float32) / 4)
# A channel has no offset if its squared mean is below this share of its variance. Such a mean gains
# little and depends on the text. Subtracting it also harms tokens that are unlike the others, such
# as the attention sink at the start of a text, on which every later token depends.
_LEAST_OFFSET = 0.125


class Transform(NamedTuple):
    """A factor for each channel, `scale [K]`, and then an orthonormal `rotation [R, R]`.

    `offset [K]` is subtracted before the rounding and made up for afterwards. It changes only the
    rounding errors, so `of_inputs` and `of_weights` leave it out.
    """

    scale: jax.Array
    rotation: jax.Array
    offset: Any = None

    def of_inputs(self, x: jax.Array) -> jax.Array:
        return _rotated(x * self.scale[None], self.rotation)

    def of_weights(self, w: jax.Array) -> jax.Array:
        return _rotated(w / self.scale[None], self.rotation)

    def rounding_error(self, x: jax.Array, quantizer: Quantizer) -> jax.Array:
        """The change in `x` when it is transformed, quantised and transformed back."""
        error = _error(self.of_inputs(_centred(x, self.offset)), quantizer)
        return _rotated(error, self.rotation.T) / self.scale[None]


def token_factors(sample: jax.Array) -> jax.Array:
    """Factors `[rows, 1]` that keep a few huge tokens from deciding alone. Unused rows get zero."""
    norms = jnp.linalg.norm(sample, axis=1, keepdims=True)
    return jnp.where(norms > 0, jnp.minimum(2 * median_of_positive(norms) / norms, 1), 0)


def choose_offset(sample: jax.Array) -> jax.Array:
    """Each channel's mean, shrunk towards zero where it is small or rests on few tokens."""
    factors = token_factors(sample)
    count = jnp.maximum((factors > 0).sum(), 1)
    mean, square = (((sample * factors) ** power).sum(0) / count for power in (1, 2))
    doubt = _LEAST_OFFSET * (square - mean**2) + (16 / count) ** 2 * square
    return jnp.where(mean**2 > doubt, mean - doubt / mean, 0)


def choose(
    w: jax.Array,
    sample: jax.Array,
    offset: jax.Array,
    squares: jax.Array,
    quantizer: Quantizer,
    format: str,
) -> Transform:
    """The transform with this offset under which the product's error is least.

    Args:
        squares: `[K]`, each channel's sum of squares over all the inputs, after the offset.
    """
    sample = _centred(sample, offset)
    formats = [FORMATS[name] for name in (format, quantizer.format) if name in FORMATS]
    size = max(own.block_size for own in formats)
    size = size if w.shape[1] % size == 0 else 1
    # Every token counts alike. Otherwise the few with huge activations would decide alone.
    norms = jnp.linalg.norm(sample, axis=1, keepdims=True)
    norms, some = jnp.where(norms > 0, norms, 1), w[:: ceil_div(len(w), _SAMPLED_OUTPUTS)]

    def errors(transform: Transform) -> jax.Array:
        """Each block's part of the product's squared error. Blocks are rounded independently."""
        a, b = transform.of_inputs(sample), transform.of_weights(some)
        of_inputs = _grams(_error(a, quantizer) / norms, size) * _grams(b, size)
        of_weights = _grams(a / norms, size) * _grams(quantize(b, format).dequantize() - b, size)
        return jnp.nan_to_num((of_inputs + _LEFT_BY_GPTQ * of_weights).sum((1, 2)), nan=jnp.inf)

    # Without random signs, a Hadamard matrix gathers an input's mean in one channel of each block.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), w.shape[1])
    mixers = [(np.ones_like(signs), np.eye(size))] + [(signs, _hadamard(size))] * (size > 1)
    pairs = list(itertools.product(_STRENGTHS, mixers))
    ratio = _log_sizes(squares) - _log_sizes(jnp.square(w).sum(0))
    scales = jnp.stack([jnp.exp(-strength * ratio) * sign for strength, (sign, _) in pairs])
    rotations = jnp.asarray([rotation for _, (_, rotation) in pairs], jnp.float32)
    margins = np.array([_STRENGTHS[strength] for strength, _ in pairs], np.float32)
    best = (margins * lax.map(errors, Transform(scales, rotations)).sum(1)).argmin()
    scale, rotation = scales[best], rotations[best]
    if size > 1 and any(own.scale_dtype == "float8_e8m0fnu" for own in formats):
        by_gain = lax.map(lambda gain: errors(Transform(scale * gain, rotation)), _GAINS)
        scale *= jnp.asarray(_GAINS)[by_gain.argmin(0)].repeat(size)
    return Transform(scale, rotation, offset)


def largest_input(largest: jax.Array, transform: Transform | None) -> jax.Array:
    """A bound on the transformed input, from the largest magnitude `[K]` of each channel."""
    if transform is None:
        return largest.max()
    sizes = Transform(*map(jnp.abs, transform))
    return sizes.of_inputs((largest + sizes.offset)[None]).max()


def _centred(sample: jax.Array, offset: jax.Array) -> jax.Array:
    return jnp.where(sample.any(1, keepdims=True), sample - offset[None], 0)


def _log_sizes(squares: jax.Array) -> jax.Array:
    """The logarithm of each channel's RMS over the typical one's, from their sums of squares.

    It has a floor, so that a channel that happened to be quiet is not amplified without limit.
    """
    ratios = jnp.nan_to_num(squares / median_of_positive(squares), nan=1, posinf=1)
    return 0.5 * jnp.log(jnp.maximum(ratios, 0.01))


def _error(x: jax.Array, quantizer: Quantizer) -> jax.Array:
    rounded = as_multiplied(x, quantizer)
    return (rounded if isinstance(rounded, jax.Array) else rounded.dequantize()) - x


def _grams(x: jax.Array, size: int) -> jax.Array:
    """The blocks on the diagonal of `x.T @ x`, as `[K / size, size, size]`."""
    blocks = x.reshape(len(x), -1, size).swapaxes(0, 1)
    return blocks.mT @ blocks


def _rotated(x: jax.Array, rotation: jax.Array) -> jax.Array:
    """`x @ blockdiag(rotation)`."""
    runs = x.reshape(-1, len(rotation))
    return jnp.matmul(runs, rotation, precision="highest").reshape(x.shape)


def _hadamard(size: int) -> np.ndarray:
    """Sylvester's orthonormal Hadamard matrix."""
    index = np.arange(size)
    return (-1.0) ** np.bitwise_count(index[:, None] & index) / np.sqrt(size)
