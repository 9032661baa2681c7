// Stands in for cuda/common/blackwell.cuh on Hopper: what PTX's manual says that its conversions
// give.
#pragma once
#include "cuda/common/types.cuh"

template <Dtype kType>
constexpr bool kHardwareDecode = true;

template <Dtype kType>
__device__ inline u32 exact_pair(float low, float high) {
  u32 pair;
  if (kType == float16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  if (kType == bfloat16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// A sign, kExponent bits and kMantissa bits, with subnormals.
template <int kExponent, int kMantissa>
__device__ inline float minifloat(u32 bits) {
  const int exponent = bits >> kMantissa & (1 << kExponent) - 1, bias = (1 << kExponent - 1) - 1;
  const int mantissa = (bits & (1 << kMantissa) - 1) + (exponent ? 1 << kMantissa : 0);
  const float size = mantissa * __int_as_float(max(exponent, 1) - bias - kMantissa + 127 << 23);
  return bits >> kExponent + kMantissa & 1 ? -size : size;
}

template <Dtype kType>
__device__ inline void convert_word(u32 word, u32 (&pairs)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    pairs[i] =
        exact_pair<kType>(minifloat<2, 1>(word >> 8 * i), minifloat<2, 1>(word >> 8 * i + 4));
}

__device__ inline u32 e4m3_to_bfloat16s(u16 bytes) {
  const auto value = [](u32 byte) {
    return (byte & 0x7F) == 0x7F ? __int_as_float(0x7FC00000) : minifloat<4, 3>(byte);
  };
  return exact_pair<bfloat16>(value(bytes), value(bytes >> 8));
}
