// cuda_route: a stable sort of the tokens' choices by expert.
//
// It writes the size of each expert's group to `sizes`, the token of each sorted row to
// `source_rows`, and the sorted row of each choice to `sorted_rows`. A choice whose id is out of
// range is sorted last, and gets -1 in `sorted_rows`.
//
// Ownership: it is a counting sort. Each warp has `per_warp` consecutive choices, and its own
//   histogram in shared memory.
// Why fast: every CTA also counts the choices of the other CTAs, so none waits for another.
// Limits: at least three histograms must fit in shared memory.
//
// `route` in routing.py defines the parameters:
//
//   EXPERTS  The number of experts.
//   TOP_K    The experts that each token chooses.
#include "cuda/common/instructions.cuh"

constexpr u32 kBuckets = EXPERTS + 1;

extern "C" __global__ void __launch_bounds__(1024)
    cuda_route(const u32* experts, int* sizes, int* source_rows, int* sorted_rows, u32 count,
               u32 per_warp) {
  // There is a histogram for all earlier CTAs, one for each warp, and one for all later CTAs. The
  // last is then reused for the positions at which the buckets start.
  extern __shared__ u32 counters[];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, warps = blockDim.x / 32;
  u32 *mine = counters + (1 + warp) * kBuckets, *starts = counters + (1 + warps) * kBuckets;
  for (u32 i = threadIdx.x; i < (2 + warps) * kBuckets; i += blockDim.x) counters[i] = 0;
  __syncthreads();
  wait_for_earlier_kernels();
  start_next_kernel();

  const u32 block_first = blockIdx.x * warps * per_warp, block_size = warps * per_warp;
  const u32 first = block_first + warp * per_warp, end = min(first + per_warp, count);
  for (u32 i = first + lane; i < end; i += 32) atomicAdd(mine + min(experts[i], EXPERTS), 1);
  const u32 others = count - min(block_size, count - block_first);
#pragma unroll 8
  for (u32 i = threadIdx.x; i < others; i += blockDim.x) {
    const bool is_before = i < block_first;
    const u32 id = experts[is_before ? i : i + block_size];
    atomicAdd((is_before ? counters : starts) + min(id, EXPERTS), 1);
  }
  __syncthreads();

  for (u32 bucket = threadIdx.x; bucket < kBuckets; bucket += blockDim.x) {
    u32 size = 0;
#pragma unroll 4
    for (u32 i = 0; i <= warps; ++i) {
      const u32 here = counters[i * kBuckets + bucket];
      counters[i * kBuckets + bucket] = size, size += here;
    }
    starts[bucket] = size += starts[bucket];
    if (bucket < EXPERTS && blockIdx.x == 0) sizes[bucket] = size;
  }
  __syncthreads();

  if (warp == 0) {
    constexpr u32 kEach = (kBuckets + 31) / 32;
    const u32 last = min((lane + 1) * kEach, kBuckets);
    u32 total = 0;
    for (u32 i = lane * kEach; i < last; ++i) total += starts[i];
    u32 start = total;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      start += __shfl_up_sync(~0u, start, distance) * (lane >= distance);
    start -= total;
    for (u32 i = lane * kEach; i < last; ++i) {
      const u32 size = starts[i];
      starts[i] = start, start += size;
    }
  }
  __syncthreads();

  for (u32 i = first + lane; i - lane < end; i += 32) {
    const u32 bucket = i < end ? min(experts[i], EXPERTS) : kBuckets;
    const u32 peers = __match_any_sync(~0u, bucket), ahead = __popc(peers & ((1u << lane) - 1));
    if (i < end) {
      const u32 sorted_row = starts[bucket] + mine[bucket] + ahead;
      source_rows[sorted_row] = i / TOP_K, sorted_rows[i] = bucket < EXPERTS ? sorted_row : -1;
    }
    __syncwarp();
    if (i < end && ahead == 0) mine[bucket] += __popc(peers);
    __syncwarp();
  }
}
