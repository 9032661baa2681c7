"""The quantisers in plain XLA. Kernels must give the same bits.

The bits are those of torchao 0.18, with four deliberate exceptions:

- A block that holds NaN or Inf decodes to NaN, and the global scale skips it.
- "rceil" is exact just above a threshold, where a float32 logarithm is not.
- MXFP4's scale byte 0 always means 2^-127.
- A computed global scale is 1 for zeros and otherwise at least 2^-120, so its reciprocal is finite.

ModelOpt and compressed-tensors order NVFP4's arithmetic differently, so they may round a weight
differently.
"""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fp4._arrays import tiles
from jax_fp4._arrays.formats import element_values, pack, pad_to, scale_values
from jax_fp4._reference.rounding import (
    INFINITY_BITS,
    bits_of,
    divide,
    e2m1_code,
    e4m3_code,
    from_bits,
    uniform_noise,
    widened_bits,
)
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import Quantize, ceil_div, round_up

HADAMARD_SIZE = 16
NVFP4_MAX = 6 * 448  # The largest E2M1 element times the largest E4M3 scale.
_HADAMARD_SIGNS = 0x4B71  # Bit i is set if element i is negated before the transform.
_MAGNITUDE = 0x7FFFFFFF
# Each MXFP4 rule adds this to the bits of a block's maximum before it reads the exponent. The sum
# carries into the exponent if the significand is at least 1.75 ("even") or above 1.5 ("rceil").
_CARRY = {"floor": 0, "mse": 0, "even": 0x200000, "rceil": 0x3FFFFF}
# The scale codes that "mse" tries, relative to the usual one, and the range that it keeps them in.
SEARCH = {"mxfp4": ((0, 1, -1), 0, 0xFE), "nvfp4": ((0, -2, -1, 1, 2, 3, 4, 5, 6), 0x08, 0x7E)}


def reference(problem: Quantize, inputs: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """The buffers `problem.outputs`, from `problem.inputs`."""
    x, q = to_round(problem, inputs["x"]), problem.q
    outputs = {}
    factor = inputs.get("q_global")
    if q.global_scale is not None and factor is None:
        rank = ("tensor", "matrix", "row").index(q.global_scale)
        factor = global_scale(x, q.dtype, rank, square_blocks=problem.square_blocks)
        factor = factor.reshape(problem.outputs[-1].shape)
        outputs["q_global"] = factor
    factor = jnp.ones((1, 1, 1), jnp.float32) if factor is None else factor[..., None]
    if q.dtype == "fp8":
        return {"q": _fp8(x, factor), **outputs}
    data, scales = _fp4(problem, x, factor, inputs.get("seeds"))
    data, scales = tiles.from_plain(data, scales, q.layout)
    return {"q": data, "q_scales": scales, **outputs}


def to_round(problem: Quantize, x: jax.Array) -> jax.Array:
    """The values `[batch, rows, k]` that `problem` rounds, from its input."""
    x = x.mT if problem.transposed else x
    return _hadamard(from_bits(widened_bits(x))) if problem.hadamard else x


def _hadamard(x: jax.Array) -> jax.Array:
    """The orthonormal transform of each run along the last axis, summed in the kernels' order."""
    signs = 1 - 2 * ((_HADAMARD_SIGNS >> np.arange(HADAMARD_SIZE)) & 1)
    y = x.reshape(-1, HADAMARD_SIZE) * (signs / 4).astype(np.float32)[None]
    # Each stage pairs neighbours and moves that bit of the index to the top, so four restore it.
    for _ in range(4):
        even, odd = (lax.slice_in_dim(y, i, None, 2, axis=1) for i in (0, 1))
        y = jnp.concatenate([even + odd, even - odd], axis=1)
    return y.reshape(x.shape)


def global_scale(
    x: jax.Array,
    format: str,
    rank: int,
    mesh_axes: tuple[str, ...] = (),
    square_blocks: bool = False,
) -> jax.Array:
    """The "nvfp4" or "fp8" global scale of `x [..., K]`, of shape `x.shape[:rank]`.

    `mesh_axes` are those along which the other axes of `x` are cut, if it is a shard.
    """
    if format == "fp8":
        largest = widened_bits(x) & _MAGNITUDE
    else:
        largest = (widened_bits(_blocks(x, format)) & _MAGNITUDE).max(-1)
        if square_blocks:
            largest = _over_squares(jnp.max, largest, format)
        largest = jnp.where(largest < INFINITY_BITS, largest, 0)
    largest = largest.max(tuple(range(rank, x.ndim)), initial=0)
    if mesh_axes:
        largest = lax.pmax(largest, mesh_axes)
    # The lower limits keep the quantiser's reciprocals finite.
    top, least = (448, 2.0**-126) if format == "fp8" else (NVFP4_MAX, 2.0**-120)
    scale = jnp.maximum(divide(from_bits(largest), top), least)
    return jnp.where(largest == 0, 1, jnp.where(largest < INFINITY_BITS, scale, jnp.nan))


def _blocks(x: jax.Array, format: str) -> jax.Array:
    block = FORMATS[format].block_size
    count = ceil_div(x.shape[-1], block)
    return pad_to(x, count * block).reshape(*x.shape[:-1], count, block)


def _over_squares(reduce: Callable[..., jax.Array], x: jax.Array, format: str) -> jax.Array:
    """Gives each row of `x [batch, rows, ...]` the sum or maximum over the rows of its square."""
    batch, rows, *rest = x.shape
    side = FORMATS[format].block_size
    squares = pad_to(x, round_up(rows, side), *rest).reshape(batch, -1, side, *rest)
    return jnp.repeat(reduce(squares, 2), side, axis=1)[:, :rows]


def _fp8(x: jax.Array, factor: jax.Array) -> jax.Array:
    bits = widened_bits(x)
    codes = e4m3_code(divide(from_bits(bits & _MAGNITUDE), factor)) | ((bits >> 24) & 0x80)
    return jnp.where(jnp.isnan(factor), 0, codes).astype(jnp.uint8)


def _fp4(
    problem: Quantize, x: jax.Array, factor: jax.Array, seeds: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    format, rule = problem.q.dtype, problem.rule
    bits = widened_bits(_blocks(x, format))
    sizes = from_bits(bits & _MAGNITUDE)
    largest = (bits & _MAGNITUDE).max(-1, keepdims=True)
    if problem.square_blocks:
        largest = _over_squares(jnp.max, largest, format)
    factor = factor[..., None]

    multiplier: Callable[[jax.Array], jax.Array]
    if FORMATS[format].scale_dtype == "float8_e8m0fnu":
        scales = jnp.maximum(((largest + _CARRY[rule or "floor"]) >> 23) - 2, 0)
        if rule == "rceil":  # Here amax / 6 is subnormal, and rounds down onto 2^-127.
            scales = jnp.where(largest == 0x01400001, 0, scales)
        multiplier = _e8m0_multiplier
    else:
        wanted = divide(divide(from_bits(largest), 6), factor)
        scales = e4m3_code(jnp.maximum(wanted, 2**-6), up=seeds is not None)
        multiplier = functools.partial(_e4m3_multiplier, divide(1, factor))
    if rule == "mse":
        scales = _least_error(problem, sizes, scales, multiplier)

    padded_k = bits.shape[-2] * bits.shape[-1]
    noise = None if seeds is None else uniform_noise(seeds, padded_k).reshape(bits.shape)
    codes = e2m1_code(sizes * multiplier(scales), noise) | ((bits >> 28) & 8)
    finite = largest < INFINITY_BITS
    kept = finite & (scales > 0) if problem.hadamard else finite
    data = pack(jnp.where(kept, codes, 0).astype(jnp.uint8))
    scales = jnp.where(finite, scales, FORMATS[format].nan_scale).astype(jnp.uint8)
    return data.reshape(*x.shape[:-1], data.shape[-2] * data.shape[-1]), scales[..., 0]


def _e8m0_multiplier(scales: jax.Array) -> jax.Array:
    return from_bits((254 - scales) << 23)


def _e4m3_multiplier(reciprocal: jax.Array, scales: jax.Array) -> jax.Array:
    table = divide(reciprocal, _e4m3_value(jnp.arange(128).reshape(1, 1, 1, -1)))
    found = jnp.take_along_axis(table, scales, -1, mode="clip")
    # This divides by 1 in a way that XLA cannot simplify. XLA never duplicates a division into a
    # fusion, so the CPU, which ignores barriers, computes each scale once and not for each element.
    return lax.optimization_barrier(found / jnp.where(scales > 0, 1, 2).astype(jnp.float32))


def _e4m3_value(scales: jax.Array) -> jax.Array:
    return scale_values(scales.astype(jnp.uint8), "nvfp4")


def _least_error(
    problem: Quantize,
    sizes: jax.Array,
    usual: jax.Array,
    multiplier: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """The scale near `usual` with the least squared error in each block. Ties go to the first."""
    format = problem.q.dtype
    steps, low, high = SEARCH[format]
    tried = jnp.clip(usual + np.array(steps, np.int32, ndmin=usual.ndim), low, high)
    # Errors are in fixed point, so that neither the order of the sum nor FMAs can change them.
    scaled = jnp.minimum(sizes[..., None, :] * multiplier(tried)[..., None], 16)
    rounded = element_values(e2m1_code(scaled))
    miss = (scaled * 1024).astype(jnp.int32) - (rounded * 1024).astype(jnp.int32)
    errors = (miss * miss).astype(jnp.uint32).sum(-1, dtype=jnp.uint32)
    if problem.square_blocks:  # Dropping five bits lets the errors of 32 rows fit in 32 bits.
        errors = _over_squares(functools.partial(jnp.sum, dtype=jnp.uint32), errors >> 5, format)
    errors = errors.astype(jnp.float32)
    if FORMATS[format].scale_dtype == "float8_e4m3fn":
        errors *= jnp.square(_e4m3_value(tried))
    else:
        errors *= from_bits(bits_of(1) + ((tried - usual) << 24))
    return jnp.take_along_axis(tried, errors.argmin(-1, keepdims=True), -1, mode="clip")
