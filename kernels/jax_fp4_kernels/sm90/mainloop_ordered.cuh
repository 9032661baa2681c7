// The GEMM's main loop for activations in their own order, which need no launch before it.
//
// Activations stay as TMA left them, so a lane must decode byte `lane % 4` of every
// word of its rows, and needs all their scales, which the helpers convert. One unit of K is decoded
// while the tensor cores work on the one before.
#pragma once
#include "sm90/pipeline.cuh"

static_assert(STAGE_K == 128 || STAGE_K == 256);
static_assert(DERIVED_WORDS == kStageBlocks / 2);

constexpr float kShortfall = shortfall<kValue>(FORMAT);
constexpr int kUnitChunks = UNIT_K / 32;
constexpr int kUnits = STAGE_K / UNIT_K;

// A multiplier for each block of a row. In bfloat16 they are of no use in a stage that has an E8M0
// scale too large to fold 2^126 into.
struct alignas(DERIVED_WORDS < 4 ? 8 : 16) Multipliers {
  u32 pairs[DERIVED_WORDS];
};

__device__ inline void prepare_stage(Pipeline& pipeline, int index, const Product& product,
                                     const Work& work, int, int helper) {
  Stage& stage = pipeline.stages[index];
  static_assert(kLargestFoldedE8m0<> == 128);
  u32 large = 0;  // the top bit of each byte above it, or of any general block
#pragma unroll
  for (int first = 0; first < kRows; first += kHelpers) {
    const int row = first + helper;
    u32 words[kStageBlocks / 4];
    read_scales(words, stage, row, skew_of(product, work, row));
    Multipliers multipliers;
#pragma unroll
    for (int i = 0; i < DERIVED_WORDS; ++i) {
      const u32 word = words[i / 2];
      if (kHasGeneralBlocks) {
        const u32 low = word >> i % 2 * 16 & 0xFF, high = word >> i % 2 * 16 + 8 & 0xFF;
        multipliers.pairs[i] = e8m0_multiplier<float16>(low) | e8m0_multiplier<float16>(high) << 16;
        large |= is_general(low) | is_general(high) ? 0x80 : 0;
        continue;
      }
      multipliers.pairs[i] = FORMAT == nvfp4 ? e4m3_multipliers<kValue>(word >> i % 2 * 16)
                                             : (permute(word, 0, i % 2 ? 0x4342 : 0x4140) << 7) +
                                                   0x10001 * e8m0_multiplier(0);
      large |= word & (word & 0x7F7F7F7F) + 0x7F7F7F7F;
    }
    reinterpret_cast<Multipliers*>(stage.derived)[row] = multipliers;
  }
  if (FORMAT == mxfp4) pipeline.set_unusual(index, helper, large & 0x80808080);
}

__device__ inline void load_unit(uint4 (&codes)[2][kUnitChunks], const Stage& stage, int row,
                                 int unit) {
#pragma unroll
  for (int i = 0; i < 2 * kUnitChunks; ++i)
    codes[i % 2][i / 2] =
        *reinterpret_cast<const uint4*>(stage.codes(row + i % 2, unit * kUnitChunks + i / 2));
}

// A stage that holds such a scale. This is rare, so it is a small loop that overlaps nothing.
__device__ inline void multiply_large_scales(Accumulators& acc, const Stage& stage, u32 tokens,
                                             const Share& share) {
#pragma unroll 1
  for (int k = 0; k < STAGE_K; k += 16) {
    u32 weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 byte =
          stage.codes(share.row + i % 2, k / 32)[k % 32 / 2 + i / 2 * 4 + threadIdx.x % 4];
      const u32 scale = stage.scale_bytes(share.row + i % 2, share.skews[i % 2])[k / kBlock];
      weights[i] =
          multiply(multiply(decode_byte(byte), kTwoTo126), both_halves(e8m0_value(scale), 0));
    }
    pin(weights);
    wgmma_fence();
    multiply_step(acc, weights, tokens, k);
    wgmma_commit();
    wgmma_wait<0>();
  }
}

// Multiplies stages until `count` is used up or one holds a large scale. If K `ends_halfway`
// through the last, its second half is skipped.
__device__ inline void multiply_usual_stages(Accumulators& acc, Pipeline& pipeline, Cursor& cursor,
                                             int& count, const Share& share, bool ends_halfway) {
  const int row = share.row;
  const u32 my_byte = keep(0x4440 + threadIdx.x % 4);
  const bool never = __shfl_sync(~0u, my_byte, 0) == 0;
  int previous = -1;
  uint4 codes[2][kUnitChunks];
  Multipliers multipliers[2];
  bool unusual;
  const auto begin_stage = [&] {
    const Stage& stage = pipeline.acquire(cursor.weights);
    load_unit(codes, stage, row, 0);
    const Multipliers* derived = reinterpret_cast<const Multipliers*>(stage.derived) + row;
    multipliers[0] = derived[0], multipliers[1] = derived[1];
    unusual = pipeline.is_unusual(cursor.weights.index);
  };
  if (count > 0) begin_stage();
  for (; count > 0; --count) {
    const int index = cursor.weights.index;
    const Stage& stage = pipeline.stages[index];
    if (kHasGeneralBlocks) {
      share.general |= unusual;
    } else if (unusual) {
      break;
    }
    const u32 tokens = pipeline.acquire_tokens(cursor.tokens);

#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      u32 weights[2 * kUnitChunks][4];
#pragma unroll
      for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int word = 0; word < 4 * kUnitChunks; ++word) {
          const int block = (unit * UNIT_K + 8 * word) / kBlock;
          const u32 byte = permute(reinterpret_cast<const u32*>(codes[half])[word], 0, my_byte);
          weights[word / 2][word % 2 * 2 + half] =
              multiply<kValue>(decode_byte<kValue>(byte),
                               both_halves(multipliers[half].pairs[block / 2], block % 2));
        }
      if (unit + 1 < kUnits) load_unit(codes, stage, row, unit + 1);

#pragma unroll
      for (auto& fragment : weights) pin(fragment);
      if (unit + 1 == kUnits) {
        cursor.weights.advance(SLICES);
        if (count > 1) begin_stage();
      }
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 2 * kUnitChunks; ++step)
        multiply_step(acc, weights[step], tokens, unit * UNIT_K + 16 * step);
      wgmma_commit();
      wgmma_wait<1>();
      pipeline.end_unit(unit, previous, never);
      if (2 * (unit + 1) == kUnits && ends_halfway && count == 1) {
        wgmma_wait<0>();
        pin(acc);
        pipeline.release(index), pipeline.release_tokens(cursor.tokens.index);
        cursor.advance(SLICES), count = 0;
        return;
      }
    }
    pipeline.release(index);
    previous = cursor.tokens.index;
    cursor.tokens.advance(SLICES);
  }
  wgmma_wait<0>();
  pin(acc);
  if (previous >= 0) pipeline.release_tokens(previous);
}

__device__ inline void multiply_stages(Accumulators& acc, Pipeline& pipeline, Cursor& cursor,
                                       const Share& share) {
  const int last_stage = share.first_stage + (share.stages - 1) * SLICES;
  const bool ends_halfway = SCALE_ALIGNMENT < kStageBlocks &&
                            2 * (share.product.blocks - last_stage * kStageBlocks) <= kStageBlocks;
  for (int count = share.stages;; --count, cursor.advance(SLICES)) {
    multiply_usual_stages(acc, pipeline, cursor, count, share, ends_halfway);
    if (FORMAT == nvfp4 || kHasGeneralBlocks || count == 0) return;
    multiply_large_scales(acc, pipeline.stages[cursor.weights.index],
                          pipeline.acquire_tokens(cursor.tokens), share);
    pipeline.release(cursor.weights.index), pipeline.release_tokens(cursor.tokens.index);
  }
}
