// What the matmul kernels share: which tokens a tile covers, where scales lie, and the epilogue.
//
// Weights are the tensor cores' A operand and tokens their B operand, so that a few tokens fill a
// tile. "Row" means a row of the weights, which is a column of the result.
#pragma once
#include "common/layouts.cuh"
#include "sm90/numbers.cuh"

constexpr int kBlock = block_of(FORMAT);

// Every kernel's parameters after `x`, in the order of `product_arguments` in product.py. Those
// that the first loads need come first, in the line of the constant cache that holds `x`.
#define PRODUCT_PARAMETERS                                                                       \
  const u8 *w, const u8 *w_scales, const float *w_global, const void *bias, void *out,           \
      const u8 *x_scales, const float *x_global, const int *group_sizes, i64 w_scales_stride,    \
      int x_global_batch, int x_global_row, int w_global_batch, int w_global_row, int x_batched, \
      int w_batched, int batch, int m, int n, int blocks, int slots
#define PRODUCT                                                                                  \
  Product {                                                                                      \
    out, w_scales, x_scales, x_global, w_global, bias, group_sizes, w_scales_stride,             \
        x_global_batch, x_global_row, w_global_batch, w_global_row, x_batched, w_batched, batch, \
        m, n, blocks, slots                                                                      \
  }

// How much too small values of a format are, once decoded with their scales.
__device__ constexpr float shortfall(int format) { return format == nvfp4 ? kNvfp4Shortfall : 1.f; }

constexpr int kOutBytes = OUT_DTYPE == float32 ? 4 : 2;

// Up to TOKENS consecutive tokens that meet one weight matrix.
struct Tokens {
  int matrix;  // batch entry or expert; -1 for the tokens beyond the groups, which give zeros
  int first;
  int count;  // 0 for a slot that the groups leave unused
};

// What turns the sums of two adjacent rows into results.
struct RowPair {
  int first;
  float scale[2];
  float bias[2];
};

struct Product {
  void* out;
  const u8 *w_scales, *x_scales;
  const float *x_global, *w_global;
  const void* bias;
  const int* group_sizes;
  i64 w_scales_stride;
  int x_global_batch, x_global_row, w_global_batch, w_global_row;
  int x_batched, w_batched;
  int batch, m, n;
  int blocks;  // along K
  int slots;   // token tiles: of each batch entry, or the most that any group sizes need

  // The whole warp must call this together.
  __device__ Tokens tokens(int slot) const {
    if (!GROUPED) {
      const int matrix = batch > 1 ? u32(slot) / slots : 0;
      const int first = (slot - matrix * slots) * TOKENS;
      return {matrix, first, min(TOKENS, m - first)};
    }
    const int lane = threadIdx.x % 32;
    u32 tokens_before = 0, slots_before = 0;
    for (int base = 0; base <= batch; base += 32) {
      const int group = base + lane;  // one more group takes whatever is left
      const u32 size = group < batch ? min(max(group_sizes[group], 0), m) : m;
      const u32 end = min(tokens_before + running_sum(size), u32(m));
      const u32 previous = __shfl_up_sync(~0u, end, 1);
      const u32 start = lane ? previous : tokens_before;
      const u32 tiles = (end - start + TOKENS - 1) / TOKENS;
      const u32 slots_end = slots_before + running_sum(tiles);
      if (const u32 found = __ballot_sync(~0u, slot < slots_end)) {
        const int owner = __ffs(found) - 1;
        const int first = __shfl_sync(~0u, start + (slot - (slots_end - tiles)) * TOKENS, owner);
        const int left = __shfl_sync(~0u, end, owner) - first;
        return {base + owner < batch ? base + owner : -1, first, min(TOKENS, left)};
      }
      tokens_before = __shfl_sync(~0u, end, 31);
      slots_before = __shfl_sync(~0u, slots_end, 31);
    }
    return {-1, 0, 0};
  }

  __device__ int x_matrix(const Tokens& tokens) const {
    return GROUPED ? 0 : x_batched * tokens.matrix;
  }
  __device__ int w_matrix(const Tokens& tokens) const {
    return GROUPED ? max(tokens.matrix, 0) : w_batched * tokens.matrix;
  }

  // A scale lies at scales_of(...) + scale_row(row) + scale_column(block).
  __device__ const u8* scales_of(const Tokens& tokens) const {
    return w_scales + u32(w_matrix(tokens)) * w_scales_stride;
  }
  __device__ i64 scale_row(int row) const { return scale_row_offset<LAYOUT>(row, blocks); }
  __device__ static u64 scale_column(u32 block) { return scale_column_offset<LAYOUT>(block); }

  // Call this before the main loop, which then hides the latency of its loads.
  __device__ RowPair row_pair(const Tokens& tokens, int first) const {
    RowPair rows{first, {1.f, 1.f}, {0.f, 0.f}};
    if (GROUPED && tokens.matrix < 0) return rows;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const i64 row = min(first + i, n - 1);
      if (W_GLOBAL)
        rows.scale[i] = w_global[i64(tokens.matrix) * w_global_batch + row * w_global_row];
      if (BIAS_DTYPE != none) rows.bias[i] = bias_at((GROUPED ? i64(tokens.matrix) * n : 0) + row);
    }
    return rows;
  }

  __device__ float token_scale(const Tokens& tokens, int token) const {
    if (!X_GLOBAL || (GROUPED && tokens.matrix < 0)) return 1.f;
    const i64 row = tokens.first + min(token, tokens.count - 1);
    return x_global[i64(tokens.matrix) * x_global_batch + row * x_global_row];
  }

  __device__ u8* result_at(const Tokens& tokens, int token, int row) const {
    const i64 first = (GROUPED ? 0 : i64(tokens.matrix) * m) + tokens.first;
    return static_cast<u8*>(out) + ((first + token) * n + row) * kOutBytes;
  }

  // One token's results for a pair of rows.
  __device__ static float2 finish(float token_scale, const RowPair& rows, float sum0, float sum1) {
    float y[2] = {sum0, sum1};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (W_GLOBAL) y[i] *= rows.scale[i];
      if (X_GLOBAL) y[i] *= token_scale;
      if (BIAS_DTYPE != none) y[i] += rows.bias[i];
    }
    return {y[0], y[1]};
  }

  // For results of 16 bits.
  __device__ static u32 rounded(float2 y) {
    u32 pair = 0;
    if (OUT_DTYPE == bfloat16)
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(y.y), "f"(y.x));
    if (OUT_DTYPE == float16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(y.y), "f"(y.x));
    return pair;
  }

  // Finishes and stores them, if `inside` the result.
  __device__ void store(u8* at, bool inside, float token_scale, const RowPair& rows, float sum0,
                        float sum1) const {
    const float2 y = finish(token_scale, rows, sum0, sum1);
    const u32 pair = rounded(y);
    if (!inside) return;
    if (OUT_DTYPE == float32) {
      store_pair(reinterpret_cast<float*>(at), y, y.x, y.y, rows.first);
    } else {
      store_pair(reinterpret_cast<u16*>(at), pair, u16(pair), u16(pair >> 16), rows.first);
    }
  }

 private:
  // The sum over this lane and those below it, capped at m so that it cannot overflow.
  __device__ u32 running_sum(u32 value) const {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 below = __shfl_up_sync(~0u, value, distance);
      if (threadIdx.x % 32 >= distance) value = min(value + below, u32(m));
    }
    return value;
  }

  __device__ float bias_at(i64 index) const {
    if (BIAS_DTYPE == float32) return static_cast<const float*>(bias)[index];
    const u16 bits = static_cast<const u16*>(bias)[index];
    return BIAS_DTYPE == float16 ? half_to_float(bits) : __uint_as_float(u32(bits) << 16);
  }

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
