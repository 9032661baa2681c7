// The GEMM's main loop on the FP8 tensor cores, for MXFP4 weights.
//
// An E2M1 code times a power of two is exact in E5M2 over 27 binades. Each row's largest scale in
// a stage is taken out, and the rest goes into an eight-entry table that prmt looks codes up in.
// These tensor cores sum with fewer bits than float32, so every stage's sums are added to float32
// totals, times the scale taken out. A stage in which some row spans more binades does that after
// every block instead, which is exact for any scales.
#pragma once
#include "hopper/pipeline.cuh"

static_assert(FORMAT == mxfp4 && ROW_TILES == 1 && TERMS == 1);

constexpr float kShortfall = 1.f;
constexpr u32 kTopShift = 26;  // puts code 1.0 at 2^13 and code 6.0 in E5M2's last binade
constexpr int kFactorWord = kStageBlocks / 4;
constexpr u32 kOwnFactors = 0x80000000;

__device__ inline float factor_of(u32 scale) { return __uint_as_float(e8m0_value(scale) << 16) * 0x1p-13f; }

// A byte of table shift for each block, then the float32 factor. A row that spans too many binades
// keeps its scale bytes instead, with kOwnFactors for a factor, and the result says so.
__device__ inline bool convert_scales(const u32 (&bytes)[kStageBlocks], RowScales& scales) {
  u32 largest = 0, smallest = 255;
#pragma unroll
  for (u32 byte : bytes) largest = max(largest, byte), smallest = min(smallest, byte);
  const bool wide = largest - smallest > kTopShift;
#pragma unroll
  for (int i = 0; i < kFactorWord; ++i) {
    const u32 word = bytes[4 * i] | bytes[4 * i + 1] << 8 | bytes[4 * i + 2] << 16 | bytes[4 * i + 3] << 24;
    scales.words[i] = wide ? word : word + (kTopShift - largest) * 0x01010101;
  }
  scales.words[kFactorWord] = wide ? kOwnFactors : __float_as_uint(factor_of(largest));
  return wide;
}

// One block of one row, into its two registers of a fragment.
__device__ inline void decode_block(u32 (&fragment)[4], const Stage& stage, int first_row, int row, int block,
                                    u32 shift) {
  const u32 small = 0x0A080400 + shift * 0x04040400, large = 0x12100E0C + shift * 0x04040404;
  const u16* halves = reinterpret_cast<const u16*>(codes_at(stage, first_row + row, block));
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const u32 codes = halves[4 * i + threadIdx.x % 4];
    const u32 signs = permute(codes << 4, codes, 0xD9C8);  // each code's sign, over a whole byte
    fragment[2 * i + row] = select_bits(0x80808080, signs, permute(small, large, codes & 0x7777));
  }
}

__device__ inline void promote(float (&sums)[TOKENS / 2], float (&partial)[TOKENS / 2], const float (&factors)[2]) {
  pin(partial);
#pragma unroll
  for (int i = 0; i < TOKENS / 2; ++i) sums[i] += partial[i] * factors[i / 2 % 2];
}

__device__ inline u32 block_of(u32 tokens, int block) { return tokens + (block / 4 * kBoxBytes + block % 4 * 32) / 16; }

__device__ inline void multiply_stages(Sums& sums, Pipeline& pipeline, Cursor& cursor, int count, u32 rank, int first_row) {
  constexpr int kUnitBlocks = UNIT_K / 32;
  float partial[TOKENS / 2];
  for (; count > 0; --count, cursor.advance()) {
    const Stage& stage = pipeline.stages[cursor.index];
    pipeline.full[cursor.index].wait(cursor.parity);
    const RowScales* scales = stage.scales + first_row;
    const u32 tokens = tile_descriptor(stage.x);
    float factors[2];

    if (pipeline.is_unusual(cursor.index)) {
#pragma unroll 1
      for (int block = 0; block < kStageBlocks; ++block) {
        u32 weights[4];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const u32 byte = reinterpret_cast<const u8*>(scales[row].words)[block];
          const u32 factor = scales[row].words[kFactorWord];
          factors[row] = factor == kOwnFactors ? factor_of(byte) : __uint_as_float(factor);
          decode_block(weights, stage, first_row, row, block, factor == kOwnFactors ? kTopShift : byte);
        }
        pin(weights);
        wgmma_fence();
        wgmma(partial, weights, block_of(tokens, block), false);
        wgmma_commit();
        wgmma_wait<0>();
        promote(sums[0], partial, factors);
      }
      pipeline.release(cursor.index, rank);
      continue;
    }

    const RowScales mine[2] = {scales[0], scales[1]};
    u32 weights[2][kUnitBlocks][4];
#pragma unroll
    for (int unit = 0; unit < kStageBlocks / kUnitBlocks; ++unit) {
      if (unit >= 2) wgmma_wait<1>();
#pragma unroll
      for (int i = 0; i < kUnitBlocks; ++i) {
        const int block = unit * kUnitBlocks + i;
#pragma unroll
        for (int row = 0; row < 2; ++row)
          decode_block(weights[unit % 2][i], stage, first_row, row, block,
                       permute(mine[row].words[block / 4], 0, 0x4440 + block % 4));
      }
#pragma unroll
      for (auto& fragment : weights[unit % 2]) pin(fragment);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kUnitBlocks; ++i)
        wgmma(partial, weights[unit % 2][i], block_of(tokens, unit * kUnitBlocks + i), unit + i > 0);
      wgmma_commit();
    }
    wgmma_wait<0>();
    pipeline.release(cursor.index, rank);
#pragma unroll
    for (int row = 0; row < 2; ++row) factors[row] = __uint_as_float(mine[row].words[kFactorWord]);
    promote(sums[0], partial, factors);
  }
}
