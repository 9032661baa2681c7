// The slow path for MXFP4 scales that float16 cannot hold, in kernels that multiply in float16.
//
// A GEMM's main loop skips such a block by multiplying it by zero, and notes that it did. At the
// end of the tile, a warp that skipped any reads its operands again from global memory. It adds
// those blocks in bfloat16, with each activation as the sum of two terms. Trained weights seldom
// have such scales.
#pragma once
#include "cuda/common/product.cuh"

constexpr bool kChecksScaleRange = B_FORMAT == mxfp4 && kMmaType == float16;

__device__ inline bool is_out_of_range(u32 scale) { return scale != 0 && !folds_into_half(scale); }

// Splits two float16 activations into pair `j` of two bfloat16 terms. They are divided by the
// `rescale` factor, so that their products match the accumulators' scale.
__device__ inline void split_pair(u32 pair, u32 (&terms)[2][4], int j) {
  float low = half_to_float(pair) / rescale<float16>(mxfp4);
  float high = half_to_float(pair >> 16) / rescale<float16>(mxfp4);
  terms[0][j] = take_term(0, low, high), terms[1][j] = take_term(1, low, high);
}

// Dense activations in global memory, `k` elements to a row.
struct GlobalActivations {
  const u8* a;
  u32 k;

  // Loads eight activations as two bfloat16 terms, paired in the order of `decode_word`.
  template <bool kPermuted>
  __device__ void load_terms(u32 (&terms)[2][4], u64 row, u32 first) const {
    const u32* at = reinterpret_cast<const u32*>(a + row * k * 2);
    u32 eight[4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j)
      if (first < k) eight[j] = at[kPermuted ? permuted_index(first + j) / 2 : first / 2 + j];
#pragma unroll
    for (int j = 0; j < 4; ++j)
      split_pair(kPermuted ? eight[j] : pair_for_word(eight, j), terms, j);
  }
};

// Adds the skipped blocks of columns `column` and `column + 1` to `acc`, which has four
// accumulators for every 8 rows. It covers the blocks from `first_block` to `end_block` for which
// `is_mine`.
template <int kMTiles, bool kPermuted, class IsMine>
__device__ inline void add_skipped_blocks(float* acc, const Product& product, const RowTile& rows,
                                          const GlobalActivations& from, u32 column,
                                          u32 first_block, u32 end_block, IsMine is_mine) {
  const u32 lane = read_lane_id();
  end_block = min(end_block, u32(product.scale_blocks));
#pragma unroll 1
  for (; first_block < end_block; first_block += 4) {
    const u32 block = first_block + lane % 4;
    u32 scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u8* at = product.column_scales(rows, column + i);
      scales[i] = block < end_block && is_mine(block) ? at[Product::scale_block_at(block)] : 0;
      if (!is_out_of_range(scales[i])) scales[i] = 0;
    }
    if (!__any_sync(~0u, scales[0] | scales[1])) continue;
    // These loops are not unrolled, because a large tile leaves few registers.
#pragma unroll 1
    for (int tile = 0; 8 * tile < rows.count; ++tile) {
      const u32 row = rows.first + min(8 * tile + lane / 4, rows.count - 1);
      const u64 a_row = u64(product.a_matrix(rows)) * product.m + product.a_row(row);
      float more[4] = {};
#pragma unroll 1
      for (u32 word = 0; word < 4; ++word) {
        const u32 k = 32 * block + 8 * word;
        u32 b[2][4], terms[2][4];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const u8* codes = product.column_codes(rows, column + i);
          const u32 eight = scales[i] ? reinterpret_cast<const u32*>(codes)[k / 8] : 0;
          decode_scaled<mxfp4, bfloat16, true>(eight, scales[i], 0, b[i]);
        }
        from.load_terms<kPermuted>(terms, a_row, k);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          mma<bfloat16>(more, b[0] + j % 2 * 2, b[1] + j % 2 * 2, terms[j / 2] + j % 2 * 2);
      }
#pragma unroll
      for (int i = 0; i < 4 * kMTiles; ++i)
        if (i / 4 == tile) acc[i] += more[i % 4];
    }
  }
}
