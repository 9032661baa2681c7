"""Conversions of the scalar formats, in integer arithmetic so that every GPU has them."""

import triton
import triton.language as tl

NAN_BITS = tl.constexpr(0x7FC00000)
INF_BITS = tl.constexpr(0x7F800000)


@triton.jit
def as_float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def as_bits(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def truncate_to_bfloat16(x):
    """Exact for what fits, and a shift where the hardware has no conversion."""
    return (as_bits(x) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def decode_e4m3(byte):
    bits = byte.to(tl.int32)
    # Moved into a float32's fields, subnormals included, the value is short of 120 binades.
    value = as_float((bits & 0x7F) << 20 | (bits & 0x80) << 24) * 2.0**120
    return as_float(tl.where(bits & 0x7F == 0x7F, NAN_BITS, as_bits(value)))


@triton.jit
def decode_scales(byte, BLOCK: tl.constexpr):
    """Scale bytes as float32. E8M0's 2^-127 flushes to zero, and E4M3's sign is ignored."""
    if BLOCK == 32:
        bits = byte.to(tl.int32)
        return as_float(tl.where(bits == 0xFF, NAN_BITS, bits << 23))
    else:
        return decode_e4m3(byte & 0x7F)


@triton.jit
def _interleave(even, odd):
    return tl.join(even, odd).reshape(even.shape[0], 2 * even.shape[1])


@triton.jit
def spread(per_block, BLOCK: tl.constexpr):
    """`[rows, blocks]` to `[rows, blocks * BLOCK]`."""
    ROWS: tl.constexpr = per_block.shape[0]
    BLOCKS: tl.constexpr = per_block.shape[1]
    return per_block[:, :, None].broadcast_to(ROWS, BLOCKS, BLOCK).reshape(ROWS, BLOCKS * BLOCK)


@triton.jit
def decode_float32(packed):
    """`[rows, K/2]` bytes to `[rows, K]` elements."""
    bits = packed.to(tl.int32)
    # The product puts one copy of a code on the low exponent bits and one on the sign.
    even = ((bits & 0x0F) * 0x10400000) & -0x7E400000
    odd = ((bits & 0xF0) * 0x01040000) & -0x7E400000
    return as_float(_interleave(even, odd)) * 2.0**126


@triton.jit
def decode_bfloat16(packed, scales, BLOCK: tl.constexpr, HAS_BFLOAT16: tl.constexpr):
    """Elements times their block scales, which is exact. NVIDIA multiplies two at a time."""
    factors = decode_scales(scales, BLOCK)
    if HAS_BFLOAT16:
        pairs = (((packed.to(tl.int32) * 0x1001) & 0x000F000F) * 0x1040) & -0x7E3F7E40
        tiny = _interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
        values = tiny.to(tl.bfloat16, bitcast=True) * tl.full((), 2.0**126, tl.bfloat16)
        return values * spread(truncate_to_bfloat16(factors), BLOCK)
    else:
        return truncate_to_bfloat16(decode_float32(packed) * spread(factors, BLOCK))


@triton.jit
def _round_bits(bits, DROPPED: tl.constexpr):
    """`bits >> DROPPED`, to nearest with ties to even."""
    return (bits + ((1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED


@triton.jit
def encode_e4m3(x):
    """The nearest E4M3 byte to a finite `x`, saturating."""
    size = tl.minimum(tl.abs(x), 448.0)
    normal = _round_bits(as_bits(size), 20) - (120 << 3)
    subnormal = as_bits(size + 2.0**14) & 0xF  # The sum's last place is E4M3's 2^-9.
    return tl.where(size < 2.0**-6, subnormal, normal) | (as_bits(x) >> 24 & 0x80)


@triton.jit
def _pack_e2m1(x, finite):
    """Scaled `[rows, blocks, BLOCK]` values to `[rows, K/2]` bytes, zero where not `finite`."""
    size = tl.minimum(tl.abs(x), 6.0)
    below_one = (size > 0.25).to(tl.int32) + (size >= 0.75).to(tl.int32)
    codes = tl.where(size < 1.0, below_one, _round_bits(as_bits(size), 22) - (126 << 1))
    codes = tl.where(finite[:, :, None], codes | (as_bits(x) >> 28 & 8), 0)
    even, odd = codes.reshape(x.shape[0], x.shape[1] * x.shape[2] // 2, 2).split()
    return (even | odd << 4).to(tl.uint8)


@triton.jit
def blocks_and_amax(x, BLOCK: tl.constexpr):
    """`x` as `[rows, blocks, BLOCK]`, and the bits of each block's amax, where NaN is largest."""
    blocks = x.to(tl.float32).reshape(x.shape[0], x.shape[1] // BLOCK, BLOCK)
    return blocks, tl.max(as_bits(blocks) & 0x7FFFFFFF, 2)


@triton.jit
def quantize_mxfp4(x, carry):
    """Packed codes and scales. Adding `carry` to amax's mantissa rounds its exponent by a rule."""
    blocks, amax = blocks_and_amax(x, 32)
    finite = amax < INF_BITS
    exponent = tl.maximum(((tl.where(finite, amax, 0) + carry) >> 23) - 2, 0)
    packed = _pack_e2m1(blocks * as_float((254 - exponent) << 23)[:, :, None], finite)
    return packed, tl.where(finite, exponent, 0xFF).to(tl.uint8)


@triton.jit
def quantize_nvfp4(x, global_scale):
    """Packed codes and scales, given a `[rows, 1]` global scale."""
    blocks, amax = blocks_and_amax(x, 16)
    finite = amax < INF_BITS
    wanted = tl.div_rn(tl.div_rn(as_float(tl.where(finite, amax, 0)), 6.0), global_scale)
    scales = encode_e4m3(tl.maximum(wanted, 2.0**-6))
    inverse = tl.div_rn(tl.div_rn(1.0, global_scale), decode_e4m3(scales))
    packed = _pack_e2m1(blocks * inverse[:, :, None], finite)
    return packed, tl.where(finite, scales, 0x7F).to(tl.uint8)
