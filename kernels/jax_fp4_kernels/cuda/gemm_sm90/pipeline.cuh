// The ring of stages in shared memory that the GEMM's warps pass round.
//
// One loader fills a stage with weights, the helpers derive from its scales what the main loop
// wants, and the consumers multiply it. Another loader brings the stage's tokens, in PIECES. Those
// are larger and come from L2, so they have a ring of their own. Each main loop defines
// `multiply_stages`, and `prepare_stage` if it needs the helpers.
#pragma once
#include "cuda/common/fixup.cuh"
#include "cuda/common/general_blocks.cuh"
#include "cuda/common/skew.cuh"
#include "cuda/gemm_sm90/async.cuh"

constexpr int kRows = 64 * ROW_GROUPS;
constexpr int kRowWarps = 4 * ROW_GROUPS;
constexpr int kConsumerWarps = kRowWarps * SLICES;
constexpr int kParts = SPLITS * SLICES;
// Whether a block takes several tiles. If not, its reduction overwrites the pipeline.
constexpr bool kPersistent = kParts == 1 || BALANCE != waves;
constexpr bool kChained = kPersistent && SLICES > 1;
// A consumer thread's accumulators come in groups of four: two rows by two tokens, every eighth
// token. Unless the block is persistent, the warps with the same rows in each part finish a share.
constexpr int kGroups = TOKENS / 8;
constexpr int kShare = kPersistent ? kGroups : (kGroups + kParts - 1) / kParts;
// A stage's part of the stored matrix.
constexpr int kStageRows = TRANSPOSED ? STAGE_K : kRows,
              kStageColumns = TRANSPOSED ? kRows : STAGE_K;
constexpr int kRowBytes = kStageColumns / 2;
constexpr int kStageBlocks = kStageColumns / kBlock;
constexpr int kBoxK = kDenseX ? 64 : 128;  // one swizzled row of 128 bytes
constexpr int kBoxes = STAGE_K / kBoxK;
constexpr int kPieceTokens = TOKENS / PIECES;
constexpr int kBoxBytes = kPieceTokens * 128;
constexpr int kHelpers = DERIVED_WORDS ? 64 : 0;

constexpr int kScaleWords = kStageBlocks / 4 + kSkewedScales;

struct alignas(1024) Stage {
  u8 w[kStageRows * kRowBytes];
  u32 scales[kStageRows][kScaleWords];
#if DERIVED_WORDS
  alignas(16) u32 derived[kRows * DERIVED_WORDS];
#endif

  // The 16 bytes that hold codes 32 * chunk onwards of a row, after TMA's swizzle.
  __device__ const u8* codes(u32 row, u32 chunk) const {
    return w + row * kRowBytes + 16 * (chunk ^ row * kRowBytes / 128 % (kRowBytes / 16));
  }

  // See `skew_of`.
  __device__ const u8* scale_bytes(u32 row, u32 skew) const {
    return reinterpret_cast<const u8*>(scales[row]) + skew;
  }
};

template <int kPlaces>
struct Place {
  int index = 0;
  u32 parity = 0;

  __device__ void advance(int places = 1) {
    if ((index += places) >= kPlaces) index -= kPlaces, parity ^= 1;
  }
};

// A parity tells a stage only from the one before it in the same place, which must be complete.
// Copies finish in any order, so each slice keeps its places.
static_assert(STAGES % SLICES == 0 && TOKEN_STAGES % SLICES == 0 && (PIECES == 1 || SLICES == 1));

struct Cursor {
  Place<STAGES> weights;
  Place<TOKEN_STAGES> tokens;

  __device__ void advance(int stages) { weights.advance(stages), tokens.advance(stages); }
};

struct Pipeline {
  Stage stages[STAGES];
  u8 tokens[TOKEN_STAGES][TERMS * kBoxes][kBoxBytes];
  float4 chain[kChained ? kGroups * 32 * kRowWarps : 1];  // see `pass_along`
  int4 results_at[TOKEN_STAGES];  // where the results go that a place of tokens holds, if x >= 0
  uint2 unusual[STAGES];  // from each helper warp: whether some scale needs the general path
  Barrier loaded[STAGES], ready[STAGES], empty[STAGES];
  Barrier tokens_loaded[TOKEN_STAGES], tokens_empty[TOKEN_STAGES];
  Barrier delivered[kConsumerWarps];  // other blocks' accumulators, for each consumer warp
  Barrier turns[2];                   // see `Turns`
  Barrier passed[SLICES];
  GroupTable groups;

  // The lanes of a warp would take turns at these, so each consumer warp does a few.
  __device__ void init(int warp) {
#pragma unroll
    for (int first = 0; first < STAGES || first < TOKEN_STAGES; first += kConsumerWarps) {
      const int i = first + warp;
      if (i < STAGES) loaded[i].init(1 + 32), empty[i].init(128 * ROW_GROUPS);
      if (i < STAGES && kHelpers) ready[i].init(kHelpers);
      if (i < TOKEN_STAGES) tokens_loaded[i].init(1), tokens_empty[i].init(128 * ROW_GROUPS);
      if (i < TOKEN_STAGES && STAGED) results_at[i].x = -1;
    }
    if (SPLITS > 1) delivered[warp].init(1);
    if (kChained && warp < SLICES) passed[warp].init(32 * kRowWarps);
    if (PIECES > 1 && warp < 2) turns[warp].init(128);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void set_unusual(int index, int helper, bool mine) {
    const bool any = __any_sync(~0u, mine);
    if (helper % 32 == 0) reinterpret_cast<u32*>(unusual + index)[helper / 32] = any;
  }

  __device__ bool is_unusual(int index) const {
    const uint2 flags = unusual[index];
    return FORMAT == mxfp4 && __any_sync(~0u, flags.x | flags.y);
  }

  __device__ const Stage& acquire(const Place<STAGES>& place) {
    (kHelpers ? ready : loaded)[place.index].wait(place.parity);
    return stages[place.index];
  }

  // Returns their descriptor.
  __device__ u32 acquire_tokens(const Place<TOKEN_STAGES>& place) {
    const u32 descriptor = tile_descriptor(tokens[place.index]);
    tokens_loaded[place.index].wait(place.parity);
    return descriptor;
  }

  // An arrival can overtake the thread's own reads, and so can the copy that it allows. Release
  // weights only after the wgmma that took them.
  __device__ void release(int index) { empty[index].arrive(); }
  __device__ void release_tokens(int index) { tokens_empty[index].arrive(); }

  // Ends a tile's last stage, of which the tensor cores have been given a part.
  template <int kCount>
  __device__ void cut_short(float (&acc)[kCount], Cursor& cursor) {
    wgmma_wait<0>();
    pin(acc);
    release(cursor.weights.index), release_tokens(cursor.tokens.index);
    cursor.advance(SLICES);
  }

  // Ends a unit of K. After a stage's first, the tensor cores are done with the tokens before it.
  // ptxas serialises every wgmma unless a branch parts the units, so the others branch on `never`.
  __device__ void end_unit(int unit, int previous, bool never) {
    if (unit + 1 < STAGE_K / UNIT_K && (unit ? never : previous >= 0)) release_tokens(previous);
  }

  // Returns the place of the stage's tokens, which the tensor cores may still be reading.
  __device__ int end_stage(int index, Cursor& cursor) {
    release(index);
    const int previous = cursor.tokens.index;
    cursor.tokens.advance(SLICES);
    return previous;
  }

  template <int kCount>
  __device__ void drain(float (&acc)[kCount], int previous) {
    wgmma_wait<0>();
    pin(acc);
    if (previous >= 0) release_tokens(previous);
  }
};

// Where a stage starts in the stored matrix.
struct Corner {
  int row, block;

  __device__ Corner(const Work& work, int stage)
      : row(TRANSPOSED ? stage * STAGE_K : work.first_row),
        block(TRANSPOSED ? u32(work.first_row) / kBlock : stage * kStageBlocks) {}
};

// With tokens in pieces, gives the tensor cores to the two warpgroups in turn. Left alone they fall
// into step, and both add up a piece while the tensor cores idle.
struct Turns {
  static_assert(PIECES == 1 || ROW_GROUPS == 2);
  Barrier &mine, &other;
  u32 parity;

  __device__ Turns(Pipeline& pipeline, int group)
      : mine(pipeline.turns[group % 2]), other(pipeline.turns[group % 2 ^ 1]), parity(group == 0) {}

  __device__ void take() {
    if (PIECES > 1) mine.wait(parity), parity ^= 1;
  }
  __device__ void pass() {
    if (PIECES > 1) other.arrive();
  }
};

// A consumer thread's part of a block's work.
struct Share {
  const Product& product;
  const Tokens& tokens;
  int first_stage, stages;  // every SLICES-th
  int warp, row;            // the first of its two rows
  u32 skews[2];
  Turns& turns;
  bool& general;  // set if it left general blocks out

  // Whether K ends in the first half of its last stage.
  __device__ bool ends_halfway() const {
    const int last = first_stage + (stages - 1) * SLICES;
    return SCALE_ALIGNMENT < kStageBlocks &&
           2 * (product.blocks - last * kStageBlocks) <= kStageBlocks;
  }
};

// A row's scale bytes in a stage, without their skew.
__device__ inline void read_scales(u32 (&words)[kStageBlocks / 4], const Stage& stage, int row,
                                   u32 skew) {
#pragma unroll
  for (int i = 0; i < kStageBlocks / 4; ++i)
    words[i] =
        __funnelshift_r(stage.scales[row][i], stage.scales[row][i + kSkewedScales], 8 * skew);
}

// The first of a consumer thread's two rows. They are adjacent, not 8 apart as wgmma numbers them,
// so that their results are stored together. Neighbouring quads are 4 rows apart, which the swizzle
// puts in different banks.
__device__ inline int consumer_row(u32 warp, u32 lane) {
  if (TRANSPOSED) return warp % kRowWarps / 2 * 32 + lane / 4 * 4 + warp % 2 * 2;
  return warp % kRowWarps * 16 + (lane & 4) + (lane & 8) / 4 + (lane & 16) / 2;
}

using Accumulators = float[TOKENS / 2];

// acc (+)= weights [64, 32 bytes of K] x the first 2 * kCount tokens. The list of operands depends
// on that, so gemm.py writes out a statement for each width.
template <int kCount>
__device__ inline void wgmma(float (&acc)[kCount], const u32 (&weights)[4], u64 tokens, bool add) {
#define WGMMA_INPUTS \
  "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(tokens), "r"(int(add))
  WGMMA_STATEMENTS
}

// One step of 16 along K on the 16-bit tensor cores.
template <int kCount>
__device__ inline void multiply_step(float (&acc)[kCount], const u32 (&weights)[4], u32 tokens,
                                     int k) {
#pragma unroll
  for (int term = 0; term < TERMS; ++term)
    wgmma(acc, weights,
          descriptor_at(tokens, (term * kBoxes + k / kBoxK) * kBoxBytes + k % kBoxK * 2), true);
}
