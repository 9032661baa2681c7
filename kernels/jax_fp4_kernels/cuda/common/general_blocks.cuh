// The MXFP4 blocks whose scales are beyond float16's range, for kernels that multiply in float16.
//
// A GEMM's main loop multiplies such a block by zero and notes it. A warp that met one comes here
// at the end of its tile, reads its operands again from global memory, and adds those blocks in
// bfloat16, with the activations as two terms. Trained weights seldom have any.
#pragma once
#include "cuda/common/product.cuh"

constexpr bool kHasGeneralBlocks = FORMAT == mxfp4 && kValue == float16;

__device__ inline bool is_general(u32 scale) { return scale != 0 && !folds_into_half(scale); }

// Two float16 activations as pair `j` of two bfloat16 terms, as small as the accumulators.
__device__ inline void split_pair(u32 pair, u32 (&terms)[2][4], int j) {
  float low = half_to_float(pair) / shortfall<float16>(mxfp4);
  float high = half_to_float(pair >> 16) / shortfall<float16>(mxfp4);
  terms[0][j] = take_term(0, low, high), terms[1][j] = take_term(1, low, high);
}

// Dense activations in global memory, `k` elements to a row.
struct GlobalActivations {
  const u8* x;
  u32 k;

  // Eight of them as two bfloat16 terms, paired for decode_word.
  template <bool kPermuted>
  __device__ void load_terms(u32 (&terms)[2][4], u64 row, u32 first) const {
    const u32* at = reinterpret_cast<const u32*>(x + row * k * 2);
    u32 eight[4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j)
      if (first < k) eight[j] = at[kPermuted ? permuted_place(first + j) / 2 : first / 2 + j];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      split_pair(kPermuted ? eight[j] : pair_for_word(eight, j), terms, j);
  }
};

// Adds to the accumulators of the pair from `row`, four for each 8 tokens, the general blocks among
// `first_block` to `end_block` for which `is_mine`.
template <int kTokenTiles, bool kPermuted, class IsMine>
__device__ inline void add_general_blocks(float* acc, const Product& product, const Tokens& tokens,
                                          const GlobalActivations& from, u32 row, u32 first_block,
                                          u32 end_block, IsMine is_mine) {
  const u32 lane = fresh_lane();
  end_block = min(end_block, u32(product.blocks));
#pragma unroll 1
  for (; first_block < end_block; first_block += 4) {
    const u32 block = first_block + lane % 4;
    u32 scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u8* at = product.scales_of(tokens) + product.scale_row(product.stored_row(row + i));
      scales[i] = block < end_block && is_mine(block) ? at[Product::scale_column(block)] : 0;
      if (!is_general(scales[i])) scales[i] = 0;
    }
    if (!__any_sync(~0u, scales[0] | scales[1])) continue;
    // The loops stay rolled, since a wide tile leaves few registers.
#pragma unroll 1
    for (int tile = 0; 8 * tile < tokens.count; ++tile) {
      const u32 token = tokens.first + min(8 * tile + lane / 4, tokens.count - 1);
      const u64 x_row = u64(product.x_matrix(tokens)) * product.m + product.x_row(token);
      float more[4] = {};
#pragma unroll 1
      for (u32 word = 0; word < 4; ++word) {
        const u32 k = 32 * block + 8 * word;
        u32 w[2][4], terms[2][4];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const u8* codes =
              product.codes_of(tokens) + u64(product.stored_row(row + i)) * product.row_bytes();
          const u32 eight = scales[i] ? reinterpret_cast<const u32*>(codes)[k / 8] : 0;
          decode_scaled<mxfp4, bfloat16, true>(eight, scales[i], 0, w[i]);
        }
        from.load_terms<kPermuted>(terms, x_row, k);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          mma<bfloat16>(more, w[0] + j % 2 * 2, w[1] + j % 2 * 2, terms[j / 2] + j % 2 * 2);
      }
#pragma unroll
      for (int i = 0; i < 4 * kTokenTiles; ++i)
        if (i / 4 == tile) acc[i] += more[i % 4];
    }
  }
}
