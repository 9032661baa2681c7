// hopper_gemm and hopper_dgrad: many rows of activations times FP4 weights, with wgmma and TMA. See
// config.cuh.
//
// Ownership: a CTA takes tiles of BLOCK_M rows by BLOCK_N columns (common/schedule.cuh). Its last
//   warpgroup is the producer (producer.cuh), and the others are consumers with 64 columns each.
//   K_SLICES sets of consumers take the stages in turn (sliced-K), and K_SPLITS CTAs of a cluster
//   divide a tile's K further (split-K). All these parts add their sums through shared memory, in a
//   fixed order (epilogue.cuh). Without split-K, two CTAs may share their activations instead.
// Why fast: weights stay packed until they are in registers, where wgmma takes them as its first
//   operand. Each is decoded once for each tile, while the tensor cores work on the ones before.
// Limits: stored rows of codes and rows of activations are multiples of 16 bytes, and the weights
//   are in the plain or blocked layout. With split-K, the grid has a cluster for every tile.
#include "cuda/gemm_sm90/config.cuh"
#if MAINLOOP == MAINLOOP_ORDERED
#include "cuda/gemm_sm90/mainloop_ordered.cuh"
#elif MAINLOOP == MAINLOOP_PERMUTED
#include "cuda/gemm_sm90/mainloop_permuted.cuh"
#elif MAINLOOP == MAINLOOP_FP8
#include "cuda/gemm_sm90/mainloop_fp8.cuh"
#else
#include "cuda/gemm_sm90/mainloop_transposed.cuh"
#endif
#include "cuda/gemm_sm90/epilogue.cuh"
#include "cuda/gemm_sm90/producer.cuh"

constexpr int kHeights[] = {TILE_HEIGHTS};
constexpr bool kHasHeights = kHeights[0] < BLOCK_M;
using CtaTiles = Tiles<kHasHeights>;

// Runs the shortest of the compiled main loops that has room for the tile's rows.
template <int kHeight, int... kTaller>
__device__ inline void multiply_tile(Accumulators& acc, Pipeline& pipeline, ConsumerState& state,
                                     const ThreadWork& my_work) {
  if constexpr (kHeight < BLOCK_M) {
    if (my_work.rows.count > kHeight)
      return multiply_tile<kTaller...>(acc, pipeline, state, my_work);
  }
  multiply_stages(reinterpret_cast<float (&)[kHeight / 2]>(acc), pipeline, state, my_work);
}

// Calls `visit(work, contributors)` for this CTA's part of each of its tiles.
template <bool kOnlyFirst = false, class Visit>
__device__ inline void each_tile(const CtaTiles& tiles, u32 fixup_stages, Visit visit) {
  const u32 stages = B_TRANSPOSED ? (tiles.product.stored_rows + BLOCK_K - 1) / BLOCK_K
                                  : (tiles.product.scale_blocks + kStageScales - 1) / kStageScales;
  Work work;
  if (!kPersistent) {
    const u32 tile = blockIdx.x / K_SPLITS, split = blockIdx.x % K_SPLITS;
    if (GROUPED && tile >= tiles.count()) return;
    tiles.locate(tile, work);
    work.first_stage = stages * split / K_SPLITS, work.end_stage = stages * (split + 1) / K_SPLITS;
    return visit(work, 0);
  }
  for (TileScheduler<CtaTiles> scheduler(tiles, stages, fixup_stages); scheduler.next(work);) {
    visit(work, scheduler.contributors(work));
    if (kOnlyFirst) return;
  }
}

// `each_tile` for a producer warp, which must also join the cluster's barrier in `reduce`.
template <class Visit>
__device__ inline void produce(const CtaTiles& tiles, u32 fixup_stages, Visit visit) {
  each_tile(tiles, fixup_stages, [&](const Work& work, u32) {
    visit(work);
    if (K_SPLITS > 1) sync_cluster();
  });
}

// The kernel takes the tensor maps that `_tensor_maps` in plan.py lists. Some exist only for some
// problems, and `a_map` stands in for those that do not.
#define MAP(name) const __grid_constant__ TensorMap name,
#define FURTHER_B_MAP(i) MAP(b_map##i)
#define FURTHER_OUT_MAP(i) MAP(out_map##i)
#define B_MAP_ADDRESS(i) , &b_map##i
#define OUT_MAP_ADDRESS(i) , &out_map##i
#if HALVES_IN_TWO_BOXES
#define EACH_FURTHER_B_MAP(X) X(1)
#else
#define EACH_FURTHER_B_MAP EACH_FURTHER_RESULT
#endif

// clang-format off
extern "C" __global__ void __launch_bounds__(32 * kConsumerWarps + 128, 1)
    KERNEL_NAME(MAP(a_map) MAP(b_map) EACH_FURTHER_B_MAP(FURTHER_B_MAP)
#if !GROUPED
                MAP(last_a_map)
#endif
#if TMA_STORE
                MAP(out_map) EACH_FURTHER_RESULT(FURTHER_OUT_MAP)
#endif
#if TMA_INPUT >= 0
                MAP(input_map)
#endif
                PRODUCT_PARAMETERS, const u8* a, u64* flags, u32 a_pitch, u32 fixup_stages) {
  // clang-format on
  const WeightMaps b_maps{{&b_map EACH_FURTHER_B_MAP(B_MAP_ADDRESS)}};
#if GROUPED
  const TensorMap& last_a_map = a_map;
#endif
#if TMA_STORE
  const Maps<kParts> out_maps{{&out_map EACH_FURTHER_RESULT(OUT_MAP_ADDRESS)}};
#else
  const Maps<kParts> out_maps{{&a_map}};
#endif
#if TMA_INPUT < 0
  const TensorMap& input_map = a_map;
#endif
  extern __shared__ __align__(1024) u8 memory[];
  static_assert(sizeof(Pipeline) <= SHARED_BYTES);
  Pipeline& pipeline = *static_cast<Pipeline*>(
      __cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0)));
  const Product all = PRODUCT;
  const CtaTiles tiles{all, pipeline.groups};
  const Fixup<32 * kSliceWarps, kFragments, kScaleThreads == 0> fixup{flags};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  if (!GROUPED && warp < kConsumerWarps)
    each_tile<true>(tiles, fixup_stages,
                    [&](const Work& work, u32) { fetch_first_weights(all.part(work.part), work); });
  if (elect_one()) {
    if (warp < kConsumerWarps) pipeline.init(warp);
#pragma unroll
    for (int i = 0; i < kWeightMaps; ++i)
      if (warp == kConsumerWarps) prefetch_descriptor(b_maps[i]);
    if (warp == kConsumerWarps + 1) prefetch_descriptor(a_map);
    if (!GROUPED && warp == kConsumerWarps + 2) prefetch_descriptor(last_a_map);
  }
  if (GROUPED && warp == kConsumerWarps + 2) {
    if (!HAS_PREDECESSOR) wait_for_earlier_kernels();
    pipeline.groups.build(all.groups());
  }
#if MAINLOOP == MAINLOOP_FP8
  if (B_FORMAT == nvfp4) build_e4m3_tables(pipeline);
#endif
  __syncthreads();
  if (CLUSTER_N > 1) sync_cluster();  // The peer's barriers must be initialised too.
  if (!HAS_PREDECESSOR || warp != kConsumerWarps) wait_for_earlier_kernels();
  if (HAS_SUCCESSOR && warp == 0) start_next_kernel();

  // The producer's warps load the weights, load the activations, and prepare the scales. If the
  // main loop needs no prepared scales, the third warp handles Stream-K's flags instead.
  if (warp >= kConsumerWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    PipelineState<B_STAGES> state;
    if (warp == kConsumerWarps) {
      produce(tiles, fixup_stages, [&](const Work& work) {
        load_weights(pipeline, state, all.part(work.part), work, b_maps);
      });
    } else if (warp == kConsumerWarps + 1) {
      ActivationLoader loader{pipeline, a_map, last_a_map, input_map, out_maps};
      produce(tiles, fixup_stages, [&](const Work& work) {
        if (elect_one()) loader.load(all, work);
        __syncwarp();
      });
      if (elect_one()) loader.finish();
    } else if (SCHEDULE != data_parallel && kScaleThreads == 0) {
      if (warp == kConsumerWarps + 2)
        each_tile(tiles, fixup_stages,
                  [&](const Work& work, u32 count) { fixup.handle_flags(work, count); });
    } else {
      produce(tiles, fixup_stages, [&](const Work& work) {
        prepare_weights(pipeline, state, all.part(work.part), work);
      });
    }
    return;
  }

  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
  const int column = keep_in_register(consumer_column(warp, threadIdx.x % 32)),
            slice = K_SLICES > 1 ? warp / kSliceWarps : 0;
  // `turn` is the number of a tile's stages that come before this slice's first.
  u32 turn = slice, phase = 1;
  ConsumerState state;
  state.advance(slice);
  PingPong ping_pong(pipeline, warp / 4);
  each_tile(tiles, fixup_stages, [&](const Work& work, u32 contributors) {
    const Product product = all.part(work.part);
    const int first = work.first_stage + turn;
    turn = (turn + work.first_stage - work.end_stage) % K_SLICES;
    const bool finishes = !kChained || turn == K_SLICES - 1;
    Epilogue epilogue{product, work.rows};
    if (kLoadsEarly && finishes) epilogue.load(work, warp);
    if (M_SUBTILES == 1 && !kLoadsEarly && finishes)
      product.prefetch_column(work.rows, work.first_column + column);
    const int stages = (work.end_stage - first + K_SLICES - 1) / K_SLICES;
    const u32 misalignment0 = scale_misalignment(product, work.rows, work.first_column + column),
              misalignment1 =
                  scale_misalignment(product, work.rows, work.first_column + column + 1);
    bool skipped = false;
    const ThreadWork my_work{
        product,   work.rows, first, stages, warp, column, {misalignment0, misalignment1},
        ping_pong, skipped};
    Accumulators acc = {};
    pin(acc);
#if MAINLOOP == MAINLOOP_FP8  // It chooses the height itself, since its slow path has only one.
    multiply_stages(acc, pipeline, state, my_work);
#else
    multiply_tile<TILE_HEIGHTS>(acc, pipeline, state, my_work);
#endif
    if (kChecksScaleRange && __any_sync(~0u, skipped))
      add_skipped_blocks<BLOCK_M / 8, MAINLOOP == MAINLOOP_PERMUTED>(
          acc, product, work.rows, {a, a_pitch}, work.first_column + column, first * kStageScales,
          work.end_stage * kStageScales,
          [&](u32 block) { return (block / kStageScales - first) % K_SLICES == 0; });
    if (!kLoadsEarly && finishes) epilogue.load(work, warp);
    if constexpr (kChained) chain_reduce(acc, pipeline, turn, phase ^= 1);
    if (!finishes) return;
    float reduced[4 * kOwnedFragments] = {};
    if constexpr (!kPersistent) reduce(reduced, pipeline, warp, acc);
    float* totals = kPersistent ? acc : reduced;
    if (SCHEDULE != data_parallel) {
      if (work.first_stage > 0) return fixup.contribute(totals);
      if (contributors) fixup.collect(totals, contributors);
    }
    if constexpr (TMA_STORE) {
      store_through_tma(pipeline, state.a, warp, epilogue, acc);
    } else {
#pragma unroll
      for (int fragment = 0; fragment < kOwnedFragments; ++fragment) {
        if (kHasHeights && fragment >= 8 && fragment % 2 == 0 && 8 * fragment >= work.rows.count)
          break;
        epilogue.store(fragment, totals + 4 * fragment);
      }
    }
  });
  // This comes last because its loop depends on the lane. ptxas would treat all the code after it
  // as divergent, and would no longer use uniform registers in the main loop.
  pipeline.groups.write_rest(all, 32 * kConsumerWarps);
}
