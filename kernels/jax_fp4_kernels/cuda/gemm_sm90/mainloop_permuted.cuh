// The main loop for tiles with few rows, where decoding limits the speed.
//
// Of every run of 128 elements of K, a lane takes 32 consecutive codes of each of its two columns.
// It decodes them in the cheapest order, with scales that no other lane needs. That takes 15
// instructions for eight codes, where mainloop_ordered.cuh takes 19. The activations have
// been permuted to match, by widen.cu or by a layer's first product. The order of K does not matter
// to wgmma.
#pragma once
#include "cuda/gemm_sm90/pipeline.cuh"

constexpr float kRescale = rescale<kMmaType>(B_FORMAT);
constexpr int kRuns = BLOCK_K / 128;
constexpr int kUnitWords = UNIT_K / 32;

// A warp's reads of shared memory complete only after the wgmmas that it has already issued. With
// only two consumer warpgroups nothing fills that delay, so a stage's first codes are read before
// the last wgmmas of the stage before it.
constexpr bool kReadAhead = kNWarpgroups * K_SLICES == 2;

// The offsets within a stage of the first codes and scales of a lane's two columns.
struct Offsets {
  u32 codes[2], scales[2];

  __device__ Offsets(const Stage& stage, const ThreadWork& work) {
    const u32 t = read_lane_id() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      codes[half] = keep_in_register(stage.codes(work.column + half, t) - stage.b);
      scales[half] =
          keep_in_register(stage.scale_bytes(work.column + half, work.misalignments[half]) -
                           stage.b + 32 / kScaleBlock * t);
    }
  }
};

// A lane's 32 codes of each of its columns, with their one or two scale bytes.
struct Run {
  uint4 codes[2];
  u32 scales[2];

  __device__ void load(const Stage& stage, const Offsets& at, int run) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      codes[half] = *reinterpret_cast<const uint4*>(stage.b + (at.codes[half] ^ 64 * run));
      const u8* bytes = stage.b + at.scales[half] + 128 / kScaleBlock * run;
      scales[half] = B_FORMAT == nvfp4 ? *reinterpret_cast<const u16*>(bytes) : *bytes;
    }
  }
};

template <int kCount>
__device__ inline void multiply_stages(float (&acc)[kCount], Pipeline& pipeline,
                                       ConsumerState& state, const ThreadWork& work) {
  // The compiler cannot tell that this is false. See `Pipeline::end_unit`.
  const bool never_true = __shfl_sync(~0u, work.column, 0) < 0;
  const bool ends_halfway = work.ends_halfway();
  int previous = -1;
  const Offsets offsets(pipeline.stages[0], work);
  Run next;
  if (kReadAhead && work.stages > 0) next.load(pipeline.acquire_b(state.b), offsets, 0);
  for (int count = work.stages; count > 0; --count) {
    const int index = state.b.index;
    const Stage& stage = pipeline.stages[index];
    if (!kReadAhead) next.load(pipeline.acquire_b(state.b), offsets, 0);
    const u32 a_tile = pipeline.acquire_a(state.a);

#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Run now = next;
      constexpr u32 kLargest = kLargestFoldedE8m0<>;
      const bool large = B_FORMAT == mxfp4 && kMmaType == bfloat16 &&
                         __any_sync(~0u, max(now.scales[0], now.scales[1]) > kLargest);
      u32 multipliers[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 scale = now.scales[half];
        if (kChecksScaleRange) work.skipped |= is_out_of_range(scale);
        multipliers[half] = B_FORMAT == nvfp4     ? e4m3_multipliers<kMmaType>(scale)
                            : kMmaType == float16 ? e8m0_multiplier<float16>(scale)
                                                  : e8m0_multiplier(min(scale, kLargest));
      }

#pragma unroll
      for (int first = 0; first < 4; first += kUnitWords) {
        u32 weights[2 * kUnitWords][4];
#pragma unroll
        for (int i = 0; i < 2 * kUnitWords; ++i) {
          const int half = i % 2, word = first + i / 2;
          u32 pairs[4];
          decode_word<kMmaType>(reinterpret_cast<const u32*>(now.codes + half)[word], pairs);
#pragma unroll
          for (int j = 0; j < 4; ++j)
            weights[i / 2 * 2 + j / 2][j % 2 * 2 + half] = multiply<kMmaType>(
                pairs[j], both_halves(multipliers[half], B_FORMAT == nvfp4 ? word / 2 : 0));
        }
        if (large) {  // Apply the part of the scale that did not fold into the multiplier.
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
          state.b.advance(K_SLICES);
          if (kReadAhead && count > 1) next.load(pipeline.acquire_b(state.b), offsets, 0);
        }
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < 2 * kUnitWords; ++step)
          multiply_step(acc, weights[step], a_tile, 128 * run + 32 * first + 16 * step);
        wgmma_commit();
        wgmma_wait<1>();
        pipeline.end_unit((4 * run + first) / kUnitWords, previous, never_true);
      }
      if (2 * (run + 1) == kRuns && ends_halfway && count == 1)
        return pipeline.end_early(acc, state);
    }
    previous = pipeline.end_stage(index, state);
  }
  pipeline.drain(acc, previous);
}
