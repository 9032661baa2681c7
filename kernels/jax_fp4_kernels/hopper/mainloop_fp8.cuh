// The GEMM's main loop on the FP8 tensor cores, for MXFP4 weights and interleaved activations.
//
// Each row's largest scale in a stage is taken out, and the rest goes into its E5M2 values. Of
// every 128 along K, a lane takes one block of each of its rows.
// These tensor cores sum with fewer bits than float32, so every stage's sums are added to float32
// totals, times the scale taken out. A stage in which some row spans too many binades does that
// after every block instead, which is exact for any scales.
#pragma once
#include "hopper/e5m2.cuh"
#include "hopper/pipeline.cuh"

static_assert(FORMAT == mxfp4 && TERMS == 1 && DERIVED_WORDS == 1);

constexpr float kShortfall = 1.f;
constexpr int kRuns = STAGE_K / 128;
constexpr int kUnitWords = UNIT_K / 32;

// Weights with scales in this range cannot leave float32's while narrow.cu's scales are left out.
constexpr u32 kLeastUsual = 32, kMostUsual = 210;

__device__ inline float factor_of(u32 scale) { return e8m0_float(scale) * kUndoTopShift; }

// Finds each row's largest scale, and whether any row's smallest is too far below it.
__device__ inline void prepare_stage(Pipeline& pipeline, int index, const Product& product,
                                     const Work& work, int step, int helper) {
  Stage& stage = pipeline.stages[index];
  const int blocks_left = product.blocks - step * kStageBlocks;
  bool wide = false;
  for (int row = helper; row < kRows; row += kHelpers) {
    u32 words[kStageBlocks / 4], largest = 0, smallest = 255;
    read_scales(words, stage, row, work.skew(product, row));
#pragma unroll
    for (int i = 0; i < kStageBlocks; ++i) {
      const u32 byte = words[i / 4] >> i % 4 * 8 & 0xFF;
      largest = max(largest, byte);
      if (SCALE_ALIGNMENT >= kStageBlocks || i < blocks_left) smallest = min(smallest, byte);
    }
    wide |= largest - smallest > kTopShift;
    if (X_FORMAT == mxfp4) wide |= largest && largest - kLeastUsual > kMostUsual - kLeastUsual;
    stage.derived[row] = largest;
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
  Spread common;
  bool restored = false;

  __device__ TokenScales(const Product& product, const Tokens& tokens)
      : product(product), tokens(tokens) {
    load(common, product.blocks);
#pragma unroll
    for (u32 byte : common)
      restored |= X_FORMAT == mxfp4 && __any_sync(~0u, byte == kNoCommonScale);
  }

  __device__ void load(Spread& bytes, int block) const {
    const i64 first = i64(product.x_matrix(tokens)) * product.m + tokens.first;
#pragma unroll
    for (int i = 0; X_FORMAT == mxfp4 && 32 * i < TOKENS; ++i) {
      const i64 token = first + min(32 * i + threadIdx.x % 32, tokens.count - 1);
      bytes[i] = product.x_scales[token * (product.blocks + 1) + block];
    }
  }

  // The scale of the token that sums `sum` and `sum + 2` belong to.
  __device__ static float at(const Spread& bytes, int sum) {
    if (X_FORMAT != mxfp4) return 1.f;
    return __shfl_sync(~0u, e8m0_float(bytes[sum / 16]),
                       sum / 4 % 4 * 8 + threadIdx.x % 4 * 2 + sum % 2);
  }

  __device__ void restore(Sums& sums) {
    if (X_FORMAT != mxfp4 || restored) return;
    restored = true;
#pragma unroll
    for (int i = 0; i < TOKENS / 2; ++i) sums[i] *= at(common, i & ~2) * kUndoTopShift;
  }
};

__device__ inline u32 step_of(u32 tokens, int run, int word) {
  return tokens + (run * kBoxBytes + word * 32) / 16;
}

__device__ inline u32 scale_byte(const Stage& stage, const Share& share, int half, int block) {
  return reinterpret_cast<const u8*>(stage.scales[share.row + half])[share.skews[half] + block];
}

// One block at a time: the lanes that hold the other three of its run give zeros.
__device__ inline void multiply_by_blocks(Sums& sums, Sums& partial, const Stage& stage,
                                          const Share& share, const TokenScales& token_scales,
                                          int first_block) {
#pragma unroll 1
  for (int block = 0; block < min(kStageBlocks, share.product.blocks - first_block); ++block) {
    u32 weights[4][4];
    float scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales[half] = e8m0_float(scale_byte(stage, share, half, block));
      const u32* words = reinterpret_cast<const u32*>(stage.codes(share.row + half, block));
#pragma unroll
      for (int word = 0; word < 4; ++word)
        Table::shifted(kTopShift).decode(threadIdx.x % 4 == block % 4 ? words[word] : 0,
                                         weights[word], half);
    }
#pragma unroll
    for (auto& fragment : weights) pin(fragment);
    const u32 tokens = tile_descriptor(stage.x);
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
    for (int i = 0; i < TOKENS / 2; ++i) {
      const float sum = partial[i] * kUndoTopShift * (X_FORMAT == mxfp4 ? kUndoTopShift : 1.f);
      const float a = scales[i / 2 % 2], b = TokenScales::at(bytes, i & ~2);
      sums[i] += a < b ? sum * a * b : sum * b * a;  // The smaller first, against overflow.
    }
  }
}

// Multiplies stages until all are `done` or one must go block by block.
__device__ inline void multiply_usual_stages(Sums& sums, Sums& partial, Pipeline& pipeline,
                                             Cursor& cursor, const Share& share, int& done) {
  for (; done < share.stages; ++done, cursor.advance(WAYS)) {
    const Stage& stage = pipeline.acquire(cursor);
    const u32 largest[2] = {stage.derived[share.row], stage.derived[share.row + 1]};
    uint4 codes[kRuns][2];
    u32 scales[kRuns][2];
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const int block = i / 2 * 4 + threadIdx.x % 4;
      codes[i / 2][i % 2] = *reinterpret_cast<const uint4*>(stage.codes(share.row + i % 2, block));
      scales[i / 2][i % 2] = scale_byte(stage, share, i % 2, block);
    }
    if (pipeline.is_unusual(cursor.index)) return;

    const u32 tokens = tile_descriptor(stage.x);
#pragma unroll
    for (int unit = 0; unit < STAGE_K / UNIT_K; ++unit) {
      const int run = unit * kUnitWords / 4, first = unit * kUnitWords % 4;
      u32 weights[kUnitWords][4];
      if (unit >= 2) wgmma_wait<1>();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Table table = Table::shifted(scales[run][half] + kTopShift - largest[half]);
#pragma unroll
        for (int i = 0; i < kUnitWords; ++i)
          table.decode((&codes[run][half].x)[first + i], weights[i], half);
      }
#pragma unroll
      for (auto& fragment : weights) pin(fragment);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kUnitWords; ++i)
        wgmma(partial, weights[i], step_of(tokens, run, first + i), unit + i > 0);
      wgmma_commit();
    }
    const float factors[2] = {factor_of(largest[0]), factor_of(largest[1])};
    wgmma_wait<0>();
    pipeline.release(cursor.index);
    pin(partial);
#pragma unroll
    for (int i = 0; i < TOKENS / 2; ++i) sums[i] += partial[i] * factors[i / 2 % 2];
  }
}

__device__ inline void multiply_stages(Sums& sums, Pipeline& pipeline, Cursor& cursor,
                                       const Share& share) {
  Sums partial;
  TokenScales token_scales(share.product, share.tokens);
  for (int done = 0;; ++done, cursor.advance(WAYS)) {
    if (!token_scales.restored) multiply_usual_stages(sums, partial, pipeline, cursor, share, done);
    token_scales.restore(sums);
    if (done == share.stages) return;
    const int first_block = (share.first_stage + done * WAYS) * kStageBlocks;
    multiply_by_blocks(sums, partial, pipeline.acquire(cursor), share, token_scales, first_block);
    pipeline.release(cursor.index);
  }
}
