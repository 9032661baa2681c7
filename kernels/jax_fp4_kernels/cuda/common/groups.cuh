// Finds the rows that a tile of a grouped product covers. Negative group sizes count as zero, and
// the groups are cut off at row M.
#pragma once
#include "cuda/common/types.cuh"

// The rows of one tile. They are consecutive, and all meet the same matrix of weights.
struct RowTile {
  int matrix;  // The batch entry or group, or -1 for the rows beyond the groups, which are zero.
  int first;
  int count;  // 0 for a tile that these group sizes leave unused.
};

// The group sizes in global memory. The whole warp must call every method but `size` together.
struct Groups {
  const int* sizes;
  int count, m;

  __device__ u32 size(int group) const { return min(max(sizes[group], 0), m); }

  // The inclusive prefix sum over the lanes, capped at `m` so that it cannot overflow.
  __device__ u32 running_sum(u32 value) const {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 below = __shfl_up_sync(~0u, value, distance);
      if (threadIdx.x % 32 >= distance) value = min(value + below, u32(m));
    }
    return value;
  }

  // The rows of tile `m_tile`, when each group in turn is cut into tiles of kBlockM rows. A kernel
  // that looks up many tiles builds a `GroupTable` instead.
  template <int kBlockM>
  __device__ RowTile row_tile(int m_tile) const {
    const int lane = threadIdx.x % 32;
    u32 rows_before = 0, tiles_before = 0;
    for (int base = 0; base <= count; base += 32) {
      const int group = base + lane;  // An extra group takes the rows that are left.
      const u32 end = min(rows_before + running_sum(group < count ? size(group) : m), u32(m));
      const u32 previous = __shfl_up_sync(~0u, end, 1);
      const u32 start = lane ? previous : rows_before;
      const u32 tiles = (end - start + kBlockM - 1) / kBlockM;
      const u32 tiles_end = tiles_before + running_sum(tiles);
      if (const u32 found = __ballot_sync(~0u, m_tile < tiles_end)) {
        const int owner = __ffs(found) - 1;
        const int first = __shfl_sync(~0u, start + (m_tile - (tiles_end - tiles)) * kBlockM, owner);
        const int left = __shfl_sync(~0u, end, owner) - first;
        return {base + owner < count ? base + owner : -1, first, min(kBlockM, left)};
      }
      rows_before = __shfl_sync(~0u, end, 31);
      tiles_before = __shfl_sync(~0u, tiles_end, 31);
    }
    return {-1, 0, 0};
  }
};
