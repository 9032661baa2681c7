// What the matmul kernels share: which tokens a tile covers, where scales lie, and the epilogue.
//
// Weights are the tensor cores' A operand and tokens their B operand, so that a few tokens fill a
// tile. "Row" means a row of the weights, which is a column of the result. A thread finishes rows
// in pairs, 2 p and 2 p + 1. With an activation these are a gate and its up projection, wherever
// they are stored: see `stored_row`. If TRANSPOSED, as in the backward pass, those rows are columns
// of the stored matrix, and the sum runs along its `stored_rows`.
#pragma once
#include "cuda/common/groups.cuh"
#include "cuda/common/layouts.cuh"
#include "cuda/common/numbers.cuh"

constexpr int kBlock = block_of(FORMAT);

// The type that 16-bit tensor cores multiply in.
constexpr Dtype kValue = X_FORMAT == float16 ? float16 : bfloat16;
constexpr bool kDenseX = X_FORMAT == bfloat16 || X_FORMAT == float16;

// `Epilogue.activation`.
enum Activation { linear, silu, gelu, gpt_oss };
constexpr bool kGated = ACTIVATION != linear;
constexpr bool kGateFirst = ACTIVATION == silu || ACTIVATION == gelu;

// `LayerMatmul.rows`.
enum Rows { own, sorted, gathered, repeated, combined };

// Every kernel's parameters after `x`, in the order of `product_arguments` in arguments.py. Those
// that the first loads need come first, in the line of the constant cache that holds `x`.
#define PRODUCT_PARAMETERS                                                                       \
  const u8 *w, const u8 *w_scales, const float *w_global, const void *bias, void *out,           \
      const u8 *x_scales, const float *x_global, const int *group_sizes, i64 w_scales_stride,    \
      int x_global_batch, int x_global_row, int w_global_batch, int w_global_row, int x_batched, \
      int w_batched, int batch, int m, int n, int blocks, int slots, const void *routes,         \
      int stored_rows
#define PRODUCT                                                                                  \
  Product {                                                                                      \
    out, w, w_scales, x_scales, x_global, w_global, bias, group_sizes, routes, w_scales_stride,  \
        x_global_batch, x_global_row, w_global_batch, w_global_row, x_batched, w_batched, batch, \
        m, n, blocks, slots, stored_rows                                                         \
  }

constexpr int kOutBytes = OUT_DTYPE == float32 ? 4 : 2;

// What turns the accumulators of a pair of rows into results.
struct RowPair {
  int first;
  float scale[2];
  float bias[2];
};

// Where element `k` of a row lies once it is permuted for mainloop_permuted.cuh. In each 128,
// element 32 t + 8 word + 4 i + j, which lane t of a quad decodes as half i of pair j of a word,
// moves to 32 word + 8 j + 2 t + i.
__device__ inline u32 permuted_place(u32 k) {
  return (k & ~127) + (k & 24) * 4 + (k & 3) * 8 + (k & 96) / 16 + (k & 4) / 4;
}

__device__ inline float activate(float gate, float up) {
  if (ACTIVATION == gpt_oss) {  // Comparisons, so that NaN stays.
    gate = gate > 7.f ? 7.f : gate;
    up = (up > 7.f ? 7.f : up < -7.f ? -7.f : up) + 1.f;
  }
  // The tanh form of GELU is a sigmoid too.
  const float slope = ACTIVATION == gelu      ? 1.5957691216f + 0.0713548163f * gate * gate
                      : ACTIVATION == gpt_oss ? 1.702f
                                              : 1.f;
  return __fdividef(gate, 1.f + __expf(-slope * gate)) * up;
}

struct Product {
  void* out;
  const u8 *w, *w_scales, *x_scales;
  const float *x_global, *w_global;
  const void* bias;
  const int* group_sizes;  // or each row's expert, if ROWS is `repeated` or `combined`
  const void* routes;      // each row's token if ROWS is `gathered`, its weight if `combined`
  i64 w_scales_stride;
  int x_global_batch, x_global_row, w_global_batch, w_global_row;
  int x_batched, w_batched;
  int batch, m, n;
  int blocks;  // in a stored row
  int slots;   // token tiles: of each batch entry, or the most that any group sizes need
  int stored_rows;

  __device__ Groups groups() const { return {group_sizes, batch, m}; }

  // The whole warp must call this together.
  __device__ Tokens tokens(int slot) const {
    if (ROWS == repeated || ROWS == combined) {
      const u32 expert = group_sizes[slot];
      return expert < batch ? Tokens{int(expert), slot, 1} : Tokens{-1, slot, ROWS == combined};
    }
    if (GROUPED) return groups().tokens<TOKENS>(slot);
    const int matrix = BATCHED ? u32(slot) / slots : 0;
    const int first = (slot - matrix * slots) * TOKENS;
    return {matrix, first, min(TOKENS, m - first)};
  }

  __device__ int x_matrix(const Tokens& tokens) const {
    return GROUPED || !BATCHED ? 0 : x_batched * tokens.matrix;
  }
  __device__ int w_matrix(const Tokens& tokens) const {
    return GROUPED ? max(tokens.matrix, 0) : BATCHED ? w_batched * tokens.matrix : 0;
  }

  // The row of its matrix of activations that a token reads.
  __device__ u32 x_row(u32 token) const {
    if (ROWS == gathered) return static_cast<const int*>(routes)[token];
    return ROWS == repeated ? token / CHOICES : token;
  }

  // Rows past the end repeat the last one; their results are never stored.
  __device__ u32 stored_row(u32 row) const {
    row = min(row, u32((TRANSPOSED ? stored_rows : n) - 1));
    return kGateFirst ? row / 2 + row % 2 * (u32(n) / 2) : row;
  }

  __device__ u32 row_bytes() const { return blocks * (kBlock / 2); }
  __device__ const u8* codes_of(const Tokens& tokens) const {
    return w + u64(u32(w_matrix(tokens))) * u32(TRANSPOSED ? stored_rows : n) * row_bytes();
  }

  // A scale lies at scales_of(...) + scale_row(stored row) + scale_column(block).
  __device__ const u8* scales_of(const Tokens& tokens) const {
    return w_scales + u32(w_matrix(tokens)) * w_scales_stride;
  }
  __device__ i64 scale_row(int row) const { return scale_row_offset<LAYOUT>(row, blocks); }
  __device__ static u64 scale_column(u32 block) { return scale_column_offset<LAYOUT>(block); }

  __device__ const float* w_global_at(const Tokens& tokens, u32 row) const {
    return w_global + i64(tokens.matrix) * w_global_batch + i64(stored_row(row)) * w_global_row;
  }
  __device__ const u8* bias_at(const Tokens& tokens, u32 row) const {
    const i64 index = (GROUPED ? i64(tokens.matrix) * n : 0) + stored_row(row);
    return static_cast<const u8*>(bias) + index * (BIAS_DTYPE == float32 ? 4 : 2);
  }

  // For a kernel with no registers to hold a `RowPair` through its main loop.
  __device__ void prefetch_row(const Tokens& tokens, u32 row) const {
    if (W_GLOBAL) fetch_into_l2(w_global_at(tokens, row));
    if (BIAS_DTYPE != none) fetch_into_l2(bias_at(tokens, row));
  }

  // Call this before the main loop, which then hides the latency of its loads.
  __device__ RowPair row_pair(const Tokens& tokens, int first) const {
    RowPair rows{first, {1.f, 1.f}, {0.f, 0.f}};
    if (GROUPED && tokens.matrix < 0) return rows;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (W_GLOBAL) rows.scale[i] = *w_global_at(tokens, first + i);
      if (BIAS_DTYPE != none) rows.bias[i] = load_float<BIAS_DTYPE>(bias_at(tokens, first + i), 0);
    }
    return rows;
  }

  __device__ float token_scale(const Tokens& tokens, int token) const {
    if (!X_GLOBAL || (GROUPED && tokens.matrix < 0)) return 1.f;
    const i64 row = tokens.first + min(token, tokens.count - 1);
    return x_global[i64(tokens.matrix) * x_global_batch + row * x_global_row];
  }

  // Of a token's results. Permuted ones have PADDING zeros at their end.
  __device__ u32 width() const { return (kGated ? u32(n) / 2 : n) + PADDING; }

  // Where a token's result for the pair of rows from `row` goes.
  __device__ u8* result_at(const Tokens& tokens, int token, u32 row) const {
    const i64 first = (GROUPED ? 0 : i64(tokens.matrix) * m) + tokens.first;
    const u32 column = PERMUTED_OUT ? permuted_place(row / 2) : kGated ? row / 2 : row;
    return static_cast<u8*>(out) + ((first + token) * width() + column) * kOutBytes;
  }

  // One token's values for a pair of rows, before any activation. The global scales are applied in
  // turn, since their product may underflow.
  __device__ static float2 finish(float token_scale, const RowPair& rows, float acc0, float acc1) {
    float y[2] = {acc0, acc1};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (W_GLOBAL) y[i] *= rows.scale[i];
      if (X_GLOBAL) y[i] *= token_scale;
      if (BIAS_DTYPE != none) y[i] += rows.bias[i];
    }
    return {y[0], y[1]};
  }

  // Stores what `finish` gave for the pair from `row`, if it is `inside` the result.
  __device__ void store(u8* at, bool inside, int row, float2 y) const {
    const u32 pair = round_pair<OUT_DTYPE>(y.x, y.y);
    if (!inside) return;
    if (kGated) {
      store_float<OUT_DTYPE>(at, 0, activate(y.x, y.y));
      if (const u32 column = row / 2; PADDING > 0 && column < PADDING)
        store_float<OUT_DTYPE>(at, permuted_place(n / 2 + column) - i64(permuted_place(column)), 0);
    } else if (OUT_DTYPE == float32) {
      store_pair(reinterpret_cast<float*>(at), y, y.x, y.y, row);
    } else {
      store_pair(reinterpret_cast<u16*>(at), pair, u16(pair), u16(pair >> 16), row);
    }
  }

 private:
  template <class One, class Two>
  __device__ void store_pair(One* at, Two both, One first, One second, int row) const {
    if (EVEN_N) {
      *reinterpret_cast<Two*>(at) = both;
    } else {
      at[0] = first;
      if (row + 1 < n) at[1] = second;
    }
  }
};
