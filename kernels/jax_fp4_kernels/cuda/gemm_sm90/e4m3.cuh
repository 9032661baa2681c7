// Rounds NVFP4 weights to E4M3 for mainloop_fp8.cuh, where `Matmul.round_b_to_fp8` allows that.
//
// A code times its scale has up to six significant bits, and E4M3 has four. Each column of a stage
// is first divided by the power of two that puts its largest scale between 32 and 64, and each
// weight is then rounded to the nearest E4M3 value. A weight keeps four bits if its scale is at
// least 2^-10 of that largest one. Smaller ones can become subnormal, but their error is then below
// 2^-15 of the largest scale.
//
// A block has only eight possible magnitudes, so the consumers do no arithmetic on weights. The
// scale warps replace each scale by an index into `Pipeline::e4m3_tables`, whose entries hold those
// magnitudes, ready for `prmt`. An index is the divided scale as a small float, with three bits of
// mantissa and a biased exponent that is 18 for the largest. That leaves room for the whole range
// of E4M3 scales, subnormal ones included, and index 0 is zero.
#pragma once
#include "cuda/gemm_sm90/e5m2.cuh"
#include "cuda/gemm_sm90/pipeline.cuh"
#include "cuda/quantize/fp8.cuh"

__device__ inline u32 round_to_e4m3(float a, float b, float c, float d) {
  return pack_e4m3(a, b) | pack_e4m3(c, d) << 16;
}

// Every thread must call this, before the barrier that ends the CTA's setup.
__device__ inline void build_e4m3_tables(Pipeline& pipeline) {
  if (threadIdx.x >= kE4m3Tables) return;
  // Read as the top of a float32, the exponent 18 means 2^-109, and it should mean 32.
  const float scale = __uint_as_float(threadIdx.x << 20) * 0x1p114f;
  pipeline.e4m3_tables[threadIdx.x] = {round_to_e4m3(0.f, 0.5f * scale, scale, 1.5f * scale),
                                       round_to_e4m3(2 * scale, 3 * scale, 4 * scale, 6 * scale)};
}

// Writes a column's 16 indices to `stage.prepared`, as a word for each lane of a quad. The power of
// two that was divided out goes behind all the columns' indices. It is NaN if any scale is.
__device__ inline void prepare_e4m3_column(Stage& stage, int column, const u32* scales) {
  // Each scale, without its sign, as the bfloat16 of its value times 2^-120. NaN reads as 480.
  u32 pairs[4][2], largest = 0x10;
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const u32 four = permute(scales[t / 2], scales[2 + t / 2], t % 2 ? 0x7632 : 0x5410);
    pairs[t][0] = four << 4 & 0x07F007F0, pairs[t][1] = four >> 4 & 0x07F007F0;
    largest = __vmaxu2(largest, __vmaxu2(pairs[t][0], pairs[t][1]));
  }
  largest = max(largest & 0xFFFF, largest >> 16);
  const u32 exponent = __float_as_uint(__uint_as_float(largest << 16) * 0x1p120f) >> 23;
  stage.prepared[4 * BLOCK_N + column] = largest == 0x7F0 ? kNanBits : exponent - 5 << 23;

  // The product is exact, and it normalises subnormal scales. Its bits 4 to 11 are the index.
  const u32 multiplier = (2 * 127 + 11 - exponent) * 0x00800080;
  u32 indices[4];
#pragma unroll
  for (int t = 0; t < 4; ++t)
    indices[t] = multiply(pairs[t][0], multiplier) >> 4 | multiply(pairs[t][1], multiplier) << 4;
  reinterpret_cast<uint4*>(stage.prepared)[column] = {indices[0], indices[1], indices[2],
                                                      indices[3]};
}

// The table for byte `block` of a word of indices.
__device__ inline Table e4m3_table(const Pipeline& pipeline, u32 indices, int block) {
  // One dot product extracts the byte, scales it and adds the base, off the pipe that `prmt` uses.
  u32 address;
  asm("dp2a.lo.u32.u32 %0, %1, %2, %3;"
      : "=r"(address)
      : "r"(8u << block % 2 * 16), "r"(indices >> block / 2 * 16),
        "r"(shared_address(pipeline.e4m3_tables)));
  const uint2 entry = *static_cast<const uint2*>(__cvta_shared_to_generic(address));
  return {entry.x, entry.y};
}
