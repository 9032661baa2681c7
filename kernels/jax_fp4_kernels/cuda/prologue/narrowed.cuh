// How prologue.cu quantises bfloat16 to MXFP4 and stores it as E5M2, for the FP8 tensor cores.
//
// MXFP4's scales are powers of two, so every step is exact in bfloat16, two values at a time.
#pragma once
#include "cuda/gemm_sm90/e5m2.cuh"
#include "cuda/prologue/results.cuh"

static_assert(!kNarrows || A_DTYPE == bfloat16);

// The scale byte of the chunk's block, NaN included. The whole warp must call this together.
__device__ inline u32 mxfp4_scale(const Values& values) {
  const u32 largest = block_largest(values);
  return largest < kInfinityBits ? e8m0_scale<RULE>(largest) : nan_scale(mxfp4);
}

// Rounds two bfloat16 values to E2M1's, saturating, with ties to even. A value's step is half of
// the power of two below it, and at least 1/2. A sum with 192 steps has that step as its last
// place, whatever the value's sign.
__device__ inline u32 nearest_e2m1_pair(u32 pair) {
  constexpr u32 kOne = 0x3F803F80, kSix = 0x40C040C0, k96 = 0x42C042C0, kSigns = 0x80008000;
  if (RULE != Rule::rceil) pair = select_bits(kSigns, pair, __vminu2(pair & ~kSigns, kSix));
  const u32 power = __vmaxu2(pair & 0x7F807F80, kOne);
  return multiply_add(power, k96 | kSigns, multiply_add(power, k96, pair));
}

// Where a row's bytes and factors go. `NarrowedRow` describes both.
struct NarrowedResults {
  const Copies& copies;
  NarrowedRow row;
  u32 row_chunks, blocks;
  u32* words;
  u8* factors;

  __device__ NarrowedResults(const Copies& copies, u8* data, u8* all_factors, u32 k,
                             u32 scale_range)
      : copies(copies), row(scale_range), row_chunks((k + 127) / 128 * 16), blocks(k / 32) {
    // In a run of 16 chunks, the same chunk of each of four blocks lies side by side.
    const u32 chunk = my_chunk(0);
    words = reinterpret_cast<u32*>(data) + (chunk / 16 * 32 + chunk % 4 * 8 + chunk / 4 % 4);
    factors = all_factors + chunk / 4;
    if (chunk == 0 && blockIdx.y == 0)
      copies.each([&](u64 to) { factors[to * (blocks + 1) + blocks] = row.common; });
  }

  // Stores this thread's chunk `c`. A block that is not finite gives arbitrary bytes, but its
  // factor is NaN.
  __device__ void store(int c, const Values& values, u32 scale) const {
    // These are bfloat16 powers of two. The second leaves E5M2's exponent in the exponent field.
    const u32 to_e2m1 = 254 - scale << 7, to_e5m2 = scale ? row.shift(scale) + 2 << 7 : 0;
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 rounded = nearest_e2m1_pair(multiply(values.words[i], both_halves(to_e2m1, 0)));
      pairs[i] = multiply(rounded, both_halves(to_e5m2, 0));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 low = pairs[2 * i], high = pairs[2 * i + 1];
      const u32 signs = permute(low, high, 0x7531), sizes = permute(low << 3, high << 3, 0x7531);
      const u32 bytes = select_bits(0x80808080, signs, sizes);
      if (my_chunk(c) < row_chunks)
        copies.each([&](u64 to) { words[2 * to * row_chunks + 2 * THREADS * c + 4 * i] = bytes; });
    }
    if (row_thread() % 4 == 0 && my_chunk(c) < 4 * blocks)
      copies.each(
          [&](u64 to) { factors[to * (blocks + 1) + THREADS / 4 * c] = row.factor(scale); });
  }
};
