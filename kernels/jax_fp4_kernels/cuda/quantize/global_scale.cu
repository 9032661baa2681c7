// global_scale: NVFP4's float32 scale of each matrix or of a whole tensor, over its finite blocks.
//
// Macros: DTYPE, ALIGNED.
// Ownership: each thread block of the first kernel writes the largest magnitude of its tile to
//   scratch, and one block of the second reduces the tiles of one scale.
// Why fast: tiles are read last to first, so the quantiser starts on those still in L2.
#include "cuda/quantize/units.cuh"

extern "C" __global__ void __launch_bounds__(256, 4)
    cuda_tile_maxima(const u8* x, u32* maxima, u32 rows, u32 k, u32 row_groups, u32 slices,
                     u32 lanes, u32 steps) {
  const u32 tile = gridDim.x - 1 - blockIdx.x;
  const Place at(tile, row_groups, slices, lanes, steps);
  x += (u64(at.matrix) * rows + at.row) * k * Unit<DTYPE>::kItemsize;
  follow_previous_launch(x, true);
  const u32 own = scan_units<true>(x, at.first_unit, lanes, steps, at.row < rows ? k : 0);
  const u32 top = group_max(own, blockDim.x);
  if (threadIdx.x == 0) maxima[tile] = top;
}

extern "C" __global__ void __launch_bounds__(1024)
    cuda_global_scale(const u32* maxima, float* global, u32 tiles) {
  maxima += u64(blockIdx.x) * tiles;
  follow_previous_launch(maxima, true);
  u32 top = 0;
#pragma unroll 8
  for (u32 tile = threadIdx.x; tile < tiles; tile += blockDim.x) top = max(top, maxima[tile]);
  top = group_max(top, blockDim.x);
  if (threadIdx.x == 0) global[blockIdx.x] = nvfp4_global_scale(top);
}
