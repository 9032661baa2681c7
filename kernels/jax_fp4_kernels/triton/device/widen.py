"""Widens words of eight FP4 codes to bfloat16 and applies their block scale, which is exact.

A decoder gives four registers of two elements each, in whatever order costs it least.
`in_decoder_order` gives the activations that order too.

"shift": a code moved onto a bfloat16's sign and low exponent bits is its value times 2^-126, the
  subnormal 0.5 included. Packed multiplications then undo that and apply the scale. For NVIDIA.
"float": the same in float32, which it returns, for NVIDIA GPUs without bfloat16.
"table": each block's eight magnitudes are worked out once, and byte permutes look them up, four
  codes at a time. For AMD GPUs, which have no packed bfloat16 multiplication.
"convert": gfx950's conversion instructions.

AMD's instructions are reached as LLVM intrinsics. After inline assembly, the compiler would not
insert the wait states that an MFMA needs before it reads the result.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from jax_fp4_kernels.triton.device.formats import as_bits, as_float, call_llvm, decode_scales
from jax_fp4_kernels.triton.device.fragments import axis_range


@gluon.constexpr_function
def missing_factor(block, decoder):
    """The factor that `widen` leaves out, because an E4M3 scale times 2^126 would overflow."""
    return 128.0 if (block, decoder) == (16, "shift") else 1.0


@gluon.jit
def _permute(high, low, selectors):
    """Each byte of `selectors` picks one of the eight bytes of `low`, then `high`."""
    return call_llvm("llvm.amdgcn.perm", (high, low, selectors + gl.zeros_like(low)))


@gluon.jit
def _multiply(pair, factor):
    """Both halves of `pair` times a float32 that bfloat16 holds exactly."""
    # Adding -0 changes nothing. Before sm_90 there is no plain packed multiplication.
    ASSEMBLY: gl.constexpr = (
        "{.reg .b16 low, high; .reg .b32 both, zero; mov.b32 {low, high}, $2;"
        "mov.b32 both, {high, high}; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, both, zero;}"
    )
    return gl.inline_asm_elementwise(ASSEMBLY, "=r,r,r", [pair, as_bits(factor)], gl.int32, True, 1)


@gluon.jit
def _merge(signs, magnitudes):
    # Inline assembly keeps this as one instruction. The compiler would fold it into later masks.
    ASSEMBLY: gl.constexpr = "lop3.b32 $0, $1, $2, 0x01FC01FC, 0xE4;"
    return gl.inline_asm_elementwise(ASSEMBLY, "=r,r,r", [magnitudes, signs], gl.int32, True, 1)


@gluon.jit
def _shifted(word):
    """Elements (0, 4), (1, 5), (2, 6) and (3, 7), unscaled and times 2^-126."""
    CODE_BITS: gl.constexpr = 0x81C081C0 - 2**32
    low, high = _merge(word << 8, word << 2), _merge(word, word >> 6)
    return low << 4 & CODE_BITS, low & CODE_BITS, high << 4 & CODE_BITS, high & CODE_BITS


@gluon.jit
def _by_shifts(word, scale, SCALE_BLOCK: gl.constexpr):
    factor, tiny, pairs = decode_scales(scale, SCALE_BLOCK), _shifted(word), ()
    for i in gl.static_range(4):
        if SCALE_BLOCK == 16:
            pairs += (
                _multiply(tiny[i], factor * (2.0**126 / missing_factor(SCALE_BLOCK, "shift"))),
            )
        else:
            pairs += (_multiply(_multiply(tiny[i], gl.full_like(factor, 2.0**126)), factor),)
    return pairs


@gluon.jit
def _table_bytes(factor, A: gl.constexpr, B: gl.constexpr, C: gl.constexpr, D: gl.constexpr):
    """The low bytes and the high bytes of four multiples of `factor`, as bfloat16."""
    first = _permute(as_bits(factor * B), as_bits(factor * A), 0x07030602)
    second = _permute(as_bits(factor * D), as_bits(factor * C), 0x07030602)
    return _permute(second, first, 0x05040100), _permute(second, first, 0x07060302)


@gluon.jit
def _by_table(word, scale, SCALE_BLOCK: gl.constexpr):
    """Elements (0, 2), (1, 3), (4, 6) and (5, 7)."""
    SIGNS: gl.constexpr = 0x80808080 - 2**32
    factor = decode_scales(scale, SCALE_BLOCK)
    small_low, small_high = _table_bytes(factor, 0.0, 0.5, 1.0, 1.5)
    large_low, large_high = _table_bytes(factor, 2.0, 3.0, 4.0, 6.0)
    pairs = ()
    for odd in gl.static_range(2):
        index = word >> 4 * odd & 0x07070707
        low = _permute(large_low, small_low, index)
        high = _permute(large_high, small_high, index) | word << 4 * (1 - odd) & SIGNS
        pairs += (_permute(high, low, 0x05010400), _permute(high, low, 0x07030602))
    return pairs[0], pairs[2], pairs[1], pairs[3]


@gluon.jit
def _by_conversion(word, scale, is_first, SCALE_BLOCK: gl.constexpr):
    """Elements (0, 1), (2, 3), (4, 5) and (6, 7)."""
    pairs = ()
    for i in gl.static_range(4):
        byte = gl.full_like(word, i)
        if SCALE_BLOCK == 16:
            pair = call_llvm("gfx950_nvfp4_pair", (word, byte, scale & 0x7F))
        else:
            pair = call_llvm("gfx950_mxfp4_pair", (word, byte, scale << 23))
            if i == 0:  # The instruction may ignore a NaN scale. One NaN makes the whole sum NaN.
                pair = gl.where(is_first & (scale == 0xFF), -1, pair)
        pairs += (pair,)
    return pairs


@gluon.jit
def _unpack(pairs):
    return gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(gl.bfloat16, bitcast=True)


@gluon.jit
def widen(words, scales, SCALE_BLOCK: gl.constexpr, DECODER: gl.constexpr):
    """From `words [BLOCK_N, chunks, 4]` and their scale bytes, to `[BLOCK_N, chunks, 32]`."""
    LAYOUT: gl.constexpr = words.type.layout
    place = axis_range(words.shape, 2, LAYOUT)
    scale = scales.to(gl.int32)[:, :, None] >> place * 8 // SCALE_BLOCK * 8 & 0xFF
    if DECODER == "shift":
        pairs = _by_shifts(words, scale, SCALE_BLOCK)
    elif DECODER == "float":
        pairs = _shifted(words)
    elif DECODER == "table":
        pairs = _by_table(words, scale, SCALE_BLOCK)
    else:
        pairs = _by_conversion(words, scale, place == 0, SCALE_BLOCK)
    both = gl.join(gl.join(pairs[0], pairs[2]), gl.join(pairs[1], pairs[3]))
    if DECODER == "float":
        tiny = as_float(gl.join(both << 16, both & -0x10000))
        tiny = tiny.reshape(words.shape[0], words.shape[1], 4, 8)
        factor = gl.convert_layout(
            decode_scales(scale, SCALE_BLOCK), gl.SliceLayout(3, tiny.type.layout)
        )
        elements = tiny * 2.0**126 * factor[:, :, :, None]
    else:
        elements = _unpack(both)
    return elements.reshape(words.shape[0], words.shape[1], 32)


@gluon.jit
def in_decoder_order(x, DECODER: gl.constexpr):
    """Unpacks `x [rows, chunks, 16 pairs]`, and orders each run of 8 elements as `widen` does."""
    eights = _unpack(x).reshape(x.shape[0], 4 * x.shape[1], 2, 2, 2)
    if DECODER == "shift" or DECODER == "float":
        eights = eights.permute(0, 1, 3, 4, 2)
    elif DECODER == "table":
        eights = eights.permute(0, 1, 2, 4, 3)
    return eights.reshape(x.shape[0], x.shape[1], 32)
