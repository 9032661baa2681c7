// FP4 codes and block scales to bfloat16 or float16, exactly and with no table.
//
// An E2M1 code with its sign at bit 15 and its other bits at 8..6 is the bfloat16 of its value
// times 2^-126, the subnormal 0.5 included. With them at 11..9 it is the float16 of its value times
// 2^-14. One multiplication then applies the block scale and undoes that factor, exactly: the
// product has at most six significant bits. Blackwell converts codes in hardware instead.
#pragma once
#include "cuda/common/blackwell.cuh"
#include "cuda/common/instructions.cuh"

constexpr u32 kTwoTo126 = 0x7E807E80;

// `decode_word` gives the codes' values divided by this factor.
template <Dtype kType>
constexpr float kCodeRescale = kHardwareDecode<kType> ? 1.f
                               : kType == float16     ? 0x1p14f
                                                      : 0x1p126f;

// Decoded weights, with their block scales applied, are too small by this factor, and the epilogue
// multiplies the sums by it. That keeps the multipliers finite. For MXFP4 in float16, the factor
// also determines which scales `folds_into_half` accepts.
template <Dtype kType>
__device__ constexpr float rescale(Dtype format) {
  if (format == nvfp4) return kHardwareDecode<kType> ? 1.f : 128.f;
  if (format == mxfp4 && kType == float16) return kHardwareDecode<kType> ? 0x1p-9f : 8.f;
  return 1.f;
}

// Decodes eight codes to four pairs of 16-bit floats. Without hardware conversion that takes eleven
// instructions, and `pairs[i]` is (code i, code i + 4).
template <Dtype kType = bfloat16>
__device__ inline void decode_word(u32 word, u32 (&pairs)[4]) {
  if constexpr (kHardwareDecode<kType>) {
    convert_word<kType>(word, pairs);
  } else if constexpr (kType == float16) {
    const u32 even = select_bits(0x0E0E0E0E, word << 1, word << 4);
    const u32 odd = select_bits(0x0E0E0E0E, word >> 3, word);
    pairs[0] = even << 8 & 0x8E008E00, pairs[1] = odd << 8 & 0x8E008E00;
    pairs[2] = even & 0x8E008E00, pairs[3] = odd & 0x8E008E00;
  } else {
    const u32 low = select_bits(0x01FC01FC, word << 2, word << 8);
    const u32 high = select_bits(0x01FC01FC, word >> 6, word);
    pairs[0] = low << 4 & 0x81C081C0, pairs[1] = low & 0x81C081C0;
    pairs[2] = high << 4 & 0x81C081C0, pairs[3] = high & 0x81C081C0;
  }
}

// Selects, from eight consecutive 16-bit activations, the two that meet `pairs[i]` of
// `decode_word`.
template <Dtype kType = bfloat16>
__device__ inline u32 pair_for_word(const u32* eight, int i) {
  if (kHardwareDecode<kType>) return eight[i];
  return permute(eight[i / 2], eight[2 + i / 2], i % 2 ? 0x7632 : 0x5410);
}

__device__ inline u32 e4m3_to_halves(u16 bytes) {
  u32 halves;
  if constexpr (HAS_CVT_E4M3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bytes));
    return halves;
  }
  const u32 spread = permute(bytes, 0, 0x1404), magnitudes = spread >> 1 & 0x3F803F80;
  const u32 nans = (magnitudes + 0x00800080) & 0x40004000;  // Only 0x7F carries this far.
  return multiply<float16>(magnitudes | nans | (spread & 0x80008000), 0x5C005C00);  // times 256
}

// Two E4M3 scales as the multipliers of their decoded codes. A scale's sign bit is ignored.
template <Dtype kType = bfloat16>
__device__ inline u32 e4m3_multipliers(u16 bytes) {
  if constexpr (kType == float16) {
    const u32 halves = e4m3_to_halves(bytes & 0x7F7F);
    return kHardwareDecode<kType> ? halves : multiply<float16>(halves, 0x58005800);  // times 128
  } else if constexpr (kHardwareDecode<kType>) {
    return e4m3_to_bfloat16s(bytes & 0x7F7F);
  } else if constexpr (HAS_CVT_E4M3) {
    const u32 halves = e4m3_to_halves(bytes);
    return permute(__float_as_uint(fabsf(half_to_float(halves)) * 0x1p119f),
                   __float_as_uint(fabsf(half_to_float(halves >> 16)) * 0x1p119f), 0x7632);
  } else {
    // Multiply by 2^120 and then by 2^119. The NaN byte becomes 480, the only value that overflows
    // when multiplied by a further 1.125. Adding zero times that product turns it into NaN.
    const u32 tiny = permute(bytes, 0, 0x4140) << 4 & 0x07F007F0;
    const u32 result = multiply(multiply(tiny, 0x7B807B80), 0x7B007B00);
    return multiply_add(multiply(result, 0x3F903F90), 0, result);
  }
}

// An E8M0 scale as bfloat16 bits. Byte 0, which is below 2^-126, flushes to zero.
__device__ inline u32 e8m0_value(u32 byte) { return byte == 255 ? 0x7FC0 : byte << 7; }

__device__ inline float e8m0_float(u32 byte) { return __uint_as_float(e8m0_value(byte) << 16); }

// A scale "folds" if it and the factor that `decode_word` leaves out fit in one 16-bit multiplier.
// These are the limits of the E8M0 bytes that do. In bfloat16, larger scales take two
// multiplications. In float16, scales outside the limits are left to out_of_range.cuh.
template <Dtype kType = bfloat16>
constexpr u32 kLargestFoldedE8m0 = kType == float16         ? 131
                                   : kHardwareDecode<kType> ? 254
                                                            : 128;
constexpr u32 kLeastHalfE8m0 = 107;

__device__ inline bool folds_into_half(u32 byte) {
  return byte - kLeastHalfE8m0 <= kLargestFoldedE8m0<float16> - kLeastHalfE8m0;
}

// The multiplier of decoded codes, in the low half. In float16 it is zero unless the scale folds.
template <Dtype kType = bfloat16>
__device__ inline u32 e8m0_multiplier(u32 byte) {
  if (kType == bfloat16) return (kHardwareDecode<kType> ? byte : byte + 126) << 7;
  return folds_into_half(byte) ? (byte - (kHardwareDecode<kType> ? 103 : 101)) << 10 : 0;
}

// Decodes word `index` of a run of 32 codes, and applies its block scale. With kAnyScale, which
// needs bfloat16, the scale does not have to fold.
template <Dtype kFormat, Dtype kType, bool kAnyScale>
__device__ inline void decode_scaled(u32 word, u32 scales, int index, u32 (&pairs)[4]) {
  constexpr bool kTwice = kFormat == mxfp4 && kAnyScale && !kHardwareDecode<kType>;
  decode_word<kType>(word, pairs);
  const u32 multiplier =
      kFormat == nvfp4
          ? both_halves(e4m3_multipliers<kType>(scales), index / 2)
          : both_halves(kAnyScale ? e8m0_value(scales) : e8m0_multiplier<kType>(scales), 0);
#pragma unroll
  for (u32& pair : pairs)
    pair = multiply<kType>(kTwice ? multiply(pair, kTwoTo126) : pair, multiplier);
}

// Rounds two floats to a bfloat16 pair, and leaves the remainders in `low` and `high` for the next
// term. Term 0 rounds towards zero, so that no finite value becomes infinite. Two terms hold all
// the bits of a float16, and 16 bits of a float32.
__device__ inline u32 take_term(int term, float& low, float& high) {
  u32 pair = round_pair<bfloat16>(low, high);
  if (term == 0) asm("cvt.rz.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  low = isfinite(low) ? low - __uint_as_float(pair << 16) : 0.f;
  high = isfinite(high) ? high - __uint_as_float(pair & 0xFFFF0000) : 0.f;
  return pair;
}
