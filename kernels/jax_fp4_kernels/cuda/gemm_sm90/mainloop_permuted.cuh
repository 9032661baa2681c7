// The GEMM's main loop for narrow tiles of tokens, where decoding sets the pace.
//
// Of every 128 along K, a lane takes 32 consecutive codes of each of its rows and decodes them in
// the order that is cheapest, with scales that no other lane needs. widen.cu has permuted
// the activations to match: wgmma does not care about the order of K.
#pragma once
#include "cuda/gemm_sm90/pipeline.cuh"

constexpr float kShortfall = shortfall<kValue>(FORMAT);
constexpr int kRuns = STAGE_K / 128;
constexpr int kUnitWords = UNIT_K / 32;

// Shared memory answers a warp only after the wgmma that it has issued. Unless other warpgroups
// fill that time, a stage's first codes are read before the last batch of the stage before it.
constexpr bool kReadAhead = ROW_GROUPS * SLICES == 2;

// Where in a stage a lane's first codes and scales of its two rows lie.
struct Offsets {
  u32 codes[2], scales[2];

  __device__ Offsets(const Stage& stage, const Share& share) {
    const u32 t = fresh_lane() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      codes[half] = keep(stage.codes(share.row + half, t) - stage.w);
      scales[half] =
          keep(stage.scale_bytes(share.row + half, share.skews[half]) - stage.w + 32 / kBlock * t);
    }
  }
};

// A lane's 32 codes of each of its rows, with their one or two scale bytes.
struct Run {
  uint4 codes[2];
  u32 scales[2];

  __device__ void load(const Stage& stage, const Offsets& at, int run) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      codes[half] = *reinterpret_cast<const uint4*>(stage.w + (at.codes[half] ^ 64 * run));
      const u8* bytes = stage.w + at.scales[half] + 128 / kBlock * run;
      scales[half] = FORMAT == nvfp4 ? *reinterpret_cast<const u16*>(bytes) : *bytes;
    }
  }
};

template <int kCount>
__device__ inline void multiply_stages(float (&acc)[kCount], Pipeline& pipeline, Cursor& cursor,
                                       const Share& share) {
  const bool never = __shfl_sync(~0u, share.row, 0) < 0;
  const bool ends_halfway = share.ends_halfway();
  int previous = -1;
  const Offsets offsets(pipeline.stages[0], share);
  Run next;
  if (kReadAhead && share.stages > 0) next.load(pipeline.acquire(cursor.weights), offsets, 0);
  for (int count = share.stages; count > 0; --count) {
    const int index = cursor.weights.index;
    const Stage& stage = pipeline.stages[index];
    if (!kReadAhead) next.load(pipeline.acquire(cursor.weights), offsets, 0);
    const u32 tokens = pipeline.acquire_tokens(cursor.tokens);

#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Run now = next;
      constexpr u32 kLargest = kLargestFoldedE8m0<>;
      const bool large = FORMAT == mxfp4 && kValue == bfloat16 &&
                         __any_sync(~0u, max(now.scales[0], now.scales[1]) > kLargest);
      u32 multipliers[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 scale = now.scales[half];
        if (kHasGeneralBlocks) share.general |= is_general(scale);
        multipliers[half] = FORMAT == nvfp4     ? e4m3_multipliers<kValue>(scale)
                            : kValue == float16 ? e8m0_multiplier<float16>(scale)
                                                : e8m0_multiplier(min(scale, kLargest));
      }

#pragma unroll
      for (int first = 0; first < 4; first += kUnitWords) {
        u32 weights[2 * kUnitWords][4];
#pragma unroll
        for (int i = 0; i < 2 * kUnitWords; ++i) {
          const int half = i % 2, word = first + i / 2;
          u32 pairs[4];
          decode_word<kValue>(reinterpret_cast<const u32*>(now.codes + half)[word], pairs);
#pragma unroll
          for (int j = 0; j < 4; ++j)
            weights[i / 2 * 2 + j / 2][j % 2 * 2 + half] = multiply<kValue>(
                pairs[j], both_halves(multipliers[half], FORMAT == nvfp4 ? word / 2 : 0));
        }
        if (large) {  // multiply by the rest of the scale
          __syncwarp();
#pragma unroll
          for (int i = 0; i < 8 * kUnitWords; ++i) {
            const u32 byte = max(now.scales[i % 2], kLargest);
            weights[i / 4][i % 4] = multiply(
                weights[i / 4][i % 4], both_halves(e8m0_value(byte == 255 ? byte : byte - 1), 0));
          }
        }
        if (first + kUnitWords == 4 && run + 1 < kRuns) next.load(stage, offsets, run + 1);

#pragma unroll
        for (auto& fragment : weights) pin(fragment);
        if (first + kUnitWords == 4 && run + 1 == kRuns) {
          cursor.weights.advance(SLICES);
          if (kReadAhead && count > 1) next.load(pipeline.acquire(cursor.weights), offsets, 0);
        }
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < 2 * kUnitWords; ++step)
          multiply_step(acc, weights[step], tokens, 128 * run + 32 * first + 16 * step);
        wgmma_commit();
        wgmma_wait<1>();
        pipeline.end_unit((4 * run + first) / kUnitWords, previous, never);
      }
      if (2 * (run + 1) == kRuns && ends_halfway && count == 1)
        return pipeline.cut_short(acc, cursor);
    }
    previous = pipeline.end_stage(index, cursor);
  }
  pipeline.drain(acc, previous);
}
