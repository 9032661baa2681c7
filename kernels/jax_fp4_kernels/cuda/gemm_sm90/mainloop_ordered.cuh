// The GEMM's main loop for activations in their own order, which need no launch before it.
//
// Activations stay as TMA left them, so a lane must decode byte `lane % 4` of every
// word of its rows, and needs all their scales, which the helpers convert. One unit of K is decoded
// while the tensor cores work on the one before.
#pragma once
#include "cuda/common/lookup.cuh"
#include "cuda/gemm_sm90/pipeline.cuh"

static_assert(STAGE_K == 128 || STAGE_K == 256);
static_assert(DERIVED_WORDS == kStageBlocks / 2);

constexpr float kShortfall = lookup_shortfall<kValue>(FORMAT);
constexpr int kUnitChunks = UNIT_K / 32;
constexpr int kUnits = STAGE_K / UNIT_K;

// A multiplier for each block of a row.
struct alignas(DERIVED_WORDS < 4 ? 8 : 16) Multipliers {
  u32 pairs[DERIVED_WORDS];
};

__device__ inline void prepare_stage(Pipeline& pipeline, int index, const Product& product,
                                     const Work& work, int, int helper) {
  Stage& stage = pipeline.stages[index];
  bool general = false;
#pragma unroll
  for (int first = 0; first < kRows; first += kHelpers) {
    const int row = first + helper;
    u32 words[kStageBlocks / 4];
    read_scales(words, stage, row, skew_of(product, work.tokens, work.first_row + row));
    Multipliers multipliers;
#pragma unroll
    for (int i = 0; i < DERIVED_WORDS; ++i) {
      const u32 word = words[i / 2];
      multipliers.pairs[i] = lookup_multipliers<FORMAT, kValue>(word, i % 2);
      general |= is_general(word >> i % 2 * 16 & 0xFF) | is_general(word >> i % 2 * 16 + 8 & 0xFF);
    }
    reinterpret_cast<Multipliers*>(stage.derived)[row] = multipliers;
  }
  if (kHasGeneralBlocks) pipeline.set_unusual(index, helper, general);
}

__device__ inline void load_unit(uint4 (&codes)[2][kUnitChunks], const Stage& stage, int row,
                                 int unit) {
#pragma unroll
  for (int i = 0; i < 2 * kUnitChunks; ++i)
    codes[i % 2][i / 2] =
        *reinterpret_cast<const uint4*>(stage.codes(row + i % 2, unit * kUnitChunks + i / 2));
}

template <int kCount>
__device__ inline void multiply_stages(float (&acc)[kCount], Pipeline& pipeline, Cursor& cursor,
                                       const Share& share) {
  const bool ends_halfway = share.ends_halfway();
  const int row = share.row;
  const u32 my_bytes = keep(0x40 + threadIdx.x % 4 * 0x11);  // of two words
  const bool never = __shfl_sync(~0u, my_bytes, 0) == 0;
  const Lookup<kValue> lookup;
  int previous = -1;
  uint4 codes[2][kUnitChunks];
  Multipliers multipliers[2];
  const auto begin_stage = [&] {
    const Stage& stage = pipeline.acquire(cursor.weights);
    load_unit(codes, stage, row, 0);
    const Multipliers* derived = reinterpret_cast<const Multipliers*>(stage.derived) + row;
    multipliers[0] = derived[0], multipliers[1] = derived[1];
    if (kHasGeneralBlocks) share.general |= pipeline.is_unusual(cursor.weights.index);
  };
  if (share.stages > 0) begin_stage();
  for (int count = share.stages; count > 0; --count) {
    const int index = cursor.weights.index;
    const Stage& stage = pipeline.stages[index];
    const u32 tokens = pipeline.acquire_tokens(cursor.tokens);

#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      u32 weights[2 * kUnitChunks][4];
#pragma unroll
      for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int step = 0; step < 2 * kUnitChunks; ++step) {
          const int block = (unit * UNIT_K + 16 * step) / kBlock;
          const Scaling<kValue> scaling(multipliers[half].pairs[block / 2]);
          const u32* words = reinterpret_cast<const u32*>(codes[half]) + 2 * step;
          u32 pairs[2];
          lookup.four(permute(words[0], words[1], my_bytes), pairs);
          weights[step][half] = scaling.apply(pairs[0], block % 2);
          weights[step][2 + half] = scaling.apply(pairs[1], block % 2);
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
      if (2 * (unit + 1) == kUnits && ends_halfway && count == 1)
        return pipeline.cut_short(acc, cursor);
    }
    previous = pipeline.end_stage(index, cursor);
  }
  pipeline.drain(acc, previous);
}
