// Converts elements of the dense types to and from float32. Plain C++ stands in for the
// instructions that are missing on sm_75.
#pragma once
#include "cuda/common/types.cuh"

__device__ inline float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline u16 float_to_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Rounds two values to a 16-bit type, `low` in the low half.
template <Dtype dtype>
__device__ inline u32 round_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  if constexpr (dtype == bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  auto narrow = [](float value) -> u32 {
    if (dtype == float16) return float_to_half(value);
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
#endif
}

template <Dtype dtype>
__device__ inline float load_float(const void* array, i64 index) {
  if (dtype == float32) return static_cast<const float*>(array)[index];
  const u16 bits = static_cast<const u16*>(array)[index];
  return dtype == float16 ? half_to_float(bits) : __uint_as_float(u32(bits) << 16);
}

template <Dtype dtype>
__device__ inline void store_float(void* array, i64 index, float value) {
  if (dtype == float32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<u16*>(array)[index] = round_pair<dtype>(value, 0.f);
  }
}
