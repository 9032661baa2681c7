// The main loop for the backward pass, in which the sum runs across the stored rows of the weights.
//
// A transposing `ldmatrix` gives each lane four codes from each of two stored rows in one word,
// which is how `decode_word` pairs them. Two warps read the same 32 columns, and each keeps two of
// every four. The scale warps convert the scales to a multiplier for each pair of stored rows.
#pragma once
#include "cuda/common/transposed.cuh"
#include "cuda/gemm_sm90/pipeline.cuh"

static_assert(BLOCK_K == 2 * kScaleThreads && A_TERMS == 1 && kMmaType == bfloat16);
static_assert(BLOCK_N * kPreparedWords == kMultiplierTerms * kStageScales * kScaleThreads);

constexpr float kRescale = kTransposedRescale;
constexpr int kUnitSteps = UNIT_K / 16;

__device__ inline void prepare_stage(Pipeline& pipeline, int index, const Product& product,
                                     const Work& work, int step, int thread) {
  Stage& stage = pipeline.stages[index];
  u32 words[2][kStageScales / 4];
  float factors[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int b_row = BLOCK_K * step + 2 * thread + i;
    if (B_GLOBAL_ALONG_SUM) factors[i] = *product.b_global_at(work.rows, b_row);
    read_scales(words[i], stage, 2 * thread + i, scale_misalignment(product, work.rows, b_row));
  }
#pragma unroll
  for (int block = 0; block < kStageScales; ++block) {
    const Multiplier multiplier(
        permute(words[0][block / 4], words[1][block / 4], 0x40 + block % 4 * 0x11),
        {factors[0], factors[1]});
#pragma unroll
    for (int term = 0; term < kMultiplierTerms; ++term)
      stage.prepared[(term * kStageScales + block) * kScaleThreads + multiplier_index(thread)] =
          multiplier.terms[term];
  }
}

// A lane's codes and multipliers for one unit of the sum: a word of each for every 8 stored rows.
struct Unit {
  u32 codes[2 * kUnitSteps];
  alignas(16) u32 multipliers[kMultiplierTerms][2 * kUnitSteps];

  __device__ void load(const Stage& stage, u32 codes_at, u32 multipliers_at, int unit) {
#pragma unroll
    for (int i = 0; i < 2 * kUnitSteps; i += 4) {
      const int b_row = unit * UNIT_K + 8 * i;
      load_transposed(codes + i, shared_address(stage.b) + codes_at + b_row * kStagePitch);
#pragma unroll
      for (int term = 0; term < kMultiplierTerms; ++term)
        *reinterpret_cast<uint4*>(multipliers[term] + i) = *reinterpret_cast<const uint4*>(
            stage.prepared + multipliers_at + term * kStageScales * kScaleThreads + b_row / 2);
    }
  }
};

template <int kCount>
__device__ inline void multiply_stages(float (&acc)[kCount], Pipeline& pipeline,
                                       ConsumerState& state, const ThreadWork& work) {
  const u32 lane = threadIdx.x % 32;
  const u32 codes_at =
      keep_in_register(pipeline.stages[0].codes(lane, work.column / 32) - pipeline.stages[0].b);
  const u32 multipliers_at =
      keep_in_register(work.column / kScaleBlock * kScaleThreads + lane % 4 * 4);
  // Selects the bytes of this lane's two columns from two words.
  const u32 my_bytes = keep_in_register(work.column % 4 ? 0x7351 : 0x6240);
  // The compiler cannot tell that this is false. See `Pipeline::end_unit`.
  const bool never_true = __shfl_sync(~0u, my_bytes, 0) == 0;
  int previous = -1;
  Unit next;
  if (work.stages > 0) next.load(pipeline.acquire_b(state.b), codes_at, multipliers_at, 0);
  for (int count = work.stages; count > 0; --count) {
    const int index = state.b.index;
    const u32 a_tile = pipeline.acquire_a(state.a);

#pragma unroll
    for (int unit = 0; unit < BLOCK_K / UNIT_K; ++unit) {
      u32 weights[kUnitSteps][4];
#pragma unroll
      for (int step = 0; step < kUnitSteps; ++step) {
        decode_word(permute(next.codes[2 * step], next.codes[2 * step + 1], my_bytes),
                    weights[step]);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          weights[step][i] = scale_pair(weights[step][i], next.multipliers[0][2 * step + i / 2],
                                        next.multipliers[kMultiplierTerms - 1][2 * step + i / 2]);
      }
      const bool is_last = unit + 1 == BLOCK_K / UNIT_K;
      if (!is_last) next.load(pipeline.stages[index], codes_at, multipliers_at, unit + 1);

#pragma unroll
      for (auto& fragment : weights) pin(fragment);
      if (is_last) {
        state.b.advance(K_SLICES);
        if (count > 1) next.load(pipeline.acquire_b(state.b), codes_at, multipliers_at, 0);
      }
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kUnitSteps; ++step)
        multiply_step(acc, weights[step], a_tile, unit * UNIT_K + 16 * step);
      wgmma_commit();
      wgmma_wait<1>();
      pipeline.end_unit(unit, previous, never_true);
    }
    previous = pipeline.end_stage(index, state);
  }
  pipeline.drain(acc, previous);
}
