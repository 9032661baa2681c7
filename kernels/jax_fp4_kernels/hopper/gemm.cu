// hopper_gemm: many tokens times FP4 weights, on wgmma.
//
// Ownership: a block takes tiles of kRows rows by TOKENS tokens in turn. Its last warpgroup
//   produces: one warp drives the copy engine, and three convert scales, whose rows are too loosely
//   aligned for it. The CONSUMERS warpgroups decode their own rows into registers and multiply.
//   A cluster is PAIR blocks that share activations by multicast, times SPLITS blocks that share
//   a tile's K and add their sums through each other's shared memory, in a fixed order.
// Why fast: weights stay packed until they are in registers, and each is decoded once a tile.
// Limits: rows of codes and of activations are multiples of 16 bytes. With splits, the grid has
//   a cluster for every tile, since the reduction overwrites the pipeline.
#if X_IS_FP8
#include "hopper/mainloop_fp8.cuh"
#else
#include "hopper/mainloop_bf16.cuh"
#endif

constexpr int kConsumerWarps = 4 * CONSUMERS;

// This block's part of one tile.
struct Work {
  Tokens tokens;
  int first_row;
  int first_stage, end_stage;
};

struct Schedule {
  const Product& product;
  u32 rank;

  // Tiles run through bands of kBand token tiles, so that a wave shares both operands in L2.
  template <class Visit>
  __device__ void each_tile(Visit visit) const {
    constexpr u32 kBand = 4;
    const u32 columns = (product.n + PAIR * kRows - 1) / (PAIR * kRows);
    const u32 slots = GROUPED ? product.slots : product.slots * product.batch;
    const u32 stages = (product.blocks + kStageBlocks - 1) / kStageBlocks;
    const u32 cluster = PAIR * SPLITS, split = rank / PAIR;
    for (u32 tile = blockIdx.x / cluster; tile < slots * columns; tile += gridDim.x / cluster) {
      const u32 band = tile / (kBand * columns) * kBand, within = tile - band * columns;
      const u32 height = min(kBand, slots - band);
      Work work{product.tokens(band + within % height), int((within / height * PAIR + rank % PAIR) * kRows)};
      if (GROUPED && work.tokens.count == 0) continue;
      if (!GROUPED || work.tokens.matrix >= 0)
        work.first_stage = stages * split / SPLITS, work.end_stage = stages * (split + 1) / SPLITS;
      visit(work);
      if (SPLITS > 1) return;
    }
  }
};

__device__ inline void copy_tile(Pipeline& pipeline, Cursor& cursor, const Product& product, const Work& work,
                                 const TensorMap& x, const TensorMap& w, u32 rank) {
  const int x_matrices = product.x_batched ? product.batch : 1;
  const int share = rank % PAIR * (TOKENS / PAIR);
  for (int step = work.first_stage; step < work.end_stage; ++step, cursor.advance()) {
    Stage& stage = pipeline.stages[cursor.index];
    Barrier& full = pipeline.full[cursor.index];
    pipeline.empty[cursor.index].wait(cursor.parity ^ 1);
    if (threadIdx.x % 32 == 0) {
      full.arrive_expecting(sizeof stage.x + sizeof stage.w);
      copy_box(stage.w, w, step * kRowBytes, work.first_row, product.w_matrix(work.tokens), full);
#pragma unroll
      for (int i = 0; i < TERMS * kBoxes; ++i) {
        u8* to = stage.x[i / kBoxes][i % kBoxes] + share * 128;
        const int k = step * STAGE_K + i % kBoxes * kBoxK, token = work.tokens.first + share;
        const int matrix = i / kBoxes * x_matrices + product.x_matrix(work.tokens);
        if (PAIR == 1) copy_box(to, x, k, token, matrix, full);
        if (PAIR == 2) copy_box_to_blocks(to, x, k, token, matrix, full, 3 << (rank & ~1));
      }
    }
    __syncwarp();
  }
}

// Sixteen scale bytes of one row. Loading them starts nothing that waits for the load.
struct ScaleRun {
  u32 words[5];
  u32 skew;

  __device__ void load(const u8* row, int first, int blocks) {
    const u8* from = row + Product::scale_column(first);
    if (WHOLE_RUNS && LAYOUT == plain) {
      asm volatile("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "l"(from));
      return;
    }
    skew = reinterpret_cast<u64>(from) % 4;
#pragma unroll
    for (int i = 0; i < (LAYOUT == plain ? 5 : 4); ++i)
      if (first + 4 * i < blocks + int(skew))
        words[i] = *reinterpret_cast<const u32*>(from - skew + Product::scale_column(4 * i));
  }

  __device__ u32 byte(int i) const {
    const bool aligned = WHOLE_RUNS || LAYOUT != plain;
    const u32 word = aligned ? words[i / 4] : __funnelshift_r(words[i / 4], words[i / 4 + 1], 8 * skew);
    return word >> i % 4 * 8 & 0xFF;
  }
};

__device__ inline void convert_tile_scales(Pipeline& pipeline, Cursor& cursor, const Product& product,
                                           const Work& work, int thread) {
  constexpr int kThreads = 32 * kScaleWarps, kMine = (kRows + kThreads - 1) / kThreads;
  constexpr int kRunStages = 16 / kStageBlocks;
  ScaleRun now[kMine], next[kMine];
  const auto load = [&](int step) {
    if (step >= work.end_stage) return;
#pragma unroll
    for (int i = 0; i < kMine; ++i) {
      const int row = min(work.first_row + min(thread + i * kThreads, kRows - 1), product.n - 1);
      next[i].load(product.scales_of(work.tokens) + product.scale_row(row), step * kStageBlocks, product.blocks);
    }
  };
  int base = work.first_stage / kRunStages * kRunStages;
  for (load(base); base < work.end_stage; base += kRunStages) {
#pragma unroll
    for (int i = 0; i < kMine; ++i) now[i] = next[i];
    load(base + kRunStages);
#pragma unroll
    for (int part = 0; part < kRunStages; ++part) {
      if (base + part < work.first_stage || base + part >= work.end_stage) continue;
      const int blocks_left = product.blocks - (base + part) * kStageBlocks;
      pipeline.empty[cursor.index].wait(cursor.parity ^ 1);
      bool unusual = false;
#pragma unroll
      for (int i = 0; i < kMine; ++i) {
        if (thread + i * kThreads >= kRows) continue;
        u32 bytes[kStageBlocks];
#pragma unroll
        for (int j = 0; j < kStageBlocks; ++j)  // past K the codes are zero; any scale of this row will do
          bytes[j] = WHOLE_RUNS || j == 0 || j < blocks_left ? now[i].byte(part * kStageBlocks + j) : bytes[0];
        RowScales scales{};
        unusual |= convert_scales(bytes, scales);
        pipeline.stages[cursor.index].scales[thread + i * kThreads] = scales;
      }
      if (FORMAT == mxfp4) {
        unusual = __any_sync(~0u, unusual);
        if (thread % 32 == 0) reinterpret_cast<u32*>(&pipeline.unusual[cursor.index])[thread / 32] = unusual;
      }
      pipeline.full[cursor.index].arrive();
      cursor.advance();
    }
  }
}

// A consumer thread's sums come in groups of four: two rows by two tokens, every eighth token.
struct Epilogue {
  const Product& product;
  RowPair rows[ROW_TILES];
  float token_scales[(TOKENS + 31) / 32];  // spread over the lanes
  u8* first_result;
  int tokens_left;

  __device__ Epilogue(const Product& product, const Work& work, int row) : product(product) {
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i) rows[i] = product.row_pair(work.tokens, work.first_row + row + 16 * i);
#pragma unroll
    for (int i = 0; 32 * i < TOKENS; ++i) token_scales[i] = product.token_scale(work.tokens, 32 * i + threadIdx.x % 32);
    first_result = product.result_at(work.tokens, threadIdx.x % 4 * 2, rows[0].first);
    tokens_left = work.tokens.count - threadIdx.x % 4 * 2;
  }

  __device__ void store(int tile, int group, const float* sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 8 * group + i;
      const float scale = X_GLOBAL ? __shfl_sync(~0u, token_scales[group / 4], token % 32 + threadIdx.x % 4 * 2) : 1.f;
      u8* at = first_result + u64(u32(product.n)) * u32(token * kOutBytes) + 16 * tile * kOutBytes;
      product.store(at, token < tokens_left && rows[tile].first < product.n, scale, rows[tile],
                    sums[i] * kShortfall, sums[2 + i] * kShortfall);
    }
  }
};

// Each warp deals its groups of sums round the splits; the same warp there adds and stores them.
__device__ inline void reduce_and_store(Pipeline& pipeline, u32 rank, const Epilogue& epilogue, const Sums& sums) {
  constexpr int kGroups = TOKENS / 8, kCount = ROW_TILES * kGroups, kRounds = (kCount + SPLITS - 1) / SPLITS;
  const u32 me = rank / PAIR, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  float4* inbox = reinterpret_cast<float4*>(pipeline.stages) + warp * kRounds * SPLITS * 32 + threadIdx.x % 32;

  sync_cluster();  // every block has drained its pipeline
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const u32 owner = (warp + i / kRounds) % SPLITS;
    if (owner != me)
      store_in_block(inbox + (i % kRounds * SPLITS + me) * 32, owner * PAIR + rank % PAIR,
                     sums[i / kGroups] + i % kGroups * 4);
  }
  sync_cluster();

#pragma unroll
  for (int share = 0; share < SPLITS; ++share) {
    if ((warp + share) % SPLITS != me) continue;
#pragma unroll
    for (int i = share * kRounds; i < min((share + 1) * kRounds, kCount); ++i) {
      const float* own = sums[i / kGroups] + i % kGroups * 4;
      float total[4] = {own[0], own[1], own[2], own[3]};
#pragma unroll
      for (int other = 1; other < SPLITS; ++other) {
        const float4 part = inbox[(i % kRounds * SPLITS + (me + other) % SPLITS) * 32];
        total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
      }
      epilogue.store(i / kGroups, i % kGroups, total);
    }
  }
}

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), RESIDENT)
    hopper_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w, PRODUCT_PARAMETERS) {
  extern __shared__ __align__(1024) u8 memory[];
  Pipeline& pipeline = *static_cast<Pipeline*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0)));
  static_assert(sizeof(Pipeline) <= SHARED_BYTES);
  const Product product = PRODUCT;
  const Schedule schedule{product, blockIdx.x % (PAIR * SPLITS)};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  if (threadIdx.x == 32 * kConsumerWarps) prefetch_descriptor(w), prefetch_descriptor(x);
  if (threadIdx.x < STAGES) {
    pipeline.full[threadIdx.x].init(1 + 32 * kScaleWarps);
    pipeline.empty[threadIdx.x].init(PAIR * kConsumerWarps);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  PAIR == 2 ? sync_cluster() : __syncthreads();
  wait_for_earlier_kernels();

  Cursor cursor;
  if (warp >= kConsumerWarps) {
#if CONSUMER_REGISTERS
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
#endif
    schedule.each_tile([&](const Work& work) {
      if (warp == kConsumerWarps) {
        copy_tile(pipeline, cursor, product, work, x, w, schedule.rank);
      } else {
        convert_tile_scales(pipeline, cursor, product, work, threadIdx.x - 32 * (kConsumerWarps + 1));
      }
      if (SPLITS > 1) sync_cluster(), sync_cluster();  // those of reduce_and_store
    });
  } else {
#if CONSUMER_REGISTERS
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
#endif
    const int row = consumer_row();
    schedule.each_tile([&](const Work& work) {
      const Epilogue epilogue(product, work, row);
      Sums sums = {};
#pragma unroll
      for (auto& tile : sums) pin(tile);
      multiply_stages(sums, pipeline, cursor, work.end_stage - work.first_stage, schedule.rank, row);
      if constexpr (SPLITS > 1) return reduce_and_store(pipeline, schedule.rank, epilogue, sums);
#pragma unroll
      for (int group = 0; group < TOKENS / 8; ++group)
#pragma unroll
        for (int i = 0; i < ROW_TILES; ++i) epilogue.store(i, group, sums[i] + 4 * group);
    });
  }
  if (PAIR == 2 && SPLITS == 1) sync_cluster();  // the other block may still arrive on our barriers
}
