// The GEMMs copy scales to shared memory in aligned words. If a stored row's scales can start
// inside a word, each row of a stage takes one more word, and readers skip the bytes before the
// start.
#pragma once
#include "cuda/common/product.cuh"

constexpr bool kUnalignedScales = B_LAYOUT == plain && SCALE_ALIGNMENT < 4;

// The bytes that precede a column's first scale in its row of a stage.
__device__ inline u32 scale_misalignment(const Product& product, const RowTile& rows, int column) {
  return kUnalignedScales ? reinterpret_cast<u64>(product.column_scales(rows, column)) % 4 : 0;
}
