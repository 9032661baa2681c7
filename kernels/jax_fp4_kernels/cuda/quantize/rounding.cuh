// Rounding to E2M1, E4M3 and E8M0. docs/formats.md gives the rules; these match them bit for bit.
#pragma once
#include "cuda/quantize/device.cuh"

enum class Rule { floor, rceil, even, nearest, mse };

// Rounds eight values to E2M1, saturating, with ties to even. The first goes in the lowest four
// bits.
__device__ inline u32 pack_e2m1(const float (&y)[8]) {
  u32 word = 0;
#if __CUDA_ARCH__ >= 1000
  asm("{\n.reg .b8 b0, b1, b2, b3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b0, %2, %1;\ncvt.rn.satfinite.e2m1x2.f32 b1, %4, %3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b2, %6, %5;\ncvt.rn.satfinite.e2m1x2.f32 b3, %8, %7;\n"
      "mov.b32 %0, {b0, b1, b2, b3};\n}"
      : "=r"(word)
      : "f"(y[0]), "f"(y[1]), "f"(y[2]), "f"(y[3]), "f"(y[4]), "f"(y[5]), "f"(y[6]), "f"(y[7]));
#else
  // The code of a magnitude a is the least of 2 a, a + 2 and a / 2 + 4, rounded to an integer.
  // Adding 2^23 rounds it into the low bits. The eight copies of 2^23's own bits are subtracted at
  // the end.
  constexpr float kRound = 0x1p23f;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    const float a = fminf(fabsf(y[i]), 6.0f);
    const u32 code =
        min(min(__float_as_uint(fmaf(a, 2.0f, kRound)), __float_as_uint(a + (kRound + 2.0f))),
            __float_as_uint(fmaf(a, 0.5f, kRound + 4.0f)));
    word = __funnelshift_l(__float_as_uint(y[i]), word, 1) * 8 + code;
  }
  word -= 0x4B000000u * 0x11111111u;
#endif
  return word;
}

// The distance between E2M1 values at a magnitude: 1/2 below 2, 1 below 4, and then 2.
__device__ inline float e2m1_step(float a) {
  return __uint_as_float(__float_as_uint(fmaxf(a, 1.0f)) & kInfinityBits) * 0.5f;
}

__device__ inline float nearest_e2m1(float magnitude) {
  const float a = fminf(magnitude, 6.0f), shift = e2m1_step(a) * 0x1p23f;
  return __fadd_rn(__fadd_rn(a, shift), -shift);
}

// Like `pack_e2m1`, but stochastic. Each value takes 16 bits of `random`. The probability that its
// magnitude rounds up is its distance from the E2M1 value below, as a fraction of the step.
__device__ inline u32 pack_e2m1_stochastically(const float (&y)[8], const u32 (&random)[4]) {
  u32 word = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    // Once a magnitude is multiplied by 2^-126, its bits are its E2M1 code followed by 22 bits of
    // that fraction.
    const u32 bits = __float_as_uint(__fmul_ru(fminf(fabsf(y[i]), 6.0f), 0x1p-126f));
    const u32 dither = __byte_perm(random[i / 2], 0xFF, i % 2 ? 0x5324 : 0x5104);  // 0x00RRRRFF
    word = __funnelshift_l(__float_as_uint(y[i]), word, 1);
    word = __funnelshift_l((bits * 4 + dither) * 32, word, 3);
  }
  return word;
}

// MXFP4's scale byte for a block whose largest magnitude has the float32 bits `largest`.
template <Rule rule>
__device__ inline u32 e8m0_scale(u32 largest) {
  if (rule == Rule::rceil) {
    // largest / 6 exceeds a power of two when the significand is above 1.5. The one exception is
    // the value whose subnormal quotient rounds to exactly 2^-127.
    return largest == 0x01400001 ? 0 : max((largest + 0x3FFFFF) >> 23, 2u) - 2;
  }
  return max((largest + (rule == Rule::even ? 0x200000 : 0)) >> 23, 2u) - 2;
}

// NVFP4's scale byte, under the global scale `global`.
template <bool up>
__device__ inline u32 e4m3_scale(u32 largest, float global) {
  const float ideal = __fdiv_rn(__fdiv_rn(__uint_as_float(largest), 6.0f), global);
  return normal_to_e4m3<up>(fminf(fmaxf(ideal, 0x1p-6f), 448.0f));
}

// The factor by which elements are multiplied before rounding, for a scale byte. `inverse` is the
// reciprocal of the global scale.
template <Dtype kFormat>
__device__ inline float multiplier_of(u32 byte, float inverse) {
  if (kFormat == mxfp4) return __uint_as_float((254 - byte) << 23);
  // Keep it finite, so that zeros stay zeros under a tiny global scale.
  return fminf(__fdiv_rn(inverse, normal_e4m3(byte)), 0x1.fffffep127f);
}

// NVFP4's global scale, for values whose largest magnitude has the float32 bits `largest`.
__device__ inline float nvfp4_global_scale(u32 largest) {
  return largest ? fmaxf(__fdiv_rn(__uint_as_float(largest), 2688.0f), 0x1p-120f) : 1.0f;
}
