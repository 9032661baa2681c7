// Decoding for the backward pass, where the two weights of a pair come from neighbouring stored
// rows, and so have a block scale each.
//
// Macros: FORMAT, and ROW_SCALES for a global scale that varies along the sum. It then goes into
// the weights, which are rounded once. Otherwise they are exact.
#pragma once
#include "cuda/common/numbers.cuh"

constexpr int kMultiplierTerms = ROW_SCALES ? 2 : 1;
constexpr float kTransposedShortfall = ROW_SCALES ? 1.f : shortfall<bfloat16>(FORMAT);

// What multiplies a pair. With ROW_SCALES it is the sum of two bfloat16 terms.
struct Multiplier {
  u32 terms[kMultiplierTerms];

  // From the two rows' scale bytes and global scales.
  __device__ Multiplier(u16 bytes, float2 factors) {
    terms[0] = FORMAT == nvfp4 ? e4m3_multipliers(bytes)
                               : e8m0_value(bytes & 0xFF) | e8m0_value(bytes >> 8) << 16;
    if constexpr (ROW_SCALES) {
      const float low = __uint_as_float(terms[0] << 16) * 0x1p-119f * factors.x;
      const float high = __uint_as_float(terms[0] & 0xFFFF0000) * 0x1p-119f * factors.y;
      terms[0] = round_pair<bfloat16>(low, high);
      terms[kMultiplierTerms - 1] = round_pair<bfloat16>(
          low - __uint_as_float(terms[0] << 16), high - __uint_as_float(terms[0] & 0xFFFF0000));
    }
  }
};

// Where the multiplier of a pair of rows goes, so that a lane gets those of four words in one load.
__device__ inline u32 multiplier_place(u32 pair) {
  return pair / 16 * 16 + pair % 4 * 4 + pair / 4 % 4;
}

// A pair from `decode_word`, times the first and the last term of its multiplier.
__device__ inline u32 scale_pair(u32 pair, u32 first, u32 last) {
  if (FORMAT == mxfp4 || ROW_SCALES) pair = multiply(pair, kTwoTo126);
  return ROW_SCALES ? multiply_add(pair, first, multiply(pair, last)) : multiply(pair, first);
}

// Each lane gives the address of 32 codes in one of 32 rows. Word i of lane 4 g + t gets codes
// 4 g to 4 g + 3 of rows 8 i + 2 t and 8 i + 2 t + 1.
__device__ inline void load_transposed(u32* words, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}
