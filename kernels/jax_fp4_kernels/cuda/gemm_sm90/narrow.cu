// hopper_narrow: converts MXFP4 activations to the interleaved E5M2 rows that mainloop_fp8.cuh
// reads.
//
// If the scales of a row's nonzero blocks span at most kTopShift binades, the largest is factored
// out and every value stays exact. Otherwise each block's own scale is factored out. For each row,
// `factors` receives the scale that was factored out of each block, and then one more byte: the
// scale common to all of them, or kNoCommonScale.
//
// Ownership: a CTA converts one row, in one pass for the range of its scales and one for the
//   values.
// Why fast: `prmt` converts and scales four codes at once, and the GEMM that follows starts early.
// Limits: the plain layout. It has no compile-time parameters of its own.
#include "cuda/gemm_sm90/e5m2.cuh"

constexpr int kWarps = 8;

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    hopper_narrow(const uint4* codes, const u8* scales, uint4* out, u8* factors, int blocks) {
  wait_for_earlier_kernels();
  start_next_kernel();
  const int runs = (blocks + 3) / 4;
  codes += u64(blockIdx.x) * blocks, scales += u64(blockIdx.x) * blocks;
  out += u64(blockIdx.x) * runs * 8, factors += u64(blockIdx.x) * (blocks + 1);

  u32 largest = 0, smallest = 255;
  for (int block = threadIdx.x; block < blocks; block += blockDim.x) {
    const uint4 words = codes[block];
    const u32 scale = scales[block];
    if (scale == 255 || (scale && (words.x | words.y | words.z | words.w) & 0x77777777))
      largest = max(largest, scale), smallest = min(smallest, scale);
  }
  __shared__ uint2 ranges[kWarps];
  const uint2 range = {__reduce_max_sync(~0u, largest), __reduce_min_sync(~0u, smallest)};
  if (threadIdx.x % 32 == 0) ranges[threadIdx.x / 32] = range;
  __syncthreads();
  for (int i = 0; i < blockDim.x / 32; ++i)
    largest = max(largest, ranges[i].x), smallest = min(smallest, ranges[i].y);
  const u32 common = largest > smallest + kTopShift ? kNoCommonScale : largest;
  if (threadIdx.x == 0) factors[blocks] = common;

  // A thread converts the same word of each block in a run of four blocks.
  for (int item = threadIdx.x; item < 4 * runs; item += blockDim.x) {
    u32 bytes[4][4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int block = item / 4 * 4 + i;
      if (block >= blocks) continue;
      const u32 scale = scales[block], word = reinterpret_cast<const u32*>(codes + block)[item % 4];
      const u32 shift =
          common == kNoCommonScale ? kTopShift : min(scale + kTopShift - common, kTopShift);
      Table::shifted(shift).decode(scale ? word : 0, bytes[i], 0);
    }
    out[2 * item] = make_uint4(bytes[0][0], bytes[1][0], bytes[2][0], bytes[3][0]);
    out[2 * item + 1] = make_uint4(bytes[0][2], bytes[1][2], bytes[2][2], bytes[3][2]);
    if (item < blocks) factors[item] = common == kNoCommonScale ? scales[item] : common;
  }
}
