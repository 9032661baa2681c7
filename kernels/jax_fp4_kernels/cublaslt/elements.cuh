// Single elements of a dense buffer of any dtype, as float32.
#pragma once
#include "convert/device.cuh"

template <Dtype dtype>
__device__ inline float load_element(const u8* buffer, u64 index) {
  if (dtype == float32) return reinterpret_cast<const float*>(buffer)[index];
  const u16 bits = reinterpret_cast<const u16*>(buffer)[index];
  return dtype == float16 ? widen_float16(bits) : __uint_as_float(u32(bits) << 16);
}

template <Dtype dtype>
__device__ inline void store_element(u8* buffer, u64 index, float value) {
  if (dtype == float32) {
    reinterpret_cast<float*>(buffer)[index] = value;
  } else {
    reinterpret_cast<u16*>(buffer)[index] = u16(narrow_pair<dtype>(value, 0));
  }
}
