// The compile-time parameters of prologue.cu. `_macros` in plan.py defines them.
//
// The division of work:
//   THREADS    The threads that share a row.
//   CTA_ROWS   The rows of a CTA. It can have several if each has one warp and none is rotated.
//   SLICES     The CTAs that share a row, along the grid's second axis.
//   CHUNKS     The chunks of each thread. A chunk is eight consecutive elements of a row.
//
// An expert layer needs a copy of each token for each of its choices:
//   TOP_K      The choices of each token, or 1 outside an expert layer.
//   COPIES     How many consecutive choices share the work on a row: 1, or TOP_K.
//   SORTED     Whether choice i goes to row `sorted_rows[i]` of the result, and not to row i.
//
// The steps after the generated prologue, in order:
//   ROTATION   The size of the matrix that multiplies each run of elements, or 0.
//   A_DTYPE    The dense `Dtype` that the values are rounded to.
//   QUANTIZER  `fp8`, `mxfp4`, `nvfp4` or `none`.
//   RULE       The `Rule` that chooses an FP4 block's scale.
//   ROW_SCALE  Whether a global scale is computed for each row. Otherwise NVFP4's is given.
//
// The result:
//   OUT_DTYPE  The `Dtype` that is written. Quantised values can be written as bfloat16, exactly.
//   A_TERMS    2 to write float32 as the sum of two bfloat16 matrices, or 1.
//   REORDERED  Whether 16-bit rows are permuted, or FP8 rows are in the `interleaved` layout.
//              Reordered MXFP4 is written as E5M2: see `NarrowedRow` in gemm_sm90/e5m2.cuh.
#pragma once
#include "cuda/common/generated.cuh"

constexpr int kWarps = THREADS / 32;
static_assert(CTA_ROWS == 1 || (kWarps == 1 && ROTATION == 0));

// The row that the thread works on, and its place among the threads of that row.
__device__ inline u32 my_row() {
  return blockIdx.x * CTA_ROWS + (CTA_ROWS > 1 ? threadIdx.x / 32 : 0);
}
__device__ inline u32 row_thread() { return CTA_ROWS > 1 ? threadIdx.x % 32 : threadIdx.x; }

// The rows of the result that get a copy of the thread's row. An expert id that is out of range has
// the row -1, and gets none.
struct Copies {
  int rows[COPIES];

  __device__ explicit Copies(const int* sorted_rows) {
#pragma unroll
    for (int j = 0; j < COPIES; ++j)
      rows[j] = SORTED ? sorted_rows[my_row() * COPIES + j] : my_row() * COPIES + j;
  }

  template <class Store>
  __device__ void each(Store store) const {
#pragma unroll
    for (const int row : rows)
      if (!SORTED || row >= 0) store(u64(u32(row)));
  }
};

constexpr bool kFp4 = QUANTIZER == mxfp4 || QUANTIZER == nvfp4;
constexpr bool kNarrows = OUT_DTYPE == mxfp4 && REORDERED;

// If nothing depends on the whole row, each slice computes a part of it. Otherwise each computes
// all of it, and they divide only the quantising and storing.
constexpr bool kSlicesRead = SLICES > 1 && kSums == 0 && !ROW_SCALE && !kNarrows;

// The index in the row of this thread's chunk `c`.
__device__ inline u32 my_chunk(int c) {
  return row_thread() + THREADS * (c + (kSlicesRead ? blockIdx.y * CHUNKS : 0));
}

// Threads read their chunks in the order in which they write them, unless a rotation or a scale
// block needs each quad to hold consecutive ones.
constexpr bool kReadsReordered = REORDERED && ROTATION == 0 && !kFp4;
