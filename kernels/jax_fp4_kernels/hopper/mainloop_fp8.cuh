// The GEMM's main loop on the FP8 tensor cores, for MXFP4 weights and interleaved activations.
//
// An E2M1 code times a power of two is exact in E5M2 over 27 binades. Each row's largest scale in
// a stage is taken out, and the rest goes into an eight-entry table that prmt looks codes up in. Of
// every 128 along K, a lane takes one block of each of its rows.
// These tensor cores sum with fewer bits than float32, so every stage's sums are added to float32
// totals, times the scale taken out. A stage in which some row spans more binades does that after
// every block instead, which is exact for any scales.
#pragma once
#include "hopper/pipeline.cuh"

static_assert(FORMAT == mxfp4 && TERMS == 1 && DERIVED_WORDS == 1);

constexpr float kShortfall = 1.f;
constexpr int kRuns = STAGE_K / 128;
constexpr int kUnitWords = UNIT_K / 32;
constexpr u32 kTopShift = 26;  // puts code 1.0 at 2^13 and code 6.0 in E5M2's last binade

__device__ inline float factor_of(u32 scale) { return __uint_as_float(e8m0_value(scale) << 16) * 0x1p-13f; }

// Finds each row's largest scale, and whether any row's smallest is too far below it.
__device__ inline void prepare_stage(Pipeline& pipeline, int index, const Product& product, const Work& work,
                                     int step, int helper) {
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
    stage.derived[row] = largest;
  }
  pipeline.set_unusual(index, helper, wide);
}

// The E5M2 magnitudes of codes 0 to 3 and 4 to 7, `shift` binades up. Code 0 stays zero for any shift.
struct Table {
  u32 small, large;

  __device__ static Table shifted(u32 shift) { return {0x0A080400 + shift * 0x04040400, 0x12100E0C + shift * 0x04040404}; }

  // Eight codes of one row, into its two registers of a fragment.
  __device__ void decode(u32 word, u32 (&fragment)[4], int half) const {
    const u32 sizes = word & 0x77777777, even = word << 4;  // selectors 8 to F spread a byte's top bit
    fragment[half] = select_bits(0x80808080, permute(even, word, 0xD9C8), permute(small, large, sizes));
    fragment[2 + half] = select_bits(0x80808080, permute(even, word, 0xFBEA), permute(small, large, sizes >> 16));
  }
};

__device__ inline void promote(Sums& sums, Sums& partial, const float (&factors)[2]) {
  pin(partial);
#pragma unroll
  for (int i = 0; i < TOKENS / 2; ++i) sums[i] += partial[i] * factors[i / 2 % 2];
}

__device__ inline u32 step_of(u32 tokens, int run, int word) { return tokens + (run * kBoxBytes + word * 32) / 16; }

__device__ inline u32 scale_byte(const Stage& stage, int row, u32 skew, int block) {
  return reinterpret_cast<const u8*>(stage.scales[row])[skew + block];
}

// One block at a time: the lanes that hold the other three of its run give zeros.
__device__ inline void multiply_wide_scales(Sums& sums, Sums& partial, const Stage& stage, int row, const u32 (&skews)[2]) {
#pragma unroll 1
  for (int block = 0; block < kStageBlocks; ++block) {
    u32 weights[4][4];
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors[half] = factor_of(scale_byte(stage, row + half, skews[half], block));
      const u32* words = reinterpret_cast<const u32*>(stage.codes(row + half, block));
#pragma unroll
      for (int word = 0; word < 4; ++word)
        Table::shifted(kTopShift).decode(threadIdx.x % 4 == block % 4 ? words[word] : 0, weights[word], half);
    }
#pragma unroll
    for (auto& fragment : weights) pin(fragment);
    const u32 tokens = tile_descriptor(stage.x);
    wgmma_fence();
#pragma unroll
    for (int word = 0; word < 4; ++word) wgmma(partial, weights[word], step_of(tokens, block / 4, word), word > 0);
    wgmma_commit();
    wgmma_wait<0>();
    promote(sums, partial, factors);
  }
}

__device__ inline void multiply_stages(Sums& sums, Pipeline& pipeline, Cursor& cursor, int count, int row,
                                       const u32 (&skews)[2]) {
  Sums partial;
  for (; count > 0; --count, cursor.advance(WAYS)) {
    const Stage& stage = pipeline.stages[cursor.index];
    pipeline.ready[cursor.index].wait(cursor.parity);
    const u32 largest[2] = {stage.derived[row], stage.derived[row + 1]};
    uint4 codes[kRuns][2];
    u32 scales[kRuns][2];
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const int block = i / 2 * 4 + threadIdx.x % 4;
      codes[i / 2][i % 2] = *reinterpret_cast<const uint4*>(stage.codes(row + i % 2, block));
      scales[i / 2][i % 2] = scale_byte(stage, row + i % 2, skews[i % 2], block);
    }
    if (pipeline.is_unusual(cursor.index)) {
      multiply_wide_scales(sums, partial, stage, row, skews);
      pipeline.release(cursor.index);
      continue;
    }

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
          table.decode(reinterpret_cast<const u32*>(codes[run] + half)[first + i], weights[i], half);
      }
#pragma unroll
      for (auto& fragment : weights) pin(fragment);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kUnitWords; ++i) wgmma(partial, weights[i], step_of(tokens, run, first + i), unit + i > 0);
      wgmma_commit();
    }
    const float factors[2] = {factor_of(largest[0]), factor_of(largest[1])};
    wgmma_wait<0>();
    pipeline.release(cursor.index);
    promote(sums, partial, factors);
  }
}
