// What the matmul kernels share: their arguments, the addresses of the operands, and the epilogue.
// config.cuh defines the terms and the parameters.
//
// The kernels swap the operands: the weights are the tensor cores' first operand and the
// activations their second. That one can be as short as 8, so a few rows fill a tile. A thread
// finishes columns in pairs, 2 p and 2 p + 1. With a gated activation, a pair is a gate and its up
// projection, wherever the two are stored: see `stored_row`.
#pragma once
#include "cuda/common/config.cuh"
#include "cuda/common/groups.cuh"
#include "cuda/common/layouts.cuh"
#include "cuda/common/numbers.cuh"

// Every kernel's arguments after `a`, in the order of `arguments` in product.py. Those that the
// first loads need come first, so that they share a line of the constant cache with `a`.
#define PRODUCT_PARAMETERS                                                                    \
  const u8 *b, const u8 *b_scales, const float *b_global, const void *bias, void *out,        \
      const u8 *a_scales, const float *a_global, const int *group_sizes, i64 b_scales_stride, \
      int a_global_batch_stride, int a_global_row_stride, int b_global_batch_stride,          \
      int b_global_column_stride, int a_batched, int b_batched, int batch, int m, int n,      \
      int scale_blocks, int m_tiles, const void *routes, int stored_rows
#define PRODUCT                                                                                    \
  Product {                                                                                        \
    out, b, b_scales, a_scales, a_global, b_global, bias, group_sizes, routes, b_scales_stride,    \
        a_global_batch_stride, a_global_row_stride, b_global_batch_stride, b_global_column_stride, \
        a_batched, b_batched, batch, m, n, scale_blocks, m_tiles, stored_rows                      \
  }

// The global scales and biases of columns `first` and `first + 1`.
struct ColumnPair {
  int first;
  float scale[2];
  float bias[2];
};

// The index of element `k` in a row that is permuted for gemm_sm90/mainloop_permuted.cuh. Lane t of
// a quad decodes element 32 t + 8 word + 4 i + j of each run of 128 as half i of pair j of a word.
// That element moves to 32 word + 8 j + 2 t + i.
__device__ inline u32 permuted_index(u32 k) {
  return (k & ~127) + (k & 24) * 4 + (k & 3) * 8 + (k & 96) / 16 + (k & 4) / 4;
}

__device__ inline float activate(float gate, float up) {
  if (ACTIVATION == gpt_oss) {  // Comparisons keep NaN, which `min` and `max` would drop.
    gate = gate > 7.f ? 7.f : gate;
    up = (up > 7.f ? 7.f : up < -7.f ? -7.f : up) + 1.f;
  }
  // The tanh approximation of GELU can also be written with a sigmoid.
  const float slope = ACTIVATION == gelu      ? 1.5957691216f + 0.0713548163f * gate * gate
                      : ACTIVATION == gpt_oss ? 1.702f
                                              : 1.f;
  return __fdividef(gate, 1.f + __expf(-slope * gate)) * up;
}

struct Product {
  void* out;
  const u8 *b, *b_scales, *a_scales;
  const float *a_global, *b_global;
  const void* bias;
  // Holds each row's expert instead, if ROUTING is `repeated` or `combined`.
  const int* group_sizes;
  // Each row's token if ROUTING is `gathered`, or its router weight if `combined`.
  const void* routes;
  i64 b_scales_stride;
  int a_global_batch_stride, a_global_row_stride, b_global_batch_stride, b_global_column_stride;
  int a_batched, b_batched;
  int batch, m, n;
  int scale_blocks;  // In each stored row of `b`.
  int m_tiles;       // Tiles along M: in each batch entry, or the most that any group sizes need.
  int stored_rows;   // Of `b`: N, or K if B_TRANSPOSED.

  __device__ Groups groups() const { return {group_sizes, batch, m}; }

  // The rows of tile `m_tile`. The whole warp must call this together.
  __device__ RowTile row_tile(int m_tile) const {
    if (ROUTING == repeated || ROUTING == combined) {
      const u32 expert = group_sizes[m_tile];
      return expert < batch ? RowTile{int(expert), m_tile, 1}
                            : RowTile{-1, m_tile, ROUTING == combined};
    }
    if (GROUPED) return groups().row_tile<BLOCK_M>(m_tile);
    const int matrix = BATCHED ? u32(m_tile) / m_tiles : 0;
    const int first = (m_tile - matrix * m_tiles) * BLOCK_M;
    return {matrix, first, min(BLOCK_M, m - first)};
  }

  // Which matrix of `a`, and which of `b`, these rows use.
  __device__ int a_matrix(const RowTile& rows) const {
    return GROUPED || !BATCHED ? 0 : a_batched * rows.matrix;
  }
  __device__ int b_matrix(const RowTile& rows) const {
    return GROUPED ? max(rows.matrix, 0) : BATCHED ? b_batched * rows.matrix : 0;
  }

  // The row of `a` that a row of the product reads.
  __device__ u32 a_row(u32 row) const {
    if (ROUTING == gathered) return static_cast<const int*>(routes)[row];
    return ROUTING == repeated ? row / TOP_K : row;
  }

  // The stored row of `b` that holds a column, or if B_TRANSPOSED an index of K. Columns past the
  // end repeat the last one, and their results are never stored.
  __device__ u32 stored_row(u32 column) const {
    column = min(column, u32((B_TRANSPOSED ? stored_rows : n) - 1));
    return kGateFirst ? column / 2 + column % 2 * (u32(n) / 2) : column;
  }

  // The bytes of codes in a stored row.
  __device__ u32 b_pitch() const { return scale_blocks * (kScaleBlock / 2); }
  __device__ const u8* codes_of(const RowTile& rows) const {
    return b + u64(u32(b_matrix(rows))) * u32(B_TRANSPOSED ? stored_rows : n) * b_pitch();
  }

  // A scale lies at `scales_of(rows) + scale_row_at(b_row) + scale_block_at(block)`.
  __device__ const u8* scales_of(const RowTile& rows) const {
    return b_scales + u32(b_matrix(rows)) * b_scales_stride;
  }
  __device__ i64 scale_row_at(int b_row) const {
    return scale_row_offset<B_LAYOUT>(b_row, scale_blocks);
  }
  __device__ static u64 scale_block_at(u32 block) { return scale_column_offset<B_LAYOUT>(block); }

  __device__ const float* b_global_at(const RowTile& rows, u32 column) const {
    return b_global + i64(rows.matrix) * b_global_batch_stride +
           i64(stored_row(column)) * b_global_column_stride;
  }
  __device__ const u8* bias_at(const RowTile& rows, u32 column) const {
    const i64 index = (GROUPED ? i64(rows.matrix) * n : 0) + stored_row(column);
    return static_cast<const u8*>(bias) + index * (BIAS_DTYPE == float32 ? 4 : 2);
  }

  // Prefetches what `column_pair` reads, for a kernel that has no registers to hold a `ColumnPair`
  // during its main loop.
  __device__ void prefetch_column(const RowTile& rows, u32 column) const {
    if (B_GLOBAL) fetch_into_l2(b_global_at(rows, column));
    if (BIAS_DTYPE != none) fetch_into_l2(bias_at(rows, column));
  }

  // Call this before the main loop, which then hides the latency of its loads.
  __device__ ColumnPair column_pair(const RowTile& rows, int first) const {
    ColumnPair columns{first, {1.f, 1.f}, {0.f, 0.f}};
    if (GROUPED && rows.matrix < 0) return columns;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (B_GLOBAL) columns.scale[i] = *b_global_at(rows, first + i);
      if (BIAS_DTYPE != none) columns.bias[i] = load_float<BIAS_DTYPE>(bias_at(rows, first + i), 0);
    }
    return columns;
  }

  // The global scale of `a` for a row of the tile.
  __device__ float row_scale(const RowTile& rows, int row) const {
    if (!A_GLOBAL || (GROUPED && rows.matrix < 0)) return 1.f;
    const i64 index = rows.first + min(row, rows.count - 1);
    return a_global[i64(rows.matrix) * a_global_batch_stride + index * a_global_row_stride];
  }

  // The elements in a row of `out`, padding included.
  __device__ u32 width() const { return (kGated ? u32(n) / 2 : n) + OUT_PADDING; }

  // The address of the result for a row of the tile and the pair of columns that starts at
  // `column`.
  __device__ u8* result_at(const RowTile& rows, int row, u32 column) const {
    const i64 first = (GROUPED ? 0 : i64(rows.matrix) * m) + rows.first;
    const u32 out_column = PERMUTED_OUT ? permuted_index(column / 2) : kGated ? column / 2 : column;
    return static_cast<u8*>(out) + ((first + row) * width() + out_column) * kOutBytes;
  }

  // Applies the global scales and the bias to one row's sums for a pair of columns. The two scales
  // are applied one after the other, because their product may underflow.
  __device__ static float2 finish(float row_scale, const ColumnPair& columns, float acc0,
                                  float acc1) {
    float y[2] = {acc0, acc1};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (B_GLOBAL) y[i] *= columns.scale[i];
      if (A_GLOBAL) y[i] *= row_scale;
      if (BIAS_DTYPE != none) y[i] += columns.bias[i];
    }
    return {y[0], y[1]};
  }

  // Applies the activation to what `finish` gave and stores it, if it is `inside` the result. Each
  // of the first OUT_PADDING gated columns also writes one zero of the padding.
  __device__ void store(u8* at, bool inside, int column, float2 y) const {
    const u32 pair = round_pair<OUT_DTYPE>(y.x, y.y);
    if (!inside) return;
    if (kGated) {
      store_float<OUT_DTYPE>(at, 0, activate(y.x, y.y));
      if (const u32 out_column = column / 2; OUT_PADDING > 0 && out_column < OUT_PADDING)
        store_float<OUT_DTYPE>(
            at, permuted_index(n / 2 + out_column) - i64(permuted_index(out_column)), 0);
    } else if (OUT_DTYPE == float32) {
      store_pair(reinterpret_cast<float*>(at), y, y.x, y.y, column);
    } else {
      store_pair(reinterpret_cast<u16*>(at), pair, u16(pair), u16(pair >> 16), column);
    }
  }

 private:
  template <class One, class Two>
  __device__ void store_pair(One* at, Two both, One first, One second, int column) const {
    if (EVEN_N) {
      *reinterpret_cast<Two*>(at) = both;
    } else {
      at[0] = first;
      if (column + 1 < n) at[1] = second;
    }
  }
};
