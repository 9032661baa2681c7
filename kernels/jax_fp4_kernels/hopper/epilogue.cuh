// How the GEMM's consumers turn their sums into results. Include it after the main loop.
#pragma once
#include "hopper/pipeline.cuh"

// A consumer thread's sums come in groups of four: two rows by two tokens, every eighth token.
struct Epilogue {
  const Product& product;
  RowPair rows;
  float token_scales[(TOKENS + 31) / 32];  // spread over the lanes
  u8* first_result;
  int tokens_left;
  u32 lane;

  __device__ void load(const Work& work, int warp) {
    lane = fresh_lane();
    rows = product.row_pair(work.tokens, work.first_row + consumer_row(warp, lane));
#pragma unroll
    for (int i = 0; 32 * i < TOKENS; ++i)
      token_scales[i] = product.token_scale(work.tokens, 32 * i + lane);
    first_result = product.result_at(work.tokens, lane % 4 * 2, rows.first);
    tokens_left = rows.first < product.n ? work.tokens.count - lane % 4 * 2 : 0;
  }

  __device__ float token_scale(int group, int i) const {
    return X_GLOBAL ? __shfl_sync(~0u, token_scales[group / 4], group % 4 * 8 + lane % 4 * 2 + i)
                    : 1.f;
  }

  __device__ void store(int group, const float* sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 8 * group + i;
      product.store(first_result + u64(u32(product.n)) * u32(token * kOutBytes),
                    token < tokens_left, token_scale(group, i), rows, sums[i] * kShortfall,
                    sums[2 + i] * kShortfall);
    }
  }
};

// Storing a wide tile takes thousands of clocks. This leaves it in the places that `TokenLoader`
// lends, a swizzled box for each row group, so that the next tile can begin meanwhile.
__device__ inline void stage_results(Pipeline& pipeline, Place<TOKEN_STAGES>& place, int warp,
                                     const Epilogue& epilogue, const Sums& sums) {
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
        *reinterpret_cast<u32*>(first + 1024 * within) = Product::rounded(Product::finish(
            epilogue.token_scale(group, i), epilogue.rows, sums[4 * group + i] * kShortfall,
            sums[4 * group + 2 + i] * kShortfall));
      }
    }
    show_to_copy_engine();
    pipeline.release_tokens(place.index);
  }
}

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
    return reinterpret_cast<float4*>(&pipeline) + 32 * slot + threadIdx.x % 32;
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
