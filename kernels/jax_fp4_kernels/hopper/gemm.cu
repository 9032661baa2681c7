// hopper_gemm: many tokens times FP4 weights, on wgmma.
//
// Ownership: a block takes tiles of kRows rows by TOKENS tokens in turn. In its last warpgroup one
//   warp loads and three help (pipeline.cuh). The others consume: ROW_GROUPS of 64 rows each, times
//   WAYS that take the stages in turn. SPLITS blocks of a cluster share a tile's K too. All these
//   parts add their sums through shared memory, in a fixed order.
// Why fast: weights stay packed until they are in registers, and each is decoded once a tile.
// Limits: rows of codes and of activations are multiples of 16 bytes. With more than one part the
//   grid has a cluster for every tile, since the reduction overwrites the pipeline.
#if LOOP == 0
#include "hopper/mainloop_ordered.cuh"
#elif LOOP == 1
#include "hopper/mainloop_permuted.cuh"
#else
#include "hopper/mainloop_fp8.cuh"
#endif

constexpr int kRowWarps = 4 * ROW_GROUPS;
constexpr int kConsumerWarps = kRowWarps * WAYS;
constexpr int kParts = SPLITS * WAYS;

// Tiles run through bands of kBand token tiles, so that a wave shares both operands in L2.
template <class Visit>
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
    if (kParts > 1) return;
  }
}

// One row's scales for a stage. Their rows are too loosely aligned for the copy engine. Scales past
// the end of K become zero.
__device__ inline void copy_scales(u32* to, const u8* row, int first, int blocks) {
  constexpr int kBytes = LAYOUT == plain && SCALE_ALIGNMENT >= kStageBlocks ? kStageBlocks : 4;
  const int skew = kSkewedScales ? reinterpret_cast<u64>(row) % 4 : 0;
#pragma unroll
  for (int i = 0; i < 4 * kScaleWords; i += kBytes) {
    const int inside =
        SCALE_ALIGNMENT >= kStageBlocks ? kBytes : min(max(blocks + skew - first - i, 0), kBytes);
    copy_bytes<kBytes>(to + i / 4, row - skew + Product::scale_column(inside ? first + i : 0),
                       inside);
  }
}

__device__ inline void load_tile(Pipeline& pipeline, Cursor& cursor, const Product& product,
                                 const Work& work, const TensorMap& x, const TensorMap& w) {
  const int lane = threadIdx.x % 32, x_matrices = product.x_batched ? product.batch : 1;
  const u8* scales[kRows / 32];
#pragma unroll
  for (int i = 0; i < kRows / 32; ++i) scales[i] = work.scales(product, 32 * i + lane);
#pragma unroll 1
  for (int step = work.first_stage; step < work.end_stage; ++step, cursor.advance()) {
    Stage& stage = pipeline.stages[cursor.index];
    Barrier& loaded = pipeline.loaded[cursor.index];
    pipeline.empty[cursor.index].wait(cursor.parity ^ 1);
    if (elect_one()) {
      loaded.arrive_expecting(sizeof stage.x + sizeof stage.w);
      copy_box(stage.w, w, step * kRowBytes, work.first_row, product.w_matrix(work.tokens), loaded);
#pragma unroll
      for (int i = 0; i < TERMS * kBoxes; ++i)
        copy_box(stage.x[i / kBoxes][i % kBoxes], x, step * STAGE_K + i % kBoxes * kBoxK,
                 work.tokens.first, i / kBoxes * x_matrices + product.x_matrix(work.tokens),
                 loaded);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kRows / 32; ++i)
      copy_scales(stage.scales[32 * i + lane], scales[i], step * kStageBlocks, product.blocks);
    loaded.arrive_after_copies();
  }
}

__device__ inline void prepare_tile(Pipeline& pipeline, Cursor& cursor, const Product& product,
                                    const Work& work) {
#if DERIVED_WORDS
  const int helper = threadIdx.x - 32 * (kConsumerWarps + 1);
#pragma unroll 1
  for (int step = work.first_stage; step < work.end_stage; ++step, cursor.advance()) {
    pipeline.loaded[cursor.index].wait(cursor.parity);
    prepare_stage(pipeline, cursor.index, product, work, step, helper);
    pipeline.ready[cursor.index].arrive();
  }
#endif
}

// A consumer thread's sums come in groups of four: two rows by two tokens, every eighth token.
struct Epilogue {
  const Product& product;
  RowPair rows;
  float token_scales[(TOKENS + 31) / 32];  // spread over the lanes
  u8* first_result;
  int tokens_left;

  __device__ Epilogue(const Product& product, const Work& work, int row)
      : product(product), rows(product.row_pair(work.tokens, work.first_row + row)) {
#pragma unroll
    for (int i = 0; 32 * i < TOKENS; ++i)
      token_scales[i] = product.token_scale(work.tokens, 32 * i + threadIdx.x % 32);
    first_result = product.result_at(work.tokens, threadIdx.x % 4 * 2, rows.first);
    tokens_left = rows.first < product.n ? work.tokens.count - threadIdx.x % 4 * 2 : 0;
  }

  __device__ void store(int group, const float* sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 8 * group + i;
      const float scale =
          X_GLOBAL ? __shfl_sync(~0u, token_scales[group / 4], token % 32 + threadIdx.x % 4 * 2)
                   : 1.f;
      product.store(first_result + u64(u32(product.n)) * u32(token * kOutBytes),
                    token < tokens_left, scale, rows, sums[i] * kShortfall,
                    sums[2 + i] * kShortfall);
    }
  }
};

__device__ inline void sync_parts() { SPLITS > 1 ? sync_cluster() : sync_block(); }

// Each warp deals its groups of sums round the parts; the warp with the same rows there adds and
// stores them.
__device__ inline void reduce_and_store(Pipeline& pipeline, int warp, const Epilogue& epilogue,
                                        const Sums& sums) {
  constexpr int kGroups = TOKENS / 8, kShare = (kGroups + kParts - 1) / kParts;
  const u32 row_warp = warp % kRowWarps, me = blockIdx.x % SPLITS * WAYS + warp / kRowWarps;
  const auto inbox = [&](u32 owner, int group, u32 from) {
    const u32 slot =
        ((owner % WAYS * kRowWarps + row_warp) * kShare + group % kShare) * kParts + from;
    return reinterpret_cast<float4*>(pipeline.stages) + 32 * slot + threadIdx.x % 32;
  };

  const int my_first = (me + kParts - row_warp % kParts) % kParts * kShare;
  if (SPLITS > 1 && elect_one())
    pipeline.delivered[warp].arrive_expecting(max(min(kGroups - my_first, kShare), 0) *
                                              (kParts - 1) * 512);

  sync_parts();  // every part has drained its pipeline
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const u32 owner = (row_warp + group / kShare) % kParts;
    const float a = sums[4 * group], b = sums[4 * group + 1], c = sums[4 * group + 2],
                d = sums[4 * group + 3];
    if (owner == me) continue;
    if (SPLITS == 1) *inbox(owner, group, me) = make_float4(a, b, c, d);
    if (SPLITS > 1)
      send_to_block(owner / WAYS, inbox(owner, group, me),
                    pipeline.delivered[owner % WAYS * kRowWarps + row_warp], a, b, c, d);
  }
  SPLITS > 1 ? pipeline.delivered[warp].wait(0) : sync_block();

#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    if (group / kShare * kShare != my_first) continue;
    float total[4] = {sums[4 * group], sums[4 * group + 1], sums[4 * group + 2],
                      sums[4 * group + 3]};
#pragma unroll
    for (int other = 1; other < kParts; ++other) {
      const float4 part = *inbox(me, group, (me + other) % kParts);
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    epilogue.store(group, total);
  }
}

extern "C" __global__ void __launch_bounds__(32 * kConsumerWarps + 128, 1)
    hopper_gemm(const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap w_map,
                PRODUCT_PARAMETERS) {
  extern __shared__ __align__(1024) u8 memory[];
  static_assert(sizeof(Pipeline) <= SHARED_BYTES);
  Pipeline& pipeline = *static_cast<Pipeline*>(
      __cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0)));
  const Product product = PRODUCT;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  if (elect_one()) {  // The lanes of a warp would take turns at these, so each warp does a few.
    if (warp == kConsumerWarps) prefetch_descriptor(w_map), prefetch_descriptor(x_map);
#pragma unroll 1
    for (int i = warp; i < STAGES; i += kConsumerWarps + 4) {
      pipeline.loaded[i].init(1 + 32);
      if (kHelpers) pipeline.ready[i].init(kHelpers);
      pipeline.empty[i].init(32 * kRowWarps);
    }
    if (SPLITS > 1 && warp < kConsumerWarps) pipeline.delivered[warp].init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  wait_for_earlier_kernels();

  Cursor cursor;
  if (warp >= kConsumerWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    each_tile(product, [&](const Work& work) {
      warp == kConsumerWarps ? load_tile(pipeline, cursor, product, work, x_map, w_map)
                             : prepare_tile(pipeline, cursor, product, work);
      if (kParts > 1) sync_parts();  // as in reduce_and_store
      if (kParts > 1 && SPLITS == 1) sync_block();
    });
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    const int row = consumer_row(), way = WAYS > 1 ? warp / kRowWarps : 0;
    cursor.advance(way);
    each_tile(product, [&](const Work& work) {
      const Epilogue epilogue(product, work, row);
      const int first = work.first_stage + way;
      const int stages = (work.end_stage - first + WAYS - 1) / WAYS;
      const u32 skew0 = work.skew(product, row), skew1 = work.skew(product, row + 1);
      const Share share{product, work.tokens, first, stages, row, {skew0, skew1}};
      Sums sums = {};
      pin(sums);
      multiply_stages(sums, pipeline, cursor, share);
      if constexpr (kParts > 1) return reduce_and_store(pipeline, warp, epilogue, sums);
#pragma unroll
      for (int group = 0; group < TOKENS / 8; ++group) epilogue.store(group, sums + 4 * group);
    });
  }
}
