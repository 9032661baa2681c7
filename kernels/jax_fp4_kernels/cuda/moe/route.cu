// cuda_route: sorts an expert layer's choices by expert, keeping the order of the tokens.
//
// It is a counting sort in which each warp has a run of the choices and its own row of counters.
// Every block counts the other blocks' choices too, so that none waits for another. Ids outside the
// range go last. It writes each expert's `sizes`, each sorted row's token in `sources`, and each
// choice's sorted row, or -1, in `places`.
#include "cuda/common/instructions.cuh"

constexpr u32 kBuckets = EXPERTS + 1;

extern "C" __global__ void __launch_bounds__(1024)
    cuda_route(const u32* experts, int* sizes, int* sources, int* places, u32 count, u32 each) {
  // A row for the blocks before this, one for each warp, and one for the blocks after it, which
  // then says where the buckets start.
  extern __shared__ u32 counters[];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, warps = blockDim.x / 32;
  u32 *mine = counters + (1 + warp) * kBuckets, *starts = counters + (1 + warps) * kBuckets;
  for (u32 i = threadIdx.x; i < (2 + warps) * kBuckets; i += blockDim.x) counters[i] = 0;
  __syncthreads();
  wait_for_earlier_kernels();
  start_next_kernel();

  const u32 block_first = blockIdx.x * warps * each, block_size = warps * each;
  const u32 first = block_first + warp * each, end = min(first + each, count);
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
    for (u32 row = 0; row <= warps; ++row) {
      const u32 here = counters[row * kBuckets + bucket];
      counters[row * kBuckets + bucket] = size, size += here;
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
      const u32 place = starts[bucket] + mine[bucket] + ahead;
      sources[place] = i / CHOICES, places[i] = bucket < EXPERTS ? place : -1;
    }
    __syncwarp();
    if (i < end && ahead == 0) mine[bucket] += __popc(peers);
    __syncwarp();
  }
}
