"""Decodes FP4 and FP8 values. Integer arithmetic stands in where a GPU has no instruction."""

import triton
import triton.language as tl
from triton.language import core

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
def split_terms(x):
    """Two bfloat16 values that add up to a float32's first 16 bits: its leading 8, and the next 8.

    The first is truncated, so that no finite value becomes infinite.
    """
    high = truncate_to_bfloat16(x)
    low = tl.where(as_bits(x) & 0x7FFFFFFF == INF_BITS, 0.0, x - high.to(tl.float32))
    return high, low.to(tl.bfloat16)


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


@core.extern
def call_llvm(name, arguments, _semantic=None):
    """Calls an LLVM intrinsic or a function of gfx950.ll. Its arguments and result are int32."""
    types = {(core.int32,) * len(arguments): (name.value, core.int32)}
    return core.extern_elementwise("", "", list(arguments), types, True, _semantic=_semantic)


@triton.jit
def _unpack(pairs):
    return _interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _convert_on_blackwell(packed, factors):
    """Converts each byte to a pair of bfloat16 values, and multiplies it by a pair of `factors`."""
    ASSEMBLY: tl.constexpr = """{
        .reg .b8 a, b, c, d;
        mov.b32 {a, b, c, d}, $4;
        cvt.rn.bf16x2.e2m1x2 $0, a;  mul.bf16x2 $0, $0, $5;
        cvt.rn.bf16x2.e2m1x2 $1, b;  mul.bf16x2 $1, $1, $6;
        cvt.rn.bf16x2.e2m1x2 $2, c;  mul.bf16x2 $2, $2, $7;
        cvt.rn.bf16x2.e2m1x2 $3, d;  mul.bf16x2 $3, $3, $8;
    }"""
    CONSTRAINTS: tl.constexpr = "=&r,=&r,=&r,=&r,r,r,r,r,r"
    return tl.inline_asm_elementwise(ASSEMBLY, CONSTRAINTS, [packed, factors], tl.int32, True, 4)


@triton.jit
def decode_bfloat16(packed, scales, SCALE_BLOCK: tl.constexpr, DECODER: tl.constexpr):
    """`[rows, K/2]` bytes to `[rows, K]` elements times their block scales, which is exact.

    DECODER is "blackwell" or "gfx950" for those GPUs' conversion instructions. Otherwise it is the
    type to multiply in: "bfloat16", which NVIDIA GPUs do two at a time, or "float32".
    """
    BYTES: tl.constexpr = SCALE_BLOCK // 2
    if DECODER == "gfx950":
        codes, scales = packed.to(tl.int32), spread(scales.to(tl.int32), BYTES)
        if SCALE_BLOCK == 16:
            return _unpack(call_llvm("gfx950_nvfp4_pair", (codes, codes * 0, scales & 0x7F)))
        else:  # The instruction may not treat scale 255 as NaN.
            pairs = call_llvm("gfx950_mxfp4_pair", (codes, codes * 0, scales << 23))
            return _unpack(pairs | tl.where(scales == 0xFF, -1, 0))
    elif DECODER == "blackwell":
        factors = (as_bits(decode_scales(scales, SCALE_BLOCK)) >> 16) * 0x10001
        return _unpack(_convert_on_blackwell(packed, spread(factors, BYTES)))
    elif DECODER == "bfloat16":
        tiny = _unpack((((packed.to(tl.int32) * 0x1001) & 0x000F000F) * 0x1040) & -0x7E3F7E40)
        factors = spread(truncate_to_bfloat16(decode_scales(scales, SCALE_BLOCK)), SCALE_BLOCK)
        return tiny * tl.full((), 2.0**126, tl.bfloat16) * factors
    else:
        factors = spread(decode_scales(scales, SCALE_BLOCK), SCALE_BLOCK)
        return truncate_to_bfloat16(decode_float32(packed) * factors)
