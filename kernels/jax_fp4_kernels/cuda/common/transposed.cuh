// Decoding for the backward pass. The two weights of a pair come from neighbouring stored rows, so
// each has its own block scale.
//
// With B_GLOBAL_ALONG_SUM, the global scale is multiplied into the weights, which are then rounded
// once. Otherwise the weights are exact.
#pragma once
#include "cuda/common/numbers.cuh"

constexpr int kMultiplierTerms = B_GLOBAL_ALONG_SUM ? 2 : 1;
constexpr float kTransposedRescale = B_GLOBAL_ALONG_SUM ? 1.f : rescale<bfloat16>(B_FORMAT);

// The multiplier of a pair of weights. With B_GLOBAL_ALONG_SUM it is the sum of two bfloat16 terms.
struct Multiplier {
  u32 terms[kMultiplierTerms];

  // Takes the scale bytes and the global scales of the two stored rows.
  __device__ Multiplier(u16 bytes, float2 factors) {
    terms[0] = B_FORMAT == nvfp4 ? e4m3_multipliers(bytes)
                                 : e8m0_value(bytes & 0xFF) | e8m0_value(bytes >> 8) << 16;
    if constexpr (B_GLOBAL_ALONG_SUM) {
      const float low = __uint_as_float(terms[0] << 16) * 0x1p-119f * factors.x;
      const float high = __uint_as_float(terms[0] & 0xFFFF0000) * 0x1p-119f * factors.y;
      terms[0] = round_pair<bfloat16>(low, high);
      terms[kMultiplierTerms - 1] = round_pair<bfloat16>(
          low - __uint_as_float(terms[0] << 16), high - __uint_as_float(terms[0] & 0xFFFF0000));
    }
  }
};

// The index at which a pair of stored rows keeps its multiplier. The order lets a lane read the
// multipliers of four words in one load.
__device__ inline u32 multiplier_index(u32 pair) {
  return pair / 16 * 16 + pair % 4 * 4 + pair / 4 % 4;
}

// A pair from `decode_word`, times the first and the last term of its multiplier.
__device__ inline u32 scale_pair(u32 pair, u32 first, u32 last) {
  if (B_FORMAT == mxfp4 || B_GLOBAL_ALONG_SUM) pair = multiply(pair, kTwoTo126);
  return B_GLOBAL_ALONG_SUM ? multiply_add(pair, first, multiply(pair, last))
                            : multiply(pair, first);
}

// A transposing `ldmatrix`. Each lane gives the address of 32 codes in one of 32 stored rows. Word
// i of lane 4 g + t receives codes 4 g to 4 g + 3 of stored rows 8 i + 2 t and 8 i + 2 t + 1.
__device__ inline void load_transposed(u32* words, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}
