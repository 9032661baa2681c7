// Chooses a block's scale, and encodes a unit of 16 elements as FP4.
//
// An MXFP4 block is two units, which must belong to lanes 2 i and 2 i + 1.
#pragma once
#include "cuda/quantize/config.cuh"
#include "cuda/quantize/rounding.cuh"
#include "cuda/quantize/units.cuh"

// 16 random bits each for elements 2 * pair and 2 * pair + 1 of a row. They are a Weyl sequence
// that starts at the row's seed, passed through MurmurHash3's finaliser.
__device__ inline u32 random_pair(u32 seed, u32 pair) {
  u32 h = seed + pair * 0x9E3779B9;
  h = (h ^ h >> 16) * 0x85EBCA6B;
  h = (h ^ h >> 13) * 0xC2B2AE35;
  return h ^ h >> 16;
}

// Rounds each element times `multiplier` to a code. A word holds eight, the first in its lowest
// bits.
template <Dtype dtype>
__device__ inline uint2 encode(const Unit<dtype>& x, float multiplier, u32 seed, u32 unit) {
  u32 words[2];
#pragma unroll
  for (u32 w = 0; w < 2; ++w) {
    float y[8];
    u32 random[4];
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      y[i] = __fmul_rn(x[8 * w + i], multiplier);
      if (i < 4) random[i] = random_pair(seed, 8 * unit + 4 * w + i);
    }
    words[w] = STOCHASTIC ? pack_e2m1_stochastically(y, random) : pack_e2m1(y);
  }
  return uint2{words[0], words[1]};
}

// The float32 bits of the largest magnitude in the block that `x` is part of.
template <Dtype dtype>
__device__ inline u32 block_largest(const Unit<dtype>& x) {
  const u32 own = x.largest();
  return FORMAT == mxfp4 ? max(own, __shfl_xor_sync(~0u, own, 1)) : own;
}

// The squared error of a block under a scale, as a multiple of 2^-20 times the scale squared.
// Integer sums do not depend on their order, so every backend picks the same scale.
template <Dtype dtype>
__device__ inline u32 squared_error(const Unit<dtype>& x, float multiplier) {
  u32 sum = 0;
#pragma unroll
  for (u32 i = 0; i < kUnit; ++i) {
    const float y = fminf(fabsf(__fmul_rn(x[i], multiplier)), 16.0f);
    const u32 nearest = __float_as_uint(fmaf(nearest_e2m1(y), 1024.0f, 0x1p23f)) - 0x4B000000;
    const u32 error = u32(y * 1024.0f) - nearest;
    sum += error * error;
  }
  return FORMAT == mxfp4 ? sum + __shfl_xor_sync(~0u, sum, 1) : sum;
}

// The scale byte that RULE chooses. Only `Rule::mse` calls `error_of(multiplier)`.
template <class Error>
__device__ inline u32 choose_scale(u32 largest, float global, float inverse, Error error_of) {
  const u32 start =
      FORMAT == mxfp4 ? e8m0_scale<RULE>(largest) : e4m3_scale<STOCHASTIC>(largest, global);
  if (RULE != Rule::mse) return start;
  constexpr int candidates = FORMAT == mxfp4 ? 3 : 9;
  constexpr int lowest = FORMAT == mxfp4 ? 0 : 0x08, highest = FORMAT == mxfp4 ? 254 : 0x7E;
  u32 best = start;
  float least = __uint_as_float(kInfinityBits);
#pragma unroll 1
  for (int i = 0; i < candidates; ++i) {
    // Ties go to the earliest offset. They are 0, 1, -1 for MXFP4, and 0, -2, -1, 1, ..., 6 for
    // NVFP4.
    const int offset = i == 0 ? 0 : FORMAT == mxfp4 ? 3 - 2 * i : i - 2 - (i <= 2);
    const int byte = min(max(int(start) + offset, lowest), highest);
    const float size =
        FORMAT == mxfp4 ? __uint_as_float(u32(127 + byte - int(start)) << 23) : normal_e4m3(byte);
    const float cost = float(error_of(multiplier_of<FORMAT>(byte, inverse))) * (size * size);
    if (cost < least) least = cost, best = byte;
  }
  return best;
}
