// The main loop for activations in their natural order, which need no conversion launch.
//
// wgmma reads the activations as TMA wrote them, so a lane must decode byte `lane % 4` of every
// word of its two columns. It therefore needs all the scales of those columns, which the scale
// warps convert to multipliers. One unit of K is decoded while the tensor cores work on the one
// before.
#pragma once
#include "cuda/common/lookup.cuh"
#include "cuda/gemm_sm90/pipeline.cuh"

static_assert(BLOCK_K == 128 || BLOCK_K == 256);
static_assert(kPreparedWords == kStageScales / 2);

constexpr float kRescale = lookup_rescale<kMmaType>(B_FORMAT);
constexpr int kUnitChunks = UNIT_K / 32;
constexpr int kUnits = BLOCK_K / UNIT_K;

// A multiplier for each block of a column in one stage.
struct alignas(kPreparedWords < 4 ? 8 : 16) Multipliers {
  u32 pairs[kPreparedWords];
};

__device__ inline void prepare_stage(Pipeline& pipeline, int index, const Product& product,
                                     const Work& work, int, int thread) {
  Stage& stage = pipeline.stages[index];
  bool skipped = false;
#pragma unroll
  for (int first = 0; first < BLOCK_N; first += kScaleThreads) {
    const int column = first + thread;
    u32 words[kStageScales / 4];
    read_scales(words, stage, column,
                scale_misalignment(product, work.rows, work.first_column + column));
    Multipliers multipliers;
#pragma unroll
    for (int i = 0; i < kPreparedWords; ++i) {
      const u32 word = words[i / 2];
      multipliers.pairs[i] = lookup_multipliers<B_FORMAT, kMmaType>(word, i % 2);
      skipped |= is_out_of_range(word >> i % 2 * 16 & 0xFF) |
                 is_out_of_range(word >> i % 2 * 16 + 8 & 0xFF);
    }
    reinterpret_cast<Multipliers*>(stage.prepared)[column] = multipliers;
  }
  if (kChecksScaleRange) pipeline.set_slow_path(index, thread, skipped);
}

__device__ inline void load_unit(uint4 (&codes)[2][kUnitChunks], const Stage& stage, int column,
                                 int unit) {
#pragma unroll
  for (int i = 0; i < 2 * kUnitChunks; ++i)
    codes[i % 2][i / 2] =
        *reinterpret_cast<const uint4*>(stage.codes(column + i % 2, unit * kUnitChunks + i / 2));
}

template <int kCount>
__device__ inline void multiply_stages(float (&acc)[kCount], Pipeline& pipeline,
                                       ConsumerState& state, const ThreadWork& work) {
  const bool ends_halfway = work.ends_halfway();
  const int column = work.column;
  // Selects this lane's byte of each of two words.
  const u32 my_bytes = keep_in_register(0x40 + threadIdx.x % 4 * 0x11);
  // The compiler cannot tell that this is false. See `Pipeline::end_unit`.
  const bool never_true = __shfl_sync(~0u, my_bytes, 0) == 0;
  const Lookup<kMmaType> lookup;
  int previous = -1;
  uint4 codes[2][kUnitChunks];
  Multipliers multipliers[2];
  const auto begin_stage = [&] {
    const Stage& stage = pipeline.acquire_b(state.b);
    load_unit(codes, stage, column, 0);
    const Multipliers* prepared = reinterpret_cast<const Multipliers*>(stage.prepared) + column;
    multipliers[0] = prepared[0], multipliers[1] = prepared[1];
    if (kChecksScaleRange) work.skipped |= pipeline.needs_slow_path(state.b.index);
  };
  if (work.stages > 0) begin_stage();
  for (int count = work.stages; count > 0; --count) {
    const int index = state.b.index;
    const Stage& stage = pipeline.stages[index];
    const u32 a_tile = pipeline.acquire_a(state.a);

#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      u32 weights[2 * kUnitChunks][4];
#pragma unroll
      for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int step = 0; step < 2 * kUnitChunks; ++step) {
          const int block = (unit * UNIT_K + 16 * step) / kScaleBlock;
          const Scaling<kMmaType> scaling(multipliers[half].pairs[block / 2]);
          const u32* words = reinterpret_cast<const u32*>(codes[half]) + 2 * step;
          u32 pairs[2];
          lookup.four(permute(words[0], words[1], my_bytes), pairs);
          weights[step][half] = scaling.apply(pairs[0], block % 2);
          weights[step][2 + half] = scaling.apply(pairs[1], block % 2);
        }
      if (unit + 1 < kUnits) load_unit(codes, stage, column, unit + 1);

#pragma unroll
      for (auto& fragment : weights) pin(fragment);
      if (unit + 1 == kUnits) {
        state.b.advance(K_SLICES);
        if (count > 1) begin_stage();
      }
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 2 * kUnitChunks; ++step)
        multiply_step(acc, weights[step], a_tile, unit * UNIT_K + 16 * step);
      wgmma_commit();
      wgmma_wait<1>();
      pipeline.end_unit(unit, previous, never_true);
      if (2 * (unit + 1) == kUnits && ends_halfway && count == 1)
        return pipeline.end_early(acc, state);
    }
    previous = pipeline.end_stage(index, state);
  }
  pipeline.drain(acc, previous);
}
