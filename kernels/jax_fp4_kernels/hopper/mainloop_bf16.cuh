// The GEMM's main loop on the bfloat16 tensor cores.
//
// Activations stay as the copy engine left them, so a lane must decode byte `lane % 4` of every
// word of its rows. One unit of K is decoded while the tensor cores work on the one before.
#pragma once
#include "hopper/pipeline.cuh"

constexpr float kShortfall = FORMAT == nvfp4 ? kNvfp4Shortfall : 1.f;

// Scale bytes to bfloat16 multipliers. An E8M0 scale too large to fold 2^126 into is stored as it
// is, negated as a mark, and the result says so.
__device__ inline bool convert_scales(const u32 (&bytes)[kStageBlocks], RowScales& scales) {
  u32 marks = 0;
#pragma unroll
  for (int i = 0; i < kScaleWords; ++i) {
    if (FORMAT == nvfp4) {
      scales.words[i] = e4m3_multipliers(bytes[2 * i] | bytes[2 * i + 1] << 8);
    } else {
      const auto convert = [](u32 byte) {
        return byte > kLargestFoldedE8m0 ? e8m0_value(byte) | 0x8000 : e8m0_multiplier(byte);
      };
      scales.words[i] = convert(bytes[2 * i]) | convert(bytes[2 * i + 1]) << 16;
      marks |= scales.words[i];
    }
  }
  return marks & 0x80008000;
}

constexpr int kUnitChunks = UNIT_K / 32;
constexpr int kUnits = STAGE_K / UNIT_K;
static_assert(kUnits % 2 == 0, "units alternate between two sets of registers");

using Codes = uint4[ROW_TILES][2][kUnitChunks];

__device__ inline void load_unit(Codes& codes, const Stage& stage, int row, int unit) {
#pragma unroll
  for (int i = 0; i < 2 * ROW_TILES; ++i)
#pragma unroll
    for (int j = 0; j < kUnitChunks; ++j)
      codes[i / 2][i % 2][j] = *reinterpret_cast<const uint4*>(
          codes_at(stage, row + 16 * (i / 2) + i % 2, unit * kUnitChunks + j));
}

// One step of 16 along K, for every tile and term.
__device__ inline void multiply_step(Sums& sums, const u32 (&weights)[ROW_TILES][4], u32 tokens, int k) {
#pragma unroll
  for (int i = 0; i < TERMS * ROW_TILES; ++i) {
    const int offset = (i / ROW_TILES * kBoxes + k / kBoxK) * kBoxBytes + k % kBoxK * 2;
    wgmma(sums[i % ROW_TILES], weights[i % ROW_TILES], tokens + offset / 16, true);
  }
}

// A stage that holds a marked scale. This is rare, so it is a small loop that overlaps nothing.
__device__ inline void multiply_large_scales(Sums& sums, const Stage& stage, int row) {
#pragma unroll 1
  for (int k = 0; k < STAGE_K; k += 16) {
    u32 weights[ROW_TILES][4];
#pragma unroll
    for (int i = 0; i < 4 * ROW_TILES; ++i) {
      const int mine = row + 16 * (i / 4) + i % 2;
      const u32 byte = codes_at(stage, mine, k / 32)[k % 32 / 2 + i % 4 / 2 * 4 + threadIdx.x % 4];
      const u32 multiplier = both_halves(reinterpret_cast<const u16*>(stage.scales[mine].words)[k / kBlock], 0);
      weights[i / 4][i % 4] = multiply(multiply(decode_byte(byte), multiplier),
                                       int(multiplier) < 0 ? kTwoTo126 | 0x80008000 : kOne);
    }
#pragma unroll
    for (auto& fragment : weights) pin(fragment);
    wgmma_fence();
    multiply_step(sums, weights, tile_descriptor(stage.x), k);
    wgmma_commit();
    wgmma_wait<0>();
  }
}

// Multiplies stages until `count` is used up or one holds a marked scale.
__device__ inline void multiply_usual_stages(Sums& sums, Pipeline& pipeline, Cursor& cursor, int& count, u32 rank,
                                             int row) {
  const u32 my_byte = keep(0x4440 + threadIdx.x % 4);
  const bool never = __shfl_sync(~0u, my_byte, 0) == 0;
  int previous = -1;
  for (; count > 0; --count, cursor.advance()) {
    const Stage& stage = pipeline.stages[cursor.index];
    pipeline.full[cursor.index].wait(cursor.parity);
    Codes codes;
    load_unit(codes, stage, row, 0);
    RowScales scales[ROW_TILES][2];
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) scales[i / 2][i % 2] = stage.scales[row + 16 * (i / 2) + i % 2];
    if (pipeline.is_unusual(cursor.index)) break;
    const u32 tokens = tile_descriptor(stage.x);

#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      u32 weights[2 * kUnitChunks][ROW_TILES][4];
#pragma unroll
      for (int i = 0; i < 2 * ROW_TILES; ++i)
#pragma unroll
        for (int word = 0; word < 4 * kUnitChunks; ++word) {
          const int tile = i / 2, half = i % 2, block = (unit * UNIT_K + 8 * word) / kBlock;
          const u32 bytes = reinterpret_cast<const u32*>(codes[tile][half])[word];
          weights[word / 2][tile][word % 2 * 2 + half] = multiply(
              decode_byte(permute(bytes, 0, my_byte)), both_halves(scales[tile][half].words[block / 2], block % 2));
        }
      if (unit + 1 < kUnits) load_unit(codes, stage, row, unit + 1);

#pragma unroll
      for (int i = 0; i < 2 * kUnitChunks * ROW_TILES; ++i) pin(weights[i / ROW_TILES][i % ROW_TILES]);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 2 * kUnitChunks; ++step)
        multiply_step(sums, weights[step], tokens, unit * UNIT_K + 16 * step);
      wgmma_commit();
      wgmma_wait<1>();
      // Only unit 0 releases, but ptxas serialises every wgmma unless a branch parts the units.
      if (unit + 1 < kUnits && (unit ? never : previous >= 0)) pipeline.release(previous, rank);
    }
    previous = cursor.index;
  }
  wgmma_wait<0>();
#pragma unroll
  for (auto& tile : sums) pin(tile);
  if (previous >= 0) pipeline.release(previous, rank);
}

__device__ inline void multiply_stages(Sums& sums, Pipeline& pipeline, Cursor& cursor, int count, u32 rank, int row) {
  for (;; --count, cursor.advance()) {
    multiply_usual_stages(sums, pipeline, cursor, count, rank, row);
    if (FORMAT == nvfp4 || count == 0) return;
    multiply_large_scales(sums, pipeline.stages[cursor.index], row);
    pipeline.release(cursor.index, rank);
  }
}
