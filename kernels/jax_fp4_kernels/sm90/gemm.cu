// hopper_gemm: many tokens times FP4 weights, on wgmma.
//
// Ownership: a block takes tiles of kRows rows by TOKENS tokens in turn. Its last warpgroup loads
//   (loaders.cuh). The others consume: ROW_GROUPS of 64 rows each, times WAYS that take the stages
//   in turn. SPLITS blocks of a cluster share a tile's K too. All these parts add their sums
//   through shared memory, in a fixed order (epilogue.cuh).
// Why fast: weights stay packed until they are in registers, and each is decoded once a tile.
// Limits: rows of codes and of activations are multiples of 16 bytes. With more than one part the
//   grid has a cluster for every tile, since the reduction overwrites the pipeline.
#if LOOP == 0
#include "sm90/mainloop_ordered.cuh"
#elif LOOP == 1
#include "sm90/mainloop_permuted.cuh"
#else
#include "sm90/mainloop_fp8.cuh"
#endif
#include "sm90/epilogue.cuh"
#include "sm90/loaders.cuh"

// Tiles run through bands of kBand token tiles, so that a wave shares both operands in L2.
template <bool kOnlyFirst = false, class Visit>
__device__ inline void each_tile(const Product& product, Visit visit) {
  constexpr u32 kBand = 4;
  const u32 columns = (product.n + kRows - 1) / kRows;
  const u32 slots = GROUPED ? product.slots : product.slots * product.batch;
  const u32 stages = (product.blocks + kStageBlocks - 1) / kStageBlocks,
            split = blockIdx.x % SPLITS;
  for (u32 tile = blockIdx.x / SPLITS; tile < slots * columns; tile += gridDim.x / SPLITS) {
    u32 slot = 0, column = tile;
    if (slots > 1) {
      const u32 band = tile / (kBand * columns) * kBand, within = tile - band * columns;
      const u32 height = min(kBand, slots - band);
      slot = band + within % height, column = within / height;
    }
    Work work{product.tokens(slot), int(column * kRows)};
    if (GROUPED && work.tokens.count == 0) continue;
    if (!GROUPED || work.tokens.matrix >= 0)
      work.first_stage = stages * split / SPLITS, work.end_stage = stages * (split + 1) / SPLITS;
    visit(work);
    if (kParts > 1 || kOnlyFirst) return;
  }
}

template <class Visit>
__device__ inline void produce(const Product& product, Visit visit) {
  each_tile(product, [&](const Work& work) {
    visit(work);
    if (kParts > 1) sync_parts();  // as in reduce_and_store
    if (kParts > 1 && SPLITS == 1) sync_block();
  });
}

extern "C" __global__ void __launch_bounds__(32 * kConsumerWarps + 128, 1)
    hopper_gemm(const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap w_map,
#if STAGED
                const __grid_constant__ TensorMap out_map,
#endif
                PRODUCT_PARAMETERS) {
#if !STAGED
  const TensorMap& out_map = x_map;  // never used
#endif
  extern __shared__ __align__(1024) u8 memory[];
  static_assert(sizeof(Pipeline) <= SHARED_BYTES);
  Pipeline& pipeline = *static_cast<Pipeline*>(
      __cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0)));
  const Product product = PRODUCT;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  if (!GROUPED && !HEAD_START && warp < kConsumerWarps)
    each_tile<true>(product, [&](const Work& work) { fetch_first_weights(product, work, w); });
  if (elect_one()) {
    if (warp < kConsumerWarps) pipeline.init(warp);
    if (warp == kConsumerWarps) prefetch_descriptor(w_map);
    if (warp == kConsumerWarps + 1) prefetch_descriptor(x_map);
  }
  __syncthreads();
  // Behind a launch that converted the activations, the weights need not wait for it.
  if (!CONVERTED || warp != kConsumerWarps) wait_for_earlier_kernels();

  if (warp >= kConsumerWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    Place<STAGES> place;
    if (warp == kConsumerWarps) {
      produce(product,
              [&](const Work& work) { load_weights(pipeline, place, product, work, w_map); });
    } else if (warp == kConsumerWarps + 1) {
      TokenLoader loader{pipeline, x_map, out_map};
      produce(product, [&](const Work& work) {
        if (elect_one()) loader.load(product, work);
        __syncwarp();
      });
      if (elect_one()) loader.finish();
    } else {
      produce(product, [&](const Work& work) { prepare_weights(pipeline, place, product, work); });
    }
    return;
  }

  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
  const int row = keep(consumer_row(warp, threadIdx.x % 32)), way = WAYS > 1 ? warp / kRowWarps : 0;
  Cursor cursor;
  cursor.advance(way);
  Turns turns(pipeline, warp / 4);
  each_tile(product, [&](const Work& work) {
    Epilogue epilogue{product};
    if (PIECES == 1) epilogue.load(work, warp);  // Early, if there are registers to hold it.
    const int first = work.first_stage + way;
    const int stages = (work.end_stage - first + WAYS - 1) / WAYS;
    const u32 skew0 = work.skew(product, row), skew1 = work.skew(product, row + 1);
    const Share share{product, work.tokens, first, stages, warp, row, {skew0, skew1}, turns};
    Sums sums = {};
    pin(sums);
    multiply_stages(sums, pipeline, cursor, share);
    if (PIECES > 1) epilogue.load(work, warp);
    if constexpr (kParts > 1) {
      reduce_and_store(pipeline, warp, epilogue, sums);
    } else if constexpr (STAGED) {
      stage_results(pipeline, cursor.tokens, warp, epilogue, sums);
    } else {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) epilogue.store(group, sums + 4 * group);
    }
  });
}
