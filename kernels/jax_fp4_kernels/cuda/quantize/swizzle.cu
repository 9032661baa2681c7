// cuda_swizzle_scales: converts the scales of two operands from the plain layout to the blocked
// one, which is NVIDIA's tiles of 128 x 4 scales, padded with zeros.
//
// Ownership: a thread writes 16 bytes of a tile: four scales from each of four rows that are 32
//   apart. The first `a_ctas` CTAs work on `a` and the rest on `b`. Either operand may be absent.
// Why fast: a warp covers 4 rows of 8 adjacent tiles, so it reads and writes whole sectors.
// Limits: both operands have the same number of scales in a row. It has no compile-time parameters.
#include "cuda/quantize/device.cuh"

__device__ inline u32 load_four(const u8* row, u32 column, u32 columns) {
  if (columns % 4 == 0) return *reinterpret_cast<const u32*>(row + column);
  u32 word = 0;
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    if (column + i < columns) word |= u32(row[column + i]) << 8 * i;
  }
  return word;
}

extern "C" __global__ void __launch_bounds__(256)
    cuda_swizzle_scales(const u8* a, uint4* a_tiles, const u8* b, uint4* b_tiles, u32 a_rows,
                        u32 b_rows, u32 columns, u32 a_ctas) {
  const bool second = blockIdx.x >= a_ctas;
  const u32 index = blockIdx.x - (second ? a_ctas : 0), rows = second ? b_rows : a_rows;
  const u32 down = (rows + 127) / 128, across = (columns + 3) / 4, spans = (across + 7) / 8;
  const u32 strip = index / spans, tile = index % spans * 8 + threadIdx.x % 8;
  const u32 line = threadIdx.x / 8;
  const u8* matrix = (second ? b : a) + u64(strip / down) * rows * columns;
  follow_previous_launch(matrix, true);
  if (tile >= across) return;

  u32 words[4];
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    const u32 row = strip % down * 128 + i * 32 + line;
    words[i] = row < rows ? load_four(matrix + u64(row) * columns, tile * 4, columns) : 0;
  }
  uint4* tiles = second ? b_tiles : a_tiles;
  tiles[(u64(strip) * across + tile) * 32 + line] = uint4{words[0], words[1], words[2], words[3]};
}
