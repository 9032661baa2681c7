// The pipelined mma.sync GEMM: from a few tokens to a few hundred, times FP4 weights (W4A16).
//
// Ownership: persistent blocks take tiles of kRows rows by TOKENS tokens, whole or in equal shares
//   (schedule.cuh). ROW_WARPS divide a tile's rows and K_WARPS each stage's K. They add their
//   accumulators through shared memory, in a fixed order.
// Why fast: cp.async keeps several stages in flight, also across the ends of tiles (ring.cuh), so
//   that many small experts stream as one large matrix does. Weights stay packed until they are in
//   registers, and each is decoded once a tile. A lane takes WORDS consecutive words of a row,
//   which share their scales, and the activations of the same K: mma.sync does not care about the
//   order of K.
// Limits: rows of codes and of activations are multiples of 16 bytes. The plain or blocked layout.
#include "cuda/common/fixup.cuh"
#include "cuda/common/general_blocks.cuh"
#include "cuda/common/lookup.cuh"
#include "cuda/gemm_sm80/ring.cuh"

// Codes and activations must be paired alike. With few tokens it is cheaper to reorder those.
constexpr bool kLooksUp = TERMS * TOKENS / 8 >= 2 * ROW_TILES && !kHardwareDecode<kValue>;
constexpr float kShortfall =
    kLooksUp ? lookup_shortfall<kValue>(FORMAT) : shortfall<kValue>(FORMAT);
constexpr int kTokenTiles = TOKENS / 8;
constexpr int kStepWords = 4 * WORDS * K_WARPS;  // of a row, that the warps multiply at once
constexpr int kSteps = STAGE_K / 8 / kStepWords;
constexpr int kLaneScales = FORMAT == nvfp4 && WORDS == 4 ? 2 : 1;

// A fragment is a lane's four accumulators for 16 rows and 8 tokens. Each of the K_WARPS finishes
// every K_WARPS-th.
constexpr int kFragments = kTokenTiles * ROW_TILES;
constexpr int kFinished = (kFragments + K_WARPS - 1) / K_WARPS;

using Accumulators = float[ROW_TILES][4 * kTokenTiles];

struct Warp {
  u32 rows = __shfl_sync(~0u, threadIdx.x / 32 / K_WARPS, 0);
  u32 k = __shfl_sync(~0u, threadIdx.x / 32 % K_WARPS, 0);
  u32 quad = threadIdx.x % 32 / 4, t = threadIdx.x % 4;

  // The first of a lane's two rows in one of the warp's row tiles.
  __device__ u32 row(const Work& work, u32 row_tile) const {
    return work.first_row + 16 * (rows * ROW_TILES + row_tile) + 2 * quad;
  }
};

// Where in a stage a lane's operands for the first step lie, and its tables. The swizzles are
// exclusive ors, so a later word's offsets differ by a constant.
struct Offsets {
  u32 codes, scales[2], tokens;
  Lookup<kValue> lookup;

  __device__ Offsets(const Warp& warp, const u32 (&skews)[2]) {
    const u32 word = (4 * warp.k + warp.t) * WORDS, row = 16 * ROW_TILES * warp.rows + warp.quad;
    codes = keep(16 * (row * kRowChunks + code_chunk(warp.quad, word / 4)) + word % 4 * 4);
    tokens = keep(16 * (warp.quad * kTokenChunks + token_chunk(warp.quad, word)));
    scales[0] = keep(row * kScalePitch + skews[0] + 8 * word / kBlock);
    scales[1] = kSkewedScales ? keep(scales[0] - skews[0] + skews[1]) : scales[0];
  }
};

template <class Value>
__device__ inline Value read_at(const void* base, u32 offset) {
  return *reinterpret_cast<const Value*>(static_cast<const u8*>(base) + offset);
}

// A lane's codes and scales for one step.
struct Weights {
  u32 codes[ROW_TILES][2][WORDS];
  u32 scales[ROW_TILES][2];

  __device__ Weights(const Stage& stage, const Offsets& at, int step) {
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
      const u32 offset = at.codes ^ 4 * kStepWords * step;
      u32* to = codes[i / 2][i % 2];
      if constexpr (WORDS == 4) {
        const uint4 words = read_at<uint4>(stage.codes[8 * i], offset);
        to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
      } else {
        const uint2 words = read_at<uint2>(stage.codes[8 * i], offset);
        to[0] = words.x, to[1] = words.y;
      }
      const u8* scale = stage.scales[8 * i] + 8 * kStepWords * step / kBlock;
      scales[i / 2][i % 2] = kLaneScales == 2 ? read_at<u16>(scale, at.scales[i % 2])
                                              : read_at<u8>(scale, at.scales[i % 2]);
    }
  }

  __device__ u32 largest_scale() const {
    u32 largest = 0;
#pragma unroll
    for (auto& pair : scales) largest = max(largest, max(pair[0], pair[1]));
    return largest;
  }

  __device__ bool has_general_blocks() const {
    bool found = false;
#pragma unroll
    for (auto& pair : scales) found |= is_general(pair[0]) | is_general(pair[1]);
    return found;
  }

  template <bool kAnyScale>
  __device__ void decode(u32 (&pairs)[2][4], const Lookup<kValue>& lookup, int row_tile,
                         int word) const {
    const u32(&scale)[2] = scales[row_tile];
    // Whether the two rows' scales are converted at once.
    constexpr bool kJoined = kLaneScales == 1 && (FORMAT == nvfp4 || kLooksUp);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 bytes = kJoined ? scale[0] + 256 * scale[1] : scale[i];
      const int index = kJoined ? 2 * i : word;
      if constexpr (kLooksUp) {
        const Scaling<kValue> scaling(lookup_multipliers<FORMAT, kValue>(bytes, 0));
        lookup.eight(codes[row_tile][i][word], pairs[i]);
#pragma unroll
        for (u32& pair : pairs[i]) pair = scaling.apply(pair, index / 2);
      } else {
        decode_scaled<FORMAT, kValue, kAnyScale>(codes[row_tile][i][word], bytes, index, pairs[i]);
      }
    }
  }
};

// One step, for the first kUsed token tiles. Groups are uneven, so theirs may leave some out.
template <int kUsed, bool kAnyScale>
__device__ inline void multiply_step(Accumulators& acc, const Stage& stage, const Weights& weights,
                                     const Offsets& at, int tokens, Loader& loader, int step) {
  if constexpr (GROUPED && kUsed > 1 && !kAnyScale) {
    constexpr int kFewer = (kUsed + 1) / 2;
    if (tokens <= 8 * kFewer)
      return multiply_step<kFewer, false>(acc, stage, weights, at, tokens, loader, step);
  }
#pragma unroll
  for (int word = 0; word < WORDS; ++word) {
    loader.copy<kSteps * WORDS>(step * WORDS + word);
    u32 w[ROW_TILES][2][4];
#pragma unroll
    for (int r = 0; r < ROW_TILES; ++r) weights.decode<kAnyScale>(w[r], at.lookup, r, word);
    const u32 offset = at.tokens ^ 16 * token_chunk(0, kStepWords * step + word);
#pragma unroll
    for (int i = 0; i < TERMS * kUsed; ++i) {
      const uint4 eight = read_at<uint4>(stage.x[i / kUsed][i % kUsed * 8], offset);
      u32 x[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        x[j] = kLooksUp ? (&eight.x)[j] : pair_for_word<kValue>(&eight.x, j);
#pragma unroll
      for (int j = 0; j < 4; j += 2)
#pragma unroll
        for (int r = 0; r < ROW_TILES; ++r)
          mma<kValue>(acc[r] + i % kUsed * 4, w[r][0] + j, w[r][1] + j, x + j);
    }
  }
}

// Returns whether it left general blocks out.
__device__ inline bool multiply_stage(Accumulators& acc, const Stage& stage, const Offsets& at,
                                      int tokens, Loader& loader) {
  bool general = false;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const Weights weights(stage, at, step);
    if (kHasGeneralBlocks) general |= weights.has_general_blocks();
    if (FORMAT == mxfp4 && kValue == bfloat16 && !kLooksUp &&
        __any_sync(~0u, weights.largest_scale() > kLargestFoldedE8m0<>)) {
      multiply_step<kTokenTiles, true>(acc, stage, weights, at, tokens, loader, step);
    } else {
      multiply_step<kTokenTiles, false>(acc, stage, weights, at, tokens, loader, step);
    }
  }
  return general;
}

// Adds the K_WARPS' accumulators through the stage just used, in as many rounds as that takes.
__device__ inline void reduce(float* totals, const Accumulators& acc, Stage& stage,
                              const Warp& warp) {
  const auto fragment = [&](int f) {
    const float* at = acc[f % ROW_TILES] + f / ROW_TILES * 4;
    return make_float4(at[0], at[1], at[2], at[3]);
  };
  constexpr int kRoom = sizeof(Stage) / (kThreads * sizeof(float4));
  constexpr int kRound = kFragments <= kRoom ? kFinished * K_WARPS : kRoom / K_WARPS * K_WARPS;
  float4* exchange = reinterpret_cast<float4*>(&stage) + warp.rows * K_WARPS * 32 + fresh_lane();
#pragma unroll
  for (int f = 0; f < kFinished * K_WARPS; f += K_WARPS) {
    if (K_WARPS > 1 && f % kRound == 0) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kRound && f + i < kFragments; ++i)
        exchange[i * kThreads + 32 * warp.k] = fragment(f + i);
      __syncthreads();
    }
    float4 total = K_WARPS > 1 ? float4{} : fragment(f);
#pragma unroll
    for (int from = 0; K_WARPS > 1 && from < K_WARPS; ++from) {
      if (f + K_WARPS > kFragments && f + warp.k >= kFragments) continue;
      const float4 part = exchange[(f % kRound + warp.k) * kThreads + 32 * from];
      total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
    }
    float* to = totals + f / K_WARPS * 4;
    to[0] = total.x, to[1] = total.y, to[2] = total.z, to[3] = total.w;
  }
}

// A warp's fragments meet the same row tiles again after this many.
__device__ constexpr int row_period(int count = 1) {
  return count == kFinished || count * K_WARPS % ROW_TILES == 0 ? count : row_period(count + 1);
}

struct Epilogue {
  RowPair rows[row_period()];

  __device__ Epilogue(const Product& product, const Work& work, const Warp& warp) {
#pragma unroll
    for (int i = 0; i < row_period(); ++i)
      rows[i] = product.row_pair(work.tokens, warp.row(work, fragment(warp, i) % ROW_TILES));
  }

  __device__ static u32 fragment(const Warp& warp, int i) {
    return i * K_WARPS + (K_WARPS > 1 ? warp.k : 0);
  }

  __device__ void store(const Product& product, const Work& work, const Warp& warp,
                        const float* totals) const {
#pragma unroll
    for (int i = 0; i < 2 * kFinished; ++i) {
      const RowPair& pair = rows[i / 2 % row_period()];
      const int token = fragment(warp, i / 2) / ROW_TILES * 8 + 2 * warp.t + i % 2;
      const float* total = totals + i / 2 * 4 + i % 2;
      product.store(product.result_at(work.tokens, token, pair.first),
                    token < work.tokens.count && pair.first < product.n, pair.first,
                    Product::finish(product.token_scale(work.tokens, token), pair,
                                    total[0] * kShortfall, total[2] * kShortfall));
    }
  }
};

struct Shared {
  Ring ring;
  GroupTable groups;
};

extern "C" __global__ void __launch_bounds__(kThreads, RESIDENT)
    NAME(const u8* x, PRODUCT_PARAMETERS, i64 term_stride, u64* flags, u32 x_k, u32 fixup_stages) {
  extern __shared__ __align__(128) u8 memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared =
      *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0)));
  const Product product = PRODUCT;
  const Warp warp;
  shared.ring.init();
  wait_for_earlier_kernels();
  if (FOLLOWED) start_next_kernel();
  if (GROUPED && threadIdx.x < 32) shared.groups.build(product.groups());
  __syncthreads();

  const Tiles<kRows> tiles{product, shared.groups};
  Schedule<Tiles<kRows>> schedule(tiles, (product.blocks + kStageBlocks - 1u) / kStageBlocks,
                                  fixup_stages);
  Loader loader(shared.ring, product, schedule, x, x_k, term_stride);
  shared.groups.clear_rest(product, kThreads);

  for (Work work; schedule.next(work);) {
    const u32 row = warp.row(work, 0);
    const Offsets offsets(
        warp, {skew_of(product, work.tokens, row), skew_of(product, work.tokens, row + 1)});
    Accumulators acc = {};
    bool general = false;
#pragma unroll 1
    for (int left = work.end_stage - work.first_stage; left > 0; --left)
      general |= multiply_stage(acc, loader.acquire(), offsets, work.tokens.count, loader);
    if (kHasGeneralBlocks && __any_sync(~0u, general)) {
#pragma unroll
      for (int r = 0; r < ROW_TILES; ++r)
        add_general_blocks<kTokenTiles, false>(
            acc[r], product, work.tokens, {x, x_k}, warp.row(work, r),
            work.first_stage * kStageBlocks, work.end_stage * kStageBlocks,
            [&](u32 block) { return block / WORDS % K_WARPS == warp.k; });
    }

    const Epilogue epilogue(product, work, warp);
    float totals[4 * kFinished];
    reduce(totals, acc, loader.in_use(), warp);
    const Fixup<kThreads, kFinished> fixup{flags};
    const bool active = Epilogue::fragment(warp, 0) / ROW_TILES * 8 < work.tokens.count;
    if (work.first_stage > 0) {
      fixup.contribute(totals, active);
    } else {
      if (const u32 count = schedule.contributors(work)) fixup.collect(totals, count, active);
      epilogue.store(product, work, warp, totals);
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}
