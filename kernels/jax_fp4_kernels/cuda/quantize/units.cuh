// Reads dense rows in units of 16 elements, and finds their largest magnitudes.
#pragma once
#include "cuda/quantize/device.cuh"

constexpr u32 kUnit = 16;

template <Dtype dtype>
struct Unit {
  static constexpr u32 kItemsize = dtype == float32 ? 4 : 2;
  static constexpr u32 kWords = kUnit * kItemsize / 4;
  u32 words[kWords];

  Unit() = default;

  // Elements from `k` onwards read as zero, and their memory is not touched. An `interleaved` unit
  // holds the elements that this layout stores together: four from every 32 in a run of 128.
  __device__ Unit(const u8* row, u32 unit, u32 k, Layout layout = plain) : words{} {
    const auto element = [&](u32 i) {
      return layout == interleaved ? unit / 8 * 128 + i / 4 * 32 + unit % 8 * 4 + i % 4
                                   : unit * kUnit + i;
    };
    const u8* first = row + u64(element(0)) * kItemsize;
    const auto at = [&](u32 i) {
      return first + (layout == interleaved ? i / 4 * 32 + i % 4 : i) * kItemsize;
    };
    if (ALIGNED && layout == interleaved && kItemsize == 2) {
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        uint2 v{};
        if (element(4 * i) < k) v = *reinterpret_cast<const uint2*>(at(4 * i));
        words[2 * i] = v.x, words[2 * i + 1] = v.y;
      }
    } else if (ALIGNED) {
#pragma unroll
      for (u32 i = 0; i < kWords; i += 4) {
        uint4 v{};
        if (element(i * 4 / kItemsize) < k)
          v = *reinterpret_cast<const uint4*>(at(i * 4 / kItemsize));
        words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w;
      }
    } else {
#pragma unroll
      for (u32 i = 0; i < kUnit; ++i) {
        if (element(i) >= k) continue;
        if constexpr (dtype == float32) {
          words[i] = *reinterpret_cast<const u32*>(at(i));
        } else {
          words[i / 2] |= u32(*reinterpret_cast<const u16*>(at(i))) << i % 2 * 16;
        }
      }
    }
  }

  __device__ static float widen(u32 pair, u32 half) {
    if (dtype == float16) return half_to_float(u16(pair >> half * 16));
    return __uint_as_float(half ? pair & 0xFFFF0000 : pair << 16);
  }

  __device__ float operator[](u32 i) const {
    return dtype == float32 ? __uint_as_float(words[i]) : widen(words[i / 2], i % 2);
  }

  // The float32 bits of the largest magnitude. They compare as integers do, with NaN above
  // infinity.
  __device__ u32 largest() const {
    u32 top = words[0];
#pragma unroll
    for (u32 i = 1; i < kWords; ++i) top = larger(top, words[i]);
    if (dtype == float32) return top & 0x7FFFFFFF;
    return __float_as_uint(widen(max(top & 0x7FFF, top >> 16 & 0x7FFF), 0));
  }

 private:
  // The larger magnitude of each pair of elements in two words. The result's signs are arbitrary.
  __device__ static u32 larger(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 860
    if (dtype == bfloat16) asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    if (dtype == float16) asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    if (dtype == float32) asm("max.NaN.xorsign.abs.f32 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
#else
    if (dtype == float32) return max(a & 0x7FFFFFFF, b & 0x7FFFFFFF);
    return max(a & 0x7FFF, b & 0x7FFF) | max(a & 0x7FFF0000, b & 0x7FFF0000);
#endif
  }
};

// The largest magnitude in `count` units, `stride` apart, leaving out non-finite units if asked.
template <bool finite_only>
__device__ inline u32 scan_units(const u8* row, u32 first, u32 stride, u32 count, u32 k) {
  u32 top = 0;
#pragma unroll 1
  for (u32 step = 0; step < count; step += 4, first += 4 * stride) {
    auto load = [&](u32 i) {
      return Unit<IN_DTYPE>(row, first + i * stride, step + i < count ? k : 0);
    };
    const Unit<IN_DTYPE> units[4] = {load(0), load(1), load(2), load(3)};
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 bits = units[i].largest();
      if (!finite_only || bits < kInfinityBits) top = max(top, bits);
    }
  }
  return top;
}

__device__ inline u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  for (u32 distance = 16; distance; distance /= 2) {
    value = max(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
#endif
}

// The maximum over each run of `lanes` threads, where `lanes` is a power of two up to 32 or the
// whole CTA. Every thread of the CTA must call this exactly once.
__device__ inline u32 group_max(u32 value, u32 lanes) {
  if (lanes < 32) {
    for (u32 distance = lanes / 2; distance; distance /= 2) {
      value = max(value, __shfl_xor_sync(~0u, value, distance));
    }
    return value;
  }
  value = warp_max(value);
  if (lanes == 32) return value;
  __shared__ u32 by_warp[32];
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_max(threadIdx.x % 32 < lanes / 32 ? by_warp[threadIdx.x % 32] : 0);
}
