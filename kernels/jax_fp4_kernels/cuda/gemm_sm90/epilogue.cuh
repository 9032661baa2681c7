// How the GEMM's consumers turn their accumulators into results. Include it after the main loop.
#pragma once
#include "cuda/gemm_sm90/pipeline.cuh"

__device__ inline u32 part_of(u32 warp) { return blockIdx.x % SPLITS * SLICES + warp / kRowWarps; }

// Groups count from the start of the warp's share.
struct Epilogue {
  const Product& product;
  RowPair rows;
  float token_scales[(kShare + 3) / 4];  // spread over the lanes
  u8* first_result;
  int tokens_left;
  u32 lane;

  __device__ void load(const Work& work, int warp) {
    lane = fresh_lane();
    const int first = kPersistent ? 0 : part_of(warp) * kShare * 8;
    rows = product.row_pair(work.tokens, work.first_row + consumer_row(warp, lane));
#pragma unroll
    for (int i = 0; 4 * i < kShare; ++i)
      token_scales[i] = product.token_scale(work.tokens, first + 32 * i + lane);
    first_result = product.result_at(work.tokens, first + lane % 4 * 2, rows.first);
    tokens_left = rows.first < product.n ? work.tokens.count - first - lane % 4 * 2 : 0;
  }

  __device__ float token_scale(int group, int i) const {
    return X_GLOBAL ? __shfl_sync(~0u, token_scales[group / 4], group % 4 * 8 + lane % 4 * 2 + i)
                    : 1.f;
  }

  __device__ float2 finish(int group, int i, const float* acc) const {
    return Product::finish(token_scale(group, i), rows, acc[i] * kShortfall,
                           acc[2 + i] * kShortfall);
  }

  __device__ void store(int group, const float* acc) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 8 * group + i;
      product.store(first_result + u64(product.width()) * u32(token * kOutBytes),
                    token < tokens_left, rows.first, finish(group, i, acc));
    }
  }
};

// Storing a wide tile takes thousands of clocks. This leaves it in the places that `TokenLoader`
// lends, a swizzled box for each row group, so that the next tile can begin meanwhile.
__device__ inline void stage_results(Pipeline& pipeline, Place<TOKEN_STAGES>& place, int warp,
                                     const Epilogue& epilogue, const Accumulators& acc) {
  static_assert(!STAGED || (kOutBytes == 2 && kParts == 1 && ROW_GROUPS <= TERMS * kBoxes));
  const u32 lane = epilogue.lane, row = consumer_row(warp, lane);
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece, place.advance()) {
    pipeline.acquire_tokens(place);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 token = lane % 4 * 2 + i;
      u8* first =
          pipeline.tokens[place.index][row / 64] + 128 * token + (row % 64 * 2 ^ 16 * token);
#pragma unroll
      for (int within = 0; within < kPieceTokens / 8; ++within) {
        const int group = piece * kPieceTokens / 8 + within;
        const float2 y = epilogue.finish(group, i, acc + 4 * group);
        *reinterpret_cast<u32*>(first + 1024 * within) = round_pair<OUT_DTYPE>(y.x, y.y);
      }
    }
    fence_for_tma();
    pipeline.release_tokens(place.index);
  }
}

// A persistent block's slices add up a tile in the order in which they finish it, each at its
// `position`. All but the last go straight on to the next tile, so the tensor cores never drain.
__device__ inline void pass_along(Accumulators& acc, Pipeline& pipeline, u32 position, u32 parity) {
  float4* mine = pipeline.chain + threadIdx.x % (32 * kRowWarps);
  pipeline.passed[SLICES - 1].wait(parity ^
                                   1);  // The tile before is done, so parities are distinct.
  if (position > 0) {
    pipeline.passed[position - 1].wait(parity);
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const float4 four = mine[32 * kRowWarps * i];
      acc[4 * i] += four.x, acc[4 * i + 1] += four.y;
      acc[4 * i + 2] += four.z, acc[4 * i + 3] += four.w;
    }
  }
#pragma unroll
  for (int i = 0; i < kGroups; ++i)
    if (position + 1 < SLICES)
      mine[32 * kRowWarps * i] = {acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]};
  pipeline.passed[position].arrive();
}

__device__ inline void sync_consumers() {
  asm volatile("bar.sync 1, %0;" ::"n"(32 * kConsumerWarps) : "memory");
}

// Each warp sends the other parts their shares, and adds what they send to its own.
__device__ inline void reduce(float* totals, Pipeline& pipeline, int warp,
                              const Accumulators& acc) {
  const u32 lane = fresh_lane();
  const u32 me = part_of(warp);
  const auto warp_of = [&](u32 part) { return part % SLICES * kRowWarps + warp % kRowWarps; };
  const auto inbox = [&](u32 owner) {
    return reinterpret_cast<float4*>(&pipeline) + warp_of(owner) * ((kParts - 1) * kShare * 32) +
           lane;
  };
  if (SPLITS > 1 && elect_one())
    pipeline.delivered[warp].arrive_expecting(max(min(kGroups - int(me) * kShare, kShare), 0) *
                                              (kParts - SLICES) * 512);

  SPLITS > 1 ? sync_cluster() : sync_consumers();  // every part has drained its pipeline
#pragma unroll
  for (int owner = 0; owner * kShare < kGroups; ++owner) {
    const int groups = min(kShare, kGroups - owner * kShare);
    const float* share = acc + 4 * kShare * owner;
    if (owner == me) {
#pragma unroll
      for (int i = 0; i < 4 * groups; ++i) totals[i] = share[i];
      continue;
    }
    float4* to = inbox(owner) + (me - (me > owner)) * (kShare * 32);
    const bool is_local = SPLITS == 1 || (SLICES > 1 && owner / SLICES == me / SLICES);
    const u32 there = address_in_block(to, owner / SLICES);
    const u32 done = address_in_block(pipeline.delivered + warp_of(owner), owner / SLICES);
#pragma unroll
    for (int i = 0; i < groups; ++i) {
      const float4 four = {share[4 * i], share[4 * i + 1], share[4 * i + 2], share[4 * i + 3]};
      is_local ? void(to[32 * i] = four) : send_to_block(there + 512 * i, done, four);
    }
  }
  if (SLICES > 1) sync_consumers();
  if (SPLITS > 1) pipeline.delivered[warp].wait(0);

#pragma unroll
  for (int i = 0; i < (kParts - 1) * kShare; ++i) {
    const float4 four = inbox(me)[32 * i];
    float* total = totals + i % kShare * 4;
    total[0] += four.x, total[1] += four.y, total[2] += four.z, total[3] += four.w;
  }
}
