// The GEMMs copy scales in aligned words, so a row that starts inside one takes a word more.
#pragma once
#include "cuda/common/product.cuh"

constexpr bool kSkewedScales = LAYOUT == plain && SCALE_ALIGNMENT < 4;

// Where the scales of a row start.
__device__ inline const u8* row_scales(const Product& product, const Tokens& tokens, int row) {
  return product.scales_of(tokens) + product.scale_row(product.stored_row(row));
}

// How many bytes into their row of a stage they start.
__device__ inline u32 skew_of(const Product& product, const Tokens& tokens, int row) {
  return kSkewedScales ? reinterpret_cast<u64>(row_scales(product, tokens, row)) % 4 : 0;
}
