// The GEMV: one token times FP4 weights.
//
// Ownership: a block owns 16 rows. Its warps take steps of 256 along K in turn, then add their sums
//   through shared memory in a fixed order. If ROWS is `combined`, each of a token's experts gets
//   its own warps, and that sum is also the weighted sum over the experts.
// Why fast: decoding sets the pace, and here no code is multiplied by its scale. One token would
//   leave seven of mma.sync's eight columns idle, so each chunk of 32 along K gets a column of its
//   own, with zeros in the others. The tensor cores then give every block's sum apart, and a scale
//   is applied once a block. Few registers let 32 warps hide the latency of memory.
// Limits: K is a multiple of 64, and the weights are in the plain or blocked layout. Each further
//   token reads the weights again.
#include "cuda/common/streaming.cuh"

constexpr int kStep = 256;
constexpr int kChunkBlocks = 32 / kBlock;
constexpr int kExperts = ROWS == combined ? CHOICES : 1, kKWarps = WARPS / kExperts;

// Where codes are 2^-126 too small, activations are lifted by 2^113, which keeps every product
// above float32's least value. Those from 2^15 up overflow, and their warp then starts again with
// a pass for the small ones, lifted, and a pass for the large ones as they are.
constexpr u32 kLift = 0x78007800;
constexpr bool kLifts = kCodeShortfall<kValue> == 0x1p126f;
constexpr float kLiftedShortfall = kLifts ? 0x1p13f : kCodeShortfall<kValue>;
constexpr float kShortfall = FORMAT == nvfp4 ? kLiftedShortfall : 1.f;

enum Pass { whole, small, large };

using Pairs = u32[TERMS][4];

// A lane's share of one step. Lane t of a quad decodes chunks t and 4 + t of the quad's two rows,
// receives the sums of chunks 2 t and 2 t + 1, and brings eight activations for the whole warp.
struct Step {
  u32 w[2][2][4];
  u32 w_scales[2];
  Pairs x;
  u32 x_scale;
};

// A warp's activations as the tensor cores take them, by word and chunk, and as many zeros.
struct Columns {
  uint4 pairs[TERMS][4][8], zeros[TERMS][4][8];
};

// Where a lane puts its activations in its warp's `Columns`, and takes its two chunks from.
struct Places {
  u32 to, from[2];

  __device__ explicit Places(Columns& columns) {
    const u32 column = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const u32 mine = shared_address(columns.pairs[0][0] + column);
    to = keep(mine + 128 * t);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // All the other lanes read one zero, in banks that this half's columns leave free.
      const u32 zero = shared_address(columns.zeros[0][0] + 4 * (1 - half));
      from[half] = keep(column == 4 * half + t ? mine : zero);
    }
#pragma unroll
    for (int term = 0; term < TERMS; ++term) put(TERMS + term, {});
  }

  __device__ void put(int term, const u32 (&pairs)[4]) const {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to + 512 * term), "r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }

  __device__ void take(u32 (&pairs)[4], int term, int half, int word) const {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(from[half] + 512 * term + 128 * word)
                 : "memory");
  }
};

__device__ inline float scale_of(u32 scales, int block) {
  if (FORMAT == mxfp4) return e8m0_float(scales >> 8 * block & 0xFF);
  return fabsf(half_to_float(e4m3_to_halves(scales >> block / 2 * 16) >> block % 2 * 16));
}

// Adds the step's products with `x`, times `factor`, to the sums of two rows.
__device__ inline void accumulate(float (&acc)[2], const Step& step, const Pairs& x, float factor,
                                  const Places& places) {
  __syncwarp();
#pragma unroll
  for (int term = 0; term < TERMS; ++term) places.put(term, x[term]);
  __syncwarp();

  float blocks[kChunkBlocks][4] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      u32 w[2][4];
#pragma unroll
      for (int row = 0; row < 2; ++row) decode_word<kValue>(step.w[row][half][word], w[row]);
#pragma unroll
      for (int term = 0; term < TERMS; ++term) {
        u32 pairs[4];
        places.take(pairs, term, half, word);
        mma<kValue>(blocks[8 * word / kBlock], w[0], w[1], pairs);
        mma<kValue>(blocks[8 * word / kBlock], w[0] + 2, w[1] + 2, pairs + 2);
      }
    }
  }
#pragma unroll
  for (int row = 0; row < 2; ++row)
#pragma unroll
    for (int i = 0; i < 2 * kChunkBlocks; ++i)
      acc[row] += blocks[i % kChunkBlocks][2 * row + i / kChunkBlocks] * factor *
                  scale_of(step.w_scales[row], i);
}

// The step's activations in the order of `decode_word`: those that belong to `pass`, or else zero.
__device__ inline void select_activations(Pairs& x, const Step& step, int pass) {
  if constexpr (!kDenseX)
    decode_scaled<X_FORMAT, bfloat16, true>(step.x[0][0], step.x_scale, 0, x[0]);
#pragma unroll
  for (int i = 0; i < 4 * TERMS; ++i) {
    u32& pair = x[i / 4][i % 4];
    if (kDenseX) pair = pair_for_word<kValue>(step.x[i / 4], i % 4);
    if (!kLifts) continue;
    const u32 lifted = multiply(pair, kLift);
    const u32 overflowed =
        permute(multiply(lifted, 0) << 1, 0, 0xBB99);  // Infinity times 0 is NaN.
    pair = pass == whole ? lifted : pass == small ? lifted & ~overflowed : pair & overflowed;
  }
}

// A lane's place in its rows and its token.
struct Sources {
  const u8 *w, *w_scales, *x, *x_scales;
  i64 next_row, next_scale_row;
  i64 term_stride;
  int left;  // elements from the start of this step to the end of K

  // In a partial step, what lies past the end of K reads as zero.
  __device__ void load(Step& step, bool partial) const {
    const int lane = partial ? fresh_lane() : 0;
    if (partial) step = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (!partial || i / 2 * 128 + lane % 4 * 32 < left)
        stream16(step.w[i % 2][i / 2], w + i % 2 * next_row + i / 2 * 64);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (!partial || lane % 4 * 64 < left)
        step.w_scales[i] = load_bytes<2 * kChunkBlocks>(w_scales + i * next_scale_row);
    if (partial && 8 * lane >= left) return;
#pragma unroll
    for (int term = 0; kDenseX && term < TERMS; ++term)
      load16(step.x[term], x + term * term_stride);
    if (!kDenseX) step.x[0][0] = load_bytes<4>(x), step.x_scale = load_bytes<1>(x_scales);
  }

  __device__ void advance(u32 steps) {
    w += steps * (kStep / 2), w_scales += steps * u32(Product::scale_column(kStep / kBlock));
    x += steps * (kDenseX ? 2 * kStep : kStep / 2), x_scales += steps * (kStep / kXBlock);
    left -= steps * kStep;
  }
};

__device__ inline void run_pass(float (&acc)[2], Sources sources, int pass, const Places& places) {
  const auto take_step = [&](bool partial) {
    Step step;
    sources.load(step, partial);
    Pairs x;
    select_activations(x, step, pass);
    accumulate(acc, step, x, (pass == large ? 0x1p126f : kLiftedShortfall) / kShortfall, places);
  };
#pragma unroll 1
  for (; sources.left >= kStep; sources.advance(kKWarps)) take_step(false);
  if (X_K % kStep && sources.left > 0) take_step(true);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) NAME(STREAMING_PARAMETERS) {
  __shared__ Columns columns[WARPS];
  __shared__ float2 partial[WARPS][8];
  const Product product = with_known_shape(PRODUCT);
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const auto first_row_of = [](u32 lane) { return int(16 * blockIdx.x + lane / 4 * 2); };
  wait_for_earlier_kernels();
  if (FOLLOWED) start_next_kernel();
  const Tokens token{int(blockIdx.z), int(blockIdx.y), 1};
  const Tokens tokens =
      GROUPED ? product.tokens(blockIdx.y * kExperts + (kExperts > 1 ? warp / kKWarps : 0)) : token;
  if (GROUPED && tokens.count == 0) return;

  // Rows past the end repeat the last ones; their sums are never stored.
  const auto sources = [&] {
    const u32 lane = fresh_lane(), t = lane % 4;
    const int first_row = first_row_of(lane);
    Sources s;
    const u32 pair = min(first_row, (W_ROWS - 1) & ~1), row_bytes = u32(X_K) / 2;
    const u32 row = kGateFirst ? pair / 2 : pair;
    const u32 apart = kGateFirst ? W_ROWS / 2 : EVEN_N || pair + 1 < W_ROWS;
    s.w = w + u32(product.w_matrix(tokens)) * i64(W_STRIDE) + u64(row) * row_bytes + 16 * t;
    s.w_scales =
        product.scales_of(tokens) + product.scale_row(row) + Product::scale_column(64 * t / kBlock);
    s.next_row = u64(apart) * row_bytes;
    s.next_scale_row = kGateFirst && LAYOUT == blocked
                           ? product.scale_row(row + apart) - product.scale_row(row)
                           : apart * product.scale_row(1);
    const u64 element =
        (u64(u32(product.x_matrix(tokens))) * u32(m) + product.x_row(tokens.first)) * u32(X_K) +
        8 * lane;
    s.x = x + (kDenseX ? 2 * element : element / 2);
    s.x_scales = x_scales + element / kXBlock;
    s.term_stride = term_stride, s.left = GROUPED && tokens.matrix < 0 ? 0 : X_K;
    s.advance(kExperts > 1 ? warp % kKWarps : warp);
    return s;
  };
  // Loaded now, since memory is slow to answer under load. A lane has registers for one row's.
  RowPair rows = product.row_pair(tokens, first_row_of(threadIdx.x % 32) + threadIdx.x % 2);
  const float token_scale = ROWS == combined ? load_float<ROUTE_DTYPE>(routes, tokens.first)
                                             : product.token_scale(tokens, 0);

  const Places places(columns[warp]);
  float acc[2] = {};
  run_pass(acc, sources(), whole, places);
  if (kLifts && __any_sync(~0u, !isfinite(acc[0] + acc[1]))) {
    acc[0] = acc[1] = 0;
#pragma unroll 1
    for (int pass = small; pass <= large; ++pass) run_pass(acc, sources(), pass, places);
  }

  const u32 lane = fresh_lane(), t = lane % 4;
  const int first_row = first_row_of(lane);
#pragma unroll
  for (int i = 0; i < 4; ++i) acc[i % 2] += __shfl_xor_sync(~0u, acc[i % 2], 1 + i / 2);
  const auto finish = [&] {
    constexpr float kBoth = kShortfall * shortfall<kValue>(X_FORMAT);
    rows.scale[1] = __shfl_down_sync(~0u, rows.scale[0], 1);
    rows.bias[1] = __shfl_down_sync(~0u, rows.bias[0], 1);
    return Product::finish(token_scale, rows, acc[0] * kBoth, acc[1] * kBoth);
  };
  if (ROWS == combined) {
    if (warp % kKWarps) rows.bias[0] = 0;
    const float2 y = finish();
    acc[0] = tokens.matrix < 0 ? 0 : y.x * token_scale;
    acc[1] = tokens.matrix < 0 ? 0 : y.y * token_scale;
  }
  if (t == 0) partial[warp][lane / 4] = make_float2(acc[0], acc[1]);
  __syncthreads();
  if (warp > 0) return;
#pragma unroll
  for (int i = 1; i < WARPS; ++i)
    acc[0] += partial[i][lane / 4].x, acc[1] += partial[i][lane / 4].y;
  product.store(product.result_at(ROWS == combined ? token : tokens, 0, first_row),
                t == 0 && first_row < W_ROWS, first_row,
                ROWS == combined ? make_float2(acc[0], acc[1]) : finish());
}
