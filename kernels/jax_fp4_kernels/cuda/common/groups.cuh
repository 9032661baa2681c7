// Which rows of a grouped product a tile covers. Sizes below zero count as zero, and the groups
// end at the last row.
#pragma once
#include "cuda/common/types.cuh"

// Consecutive tokens that meet one weight matrix.
struct Tokens {
  int matrix;  // batch entry or expert; -1 for the tokens beyond the groups, which give zeros
  int first;
  int count;  // 0 for a slot that the groups leave unused
};

// The whole warp must call these together, but for `size`.
struct Groups {
  const int* sizes;
  int count, m;

  __device__ u32 size(int group) const { return min(max(sizes[group], 0), m); }

  // The sum over this lane and those below it, capped at m so that it cannot overflow.
  __device__ u32 running_sum(u32 value) const {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 below = __shfl_up_sync(~0u, value, distance);
      if (threadIdx.x % 32 >= distance) value = min(value + below, u32(m));
    }
    return value;
  }

  // Each group in turn is cut into slots of kTokens. For many lookups there is `GroupTable`.
  template <int kTokens>
  __device__ Tokens tokens(int slot) const {
    const int lane = threadIdx.x % 32;
    u32 tokens_before = 0, slots_before = 0;
    for (int base = 0; base <= count; base += 32) {
      const int group = base + lane;  // one more group takes whatever is left
      const u32 end = min(tokens_before + running_sum(group < count ? size(group) : m), u32(m));
      const u32 previous = __shfl_up_sync(~0u, end, 1);
      const u32 start = lane ? previous : tokens_before;
      const u32 tiles = (end - start + kTokens - 1) / kTokens;
      const u32 slots_end = slots_before + running_sum(tiles);
      if (const u32 found = __ballot_sync(~0u, slot < slots_end)) {
        const int owner = __ffs(found) - 1;
        const int first = __shfl_sync(~0u, start + (slot - (slots_end - tiles)) * kTokens, owner);
        const int left = __shfl_sync(~0u, end, owner) - first;
        return {base + owner < count ? base + owner : -1, first, min(kTokens, left)};
      }
      tokens_before = __shfl_sync(~0u, end, 31);
      slots_before = __shfl_sync(~0u, slots_end, 31);
    }
    return {-1, 0, 0};
  }
};
