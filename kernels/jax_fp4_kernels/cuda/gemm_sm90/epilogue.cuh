// How the consumers add up their partial sums and store the results. Include it after the main
// loop, which defines kRescale.
#pragma once
#include "cuda/gemm_sm90/pipeline.cuh"

// Which of a tile's kKParts partial sums a consumer warp holds.
__device__ inline u32 part_of(u32 warp) {
  return blockIdx.x % K_SPLITS * K_SLICES + warp / kSliceWarps;
}

// Whether there are registers to hold the epilogue's operands through the main loop.
constexpr bool kLoadsEarly = M_SUBTILES == 1 && !(kChained && kConsumerWarps == 16) &&
                             !(kConsumerWarps == 12 && BLOCK_M > 128);

// Inputs that vary by row, such as a residual, are loaded for a batch of fragments at a time, so
// that the loads overlap. If the warp's fragments make one small batch, it is loaded with the
// scales.
constexpr int kFragmentWords = 2 * (row_input_words() - (TMA_INPUT >= 0));
constexpr bool kLoadsInputsEarly =
    kFragmentWords * kOwnedFragments <= (kConsumerWarps == 8 ? 24 : 8);
constexpr int kBatchWords = kConsumerWarps == 8 && BLOCK_M < 192 ? 32 : 12;
constexpr int kBatch = kLoadsInputsEarly ? kOwnedFragments
                       : kFragmentWords > kBatchWords
                           ? 1
                           : kBatchWords / (kFragmentWords + !kFragmentWords);

// A thread's scales, biases, inputs and address for one tile. Fragments are counted from the first
// one that the warp owns, and must be finished in order.
struct Epilogue {
  const Product& product;
  const RowTile& rows;
  ColumnPair columns;
  float row_scales[(kOwnedFragments + 3) / 4];  // Each lane holds those of every 32nd row.
  RowInputs inputs[kBatch][2];
  u8* first_result;
  int first_row, rows_left;
  u32 lane;

  __device__ void load(const Work& work, int warp) {
    lane = read_lane_id();
    const int first = kPersistent ? 0 : part_of(warp) * kOwnedFragments * 8;
    columns = product.column_pair(rows, work.first_column + consumer_column(warp, lane));
#pragma unroll
    for (int i = 0; 4 * i < kOwnedFragments; ++i)
      row_scales[i] = product.row_scale(rows, first + 32 * i + lane);
    first_row = first + lane % 4 * 2;
    first_result = product.result_at(rows, first_row, columns.first);
    rows_left = columns.first < product.n ? rows.count - first_row : 0;
    if (kLoadsInputsEarly) load_inputs(0);
  }

  __device__ void load_inputs(int fragment) {
#pragma unroll
    for (int i = 0; i < 2 * min(kBatch, kOwnedFragments - fragment); ++i)
      inputs[i / 2][i % 2] =
          product.row_inputs(rows, first_row + 8 * (fragment + i / 2) + i % 2, columns.first);
  }

  __device__ float row_scale(int fragment, int i) const {
    return A_GLOBAL
               ? __shfl_sync(~0u, row_scales[fragment / 4], fragment % 4 * 8 + lane % 4 * 2 + i)
               : 1.f;
  }

  // The results for row `i` of a fragment. `tma_input` holds that input's two elements, whose load
  // from global memory the compiler then drops.
  __device__ float2 finish(int fragment, int i, const float* acc, const u8* tma_input = nullptr) {
    if (!kLoadsInputsEarly && fragment % kBatch == 0 && i == 0) load_inputs(fragment);
    const float2 y =
        Product::finish(row_scale(fragment, i), columns, acc[i] * kRescale, acc[2 + i] * kRescale);
    RowInputs row = inputs[fragment % kBatch][i];
    if constexpr (TMA_INPUT >= 0) row.bits[TMA_INPUT][0] = *reinterpret_cast<const u32*>(tma_input);
    return apply_epilogue(y, columns.inputs, row);
  }

  __device__ void store(int fragment, const float* acc) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 8 * fragment + i;
      product.store(first_result + u64(product.width()) * u32(row * kOutBytes), row < rows_left,
                    columns.first, finish(fragment, i, acc));
    }
  }
};

// Storing a tall tile directly takes thousands of clocks. This instead writes it to stages of the
// activations' pipeline, as one swizzled box for every 64 columns. `ActivationLoader` lends those
// stages and later copies them out with TMA, while the consumers begin the next tile.
__device__ inline void store_through_tma(Pipeline& pipeline, PipelineState<A_STAGES>& state,
                                         int warp, Epilogue& epilogue, const Accumulators& acc) {
  static_assert(!TMA_STORE || (kOutBytes == 2 && kKParts == 1 && kNWarpgroups <= A_TERMS * kBoxes));
  const u32 lane = epilogue.lane, column = consumer_column(warp, lane) / (kGated ? 2 : 1);
#pragma unroll
  for (int subtile = 0; subtile < M_SUBTILES; ++subtile, state.advance()) {
    pipeline.acquire_a(state);
#pragma unroll
    for (int i = 0; i < kSubtileRows / 4; ++i) {
      const u32 row = lane % 4 * 2 + i % 2;
      u8* to = pipeline.a[state.index][column / 64] + 128 * row + (column % 64 * 2 ^ 16 * row) +
               1024 * (i / 2);
      const int fragment = subtile * kSubtileRows / 8 + i / 2;
      const float2 y = epilogue.finish(fragment, i % 2, acc + 4 * fragment, to);
      const u32 pair = round_pair<OUT_DTYPE>(y.x, y.y);
      kGated ? void(*reinterpret_cast<u16*>(to) = pair) : void(*reinterpret_cast<u32*>(to) = pair);
    }
    fence_for_tma();
    pipeline.release_a(state.index);
  }
}

// Sliced-K in a persistent CTA. The slices add up a tile in the order in which they finish it, and
// `position` is this slice's place in that chain. All but the last go straight on to the next tile,
// so the tensor cores never run out of work.
__device__ inline void chain_reduce(Accumulators& acc, Pipeline& pipeline, u32 position,
                                    u32 phase) {
  float4* mine = pipeline.chain + threadIdx.x % (32 * kSliceWarps);
  // Wait for the previous tile's chain to end, because a phase bit tells only two tiles apart.
  pipeline.chain_full[K_SLICES - 1].wait(phase ^ 1);
  if (position > 0) {
    pipeline.chain_full[position - 1].wait(phase);
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const float4 four = mine[32 * kSliceWarps * i];
      acc[4 * i] += four.x, acc[4 * i + 1] += four.y;
      acc[4 * i + 2] += four.z, acc[4 * i + 3] += four.w;
    }
  }
#pragma unroll
  for (int i = 0; i < kFragments; ++i)
    if (position + 1 < K_SLICES)
      mine[32 * kSliceWarps * i] = {acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]};
  pipeline.chain_full[position].arrive();
}

__device__ inline void sync_consumers() {
  asm volatile("bar.sync 1, %0;" ::"n"(32 * kConsumerWarps) : "memory");
}

// Sliced-K and split-K in a CTA that is not persistent. Each part owns some of the tile's
// fragments. A warp sends the other fragments to their owners' inboxes, which overwrite the
// pipeline, and adds what it receives to its own.
__device__ inline void reduce(float* totals, Pipeline& pipeline, int warp,
                              const Accumulators& acc) {
  const u32 lane = read_lane_id();
  const u32 me = part_of(warp);
  const auto warp_of = [&](u32 part) { return part % K_SLICES * kSliceWarps + warp % kSliceWarps; };
  const auto inbox = [&](u32 owner) {
    return reinterpret_cast<float4*>(&pipeline) +
           warp_of(owner) * ((kKParts - 1) * kOwnedFragments * 32) + lane;
  };
  if (K_SPLITS > 1 && elect_one())
    pipeline.inbox_full[warp].arrive_expecting(
        max(min(kFragments - int(me) * kOwnedFragments, kOwnedFragments), 0) *
        (kKParts - K_SLICES) * 512);

  // Wait until every part is done with its pipeline.
  K_SPLITS > 1 ? sync_cluster() : sync_consumers();
#pragma unroll
  for (int owner = 0; owner * kOwnedFragments < kFragments; ++owner) {
    const int fragments = min(kOwnedFragments, kFragments - owner * kOwnedFragments);
    const float* owned = acc + 4 * kOwnedFragments * owner;
    if (owner == me) {
#pragma unroll
      for (int i = 0; i < 4 * fragments; ++i) totals[i] = owned[i];
      continue;
    }
    float4* to = inbox(owner) + (me - (me > owner)) * (kOwnedFragments * 32);
    const bool is_local = K_SPLITS == 1 || (K_SLICES > 1 && owner / K_SLICES == me / K_SLICES);
    const u32 there = address_in_cta(to, owner / K_SLICES);
    const u32 done = address_in_cta(pipeline.inbox_full + warp_of(owner), owner / K_SLICES);
#pragma unroll
    for (int i = 0; i < fragments; ++i) {
      const float4 four = {owned[4 * i], owned[4 * i + 1], owned[4 * i + 2], owned[4 * i + 3]};
      is_local ? void(to[32 * i] = four) : send_to_cta(there + 512 * i, done, four);
    }
  }
  if (K_SLICES > 1) sync_consumers();
  if (K_SPLITS > 1) pipeline.inbox_full[warp].wait(0);

#pragma unroll
  for (int i = 0; i < (kKParts - 1) * kOwnedFragments; ++i) {
    const float4 four = inbox(me)[32 * i];
    float* total = totals + i % kOwnedFragments * 4;
    total[0] += four.x, total[1] += four.y, total[2] += four.z, total[3] += four.w;
  }
}
