// Rounding to E4M3, and the scaling of a row of FP8 activations. It needs no macros.
#pragma once
#include "cuda/common/types.cuh"

constexpr u32 kInfinityBits = 0x7F800000;
constexpr u32 kNanBits = 0x7FC00000;

// The E4M3 byte of a value from 2^-6 to 448, rounded to nearest or up.
template <bool up>
__device__ inline u32 normal_to_e4m3(float value) {
  const u32 bits = __float_as_uint(value);
  return ((bits + (up ? 0xFFFFF : 0x7FFFF + (bits >> 20 & 1))) >> 20) - (120 << 3);
}

__device__ inline float normal_e4m3(u32 byte) { return __uint_as_float((byte + (120 << 3)) << 20); }

// Rounds two values to E4M3, saturating, with ties to even. `low` goes in the low byte.
__device__ inline u32 pack_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  auto narrow = [](float y) -> u32 {
    const float a = fminf(fabsf(y), 448.0f);
    const u32 subnormal = __float_as_uint(a + 0x1p14f) & 0xF;  // The ulp of 2^14 is 2^-9.
    return (a < 0x1p-6f ? subnormal : normal_to_e4m3<false>(a)) | __float_as_uint(y) >> 31 << 7;
  };
  return narrow(low) | narrow(high) << 8;
#endif
}

// The scale of a row whose largest magnitude has the float32 bits `largest`. It is NaN unless the
// row is finite. Such a row's codes must be zero, which `Divider::divisor > 0` tests for.
__device__ inline float fp8_row_scale(u32 largest) {
  if (largest >= kInfinityBits) return __uint_as_float(kNanBits);
  return largest ? fmaxf(__fdiv_rn(__uint_as_float(largest), 448.0f), 0x1p-126f) : 1.0f;
}

// Divides by a row's scale without a branch. It multiplies by the reciprocal and then corrects once
// by the exact remainder, which rounds as division does. If the scale is tiny, both operands are
// first scaled up so that nothing underflows.
struct Divider {
  float prescale, divisor, reciprocal;

  __device__ explicit Divider(float scale)
      : prescale(scale < 0x1p-64f ? 0x1p64f : 1.0f),
        divisor(scale * prescale),
        reciprocal(__fdiv_rn(1.0f, divisor)) {}

  __device__ float operator()(float x) const {
    const float dividend = __fmul_rn(x, prescale), estimate = __fmul_rn(dividend, reciprocal);
    return fmaf(fmaf(estimate, divisor, -dividend), -reciprocal, estimate);
  }
};
