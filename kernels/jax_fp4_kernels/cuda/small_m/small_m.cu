// The decode kernel: a few tokens times FP4 weights.
//
// Ownership: a block owns 16 * ROW_TILES rows and TOKENS tokens. Its warps take steps of 128 along
//   K in turn, then add their accumulators through shared memory in a fixed order.
// Why fast: weights go from memory straight to registers, 16 bytes a lane and a step ahead,
//   with no barrier in the loop. A lane keeps the 32 codes that it loaded, in the order that is
//   cheapest to decode, and the activations are permuted to match: mma.sync does not care about
//   the order of K.
// Limits: none on the shape. Every block reads all of its tokens' activations, so many tokens are
//   better served by gemm.cu.
#include "cuda/common/general_blocks.cuh"
#include "cuda/common/streaming.cuh"

constexpr int kStep = 128;
constexpr int kRows = 16 * ROW_TILES;
constexpr int kTokenTiles = TOKENS / 8;
constexpr bool kRagged = W_BLOCKS * kBlock % kStep || X_K != W_BLOCKS * kBlock;
constexpr bool kOddBlocks = W_BLOCKS * kBlock % 32;
constexpr int kXWords = kDenseX ? 16 : 4;
constexpr float kShortfall = shortfall<kValue>(FORMAT) * shortfall<bfloat16>(X_FORMAT);

// A lane's share of one step: 32 consecutive K of each of its rows and tokens.
struct Step {
  u32 w[2 * ROW_TILES][4];
  u32 w_scales[2 * ROW_TILES];
  u32 x[TERMS][kTokenTiles][kXWords];
  u32 x_scales[kTokenTiles];
};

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
      to.x[i] += kDenseX ? u64(k) * 2 : k / 2;
      to.x_scales[i] += k / kXBlock;
    }
    to.w_left -= k, to.x_left -= k;
    return to;
  }

  // What lies past the end of K reads as zero.
  __device__ void load(Step& step) const {
    if (kRagged) step = Step{};
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
      if (kOddBlocks) {  // NVFP4 rows that are only 8-byte aligned
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          if (16 * j >= w_left) continue;
          const uint2 words = reinterpret_cast<const uint2*>(w[i])[j];
          step.w[i][2 * j] = words.x, step.w[i][2 * j + 1] = words.y;
          step.w_scales[i] |= w_scales[i][j] << 8 * j;
        }
      } else if (!kRagged || w_left > 0) {
        stream16(step.w[i], w[i]);
        step.w_scales[i] = load_bytes<32 / kBlock>(w_scales[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      if (kDenseX) {
#pragma unroll
        for (int j = 0; j < 4 * TERMS; ++j)
          if (!kRagged || 8 * (j % 4) < x_left)
            load16(step.x[j / 4][i] + 4 * (j % 4), x[i] + j / 4 * term_stride + 16 * (j % 4));
      } else if (!kRagged || x_left > 0) {
        load16(step.x[0][i], x[i]);
        step.x_scales[i] = load_bytes<32 / kXBlock>(x_scales[i]);
      }
    }
  }
};

using Accumulators = float[ROW_TILES][kTokenTiles][4];

// With kAnyScale it multiplies in bfloat16, which takes float16 activations as two terms.
template <bool kAnyScale>
__device__ inline void accumulate(Accumulators& acc, const Step& step) {
  constexpr Dtype kType = kAnyScale ? bfloat16 : kValue;
  constexpr int kTerms = kType == kValue ? TERMS : 2;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    u32 x[kTokenTiles][kTerms][4];
#pragma unroll
    for (int i = 0; i < TERMS * kTokenTiles; ++i) {
      const u32* raw = step.x[i / kTokenTiles][i % kTokenTiles];
      if constexpr (kDenseX) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const u32 pair = pair_for_word<kType>(raw + 4 * word, j);
          if constexpr (kType == kValue) x[i % kTokenTiles][i / kTokenTiles][j] = pair;
          if constexpr (kType != kValue) split_pair(pair, x[i], j);
        }
      } else {
        decode_scaled<X_FORMAT, bfloat16, true>(raw[word], step.x_scales[i], word, x[i][0]);
      }
    }
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
      u32 w[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        decode_scaled<FORMAT, kType, kAnyScale>(step.w[2 * tile + i][word],
                                                step.w_scales[2 * tile + i], word, w[i]);
#pragma unroll
      for (int j = 0; j < 4; j += 2)
#pragma unroll
        for (int i = 0; i < kTerms * kTokenTiles; ++i)
          mma<kType>(acc[tile][i % kTokenTiles], w[0] + j, w[1] + j,
                     x[i % kTokenTiles][i / kTokenTiles] + j);
    }
  }
}

// Whether some scale does not fold into one multiplier.
__device__ inline bool has_unusual_scales(const Step& step) {
  u32 largest = 0;
  bool general = false;
#pragma unroll
  for (u32 scale : step.w_scales) largest = max(largest, scale), general |= is_general(scale);
  return FORMAT == mxfp4 &&
         __any_sync(~0u, kHasGeneralBlocks ? general : largest > kLargestFoldedE8m0<>);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) NAME(STREAMING_PARAMETERS) {
  const Product product = with_known_shape(PRODUCT);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const u32 row_blocks = (W_ROWS + kRows - 1) / kRows;
  const int first_row = blockIdx.x % row_blocks * kRows;
  wait_for_earlier_kernels();
  if (FOLLOWED) start_next_kernel();
  const Tokens tokens = product.tokens(blockIdx.x / row_blocks);
  if (GROUPED && tokens.count == 0) return;

  // Rows and tokens past the end repeat the last one; their results are never stored.
  Sources sources;
  sources.term_stride = term_stride, sources.w_left = W_BLOCKS * kBlock, sources.x_left = X_K;
#pragma unroll
  for (int i = 0; i < 2 * ROW_TILES; ++i) {
    const int row = product.stored_row(first_row + i / 2 * 16 + lane / 4 * 2 + i % 2);
    sources.w[i] = w + product.w_matrix(tokens) * i64(W_STRIDE) +
                   (LAYOUT == aiter ? i64(row / 16) * ((W_BLOCKS + 1) / 2) * 512 + row % 16 * 16
                                    : i64(row) * W_BLOCKS * (kBlock / 2));
    sources.w_scales[i] = product.scales_of(tokens) + product.scale_row(row);
  }
#pragma unroll
  for (int i = 0; i < kTokenTiles; ++i) {
    const i64 token = i64(product.x_matrix(tokens)) * m +
                      product.x_row(tokens.first + min(8 * i + lane / 4, tokens.count - 1));
    sources.x[i] = x + token * (kDenseX ? 2 * i64(X_K) : X_K / 2);
    sources.x_scales[i] = x_scales + token * (X_K / kXBlock);
  }

  const int steps =
      GROUPED && tokens.matrix < 0 ? 0 : (W_BLOCKS + kStep / kBlock - 1) / (kStep / kBlock);
  sources = sources.moved(kStep * warp + lane % 4 * 32);
  Step next;
  if (warp < steps) sources.load(next);

  // In the epilogue, thread i finishes row pair i % kPairs of every kSpread-th token.
  constexpr int kPairs = kRows / 2, kSpread = 32 * WARPS / kPairs;
  const int pair = threadIdx.x % kPairs, first_token = threadIdx.x / kPairs;
  const RowPair rows = product.row_pair(tokens, first_row + 2 * pair);
  const float first_token_scale = product.token_scale(tokens, first_token);

  Accumulators acc = {};
#pragma unroll 1
  for (int step = warp; step < steps; step += WARPS) {
    const Step now = next;
    sources = sources.moved(WARPS * kStep);
    if (step + WARPS < steps) sources.load(next);
    __syncwarp();  // keeps the loads above the arithmetic
    if (has_unusual_scales(now)) {
      accumulate<true>(acc, now);
    } else {
      accumulate<false>(acc, now);
    }
  }

  __shared__ float2 partial[WARPS][TOKENS][kPairs + 2];  // padded against bank conflicts
#pragma unroll
  for (int tile = 0; tile < ROW_TILES; ++tile)
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i)
      partial[warp][i / 2 * 8 + lane % 4 * 2 + i % 2][8 * tile + lane / 4] =
          make_float2(acc[tile][i / 2][i % 2], acc[tile][i / 2][2 + i % 2]);
  __syncthreads();
#pragma unroll 1
  for (int token = first_token; token < tokens.count; token += kSpread) {
    float2 total = partial[0][token][pair];
#pragma unroll
    for (int i = 1; i < WARPS; ++i)
      total.x += partial[i][token][pair].x, total.y += partial[i][token][pair].y;
    const float scale =
        token == first_token ? first_token_scale : product.token_scale(tokens, token);
    product.store(product.result_at(tokens, token, rows.first), rows.first < W_ROWS, rows.first,
                  Product::finish(scale, rows, total.x * kShortfall, total.y * kShortfall));
  }
}
