// What the matmul kernels share: their arguments, the addresses of the operands, and the epilogue.
// config.cuh defines the terms and the parameters.
//
// The kernels swap the operands: the weights are the tensor cores' first operand and the
// activations their second. That one can be as short as 8, so a few rows fill a tile. A thread
// finishes columns in pairs, 2 p and 2 p + 1. With a gated epilogue, a pair is a gate and its up
// projection, wherever the two are stored: see `stored_row` and `array_of`.
#pragma once
#include "cuda/common/config.cuh"
#include "cuda/common/epilogue_inputs.cuh"
#include "cuda/common/groups.cuh"
#include "cuda/common/layouts.cuh"
#include "cuda/common/numbers.cuh"

// Every kernel's arguments after `a`, in the order of `arguments` in product.py. Those that the
// first loads need come first, so that they share a line of the constant cache with `a`.
#define PRODUCT_PARAMETERS                                                                       \
  const u8 *b, const u8 *b_scales, const float *b_global, const void *bias, void *out,           \
      const u8 *a_scales, const float *a_global, const int *group_sizes, i64 b_scales_stride,    \
      int a_global_batch_stride, int a_global_row_stride, int b_global_batch_stride,             \
      int b_global_column_stride, int a_batched, int b_batched, int batch, int m, int n,         \
      int scale_blocks, int m_tiles, const void *routes,                                         \
      int stored_rows EACH_FURTHER_ARRAY(ARRAY_PARAMETERS) EACH_FURTHER_RESULT(RESULT_PARAMETER) \
          EACH_EPILOGUE_INPUT(INPUT_PARAMETER)
#define ARRAY_PARAMETERS(i) \
  , const u8 *b##i, const u8 *b_scales##i, const float *b_global##i, const void *bias##i
#define RESULT_PARAMETER(i) , void* out##i
#define INPUT_PARAMETER(i) , const void* epilogue##i

// The `Product` that holds those arguments.
#define PRODUCT                                                                             \
  Product {                                                                                 \
    {out EACH_FURTHER_RESULT(RESULT_POINTER)},                                              \
        {{b, b_scales, b_global, bias} EACH_FURTHER_ARRAY(ARRAY_POINTERS)},                 \
        {EACH_EPILOGUE_INPUT(INPUT_POINTER)}, a_scales, a_global, group_sizes, routes,      \
        b_scales_stride, a_global_batch_stride, a_global_row_stride, b_global_batch_stride, \
        b_global_column_stride, a_batched, b_batched, batch, m, n, scale_blocks, m_tiles,   \
        stored_rows                                                                         \
  }
#define ARRAY_POINTERS(i) \
  , { b##i, b_scales##i, b_global##i, bias##i }
#define RESULT_POINTER(i) , out##i
#define INPUT_POINTER(i) epilogue##i,

// One array of weights, with its bias.
struct WeightArray {
  const u8 *codes, *scales;
  const float* global;
  const void* bias;
};

// What the epilogue needs for columns `first` and `first + 1`, whatever the row.
struct ColumnPair {
  int first;
  float scale[2];
  float bias[2];
  ColumnInputs inputs;
};

// Where a tile begins along N. Each part begins a new tile.
struct TileColumn {
  int part, first;
};

// The index of element `k` in a row that is permuted for gemm_sm90/mainloop_permuted.cuh. Lane t of
// a quad decodes element 32 t + 8 word + 4 i + j of each run of 128 as half i of pair j of a word.
// That element moves to 32 word + 8 j + 2 t + i.
__device__ inline u32 permuted_index(u32 k) {
  return (k & ~127) + (k & 24) * 4 + (k & 3) * 8 + (k & 96) / 16 + (k & 4) / 4;
}

struct Product {
  void* results[kParts];
  WeightArray arrays[kArrays];
  const void* inputs[kEpilogueInputs + 1];
  const u8* a_scales;
  const float* a_global;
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

  // The product of part `i` alone. If there are several parts, only such a product knows the
  // addresses of weights and results.
  __device__ Product part(int i) const {
    if (kParts == 1) return *this;
    Product one = *this;
#pragma unroll
    for (int j = 0; j < kParts; ++j) {
      if (j > 0 && i != j) continue;
      one.results[0] = results[j], one.arrays[0] = arrays[j], one.n = part_columns(j);
      one.b_scales_stride = scales_per_matrix<B_LAYOUT>(part_columns(j), scale_blocks);
    }
    if (b_global_column_stride) one.b_global_batch_stride = b_batched * (one.n / B_GLOBAL_RUN);
    return one;
  }

  __device__ u32 n_tiles() const {
    if (kParts == 1) return (u32(n) + BLOCK_N - 1) / BLOCK_N;
    u32 count = 0;
#pragma unroll
    for (int i = 0; i < kParts; ++i) count += (part_columns(i) + BLOCK_N - 1) / BLOCK_N;
    return count;
  }

  __device__ static TileColumn tile_column(u32 n_tile) {
    TileColumn at{0, int(n_tile * BLOCK_N)};
#pragma unroll
    for (int i = 0; i + 1 < kParts; ++i) {
      const int padded = (part_columns(i) + BLOCK_N - 1) / BLOCK_N * BLOCK_N;
      if (at.part == i && at.first >= padded) at = {i + 1, at.first - padded};
    }
    return at;
  }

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

  // The stored rows in one matrix of an array of weights.
  __device__ u32 matrix_rows() const {
    return B_TRANSPOSED ? stored_rows : kHalvesApart ? u32(n) / 2 : n;
  }

  // The array that holds a column.
  __device__ WeightArray array_of(u32 column) const {
    return kHalvesApart && column % 2 ? arrays[kArrays - 1] : arrays[0];
  }

  // The stored row of that array that holds a column, or if B_TRANSPOSED an index of K. Columns
  // past the end repeat the last one, and their results are never stored.
  __device__ u32 stored_row(u32 column) const {
    column = min(column, u32((B_TRANSPOSED ? stored_rows : n) - 1));
    if (PAIRING != halves) return column;
    return column / 2 + (kHalvesApart ? 0 : column % 2 * (u32(n) / 2));
  }

  // The bytes of codes in a stored row.
  __device__ u32 b_pitch() const { return scale_blocks * (kScaleBlock / 2); }

  // The codes of the matrix that holds a column, and the codes of that column.
  __device__ const u8* matrix_codes(const RowTile& rows, u32 column) const {
    return array_of(column).codes + u64(u32(b_matrix(rows))) * matrix_rows() * b_pitch();
  }
  __device__ const u8* column_codes(const RowTile& rows, u32 column) const {
    return matrix_codes(rows, column) + u64(stored_row(column)) * b_pitch();
  }

  // A scale lies at `column_scales(rows, column) + scale_block_at(block)`.
  __device__ const u8* column_scales(const RowTile& rows, u32 column) const {
    return array_of(column).scales + u32(b_matrix(rows)) * b_scales_stride +
           scale_row_at(stored_row(column));
  }
  __device__ i64 scale_row_at(int b_row) const {
    return scale_row_offset<B_LAYOUT>(b_row, scale_blocks);
  }
  __device__ static u64 scale_block_at(u32 block) { return scale_column_offset<B_LAYOUT>(block); }

  __device__ const float* b_global_at(const RowTile& rows, u32 column) const {
    return array_of(column).global + i64(rows.matrix) * b_global_batch_stride +
           i64(stored_row(column) / B_GLOBAL_RUN) * b_global_column_stride;
  }
  __device__ const u8* bias_at(const RowTile& rows, u32 column) const {
    const i64 index = (GROUPED ? i64(rows.matrix) * matrix_rows() : 0) + stored_row(column);
    return static_cast<const u8*>(array_of(column).bias) + index * (BIAS_DTYPE == float32 ? 4 : 2);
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
    columns.inputs.load(inputs, 0, first, n);
    if (GROUPED && rows.matrix < 0) return columns;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (B_GLOBAL) columns.scale[i] = *b_global_at(rows, first + i);
      if (BIAS_DTYPE != none) columns.bias[i] = load_float<BIAS_DTYPE>(bias_at(rows, first + i), 0);
    }
    return columns;
  }

  // The epilogue's inputs for a row of the tile and the pair of columns from `first`. Rows past the
  // end repeat the last one.
  __device__ RowInputs row_inputs(const RowTile& rows, int row, int first) const {
    RowInputs loaded{};
    loaded.load(inputs, first_result_row(rows) + min(row, rows.count - 1), first, n);
    return loaded;
  }

  // The global scale of `a` for a row of the tile.
  __device__ float row_scale(const RowTile& rows, int row) const {
    if (!A_GLOBAL || (GROUPED && rows.matrix < 0)) return 1.f;
    const i64 index = rows.first + min(row, rows.count - 1);
    return a_global[i64(rows.matrix) * a_global_batch_stride + index * a_global_row_stride];
  }

  __device__ u32 out_columns() const { return kGated ? u32(n) / 2 : n; }
  // The elements in a row of `out`, padding included.
  __device__ u32 width() const { return out_columns() + OUT_PADDING; }

  // The index of a tile's first row among the rows of all the result's matrices.
  __device__ i64 first_result_row(const RowTile& rows) const {
    return (GROUPED ? 0 : i64(rows.matrix) * m) + rows.first;
  }

  // The address of the result for a row of the tile and the pair of columns that starts at
  // `column`.
  __device__ u8* result_at(const RowTile& rows, int row, u32 column) const {
    if (kGated) column /= 2;
    if (PERMUTED_OUT) column = permuted_index(column);
    return static_cast<u8*>(results[0]) +
           ((first_result_row(rows) + row) * width() + column) * kOutBytes;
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

  // Stores what `apply_epilogue` gave for the pair from `column`, if it is `inside` the result.
  __device__ void store(u8* at, bool inside, int column, float2 y) const {
    const u32 pair = round_pair<OUT_DTYPE>(y.x, y.y);
    if (!inside) return;
    if (kGated) {
      store_one(at, column / 2, y.x);
    } else if (PERMUTED_OUT) {  // N is even.
      store_one(at, column, y.x);
      store_one(at + permuted_index(1) * kOutBytes, column + 1, y.y);
    } else if (OUT_DTYPE == float32) {
      store_pair(reinterpret_cast<float*>(at), y, y.x, y.y, column);
    } else {
      store_pair(reinterpret_cast<u16*>(at), pair, u16(pair), u16(pair >> 16), column);
    }
  }

 private:
  // Each of the first OUT_PADDING columns of the result also writes one zero of the padding.
  __device__ void store_one(u8* at, u32 column, float value) const {
    store_float<OUT_DTYPE>(at, 0, value);
    if (OUT_PADDING > 0 && column < OUT_PADDING)
      store_float<OUT_DTYPE>(
          at, permuted_index(out_columns() + column) - i64(permuted_index(column)), 0);
  }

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
