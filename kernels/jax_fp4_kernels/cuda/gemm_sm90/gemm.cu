// hopper_gemm and hopper_dgrad: many tokens times FP4 weights, on wgmma.
//
// Ownership: a block takes tiles of kRows rows by TOKENS tokens (schedule.cuh). Its last warpgroup
//   loads (loaders.cuh). The others consume: ROW_GROUPS of 64 rows each, times SLICES that take
//   the stages in turn (sliced-K). SPLITS blocks of a cluster share a tile's K too (split-K). All
//   these parts add their accumulators through shared memory, in a fixed order (epilogue.cuh).
// Why fast: weights stay packed until they are in registers, and each is decoded once a tile.
// Limits: rows of codes and of activations are multiples of 16 bytes. With SPLITS the grid has a
//   cluster for every tile.
#if LOOP == 0
#include "cuda/gemm_sm90/mainloop_ordered.cuh"
#elif LOOP == 1
#include "cuda/gemm_sm90/mainloop_permuted.cuh"
#elif LOOP == 2
#include "cuda/gemm_sm90/mainloop_fp8.cuh"
#else
#include "cuda/gemm_sm90/mainloop_transposed.cuh"
#endif
#include "cuda/gemm_sm90/epilogue.cuh"
#include "cuda/gemm_sm90/loaders.cuh"

// Whether there are registers to hold the epilogue's operands through the main loop.
constexpr bool kLoadsEarly = PIECES == 1 && !(kChained && kConsumerWarps == 16);

constexpr int kWidths[] = {WIDTHS};
constexpr bool kHasWidths = kWidths[0] < TOKENS;
using BlockTiles = Tiles<kRows, kHasWidths>;

// A tile takes the narrowest main loop that has room for its tokens.
template <int kWidth, int... kWider>
__device__ inline void multiply_tile(Accumulators& acc, Pipeline& pipeline, Cursor& cursor,
                                     const Share& share) {
  if constexpr (kWidth < TOKENS) {
    if (share.tokens.count > kWidth) return multiply_tile<kWider...>(acc, pipeline, cursor, share);
  }
  multiply_stages(reinterpret_cast<float (&)[kWidth / 2]>(acc), pipeline, cursor, share);
}

// Calls `visit(work, contributors)` for this block's part of each of its tiles.
template <bool kOnlyFirst = false, class Visit>
__device__ inline void each_tile(const BlockTiles& tiles, u32 fixup_stages, Visit visit) {
  const u32 stages = TRANSPOSED ? (tiles.product.stored_rows + STAGE_K - 1) / STAGE_K
                                : (tiles.product.blocks + kStageBlocks - 1) / kStageBlocks;
  Work work;
  if (!kPersistent) {
    const u32 tile = blockIdx.x / SPLITS, split = blockIdx.x % SPLITS;
    if (GROUPED && tile >= tiles.count()) return;
    tiles.locate(tile, work);
    work.first_stage = stages * split / SPLITS, work.end_stage = stages * (split + 1) / SPLITS;
    return visit(work, 0);
  }
  for (Schedule<BlockTiles> schedule(tiles, stages, fixup_stages); schedule.next(work);) {
    visit(work, schedule.contributors(work));
    if (kOnlyFirst) return;
  }
}

template <class Visit>
__device__ inline void produce(const BlockTiles& tiles, u32 fixup_stages, Visit visit) {
  each_tile(tiles, fixup_stages, [&](const Work& work, u32) {
    visit(work);
    if (SPLITS > 1) sync_cluster();  // as in `reduce`
  });
}

extern "C" __global__ void __launch_bounds__(32 * kConsumerWarps + 128, 1)
    NAME(const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap w_map,
#if !GROUPED
         const __grid_constant__ TensorMap last_x_map,
#endif
#if STAGED
         const __grid_constant__ TensorMap out_map,
#endif
         PRODUCT_PARAMETERS, const u8* x, u64* flags, u32 x_k, u32 fixup_stages) {
#if GROUPED
  const TensorMap& last_x_map = x_map;  // never used
#endif
#if !STAGED
  const TensorMap& out_map = x_map;  // never used
#endif
  extern __shared__ __align__(1024) u8 memory[];
  static_assert(sizeof(Pipeline) <= SHARED_BYTES);
  Pipeline& pipeline = *static_cast<Pipeline*>(
      __cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0)));
  const Product product = PRODUCT;
  const BlockTiles tiles{product, pipeline.groups};
  const Fixup<32 * kRowWarps, kGroups, kHelpers == 0> fixup{flags};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  if (!GROUPED && warp < kConsumerWarps)
    each_tile<true>(tiles, fixup_stages,
                    [&](const Work& work, u32) { fetch_first_weights(product, work); });
  if (elect_one()) {
    if (warp < kConsumerWarps) pipeline.init(warp);
    if (warp == kConsumerWarps) prefetch_descriptor(w_map);
    if (warp == kConsumerWarps + 1) prefetch_descriptor(x_map);
    if (!GROUPED && warp == kConsumerWarps + 2) prefetch_descriptor(last_x_map);
  }
  if (GROUPED && warp == kConsumerWarps + 2) {
    if (!CONVERTED) wait_for_earlier_kernels();
    pipeline.groups.build(product.groups());
  }
  __syncthreads();
  // Behind a launch that converted the activations, the weights and the sizes need not wait for it.
  if (!CONVERTED || warp != kConsumerWarps) wait_for_earlier_kernels();
  if (FOLLOWED && warp == 0) start_next_kernel();

  if (warp >= kConsumerWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    Place<STAGES> place;
    if (warp == kConsumerWarps) {
      produce(tiles, fixup_stages,
              [&](const Work& work) { load_weights(pipeline, place, product, work, w_map); });
    } else if (warp == kConsumerWarps + 1) {
      TokenLoader loader{pipeline, x_map, last_x_map, out_map};
      produce(tiles, fixup_stages, [&](const Work& work) {
        if (elect_one()) loader.load(product, work);
        __syncwarp();
      });
      if (elect_one()) loader.finish();
    } else if (BALANCE != waves && kHelpers == 0) {
      if (warp == kConsumerWarps + 2)
        each_tile(tiles, fixup_stages,
                  [&](const Work& work, u32 count) { fixup.help(work, count); });
    } else {
      produce(tiles, fixup_stages,
              [&](const Work& work) { prepare_weights(pipeline, place, product, work); });
    }
    return;
  }

  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
  const int row = keep(consumer_row(warp, threadIdx.x % 32)),
            slice = SLICES > 1 ? warp / kRowWarps : 0;
  u32 turn = slice, parity = 1;  // `turn` stages of a tile come before this slice's first.
  Cursor cursor;
  cursor.advance(slice);
  Turns turns(pipeline, warp / 4);
  pipeline.groups.clear_rest(product, 32 * kConsumerWarps);
  each_tile(tiles, fixup_stages, [&](const Work& work, u32 contributors) {
    const int first = work.first_stage + turn;
    turn = (turn + work.first_stage - work.end_stage) % SLICES;
    const bool finishes = !kChained || turn == SLICES - 1;
    Epilogue epilogue{product};
    if (kLoadsEarly && finishes) epilogue.load(work, warp);
    if (kChained && !kLoadsEarly && finishes)
      product.prefetch_row(work.tokens, work.first_row + row);
    const int stages = (work.end_stage - first + SLICES - 1) / SLICES;
    const u32 skew0 = skew_of(product, work.tokens, work.first_row + row),
              skew1 = skew_of(product, work.tokens, work.first_row + row + 1);
    bool general = false;
    const Share share{product, work.tokens,    first, stages, warp,
                      row,     {skew0, skew1}, turns, general};
    Accumulators acc = {};
    pin(acc);
    multiply_tile<WIDTHS>(acc, pipeline, cursor, share);
    if (kHasGeneralBlocks && __any_sync(~0u, general))
      add_general_blocks<TOKENS / 8, LOOP == 1>(
          acc, product, work.tokens, {x, x_k}, work.first_row + row, first * kStageBlocks,
          work.end_stage * kStageBlocks,
          [&](u32 block) { return (block / kStageBlocks - first) % SLICES == 0; });
    if (!kLoadsEarly && finishes) epilogue.load(work, warp);
    if constexpr (kChained) pass_along(acc, pipeline, turn, parity ^= 1);
    if (!finishes) return;
    float reduced[4 * kShare] = {};
    if constexpr (!kPersistent) reduce(reduced, pipeline, warp, acc);
    float* totals = kPersistent ? acc : reduced;
    if (BALANCE != waves) {
      if (work.first_stage > 0) return fixup.contribute(totals);
      if (contributors) fixup.collect(totals, contributors);
    }
    if constexpr (STAGED) {
      stage_results(pipeline, cursor.tokens, warp, epilogue, acc);
    } else {
#pragma unroll
      for (int group = 0; group < kShare; ++group) {
        if (kHasWidths && group >= 8 && group % 2 == 0 && 8 * group >= work.tokens.count) break;
        epilogue.store(group, totals + 4 * group);
      }
    }
  });
}
