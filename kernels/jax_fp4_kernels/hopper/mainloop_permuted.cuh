// The GEMM's main loop for narrow tiles of tokens, where decoding sets the pace.
//
// Of every 128 along K, a lane takes 32 consecutive codes of each of its rows and decodes them in
// the order that is cheapest, with scales that no other lane needs. The helpers permute the
// activations in place to match: wgmma does not care about the order of K.
#pragma once
#include "hopper/pipeline.cuh"

constexpr float kShortfall = FORMAT == nvfp4 ? kNvfp4Shortfall : 1.f;
constexpr int kRuns = STAGE_K / 128;
constexpr int kUnitWords = UNIT_K / 32;

// A warp permutes 128 elements of 8 tokens at a time. Element 32 t + 8 word + j + 4 i, which lane t
// of a quad decodes as half i of pair j of a word, moves to 32 word + 8 j + 2 t + i.
__device__ inline void prepare_stage(Pipeline& pipeline, int index, const Product&, const Work&, int, int helper) {
  constexpr int kGroups = TOKENS / 8;
  const u32 token = helper % 8, word = helper % 32 / 8;
#pragma unroll 1
  for (u32 item = helper / 32; item < TERMS * kRuns * kGroups; item += kHelpers / 32) {
    u8* row = pipeline.stages[index].x[0][0] + item / kGroups * 2 * kBoxBytes + (item % kGroups * 8 + token) * 128;
    const auto chunk = [&](u32 i) { return reinterpret_cast<uint4*>(row + i / 8 * kBoxBytes + 16 * (i % 8 ^ token)); };
    uint4 from[4];
#pragma unroll
    for (int t = 0; t < 4; ++t) from[t] = *chunk(4 * t + word);
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto pair = [&](int t) { return pair_for_word(reinterpret_cast<const u32*>(from + t), j); };
      *chunk(4 * word + j) = make_uint4(pair(0), pair(1), pair(2), pair(3));
    }
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A lane's 32 codes of each of its rows, with their one or two scale bytes.
struct Run {
  uint4 codes[2];
  u32 scales[2];

  __device__ Run(const Stage& stage, int row, const u32 (&skews)[2], int run) {
    const u32 chunk = 4 * run + threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      codes[half] = *reinterpret_cast<const uint4*>(stage.codes(row + half, chunk));
      const u8* bytes = reinterpret_cast<const u8*>(stage.scales[row + half]) + skews[half];
      scales[half] = FORMAT == nvfp4 ? reinterpret_cast<const u16*>(bytes)[chunk] : bytes[chunk];
    }
  }
};

__device__ inline void multiply_stages(Sums& sums, Pipeline& pipeline, Cursor& cursor, int count, int row,
                                       const u32 (&skews)[2]) {
  const bool never = __shfl_sync(~0u, row, 0) < 0;
  int previous = -1;
  for (; count > 0; --count, cursor.advance(WAYS)) {
    const Stage& stage = pipeline.stages[cursor.index];
    pipeline.ready[cursor.index].wait(cursor.parity);
    Run next(stage, row, skews, 0);
    const u32 tokens = tile_descriptor(stage.x);

#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Run now = next;
      const bool large = FORMAT == mxfp4 && __any_sync(~0u, max(now.scales[0], now.scales[1]) > kLargestFoldedE8m0);
      u32 multipliers[2];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        multipliers[half] = FORMAT == nvfp4 ? e4m3_multipliers(now.scales[half])
                                            : e8m0_multiplier(min(now.scales[half], kLargestFoldedE8m0));

#pragma unroll
      for (int first = 0; first < 4; first += kUnitWords) {
        u32 weights[2 * kUnitWords][4];
#pragma unroll
        for (int i = 0; i < 2 * kUnitWords; ++i) {
          const int half = i % 2, word = first + i / 2;
          u32 pairs[4];
          decode_word(reinterpret_cast<const u32*>(now.codes + half)[word], pairs);
#pragma unroll
          for (int j = 0; j < 4; ++j)
            weights[i / 2 * 2 + j / 2][j % 2 * 2 + half] =
                multiply(pairs[j], both_halves(multipliers[half], FORMAT == nvfp4 ? word / 2 : 0));
        }
        if (large) {  // multiply by the rest of the scale
          __syncwarp();
#pragma unroll
          for (int i = 0; i < 8 * kUnitWords; ++i) {
            const u32 byte = max(now.scales[i % 2], kLargestFoldedE8m0);
            weights[i / 4][i % 4] = multiply(weights[i / 4][i % 4], both_halves(e8m0_value(byte == 255 ? byte : byte - 1), 0));
          }
        }
        if (first + kUnitWords == 4 && run + 1 < kRuns) next = Run(stage, row, skews, run + 1);

#pragma unroll
        for (auto& fragment : weights) pin(fragment);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < 2 * kUnitWords; ++step)
          multiply_step(sums, weights[step], tokens, 128 * run + 32 * first + 16 * step);
        wgmma_commit();
        wgmma_wait<1>();
        pipeline.end_unit((4 * run + first) / kUnitWords, previous, never);
      }
    }
    previous = cursor.index;
  }
  wgmma_wait<0>();
  pin(sums);
  if (previous >= 0) pipeline.release(previous);
}
