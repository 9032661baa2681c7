// How widen.cu, dispatch.cu and prologue.cu write activations for the matmul kernels. Each thread
// has a chunk of eight consecutive elements of a row.
#pragma once
#include "cuda/common/numbers.cuh"

// The first element of a chunk. If the row is reordered, a quad's four chunks lie 32 elements
// apart, because those are the ones that end up side by side.
template <bool kReordered>
__device__ inline u32 first_element(u32 chunk) {
  return kReordered ? chunk / 16 * 128 + chunk % 4 * 32 + chunk / 4 % 4 * 8 : 8 * chunk;
}

// Word j of lane t of a quad becomes word t of lane j, so that stores fill whole sectors.
__device__ inline void transpose_quad(u32 (&words)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int bit = 1 + i / 2, low = i % 2 * (3 - bit);
    const bool upper = threadIdx.x & bit;
    const u32 got = __shfl_xor_sync(~0u, upper ? words[low] : words[low + bit], bit);
    words[low] = upper ? got : words[low], words[low + bit] = upper ? words[low + bit] : got;
  }
}

// A chunk as the sum of kTerms 16-bit terms. With kPermuted, a quad's chunks take the order of
// `permuted_index` in product.cuh, and the whole warp must construct them together.
template <Dtype kType, int kTerms, bool kPermuted>
struct DenseChunk {
  uint4 terms[kTerms];

  __device__ explicit DenseChunk(float (&values)[8]) {
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float &low = values[kPermuted ? i : 2 * i], &high = values[kPermuted ? i + 4 : 2 * i + 1];
        pairs[i] = kTerms == 1 ? round_pair<kType>(low, high) : take_term(term, low, high);
      }
      if (kPermuted) transpose_quad(pairs);
      terms[term] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

  // Stores the terms `term_stride` chunks apart.
  __device__ void store(uint4* to, i64 term_stride = 0) const {
#pragma unroll
    for (int term = 0; term < kTerms; ++term) to[term * term_stride] = terms[term];
  }
};
