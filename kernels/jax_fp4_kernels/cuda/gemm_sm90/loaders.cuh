// The GEMM's last warpgroup: a warp for the weights, one for the tokens, and two helpers.
// Include it after the main loop.
#pragma once
#include "cuda/gemm_sm90/pipeline.cuh"

// One row's scales for a stage. Their rows are too loosely aligned for TMA. Scales past
// the end of K become zero.
template <bool kNearEnd>
__device__ inline void copy_scales(u32* to, const u8* from, int blocks_left) {
  constexpr int kBytes = LAYOUT == plain && SCALE_ALIGNMENT >= kStageBlocks ? kStageBlocks : 4;
  const int skew = kSkewedScales ? reinterpret_cast<u64>(from) % 4 : 0;
#pragma unroll
  for (int i = 0; i < 4 * kScaleWords; i += kBytes) {
    const int inside = kNearEnd ? min(max(blocks_left + skew - i, 0), kBytes) : kBytes;
    copy_bytes<kBytes, SCALES_PAST_L1>(
        shared_address(to + i / 4), from - skew + (inside ? Product::scale_column(i) : 0), inside);
  }
}

// The first copies wait for the barriers to be set up and for their descriptor to arrive. Meanwhile
// the consumers fetch each row's first codes and scales. That is safe while earlier kernels write.
__device__ inline void fetch_first_weights(const Product& product, const Work& work) {
  if (threadIdx.x >= 2 * kStageRows) return;
  const Corner at(work, work.first_stage);
  const u32 row = at.row + threadIdx.x % kStageRows;
  const u8* codes =
      product.codes_of(work.tokens) + u64(product.stored_row(row)) * product.row_bytes();
  fetch_into_l2(threadIdx.x < kStageRows
                    ? codes + at.block * (kBlock / 2)
                    : row_scales(product, work.tokens, row) + Product::scale_column(at.block));
}

__device__ inline void load_weights(Pipeline& pipeline, Place<STAGES>& place,
                                    const Product& product, const Work& work, const TensorMap& w) {
  const int lane = threadIdx.x % 32;
  const u8* scales[kStageRows / 32];
  const auto find_scales = [&](const Corner& at) {
#pragma unroll
    for (int i = 0; i < kStageRows / 32; ++i)
      scales[i] = row_scales(product, work.tokens, at.row + 32 * i + lane) +
                  Product::scale_column(at.block);
  };
  if (!TRANSPOSED) find_scales({work, work.first_stage});
#pragma unroll 1
  for (int step = work.first_stage; step < work.end_stage; ++step, place.advance()) {
    Stage& stage = pipeline.stages[place.index];
    Barrier& loaded = pipeline.loaded[place.index];
    const Corner at(work, step);
    if (TRANSPOSED) find_scales(at);
    pipeline.empty[place.index].wait(place.parity ^ 1);
    if (elect_one()) {
      loaded.arrive_expecting(sizeof stage.w);
      const int matrix = product.w_matrix(work.tokens);
      if (kGateFirst) {  // The map has an axis for gate and up, which makes their rows alternate.
        copy_box<READ_ONCE>(stage.w, w, at.block * (kBlock / 2), 0, at.row / 2, matrix, loaded);
      } else {
        copy_box<READ_ONCE>(stage.w, w, at.block * (kBlock / 2), at.row, matrix, loaded);
      }
    }
    __syncwarp();
    const int left = product.blocks - at.block;
    if (SCALE_ALIGNMENT < kStageBlocks && left < 4 * kScaleWords) {
#pragma unroll
      for (int i = 0; i < kStageRows / 32; ++i)
        copy_scales<true>(stage.scales[32 * i + lane], scales[i], left);
    } else {
#pragma unroll
      for (int i = 0; i < kStageRows / 32; ++i)
        copy_scales<false>(stage.scales[32 * i + lane], scales[i], left);
    }
#pragma unroll
    for (const u8*& row : scales) {
      row += Product::scale_column(kStageBlocks);
      asm volatile("" : "+l"(row));  // Or the compiler keeps more of each row than registers hold.
    }
    loaded.arrive_after_copies();
  }
}

__device__ inline void prepare_weights(Pipeline& pipeline, Place<STAGES>& place,
                                       const Product& product, const Work& work) {
#if DERIVED_WORDS
#pragma unroll 1
  for (int step = work.first_stage; step < work.end_stage; ++step, place.advance()) {
    pipeline.loaded[place.index].wait(place.parity);
    prepare_stage(pipeline, place.index, product, work, step, threadIdx.x % kHelpers);
    pipeline.ready[place.index].arrive();
  }
#endif
}

static_assert(ROWS == own || ROWS == sorted, "TMA cannot gather tokens");

// Run by one thread. If results are STAGED, it lends places to the consumers at the end of a tile,
// and copies them out when it next needs them.
struct TokenLoader {
  Pipeline& pipeline;
  const TensorMap &x, &last_x, &out;
  Place<TOKEN_STAGES> place;

  __device__ void load(const Product& product, const Work& work) {
    const int matrices = product.x_batched ? product.batch : 1;
#pragma unroll 1
    for (u32 step = PIECES * work.first_stage; step < PIECES * work.end_stage;
         ++step, place.advance()) {
      // TMA is slow to fill rows with zeros, so the last box ends where the tokens do. What is left
      // in the rest of its place meets only accumulators that are never stored.
      const int first = work.tokens.first + step % PIECES * kPieceTokens;
      const int count = GROUPED ? kPieceTokens : min(max(product.m - first, 0), kPieceTokens);
      Barrier& loaded = claim();
      loaded.arrive_expecting(count * (sizeof pipeline.tokens[0] / kPieceTokens));
      if (PIECES > 1 && count == 0) continue;
#pragma unroll
      for (int i = 0; i < TERMS * kBoxes; ++i)
        copy_box(pipeline.tokens[place.index][i], count == kPieceTokens ? x : last_x,
                 step / PIECES * STAGE_K + i % kBoxes * kBoxK, first,
                 i / kBoxes * matrices + product.x_matrix(work.tokens), loaded);
    }
#pragma unroll 1
    for (int piece = 0; STAGED && work.first_stage == 0 && piece < PIECES;
         ++piece, place.advance()) {
      claim().arrive();
      pipeline.results_at[place.index] = {work.first_row, work.tokens.first + piece * kPieceTokens,
                                          work.tokens.matrix};
    }
  }

  __device__ void finish() {
#pragma unroll 1
    for (int i = 0; STAGED && i < TOKEN_STAGES; ++i, place.advance()) claim();
  }

 private:
  // Waits until the place is free, and returns the barrier that says when it is filled.
  __device__ Barrier& claim() {
    pipeline.tokens_empty[place.index].wait(place.parity ^ 1);
    if (int4& at = pipeline.results_at[place.index]; STAGED && at.x >= 0) {
#pragma unroll
      for (int i = 0; i < ROW_GROUPS; ++i)
        store_box(pipeline.tokens[place.index][i], out, at.x + 64 * i, at.y, at.z);
      at.x = -1;
      wait_until_boxes_are_read();
    }
    return pipeline.tokens_loaded[place.index];
  }
};
