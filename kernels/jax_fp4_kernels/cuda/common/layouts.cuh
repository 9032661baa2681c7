// Where the scales of each layout lie. docs/formats.md defines the layouts.
#pragma once
#include "cuda/common/types.cuh"

// Bytes from one matrix's scales to the next one's.
template <Layout layout>
__device__ inline u64 scales_per_matrix(u32 rows, u32 columns) {
  if (layout == blocked) return u64((rows + 127) / 128) * ((columns + 3) / 4) * 512;
  if (layout == aiter) return u64((rows + 255) / 256 * 8) * ((columns + 7) / 8) * 256;
  return u64(rows) * columns;
}

// The scales form a matrix with a row for each stored row and a column for each block. A scale's
// offset is the sum of an offset for its row and an offset for its column.
template <Layout layout>
__device__ inline u64 scale_row_offset(u32 row, u32 columns) {
  if (layout == blocked) {
    return u64(row / 128) * ((columns + 3) / 4) * 512 + row % 32 * 16 + row / 32 % 4 * 4;
  }
  if (layout == aiter) {
    return u64(row / 32) * ((columns + 7) / 8) * 256 + row % 16 * 4 + row / 16 % 2;
  }
  return u64(row) * columns;
}

template <Layout layout>
__device__ inline u64 scale_column_offset(u32 column) {
  if (layout == blocked) return u64(column / 4) * 512 + column % 4;
  if (layout == aiter) return u64(column / 8) * 256 + column % 4 * 64 + column / 4 % 2 * 2;
  return column;
}
