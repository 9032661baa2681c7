// ampere_gemm: up to a few hundred rows of activations times FP4 weights, with mma.sync. See
// config.cuh.
//
// Ownership: persistent CTAs take tiles of BLOCK_M rows by BLOCK_N columns, whole or by Stream-K
//   (common/schedule.cuh). N_WARPS divide a tile's columns, and K_WARPS divide each stage's K. The
//   latter add their sums through shared memory, in a fixed order.
// Why fast: cp.async keeps several stages in flight, even across the ends of tiles (pipeline.cuh),
//   so many small experts stream as fast as one large matrix. Weights stay packed until they are in
//   registers, and each is decoded once for each tile. A lane takes LANE_WORDS consecutive words of
//   a column, which share their scales, and the activations that match them. The order of K does
//   not matter to mma.sync.
// Limits: stored rows of codes and rows of activations are multiples of 16 bytes, and the weights
//   are in the plain or blocked layout.
#include "cuda/common/fixup.cuh"
#include "cuda/common/lookup.cuh"
#include "cuda/common/out_of_range.cuh"
#include "cuda/gemm_sm80/pipeline.cuh"

// Codes and activations must be paired in the same order. With few rows it is cheaper to reorder
// the activations to match `decode_word`. With more, it is cheaper to decode by lookup, in their
// order.
constexpr bool kLooksUp = A_TERMS * BLOCK_M / 8 >= 2 * kNTiles && !kHardwareDecode<kMmaType>;
constexpr float kRescale =
    kLooksUp ? lookup_rescale<kMmaType>(B_FORMAT) : rescale<kMmaType>(B_FORMAT);
// A step is the words of a column that the K_WARPS multiply at the same time.
constexpr int kStepWords = 4 * LANE_WORDS * K_WARPS;
constexpr int kSteps = BLOCK_K / 8 / kStepWords;
constexpr int kLaneScales = B_FORMAT == nvfp4 && LANE_WORDS == 4 ? 2 : 1;

// A fragment is a lane's four accumulators in a tile of 8 rows by 16 columns. Each of the K_WARPS
// owns every K_WARPS-th fragment, and finishes it in the epilogue.
constexpr int kFragments = kMTiles * kNTiles;
constexpr int kOwnedFragments = (kFragments + K_WARPS - 1) / K_WARPS;

using Accumulators = float[kNTiles][4 * kMTiles];

// A warp's position along N and K, and a lane's position in the warp. Each instance reads the
// thread's indices again. Otherwise the compiler would keep the epilogue's indices in registers
// throughout the main loop.
struct Warp {
  u32 n = __shfl_sync(~0u, threadIdx.x / 32 / K_WARPS, 0);
  u32 k = __shfl_sync(~0u, threadIdx.x / 32 % K_WARPS, 0);
  u32 lane = read_lane_id(), quad = lane / 4, t = lane % 4;

  // The first of a lane's two columns in one of the warp's tiles along N.
  __device__ u32 column(const Work& work, u32 n_tile) const {
    return work.first_column + 16 * (n * kNTiles + n_tile) + 2 * quad;
  }
};

// The offsets within a stage of a lane's operands for the first step, and its lookup tables. The
// swizzles are XORs, so a later word's offset is one of these XORed with a constant.
struct Offsets {
  u32 codes, scales[2], a;
  Lookup<kMmaType> lookup;

  __device__ Offsets(const Product& product, const Work& work) {
    const Warp warp;
    const u32 misalignments[2] = {scale_misalignment(product, work.rows, warp.column(work, 0)),
                                  scale_misalignment(product, work.rows, warp.column(work, 0) + 1)};
    const u32 word = (4 * warp.k + warp.t) * LANE_WORDS, column = 16 * kNTiles * warp.n + warp.quad;
    codes =
        keep_in_register(16 * (column * kBChunks + b_chunk(warp.quad, word / 4)) + word % 4 * 4);
    a = keep_in_register(16 * (warp.quad * kAChunks + a_chunk(warp.quad, word)));
    scales[0] = keep_in_register(column * kScalePitch + misalignments[0] + 8 * word / kScaleBlock);
    scales[1] = kUnalignedScales ? keep_in_register(scales[0] - misalignments[0] + misalignments[1])
                                 : scales[0];
  }
};

template <class Value>
__device__ inline Value read_at(const void* base, u32 offset) {
  return *reinterpret_cast<const Value*>(static_cast<const u8*>(base) + offset);
}

// A lane's codes and scales for one step.
struct Weights {
  u32 codes[kNTiles][2][LANE_WORDS];
  u32 scales[kNTiles][2];

  __device__ Weights(const Stage& stage, const Offsets& at, int step) {
#pragma unroll
    for (int i = 0; i < 2 * kNTiles; ++i) {
      const u32 offset = at.codes ^ 4 * kStepWords * step;
      u32* to = codes[i / 2][i % 2];
      if constexpr (LANE_WORDS == 4) {
        const uint4 words = read_at<uint4>(stage.codes[8 * i], offset);
        to[0] = words.x, to[1] = words.y, to[2] = words.z, to[3] = words.w;
      } else {
        const uint2 words = read_at<uint2>(stage.codes[8 * i], offset);
        to[0] = words.x, to[1] = words.y;
      }
      const u8* scale = stage.scales[8 * i] + 8 * kStepWords * step / kScaleBlock;
      scales[i / 2][i % 2] = kLaneScales == 2 ? read_at<u16>(scale, at.scales[i % 2])
                                              : read_at<u8>(scale, at.scales[i % 2]);
    }
  }

  __device__ u32 largest_scale() const {
    u32 largest = 0;
#pragma unroll
    for (auto& pair : scales) largest = max(largest, max(pair[0], pair[1]));
    return largest;
  }

  __device__ bool has_skipped_blocks() const {
    bool found = false;
#pragma unroll
    for (auto& pair : scales) found |= is_out_of_range(pair[0]) | is_out_of_range(pair[1]);
    return found;
  }

  template <bool kAnyScale>
  __device__ void decode(u32 (&pairs)[2][4], const Lookup<kMmaType>& lookup, int n_tile,
                         int word) const {
    const u32(&scale)[2] = scales[n_tile];
    // Whether one instruction converts the scales of both columns.
    constexpr bool kJoined = kLaneScales == 1 && (B_FORMAT == nvfp4 || kLooksUp);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 bytes = kJoined ? scale[0] + 256 * scale[1] : scale[i];
      const int index = kJoined ? 2 * i : word;
      if constexpr (kLooksUp) {
        const Scaling<kMmaType> scaling(lookup_multipliers<B_FORMAT, kMmaType>(bytes, 0));
        lookup.eight(codes[n_tile][i][word], pairs[i]);
#pragma unroll
        for (u32& pair : pairs[i]) pair = scaling.apply(pair, index / 2);
      } else {
        decode_scaled<B_FORMAT, kMmaType, kAnyScale>(codes[n_tile][i][word], bytes, index,
                                                     pairs[i]);
      }
    }
  }
};

// Multiplies one step for the first kUsed tiles along M. A group's last tile may have few rows, and
// then runs an instantiation with a smaller kUsed.
template <int kUsed, bool kAnyScale>
__device__ inline void multiply_step(Accumulators& acc, const Stage& stage, const Weights& weights,
                                     const Offsets& at, int rows, Producer& producer, int step) {
  if constexpr (GROUPED && kUsed > 1 && !kAnyScale) {
    constexpr int kFewer = (kUsed + 1) / 2;
    if (rows <= 8 * kFewer)
      return multiply_step<kFewer, false>(acc, stage, weights, at, rows, producer, step);
  }
#pragma unroll
  for (int word = 0; word < LANE_WORDS; ++word) {
    producer.copy<kSteps * LANE_WORDS>(step * LANE_WORDS + word);
    u32 b[kNTiles][2][4];
#pragma unroll
    for (int r = 0; r < kNTiles; ++r) weights.decode<kAnyScale>(b[r], at.lookup, r, word);
    const u32 offset = at.a ^ 16 * a_chunk(0, kStepWords * step + word);
#pragma unroll
    for (int i = 0; i < A_TERMS * kUsed; ++i) {
      const uint4 eight = read_at<uint4>(stage.a[i / kUsed][i % kUsed * 8], offset);
      u32 a[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        a[j] = kLooksUp ? (&eight.x)[j] : pair_for_word<kMmaType>(&eight.x, j);
#pragma unroll
      for (int j = 0; j < 4; j += 2)
#pragma unroll
        for (int r = 0; r < kNTiles; ++r)
          mma<kMmaType>(acc[r] + i % kUsed * 4, b[r][0] + j, b[r][1] + j, a + j);
    }
  }
}

// Multiplies one stage. Returns whether it skipped any block: see out_of_range.cuh.
__device__ inline bool multiply_stage(Accumulators& acc, const Stage& stage, const Offsets& at,
                                      int rows, Producer& producer) {
  bool skipped = false;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const Weights weights(stage, at, step);
    if (kChecksScaleRange) skipped |= weights.has_skipped_blocks();
    if (B_FORMAT == mxfp4 && kMmaType == bfloat16 && !kLooksUp &&
        __any_sync(~0u, weights.largest_scale() > kLargestFoldedE8m0<>)) {
      multiply_step<kMTiles, true>(acc, stage, weights, at, rows, producer, step);
    } else {
      multiply_step<kMTiles, false>(acc, stage, weights, at, rows, producer, step);
    }
  }
  return skipped;
}

// Reduces the partial sums of the K_WARPS through the shared memory of the stage just used. It
// takes several rounds if they do not all fit.
__device__ inline void reduce(float* totals, const Accumulators& acc, Stage& stage,
                              const Warp& warp) {
  const auto fragment = [&](int f) {
    const float* at = acc[f % kNTiles] + f / kNTiles * 4;
    return make_float4(at[0], at[1], at[2], at[3]);
  };
  constexpr int kRoom = sizeof(Stage) / (kThreads * sizeof(float4));
  constexpr int kRound =
      kFragments <= kRoom ? kOwnedFragments * K_WARPS : kRoom / K_WARPS * K_WARPS;
  float4* exchange = reinterpret_cast<float4*>(&stage) + warp.n * K_WARPS * 32 + warp.lane;
#pragma unroll
  for (int f = 0; f < kOwnedFragments * K_WARPS; f += K_WARPS) {
    if (K_WARPS > 1 && f % kRound == 0) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kRound && f + i < kFragments; ++i)
        exchange[i * kThreads + 32 * warp.k] = fragment(f + i);
      __syncthreads();
    }
    float4 total = K_WARPS > 1 ? float4{} : fragment(f);
#pragma unroll
    for (int from = 0; K_WARPS > 1 && from < K_WARPS; ++from) {
      if (f + K_WARPS > kFragments && f + warp.k >= kFragments) continue;
      const float4 part = exchange[(f % kRound + warp.k) * kThreads + 32 * from];
      total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
    }
    float* to = totals + f / K_WARPS * 4;
    to[0] = total.x, to[1] = total.y, to[2] = total.z, to[3] = total.w;
  }
}

// The period with which the fragments that a warp owns repeat the same columns.
__device__ constexpr int column_period(int count = 1) {
  return count == kOwnedFragments || count * K_WARPS % kNTiles == 0 ? count
                                                                    : column_period(count + 1);
}

struct Epilogue {
  ColumnPair columns[column_period()];

  __device__ Epilogue(const Product& product, const Work& work, const Warp& warp) {
#pragma unroll
    for (int i = 0; i < column_period(); ++i)
      columns[i] = product.column_pair(work.rows, warp.column(work, fragment(warp, i) % kNTiles));
  }

  __device__ static u32 fragment(const Warp& warp, int i) {
    return i * K_WARPS + (K_WARPS > 1 ? warp.k : 0);
  }

  __device__ void store(const Product& product, const Work& work, const Warp& warp,
                        const float* totals) const {
    const auto row_of = [&](int i) {
      return fragment(warp, i / 2) / kNTiles * 8 + 2 * warp.t + i % 2;
    };
    // A batch's inputs are all loaded before any of its results is stored, so that the loads
    // overlap.
    constexpr int kBatch = row_input_words() > 2 ? 2 : 8;
    RowInputs inputs[kBatch];
#pragma unroll
    for (int i = 0; i < 2 * kOwnedFragments; ++i) {
#pragma unroll
      for (int j = i; i % kBatch == 0 && j < min(i + kBatch, 2 * kOwnedFragments); ++j)
        inputs[j - i] =
            product.row_inputs(work.rows, row_of(j), columns[j / 2 % column_period()].first);
      const ColumnPair& pair = columns[i / 2 % column_period()];
      const int row = row_of(i);
      const float* total = totals + i / 2 * 4 + i % 2;
      const float2 y = Product::finish(product.row_scale(work.rows, row), pair, total[0] * kRescale,
                                       total[2] * kRescale);
      product.store(product.result_at(work.rows, row, pair.first),
                    row < work.rows.count && pair.first < product.n, pair.first,
                    apply_epilogue(y, pair.inputs, inputs[i % kBatch]));
    }
  }
};

struct Shared {
  Pipeline pipeline;
  GroupTable groups;
};

extern "C" __global__ void __launch_bounds__(kThreads, CTAS_PER_SM)
    KERNEL_NAME(const u8* a, PRODUCT_PARAMETERS, i64 term_stride, u64* flags, u32 a_pitch,
                u32 fixup_stages) {
  extern __shared__ __align__(128) u8 memory[];
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  Shared& shared =
      *static_cast<Shared*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(memory), 0)));
  const Product all = PRODUCT;
  shared.pipeline.init();
  wait_for_earlier_kernels();
  if (HAS_SUCCESSOR) start_next_kernel();
  if (GROUPED && threadIdx.x < 32) shared.groups.build(all.groups());
  __syncthreads();

  const Tiles<> tiles{all, shared.groups};
  const TileScheduler<Tiles<>> scheduler(
      tiles, (all.scale_blocks + kStageScales - 1u) / kStageScales, fixup_stages);
  Producer producer(shared.pipeline, all, scheduler, a, a_pitch, term_stride);

  for (Cursor cursor(scheduler); cursor.next();) {
    const Work& work = cursor.work;
    const Offsets offsets(all.part(work.part), work);
    Accumulators acc = {};
    bool skipped = false;
#pragma unroll 1
    for (int left = work.end_stage - work.first_stage; left > 0; --left)
      skipped |= multiply_stage(acc, producer.acquire(), offsets, work.rows.count, producer);

    cursor.restore();
    const Warp warp;
    const Product product = all.part(work.part);
    if (kChecksScaleRange && __any_sync(~0u, skipped)) {
#pragma unroll
      for (int r = 0; r < kNTiles; ++r)
        add_skipped_blocks<kMTiles, false>(
            acc[r], product, work.rows, {a, a_pitch}, warp.column(work, r),
            work.first_stage * kStageScales, work.end_stage * kStageScales,
            [&](u32 block) { return block / LANE_WORDS % K_WARPS == warp.k; });
    }

    const Epilogue epilogue(product, work, warp);
    float totals[4 * kOwnedFragments];
    reduce(totals, acc, producer.in_use(), warp);
    const Fixup<kThreads, kOwnedFragments> fixup{flags};
    const bool active = Epilogue::fragment(warp, 0) / kNTiles * 8 < work.rows.count;
    if (work.first_stage > 0) {
      fixup.contribute(totals, active);
    } else {
      if (const u32 count = cursor.scheduler.contributors(work))
        fixup.collect(totals, count, active);
      epilogue.store(product, work, warp, totals);
    }
    // Without this barrier, the cursor's shuffles make ptxas treat the whole loop as divergent.
    if (PARKS_CURSORS) __syncthreads();
  }
  shared.groups.write_rest(all, kThreads);  // Last, since ptxas treats what follows as divergent.
  asm volatile("cp.async.wait_all;" ::: "memory");
}
