// The GEMM's main loop on the FP8 tensor cores, for MXFP4 weights and interleaved activations.
//
// Each row's largest scale in a stage is taken out, and the rest goes into its E5M2 values. Of
// every 128 along K, a lane takes one block of each of its rows.
// These tensor cores sum with fewer bits than float32, so every stage's sums are added to float32
// totals, times the scale taken out. A stage in which some row spans too many binades does that
// after every block instead, which is exact for any scales.
// The widest tile has no registers for a second set of sums, so it keeps a stage's decoded weights
// and takes its tokens in two pieces.
#pragma once
#include "cuda/gemm_sm90/e5m2.cuh"
#include "cuda/gemm_sm90/pipeline.cuh"

static_assert(FORMAT == mxfp4 && TERMS == 1 && DERIVED_WORDS == 2 && STAGE_K == UNIT_K);

constexpr float kShortfall = 1.f;
constexpr int kRuns = STAGE_K / 128;
constexpr int kPieceAcc = kPieceTokens / 2;

using Partial = float[kPieceAcc];

// Weights with scales in this range cannot leave float32's while narrow.cu's scales are left out.
constexpr u32 kLeastUsual = 32, kMostUsual = 210;

// What moves a row's scales into E5M2's range, and what moves its sums back.
struct Shift {
  u32 binades;
  float factor;
};

// The assembler would sink an ordinary read to its first use.
__device__ inline uint4 read_now(const void* from) {
  uint4 words;
  asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(from))
               : "memory");
  return words;
}

// The largest or the least of eight bytes. Of two halves, the upper bytes decide which wins.
template <bool kLargest>
__device__ inline u32 extreme_byte(u32 first, u32 second) {
  const auto pick = [](u32 a, u32 b) { return kLargest ? __vmaxu2(a, b) : __vminu2(a, b); };
  const u32 two = pick(pick(pick(first, second), first << 8), second << 8);
  return pick(two, two << 16) >> 24;
}

// Finds each row's largest scale, and whether any row's smallest is too far below it.
__device__ inline void prepare_stage(Pipeline& pipeline, int index, const Product& product,
                                     const Work& work, int step, int helper) {
  static_assert(kStageBlocks == 8);
  Stage& stage = pipeline.stages[index];
  const int blocks_left = product.blocks - step * kStageBlocks;
  const u64 past_end = SCALE_ALIGNMENT < 8 && blocks_left < 8 ? ~0ull << 8 * blocks_left : 0;
  bool wide = false;
#pragma unroll
  for (int first = 0; first < kRows; first += kHelpers) {
    const int row = first + helper;
    u32 words[2];
    read_scales(words, stage, row, skew_of(product, work.tokens, work.first_row + row));
    const u32 largest = extreme_byte<true>(words[0], words[1]);
    const u32 smallest = extreme_byte<false>(words[0] | past_end, words[1] | past_end >> 32);
    wide |= largest - smallest > kTopShift || largest == 255;
    if (X_FORMAT == mxfp4) wide |= largest && largest - kLeastUsual > kMostUsual - kLeastUsual;
    reinterpret_cast<Shift*>(stage.derived)[row] = {kTopShift - largest,
                                                    __uint_as_float(largest << 23) * kUndoTopShift};
  }
  pipeline.set_unusual(index, helper, wide);
}

// The scales that narrow.cu took out of MXFP4 activations. The sums leave out each token's common
// one until `restore`. A tile that meets a token or a stage without one restores them there and
// goes on block by block.
struct TokenScales {
  using Spread = u32[(TOKENS + 31) / 32];  // a byte for each token, over the lanes

  const Product& product;
  const Tokens& tokens;
  bool restored = false;

  __device__ TokenScales(const Product& product, const Tokens& tokens)
      : product(product), tokens(tokens) {
    Spread common;
    load(common, product.blocks);
#pragma unroll
    for (u32 byte : common)
      restored |= X_FORMAT == mxfp4 && __any_sync(~0u, byte == kNoCommonScale);
  }

  __device__ void load(Spread& bytes, int block) const {
    const i64 first = i64(product.x_matrix(tokens)) * product.m + tokens.first;
#pragma unroll
    for (int i = 0; X_FORMAT == mxfp4 && 32 * i < TOKENS; ++i) {
      const i64 token = first + min(32 * i + fresh_lane(), tokens.count - 1);
      bytes[i] = product.x_scales[token * (product.blocks + 1) + block];
    }
  }

  // The scale of the token that sums `sum` and `sum + 2` belong to.
  __device__ static float at(const Spread& bytes, int sum, u32 lane) {
    if (X_FORMAT != mxfp4) return 1.f;
    return __shfl_sync(~0u, e8m0_float(bytes[sum / 16]), sum / 4 % 4 * 8 + lane % 4 * 2 + sum % 2);
  }

  __device__ void restore(Accumulators& acc) {
    if (X_FORMAT != mxfp4 || restored) return;
    restored = true;
    Spread common;
    load(common, product.blocks);
    const u32 lane = fresh_lane();
#pragma unroll
    for (int i = 0; i < TOKENS / 2; ++i) acc[i] *= at(common, i & ~2, lane) * kUndoTopShift;
  }
};

__device__ inline u64 step_of(u32 tokens, int run, int word) {
  return descriptor_at(tokens, run * kBoxBytes + word * 32);
}

__device__ inline u32 scale_byte(const Stage& stage, const Share& share, int row, int half,
                                 int block) {
  return static_cast<const volatile u8*>(stage.scale_bytes(row + half, share.skews[half]))[block];
}

// One block at a time: the lanes that hold the other three of its run give zeros.
__device__ inline void multiply_by_blocks(Accumulators& acc, Partial& partial, int piece,
                                          const Stage& stage, u32 tokens, const Share& share,
                                          const TokenScales& token_scales, int first_block) {
#pragma unroll 1
  for (int block = 0; block < min(kStageBlocks, share.product.blocks - first_block); ++block) {
    const u32 lane = fresh_lane(), row = consumer_row(share.warp, lane);
    u32 weights[4][4];
    float scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales[half] = e8m0_float(scale_byte(stage, share, row, half, block));
      const u32* words = reinterpret_cast<const u32*>(stage.codes(row + half, block));
#pragma unroll
      for (int word = 0; word < 4; ++word)
        Table::shifted(kTopShift).decode(lane % 4 == block % 4 ? words[word] : 0, weights[word],
                                         half);
    }
#pragma unroll
    for (auto& fragment : weights) pin(fragment);
    wgmma_fence();
#pragma unroll
    for (int word = 0; word < 4; ++word)
      wgmma(partial, weights[word], step_of(tokens, block / 4, word), word > 0);
    wgmma_commit();
    wgmma_wait<0>();
    pin(partial);
    TokenScales::Spread bytes;
    token_scales.load(bytes, first_block + block);
#pragma unroll
    for (int i = piece * kPieceAcc; i < (piece + 1) * kPieceAcc; ++i) {
      const float sum =
          partial[i % kPieceAcc] * kUndoTopShift * (X_FORMAT == mxfp4 ? kUndoTopShift : 1.f);
      const float a = scales[i / 2 % 2], b = TokenScales::at(bytes, i & ~2, lane);
      acc[i] += a < b ? sum * a * b : sum * b * a;  // The smaller first, against overflow.
    }
  }
}

__device__ inline void promote(Accumulators& acc, Partial& partial, int piece,
                               const float (&factors)[2]) {
  pin(partial);
#pragma unroll
  for (int i = 0; i < kPieceAcc; ++i) acc[piece * kPieceAcc + i] += partial[i] * factors[i / 2 % 2];
  pin(acc);
}

// Multiplies stages until all are `done` or one must go block by block. A stage's last piece is
// promoted while the next stage's codes are read.
__device__ inline void multiply_usual_stages(Accumulators& acc, Partial& partial,
                                             Pipeline& pipeline, Cursor& cursor, const Share& share,
                                             int& done) {
  float factors[2] = {};
#pragma unroll
  for (float& sum : partial) sum = 0;
  for (; done < share.stages; ++done) {
    const Stage& stage = pipeline.acquire(cursor.weights);
    const bool unusual = pipeline.is_unusual(cursor.weights.index);
    const uint4 shifts = read_now(stage.derived + 2 * share.row);
    uint4 codes[2 * kRuns];
    u32 scales[2 * kRuns];
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const int block = i / 2 * 4 + threadIdx.x % 4;
      codes[i] = read_now(stage.codes(share.row + i % 2, block));
      scales[i] = scale_byte(stage, share, share.row, i % 2, block);
    }
    promote(acc, partial, PIECES - 1, factors);
    if (unusual) return;

    u32 weights[4 * kRuns][4];
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const Table table = Table::shifted(scales[i] + (i % 2 ? shifts.z : shifts.x));
#pragma unroll
      for (int word = 0; word < 4; ++word)
        table.decode((&codes[i].x)[word], weights[i / 2 * 4 + word], i % 2);
    }
#pragma unroll
    for (auto& fragment : weights) pin(fragment);
    factors[0] = __uint_as_float(shifts.y), factors[1] = __uint_as_float(shifts.w);

#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece, cursor.tokens.advance(SLICES)) {
      if (piece > 0) promote(acc, partial, piece - 1, factors);
      const u32 tokens = pipeline.acquire_tokens(cursor.tokens);
      share.turns.take();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4 * kRuns; ++i)
        wgmma(partial, weights[i], step_of(tokens, i / 4, i % 4), i > 0);
      wgmma_commit();
      share.turns.pass();
      wgmma_wait<0>();
      pin(partial);
      pipeline.release_tokens(cursor.tokens.index);
    }
    pipeline.release(cursor.weights.index);
    cursor.weights.advance(SLICES);
  }
  promote(acc, partial, PIECES - 1, factors);
}

__device__ inline void multiply_stages(Accumulators& acc, Pipeline& pipeline, Cursor& cursor,
                                       const Share& share) {
  Partial partial;
  TokenScales token_scales(share.product, share.tokens);
  for (int done = 0;; ++done, cursor.weights.advance(SLICES)) {
    if (!token_scales.restored) multiply_usual_stages(acc, partial, pipeline, cursor, share, done);
    token_scales.restore(acc);
    if (done == share.stages) return;
    const int first_block = (share.first_stage + done * SLICES) * kStageBlocks;
    const Stage& stage = pipeline.acquire(cursor.weights);
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece, cursor.tokens.advance(SLICES)) {
      const u32 tokens = pipeline.acquire_tokens(cursor.tokens);
      share.turns.take(), share.turns.pass();
      multiply_by_blocks(acc, partial, piece, stage, tokens, share, token_scales, first_block);
      pipeline.release_tokens(cursor.tokens.index);
    }
    pipeline.release(cursor.weights.index);
  }
}
