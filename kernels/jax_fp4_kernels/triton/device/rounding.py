"""Rounding to FP4 and E4M3. docs/formats.md gives the rules; these match them bit for bit.

Values come as `[rows, blocks, SCALE_BLOCK]`, and scale bytes as `[rows, blocks]` of int32.
"""

import triton
import triton.language as tl

from jax_fp4_kernels.triton.device.formats import INF_BITS, as_bits, as_float, decode_e4m3


@triton.jit
def _round_bits(bits, DROPPED: tl.constexpr, UP: tl.constexpr = False):
    """`bits >> DROPPED`, rounded up, or to nearest with ties to even."""
    if UP:
        return (bits + ((1 << DROPPED) - 1)) >> DROPPED
    else:
        return (bits + ((1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED


@triton.jit
def encode_e4m3(x, FNUZ: tl.constexpr):
    """The nearest E4M3 byte to a finite `x`, saturating.

    FNUZ is for an MI300, which reads -0 as NaN, and every other byte as half its usual value.
    """
    size = tl.minimum(tl.abs(x), 448.0)
    normal = _round_bits(as_bits(size), 20) - (120 << 3)
    subnormal = as_bits(size + 2.0**14) & 0xF  # The sum's ulp is 2^-9, as for E4M3's subnormals.
    codes = tl.where(size < 2.0**-6, subnormal, normal) | (as_bits(x) >> 24 & 0x80)
    return tl.where(codes == 0x80, 0, codes) if FNUZ else codes


@triton.jit
def _nearest_e2m1(x):
    """The code of the magnitude, saturating."""
    # The code is the minimum of three linear functions. Adding 2^23 rounds each to an integer.
    size = tl.minimum(tl.abs(x), 6.0)
    first, last = tl.fma(size, 2.0, 2.0**23), tl.fma(size, 0.5, 2.0**23 + 4)
    return tl.minimum(tl.minimum(as_bits(first), as_bits(size + (2.0**23 + 2))), as_bits(last)) & 7


@triton.jit
def _stochastic_e2m1(x, random):
    """The code of the magnitude, rounded stochastically with 16 `random` bits."""
    size = tl.minimum(tl.abs(x), 6.0)
    below_one = tl.ceil(size * 2.0**23).to(tl.int32)
    with_fraction = tl.where(size < 1.0, below_one, as_bits(size) - (126 << 23))
    return (with_fraction + (random << 6 | 63)) >> 22


@triton.jit
def random_bits(seeds, step, BLOCK_K: tl.constexpr):
    """16 bits for each element of a tile: Weyl sequences through MurmurHash3's finaliser."""
    pair = step * (BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)
    word = seeds.to(tl.uint32)[:, None] + (pair.to(tl.uint32) * 0x9E3779B9)[None, :]
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    word ^= word >> 16
    return tl.join(word & 0xFFFF, word >> 16).to(tl.int32).reshape(seeds.shape[0], BLOCK_K)


@triton.jit
def blocks_and_amax(x, SCALE_BLOCK: tl.constexpr, SQUARE: tl.constexpr = False):
    """Splits a tile into blocks, and returns them with the bits of their amax. NaN is largest.

    With SQUARE the tile has SCALE_BLOCK rows, which share one row of amax.
    """
    blocks = x.to(tl.float32).reshape(x.shape[0], x.shape[1] // SCALE_BLOCK, SCALE_BLOCK)
    amax = tl.max(as_bits(blocks) & 0x7FFFFFFF, 2)
    if SQUARE:
        tl.static_assert(x.shape[0] == SCALE_BLOCK)
        amax = tl.max(amax, 0, keep_dims=True)
    return blocks, amax


@triton.jit
def finite_amax(x, SQUARE: tl.constexpr = False):
    """The bits of each NVFP4 block's amax, or zero for a block that is not finite."""
    _, amax = blocks_and_amax(x, 16, SQUARE)
    return tl.where(amax < INF_BITS, amax, 0)


@triton.jit
def nvfp4_global_scale(amax):
    """The global scale for the bits of an amax. Its lower limit keeps its reciprocal finite."""
    amax = as_float(amax)
    return tl.where(amax == 0, 1.0, tl.maximum(tl.div_rn(amax, 2688.0), 2.0**-120))


@triton.jit
def _usual_scales(amax, carry, global_scale, SCALE_BLOCK: tl.constexpr, UP: tl.constexpr):
    if SCALE_BLOCK == 32:
        # Under "rceil" this amax / 6 is subnormal, and rounds down onto 2^-127.
        is_least = (amax == 0x01400001) & (carry == 0x3FFFFF)
        return tl.where(is_least, 0, tl.maximum(((amax + carry) >> 23) - 2, 0))
    else:
        wanted = tl.div_rn(tl.div_rn(as_float(amax), 6.0), global_scale)
        wanted = tl.minimum(tl.maximum(wanted, 2.0**-6), 448.0)
        return _round_bits(as_bits(wanted), 20, UP) - (120 << 3)


@triton.jit
def _scaled(blocks, scales, global_scale):
    if blocks.shape[2] == 32:
        multiplier = as_float((254 - scales) << 23)
    else:
        multiplier = tl.div_rn(tl.div_rn(1.0, global_scale), decode_e4m3(scales))
        # Keep the multiplier finite, so that zeros stay zero under a tiny global scale.
        multiplier = as_float(tl.minimum(as_bits(multiplier), INF_BITS - 1))
    return blocks * multiplier[:, :, None]


@triton.jit
def _squared_errors(scaled, SQUARE: tl.constexpr):
    """Each block's squared error, in fixed point so that the order of the sum does not matter."""
    code = _nearest_e2m1(scaled)
    nearest = tl.where(code < 2, code << 9, (2 + (code & 1)) << (8 + (code >> 1)))
    miss = (tl.minimum(tl.abs(scaled), 16.0) * 1024.0).to(tl.int32) - nearest
    errors = tl.sum((miss * miss).to(tl.uint32), 2)
    if SQUARE:  # Dropping five bits of each row's error lets 32 of them add up in 32 bits.
        errors = tl.sum(errors >> 5, 0, keep_dims=True)
    return errors.to(tl.float32)


@triton.jit
def _least_error(blocks, usual, global_scale, SQUARE: tl.constexpr):
    """The scale near `usual` that gives the least error.

    It tries offsets 0, 1, -1 for MXFP4 and 0, -2, -1, 1, ..., 6 for NVFP4. The first wins a tie.
    """
    MXFP4: tl.constexpr = blocks.shape[2] == 32
    best, least = usual, tl.full(usual.shape, float("inf"), tl.float32)
    for i in range(3 if MXFP4 else 9):
        if MXFP4:
            tried = tl.minimum(tl.maximum(usual + (i + 1) % 3 - 1, 0), 0xFE)
            size = as_float((127 + tried - usual) << 23)
        else:
            step = tl.where(i > 2, i - 2, (i + 2) % 3 - 2)
            tried = tl.minimum(tl.maximum(usual + step, 0x08), 0x7E)
            size = decode_e4m3(tried)
        cost = _squared_errors(_scaled(blocks, tried, global_scale), SQUARE) * (size * size)
        best, least = tl.where(cost < least, tried, best), tl.minimum(cost, least)
    return best


@triton.jit
def _pack(codes, COUNT: tl.constexpr):
    """Packs each COUNT codes into an integer, with the first in the lowest bits."""
    if COUNT == 1:
        return codes
    else:
        halves = _pack(codes, COUNT // 2)
        low, high = halves.reshape(codes.shape[0], codes.shape[1], halves.shape[2] // 2, 2).split()
        return low | high << 2 * COUNT


@triton.jit
def to_fp4(
    x, carry, global_scale, random, SCALE_BLOCK: tl.constexpr, PACKED: tl.constexpr,
    SEARCH: tl.constexpr = False, SQUARE: tl.constexpr = False, FLUSH: tl.constexpr = False,
):  # fmt: skip
    """Quantises a tile `[rows, K]`. Returns integers of PACKED codes each, and the scale bytes.

    MXFP4's rule adds `carry` to amax's mantissa, and NVFP4 has a `global_scale` of `[rows, 1]`, or
    with SQUARE of `[1, 1]`. `random` is None or from `random_bits`. SEARCH is the rule "mse", and
    FLUSH clears the codes under a scale byte of 0.
    """
    blocks, amax = blocks_and_amax(x, SCALE_BLOCK, SQUARE)
    finite = amax < INF_BITS
    amax = tl.where(finite, amax, 0)
    scales = _usual_scales(amax, carry, global_scale, SCALE_BLOCK, random is not None)
    if SEARCH:
        scales = _least_error(blocks, scales, global_scale, SQUARE)
    scaled = _scaled(blocks, scales, global_scale)
    if random is None:
        codes = _nearest_e2m1(scaled)
    else:
        codes = _stochastic_e2m1(scaled, random.reshape(blocks.shape))
    kept = finite & (scales > 0) if FLUSH else finite
    words = _pack(codes | (as_bits(scaled) >> 28 & 8), PACKED)
    words = tl.where(kept[:, :, None], words, 0).reshape(x.shape[0], x.shape[1] // PACKED)
    return words, tl.where(finite, scales, 0xFF if SCALE_BLOCK == 32 else 0x7F).to(tl.uint8)
