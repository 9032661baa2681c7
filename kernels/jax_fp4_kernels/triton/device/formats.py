"""Decoding of the scalar formats, in integer arithmetic so that every GPU has them."""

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
    """Drops the low 16 bits. It is exact for values that bfloat16 holds, and needs no hardware."""
    return (as_bits(x) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def decode_e4m3(byte):
    bits = byte.to(tl.int32)
    # Moved into a float32's fields, the value is too small by 2^120. That holds for subnormals too.
    value = as_float((bits & 0x7F) << 20 | (bits & 0x80) << 24) * 2.0**120
    return as_float(tl.where(bits & 0x7F == 0x7F, NAN_BITS, as_bits(value)))


@triton.jit
def decode_scales(byte, SCALE_BLOCK: tl.constexpr):
    """Scale bytes as float32. E8M0's 2^-127 flushes to zero, and E4M3's sign is ignored."""
    if SCALE_BLOCK == 32:
        bits = byte.to(tl.int32)
        return as_float(tl.where(bits == 0xFF, NAN_BITS, bits << 23))
    else:
        return decode_e4m3(byte & 0x7F)


@triton.jit
def _interleave(even, odd):
    return tl.join(even, odd).reshape(even.shape[0], 2 * even.shape[1])


@triton.jit
def spread(per_block, SCALE_BLOCK: tl.constexpr):
    """`[rows, blocks]` to `[rows, blocks * SCALE_BLOCK]`."""
    ROWS: tl.constexpr = per_block.shape[0]
    BLOCKS: tl.constexpr = per_block.shape[1]
    return (
        per_block[:, :, None]
        .broadcast_to(ROWS, BLOCKS, SCALE_BLOCK)
        .reshape(ROWS, BLOCKS * SCALE_BLOCK)
    )


@triton.jit
def decode_float32(packed):
    """`[rows, K/2]` bytes to `[rows, K]` elements."""
    bits = packed.to(tl.int32)
    # The product puts one copy of a code on the low exponent bits and one on the sign.
    even = ((bits & 0x0F) * 0x10400000) & -0x7E400000
    odd = ((bits & 0xF0) * 0x01040000) & -0x7E400000
    return as_float(_interleave(even, odd)) * 2.0**126


@triton.jit
def decode_bfloat16(packed, scales, SCALE_BLOCK: tl.constexpr, HAS_BFLOAT16: tl.constexpr):
    """Elements times their block scales, which is exact. NVIDIA multiplies two at a time."""
    factors = decode_scales(scales, SCALE_BLOCK)
    if HAS_BFLOAT16:
        pairs = (((packed.to(tl.int32) * 0x1001) & 0x000F000F) * 0x1040) & -0x7E3F7E40
        tiny = _interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
        values = tiny.to(tl.bfloat16, bitcast=True) * tl.full((), 2.0**126, tl.bfloat16)
        return values * spread(truncate_to_bfloat16(factors), SCALE_BLOCK)
    else:
        return truncate_to_bfloat16(decode_float32(packed) * spread(factors, SCALE_BLOCK))
