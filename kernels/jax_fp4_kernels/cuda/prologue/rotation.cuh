// Multiplies each run of a row by a small square matrix, on the tensor cores.
//
// A quad holds 32 consecutive elements, and so is one row of mma.sync's first operand. A smaller
// matrix is repeated along the diagonal of one of size 32. Both operands are split into two
// bfloat16 terms, which keeps 16 bits of each.
#pragma once
#include "cuda/common/numbers.cuh"
#include "cuda/prologue/config.cuh"

// It lies in shared memory, as the fragments that the lanes need.
struct Rotation {
  uint4 fragments[2][4][32];  // By term, by the pair of a chunk's results, and by lane.

  // The whole CTA calls this, and must synchronise before `apply`.
  __device__ void load(const float* matrix) {
    constexpr u32 kSize = ROTATION ? ROTATION : 1;
    for (u32 item = threadIdx.x; item < 4 * 32; item += THREADS) {
      const u32 pair = item / 32, lane = item % 32;
      // This choice of columns gives each lane the results for the eight elements that it holds.
      const u32 first_row = lane % 4 * 8, column = lane / 8 * 8 + 2 * pair + lane / 4 % 2;
      float entries[8];
#pragma unroll
      for (u32 j = 0; j < 8; ++j) {
        const u32 row = first_row + j;
        entries[j] =
            row / kSize == column / kSize ? matrix[row % kSize * kSize + column % kSize] : 0;
      }
#pragma unroll
      for (int term = 0; term < 2; ++term) {
        u32 words[4];
        split_off(words, term, entries);
        fragments[term][pair][lane] = {words[0], words[1], words[2], words[3]};
      }
    }
  }

  // Rotates two chunks of each lane in place. The whole warp must call this together.
  __device__ void apply(float (&chunks)[2][8]) const {
    u32 terms[2][2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) split_off(terms[i / 2][i % 2], i / 2, chunks[i % 2]);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      float sums[4] = {};
      // The product of the two low terms is too small to matter.
#pragma unroll
      for (int product = 0; product < 3; ++product) {
        const auto& x = terms[product == 0];
        const uint4 entries = fragments[product == 1][pair][threadIdx.x % 32];
        const u32 words[4] = {entries.x, entries.y, entries.z, entries.w};
        mma<bfloat16>(sums, x[0], x[1], words);
        mma<bfloat16>(sums, x[0] + 2, x[1] + 2, words + 2);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) chunks[i / 2][2 * pair + i % 2] = sums[i];
    }
  }

 private:
  // Takes the next bfloat16 term out of `values`.
  __device__ static void split_off(u32 (&words)[4], int term, float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float &low = values[2 * i], &high = values[2 * i + 1];
      // The first term is truncated, so that no finite value becomes infinite.
      words[i] = term ? round_pair<bfloat16>(low, high)
                      : permute(__float_as_uint(low), __float_as_uint(high), 0x7632);
      low -= __uint_as_float(words[i] << 16), high -= __uint_as_float(words[i] & 0xFFFF0000);
    }
  }
};
