// hopper_decode: a few tokens times FP4 weights, at the speed of memory.
//
// Ownership: a block owns 16 * ROW_TILES rows and TOKENS tokens. Its warps take steps of 128 along
//   K in turn, then add their sums through shared memory in a fixed order.
// Why fast: weights go from memory straight to registers, 16 bytes a lane and a step ahead,
//   with no barrier in the loop. A lane keeps the 32 codes that it loaded, in the order that is
//   cheapest to decode, and the activations are permuted to match: mma.sync does not care about
//   the order of K.
// Limits: none on the shape. Every block reads all of its tokens' activations, so many tokens are
//   better served by gemm.cu.
#include "hopper/product.cuh"

constexpr int kStep = 128;
constexpr int kRows = 16 * ROW_TILES;
constexpr int kTokenTiles = TOKENS / 8;
constexpr int kXWords = X_FORMAT == dense ? 16 : 4;
constexpr float kShortfall =
    (FORMAT == nvfp4 ? kNvfp4Shortfall : 1.f) * (X_FORMAT == nvfp4 ? kNvfp4Shortfall : 1.f);

// A lane's share of one step: 32 consecutive K of each of its rows and tokens.
struct Step {
  u32 w[2 * ROW_TILES][4];
  u32 w_scales[2 * ROW_TILES];
  u32 x[TERMS][kTokenTiles][kXWords];
  u32 x_scales[kTokenTiles];
};

// Weights are read once, so they stay out of L1, which keeps the activations and scales.
__device__ inline void stream16(u32* to, const u8* from) {
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from));
}

__device__ inline void load16(u32* to, const u8* from) {
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from));
}

template <int kFormat>
__device__ inline u32 load_scales(const u8* from) {
  u32 bytes;
  if (kFormat == nvfp4) asm volatile("ld.global.L2::128B.u16 %0, [%1];" : "=r"(bytes) : "l"(from));
  if (kFormat == mxfp4) asm volatile("ld.global.L2::128B.u8 %0, [%1];" : "=r"(bytes) : "l"(from));
  return bytes;
}

// A lane's place in its rows and tokens.
struct Sources {
  const u8* w[2 * ROW_TILES];
  const u8* w_scales[2 * ROW_TILES];
  const u8* x[kTokenTiles];
  const u8* x_scales[kTokenTiles];
  i64 term_stride;
  int w_left, x_left;  // elements from here to the end of a row

  // Moves `k` along K: a multiple of 32 from the start of a row, and of 256 from anywhere.
  __device__ Sources moved(u32 k) const {
    Sources to = *this;
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
      to.w[i] += LAYOUT == aiter ? u64(k) * 8 : k / 2;
      to.w_scales[i] += Product::scale_column(k / kBlock);
    }
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      to.x[i] += X_FORMAT == dense ? u64(k) * 2 : k / 2;
      to.x_scales[i] += k / (X_FORMAT == nvfp4 ? 16 : 32);
    }
    to.w_left -= k, to.x_left -= k;
    return to;
  }

  // What lies past the end of K reads as zero.
  __device__ void load(Step& step) const {
    if (RAGGED) step = Step{};
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
      if (ODD_BLOCKS) {  // NVFP4 rows that are only 8-byte aligned
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          if (16 * j >= w_left) continue;
          const uint2 words = reinterpret_cast<const uint2*>(w[i])[j];
          step.w[i][2 * j] = words.x, step.w[i][2 * j + 1] = words.y;
          step.w_scales[i] |= w_scales[i][j] << 8 * j;
        }
      } else if (!RAGGED || w_left > 0) {
        stream16(step.w[i], w[i]);
        step.w_scales[i] = load_scales<FORMAT>(w_scales[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      if (X_FORMAT == dense) {
#pragma unroll
        for (int j = 0; j < 4 * TERMS; ++j)
          if (!RAGGED || 8 * (j % 4) < x_left)
            load16(step.x[j / 4][i] + 4 * (j % 4), x[i] + j / 4 * term_stride + 16 * (j % 4));
      } else if (!RAGGED || x_left > 0) {
        load16(step.x[0][i], x[i]);
        step.x_scales[i] = load_scales<X_FORMAT>(x_scales[i]);
      }
    }
  }
};

// Word `index` of a lane's four, with its block scale applied.
template <int kFormat, bool kLargeScales>
__device__ inline void decode_scaled(u32 word, u32 scales, int index, u32 (&pairs)[4]) {
  decode_word(word, pairs);
  const u32 multiplier = kFormat == nvfp4 ? both_halves(e4m3_multipliers(scales), index / 2)
                         : both_halves(kLargeScales ? e8m0_value(scales) : e8m0_multiplier(scales), 0);
#pragma unroll
  for (u32& pair : pairs)
    pair = multiply(kFormat == mxfp4 && kLargeScales ? multiply(pair, kTwoTo126) : pair, multiplier);
}

__device__ inline void mma(float (&sums)[4], const u32* upper, const u32* lower, const u32* x) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(x[0]), "r"(x[1]));
}

using Sums = float[ROW_TILES][kTokenTiles][4];

template <bool kLargeScales>
__device__ inline void accumulate(Sums& sums, const Step& step) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    u32 x[TERMS * kTokenTiles][4];
#pragma unroll
    for (int i = 0; i < TERMS * kTokenTiles; ++i) {
      const u32* raw = step.x[i / kTokenTiles][i % kTokenTiles];
      if constexpr (X_FORMAT == dense) {
#pragma unroll
        for (int j = 0; j < 4; ++j) x[i][j] = pair_for_word(raw + 4 * word, j);
      } else {
        decode_scaled<X_FORMAT, true>(raw[word], step.x_scales[i], word, x[i]);
      }
    }
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
      u32 w[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        decode_scaled<FORMAT, kLargeScales>(step.w[2 * tile + i][word], step.w_scales[2 * tile + i], word, w[i]);
#pragma unroll
      for (int j = 0; j < 4; j += 2)
#pragma unroll
        for (int i = 0; i < TERMS * kTokenTiles; ++i)
          mma(sums[tile][i % kTokenTiles], w[0] + j, w[1] + j, x[i] + j);
    }
  }
}

__device__ inline bool has_large_scales(const Step& step) {
  u32 largest = 0;
#pragma unroll
  for (u32 scale : step.w_scales) largest = max(largest, scale);
  return FORMAT == mxfp4 && __any_sync(~0u, largest > kLargestFoldedE8m0);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT)
    hopper_decode(const u8* x, const u8* x_scales, const u8* w, i64 w_stride, i64 term_stride,
                  int x_k, PRODUCT_PARAMETERS) {
  const Product product = PRODUCT;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const u32 row_blocks = (n + kRows - 1) / kRows;
  const int first_row = blockIdx.x % row_blocks * kRows;
  wait_for_earlier_kernels();
  const Tokens tokens = product.tokens(blockIdx.x / row_blocks);
  if (GROUPED && tokens.count == 0) return;

  // Rows and tokens past the end repeat the last one; their sums are never stored.
  Sources sources;
  sources.term_stride = term_stride, sources.w_left = blocks * kBlock, sources.x_left = x_k;
#pragma unroll
  for (int i = 0; i < 2 * ROW_TILES; ++i) {
    const int row = min(first_row + i / 2 * 16 + lane / 4 * 2 + i % 2, n - 1);
    sources.w[i] = w + product.w_matrix(tokens) * w_stride +
                   (LAYOUT == aiter ? i64(row / 16) * ((blocks + 1) / 2) * 512 + row % 16 * 16
                                    : i64(row) * blocks * (kBlock / 2));
    sources.w_scales[i] = product.scales_of(tokens) + product.scale_row(row);
  }
#pragma unroll
  for (int i = 0; i < kTokenTiles; ++i) {
    const i64 token = i64(product.x_matrix(tokens)) * m + tokens.first + min(8 * i + lane / 4, tokens.count - 1);
    sources.x[i] = x + token * (X_FORMAT == dense ? 2 * i64(x_k) : x_k / 2);
    sources.x_scales[i] = x_scales + token * (x_k / (X_FORMAT == nvfp4 ? 16 : 32));
  }

  const int steps = GROUPED && tokens.matrix < 0 ? 0 : (blocks + kStep / kBlock - 1) / (kStep / kBlock);
  sources = sources.moved(kStep * warp + lane % 4 * 32);
  Step next;
  if (warp < steps) sources.load(next);

  // In the epilogue, thread i finishes row pair i % kPairs of every kSpread-th token.
  constexpr int kPairs = kRows / 2, kSpread = 32 * WARPS / kPairs;
  const int pair = threadIdx.x % kPairs, first_token = threadIdx.x / kPairs;
  const RowPair rows = product.row_pair(tokens, first_row + 2 * pair);
  const float first_token_scale = product.token_scale(tokens, first_token);

  Sums sums = {};
#pragma unroll 1
  for (int step = warp; step < steps; step += WARPS) {
    const Step now = next;
    sources = sources.moved(WARPS * kStep);
    if (step + WARPS < steps) sources.load(next);
    __syncwarp();  // keeps the loads above the arithmetic
    if (has_large_scales(now)) {
      accumulate<true>(sums, now);
    } else {
      accumulate<false>(sums, now);
    }
  }

  __shared__ float2 partial[WARPS][TOKENS][kPairs + 2];  // padded against bank conflicts
#pragma unroll
  for (int tile = 0; tile < ROW_TILES; ++tile)
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i)
      partial[warp][i / 2 * 8 + lane % 4 * 2 + i % 2][8 * tile + lane / 4] =
          make_float2(sums[tile][i / 2][i % 2], sums[tile][i / 2][2 + i % 2]);
  __syncthreads();
#pragma unroll 1
  for (int token = first_token; token < tokens.count; token += kSpread) {
    float2 total = partial[0][token][pair];
#pragma unroll
    for (int i = 1; i < WARPS; ++i)
      total.x += partial[i][token][pair].x, total.y += partial[i][token][pair].y;
    const float scale = token == first_token ? first_token_scale : product.token_scale(tokens, token);
    product.store(product.result_at(tokens, token, rows.first), rows.first < n, scale, rows,
                  total.x * kShortfall, total.y * kShortfall);
  }
}
