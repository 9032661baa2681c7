// cuda_tile_maxima and cuda_global_scale: NVFP4's float32 global scale for each matrix or for a
// whole tensor, taken over its finite blocks.
//
// Ownership: each CTA of the first kernel writes the largest magnitude in its tile to scratch. Each
//   CTA of the second reduces the tiles that belong to one scale.
// Why fast: tiles are read from last to first, so the quantiser that follows starts on those that
//   are still in L2.
// Limits: every dimension is below 2^31.
//
// `_input_macros` in quantize.py defines the parameters:
//
//   IN_DTYPE  The `Dtype` of the dense input.
//   ALIGNED   Whether its rows start on multiples of 16 bytes, which allows vector loads.
#include "cuda/quantize/rounding.cuh"
#include "cuda/quantize/units.cuh"

extern "C" __global__ void __launch_bounds__(256, 4)
    cuda_tile_maxima(const u8* x, u32* maxima, u32 rows, u32 k, u32 row_groups, u32 slices,
                     u32 lanes, u32 steps) {
  const u32 tile = gridDim.x - 1 - blockIdx.x;
  const ThreadPosition at(tile, row_groups, slices, lanes, steps);
  x += (u64(at.matrix) * rows + at.row) * k * Unit<IN_DTYPE>::kItemsize;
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
