// The main loop for the FP8 tensor cores, with interleaved FP8 activations.
//
// Each column's largest scale in a stage is factored out, and what remains of each scale goes into
// the weights' FP8 values. MXFP4 becomes E5M2, exactly (e5m2.cuh). NVFP4 is rounded to E4M3
// (e4m3.cuh). Of every 128 elements of K, a lane decodes 32 in each of its two columns.
//
// These tensor cores add with fewer bits than float32. So each stage's partial sums are promoted:
// they are multiplied by the scale that was factored out, and added to float32 accumulators. If
// some column's MXFP4 scales span too many binades, the stage takes a slow path that promotes after
// every block, which is exact for any scales.
//
// The tallest tiles have no registers for a full set of partial sums. They keep a stage's decoded
// weights in registers, and multiply their rows in two subtiles.
#pragma once
#include "cuda/gemm_sm90/e4m3.cuh"
#include "cuda/gemm_sm90/e5m2.cuh"
#include "cuda/gemm_sm90/pipeline.cuh"

static_assert(A_TERMS == 1 && BLOCK_K == 256 && UNIT_K == 256);
static_assert(B_FORMAT == mxfp4 || A_DTYPE == fp8);

constexpr float kRescale = 1.f;
constexpr int kRuns = BLOCK_K / 128;
constexpr int kSubtileAcc = kSubtileRows / 2;

using Partial = float[kSubtileAcc];

// While the activations' scales are left out, sums stay within float32's range if the weights'
// scale bytes are within these limits.
constexpr u32 kLeastFastScale = 32, kMostFastScale = 210;

// The shift that moves a column's scales into E5M2's range, and the factor that undoes it.
struct Shift {
  u32 binades;
  float factor;
};

// A volatile read of shared memory. ptxas would delay an ordinary one until its first use.
__device__ inline uint4 read_now(const void* from) {
  uint4 words;
  asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(from))
               : "memory");
  return words;
}

// The largest or smallest of eight bytes. It compares 16-bit halves, in which the upper byte
// decides.
template <bool kLargest>
__device__ inline u32 extreme_byte(u32 first, u32 second) {
  const auto pick = [](u32 a, u32 b) { return kLargest ? __vmaxu2(a, b) : __vminu2(a, b); };
  const u32 two = pick(pick(pick(first, second), first << 8), second << 8);
  return pick(two, two << 16) >> 24;
}

// Writes an MXFP4 column's `Shift`, and returns whether its scales need the slow path.
__device__ inline bool prepare_e5m2_column(Stage& stage, int column, const u32* scales,
                                           int blocks_left) {
  const u64 past_end = SCALE_ALIGNMENT < 8 && blocks_left < 8 ? ~0ull << 8 * blocks_left : 0;
  const u32 largest = extreme_byte<true>(scales[0], scales[1]);
  const u32 smallest = extreme_byte<false>(scales[0] | past_end, scales[1] | past_end >> 32);
  reinterpret_cast<Shift*>(stage.prepared)[column] = {
      kTopShift - largest, __uint_as_float(largest << 23) * kUndoTopShift};
  const bool is_extreme = largest && largest - kLeastFastScale > kMostFastScale - kLeastFastScale;
  return largest - smallest > kTopShift || largest == 255 || (A_DTYPE == mxfp4 && is_extreme);
}

__device__ inline void prepare_stage(Pipeline& pipeline, int index, const Product& product,
                                     const Work& work, int step, int thread) {
  Stage& stage = pipeline.stages[index];
  const int blocks_left = product.scale_blocks - step * kStageScales;
  bool slow_path = false;
#pragma unroll
  for (int first = 0; first < BLOCK_N; first += kScaleThreads) {
    const int column = first + thread;
    u32 scales[kStageScales / 4];
    read_scales(scales, stage, column,
                scale_misalignment(product, work.rows, work.first_column + column));
    if constexpr (B_FORMAT == nvfp4) {
      prepare_e4m3_column(stage, column, scales);
    } else {
      slow_path |= prepare_e5m2_column(stage, column, scales, blocks_left);
    }
  }
  if (B_FORMAT == mxfp4) pipeline.set_slow_path(index, thread, slow_path);
}

// The scales that narrow.cu factored out of MXFP4 activations. On the fast path, the accumulators
// lack each row's common scale until `restore` applies it. If a row has no common scale, or a stage
// needs the slow path, the tile restores the scales at that point and finishes block by block.
struct RowScales {
  using Spread = u32[(BLOCK_M + 31) / 32];  // A byte for each row, spread over the lanes.

  const Product& product;
  const RowTile& rows;
  bool restored = false;

  __device__ RowScales(const Product& product, const RowTile& rows) : product(product), rows(rows) {
    Spread common;
    load(common, product.scale_blocks);
#pragma unroll
    for (u32 byte : common) restored |= A_DTYPE == mxfp4 && __any_sync(~0u, byte == kNoCommonScale);
  }

  __device__ void load(Spread& bytes, int block) const {
    const i64 first = i64(product.a_matrix(rows)) * product.m + rows.first;
#pragma unroll
    for (int i = 0; A_DTYPE == mxfp4 && 32 * i < BLOCK_M; ++i) {
      const i64 row = first + min(32 * i + read_lane_id(), rows.count - 1);
      bytes[i] = product.a_scales[row * (product.scale_blocks + 1) + block];
    }
  }

  // The scale of the row to which accumulators `sum` and `sum + 2` belong.
  __device__ static float at(const Spread& bytes, int sum, u32 lane) {
    if (A_DTYPE != mxfp4) return 1.f;
    return __shfl_sync(~0u, e8m0_float(bytes[sum / 16]), sum / 4 % 4 * 8 + lane % 4 * 2 + sum % 2);
  }

  __device__ void restore(Accumulators& acc) {
    if (A_DTYPE != mxfp4 || restored) return;
    restored = true;
    Spread common;
    load(common, product.scale_blocks);
    const u32 lane = read_lane_id();
#pragma unroll
    for (int i = 0; i < BLOCK_M / 2; ++i) acc[i] *= at(common, i & ~2, lane) * kUndoTopShift;
  }
};

__device__ inline u64 step_of(u32 a_tile, int run, int word) {
  return descriptor_at(a_tile, run * kBoxBytes + word * 32);
}

__device__ inline u32 scale_byte(const Stage& stage, const ThreadWork& work, int column, int half,
                                 int block) {
  return static_cast<const volatile u8*>(
      stage.scale_bytes(column + half, work.misalignments[half]))[block];
}

// The slow path, which multiplies one block at a time. The three lanes of each quad that hold the
// other blocks of the same 128 elements pass zeros.
__device__ inline void multiply_by_blocks(Accumulators& acc, Partial& partial, int subtile,
                                          const Stage& stage, u32 a_tile, const ThreadWork& work,
                                          const RowScales& row_scales, int first_block) {
#pragma unroll 1
  for (int block = 0; block < min(kStageScales, work.product.scale_blocks - first_block); ++block) {
    const u32 lane = read_lane_id(), column = consumer_column(work.warp, lane);
    u32 weights[4][4];
    float scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales[half] = e8m0_float(scale_byte(stage, work, column, half, block));
      const u32* words = reinterpret_cast<const u32*>(stage.codes(column + half, block));
#pragma unroll
      for (int word = 0; word < 4; ++word)
        Table::shifted(kTopShift).decode(lane % 4 == block % 4 ? words[word] : 0, weights[word],
                                         half);
    }
#pragma unroll
    for (auto& fragment : weights) pin(fragment);
    wgmma_fence();
#pragma unroll
    for (int word = 0; word < 4; ++word)
      wgmma(partial, weights[word], step_of(a_tile, block / 4, word), word > 0);
    wgmma_commit();
    wgmma_wait<0>();
    pin(partial);
    RowScales::Spread bytes;
    row_scales.load(bytes, first_block + block);
#pragma unroll
    for (int i = subtile * kSubtileAcc; i < (subtile + 1) * kSubtileAcc; ++i) {
      const float sum =
          partial[i % kSubtileAcc] * kUndoTopShift * (A_DTYPE == mxfp4 ? kUndoTopShift : 1.f);
      const float of_b = scales[i / 2 % 2], of_a = RowScales::at(bytes, i & ~2, lane);
      // The smaller scale is applied first, so that nothing overflows on the way.
      acc[i] += of_b < of_a ? sum * of_b * of_a : sum * of_a * of_b;
    }
  }
}

template <int kCount>
__device__ inline void promote(Accumulators& acc, float (&partial)[kCount], int subtile,
                               const float (&factors)[2]) {
  pin(partial);
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    acc[subtile * kSubtileAcc + i] += partial[i] * factors[i / 2 % 2];
  pin(acc);
}

// What a lane reads of a stage, for its two columns.
struct StageWeights {
  uint4 codes[kRuns][2];
  float factors[2];
  u32 shifts[kRuns][2];  // For MXFP4, the argument of `Table::shifted` for each block.
  u32 indices[2];        // For NVFP4, the index of each block's table.

  __device__ StageWeights(const Stage& stage, const ThreadWork& work) {
    const u32 t = threadIdx.x % 4;
    const volatile u32* prepared = stage.prepared;
    uint4 both;
    if constexpr (B_FORMAT == nvfp4) {
      indices[0] = prepared[4 * work.column + t], indices[1] = prepared[4 * work.column + 4 + t];
      both.y = prepared[4 * BLOCK_N + work.column],
      both.w = prepared[4 * BLOCK_N + work.column + 1];
    } else {
      both = read_now(stage.prepared + 2 * work.column);
    }
    factors[0] = __uint_as_float(both.y), factors[1] = __uint_as_float(both.w);
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const int run = i / 2, half = i % 2;
      codes[run][half] = read_now(stage.codes(work.column + half, 4 * run + t));
      if (B_FORMAT == mxfp4)
        shifts[run][half] =
            scale_byte(stage, work, work.column, half, 4 * run + t) + (half ? both.z : both.x);
    }
  }

  // Decodes one run of 128 elements of K to four fragments.
  __device__ void decode(const Pipeline& pipeline, int run, u32 (*fragments)[4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const Table table = B_FORMAT == nvfp4
                                ? e4m3_table(pipeline, indices[half], 2 * run + word / 2)
                                : Table::shifted(shifts[run][half]);
        table.decode((&codes[run][half].x)[word], fragments[word], half);
      }
  }
};

// The fast path. It multiplies stages, counting them in `done`, until none is left or one needs the
// slow path. A stage's last subtile is promoted while the next stage's codes are being read.
// It is compiled for each of TILE_HEIGHTS, and the shortest that has room for the tile's rows runs.
template <int kHeight, int... kTaller>
__device__ inline void multiply_fast_stages(Accumulators& acc, Pipeline& pipeline,
                                            ConsumerState& state, const ThreadWork& work,
                                            int& done) {
  if constexpr (kHeight < BLOCK_M) {
    if (work.rows.count > kHeight)
      return multiply_fast_stages<kTaller...>(acc, pipeline, state, work, done);
  }
  float factors[2] = {}, partial[kHeight / M_SUBTILES / 2] = {};
  for (; done < work.stages; ++done) {
    const Stage& stage = pipeline.acquire_b(state.b);
    const bool slow_path = B_FORMAT == mxfp4 && pipeline.needs_slow_path(state.b.index);
    const StageWeights packed(stage, work);
    promote(acc, partial, M_SUBTILES - 1, factors);
    if (slow_path) return;

    u32 weights[4 * kRuns][4];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) packed.decode(pipeline, run, weights + 4 * run);
#pragma unroll
    for (auto& fragment : weights) pin(fragment);
    factors[0] = packed.factors[0], factors[1] = packed.factors[1];

#pragma unroll
    for (int subtile = 0; subtile < M_SUBTILES; ++subtile, state.a.advance(K_SLICES)) {
      if (subtile > 0) promote(acc, partial, subtile - 1, factors);
      const u32 a_tile = pipeline.acquire_a(state.a);
      work.ping_pong.take();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4 * kRuns; ++i)
        wgmma(partial, weights[i], step_of(a_tile, i / 4, i % 4), i > 0);
      wgmma_commit();
      work.ping_pong.pass();
      wgmma_wait<0>();
      pin(partial);
      pipeline.release_a(state.a.index);
    }
    pipeline.release_b(state.b.index);
    state.b.advance(K_SLICES);
  }
  promote(acc, partial, M_SUBTILES - 1, factors);
}

__device__ inline void multiply_stages(Accumulators& acc, Pipeline& pipeline, ConsumerState& state,
                                       const ThreadWork& work) {
  RowScales row_scales(work.product, work.rows);
  for (int done = 0;; ++done, state.b.advance(K_SLICES)) {
    if (!row_scales.restored) multiply_fast_stages<TILE_HEIGHTS>(acc, pipeline, state, work, done);
    row_scales.restore(acc);
    if (B_FORMAT == nvfp4 || done == work.stages) return;
    Partial partial = {};
    const int first_block = (work.first_stage + done * K_SLICES) * kStageScales;
    const Stage& stage = pipeline.acquire_b(state.b);
#pragma unroll
    for (int subtile = 0; subtile < M_SUBTILES; ++subtile, state.a.advance(K_SLICES)) {
      const u32 a_tile = pipeline.acquire_a(state.a);
      work.ping_pong.take(), work.ping_pong.pass();
      multiply_by_blocks(acc, partial, subtile, stage, a_tile, work, row_scales, first_block);
      pipeline.release_a(state.a.index);
    }
    pipeline.release_b(state.b.index);
  }
}
