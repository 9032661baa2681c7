// The ring of stages in shared memory that the GEMM's warps pass round.
//
// The loader fills a stage, the helpers derive from its scales what the main loop wants, and the
// consumers multiply it. Each main loop defines `multiply_stages`, and `prepare_stage` if it needs
// the helpers.
#pragma once
#include "hopper/async.cuh"
#include "hopper/product.cuh"

constexpr int kRows = 64 * ROW_GROUPS;
constexpr int kRowBytes = STAGE_K / 2;
constexpr int kStageBlocks = STAGE_K / kBlock;
constexpr int kBoxK = X_FORMAT == dense ? 64 : 128;  // one swizzled row of 128 bytes
constexpr int kBoxes = STAGE_K / kBoxK;
constexpr int kBoxBytes = TOKENS * 128;
constexpr int kHelpers = DERIVED_WORDS ? 96 : 0;

// Scales are copied as aligned words, so a row that starts inside one takes a word more.
constexpr bool kSkewedScales = LAYOUT == plain && SCALE_ALIGNMENT < 4;
constexpr int kScaleWords = kStageBlocks / 4 + kSkewedScales;

struct alignas(1024) Stage {
  u8 x[TERMS][kBoxes][kBoxBytes];
  u8 w[kRows * kRowBytes];
  u32 scales[kRows][kScaleWords];
  alignas(16) u32 derived[DERIVED_WORDS ? kRows * DERIVED_WORDS : 1];

  // The 16 bytes that hold codes 32 * chunk onwards of a row, after the copy engine's swizzle.
  __device__ const u8* codes(u32 row, u32 chunk) const {
    return w + row * kRowBytes + 16 * (chunk ^ row * kRowBytes / 128 % (kRowBytes / 16));
  }
};

struct Cursor {
  int index = 0;
  u32 parity = 0;

  __device__ void advance(int stages = 1) {
    if ((index += stages) >= STAGES) index -= STAGES, parity ^= 1;
  }
};

struct Pipeline {
  Stage stages[STAGES];
  uint4 unusual[STAGES];  // from each helper warp: whether some scale needs the general path
  Barrier loaded[STAGES], ready[STAGES], empty[STAGES];
  Barrier delivered[4 * ROW_GROUPS * WAYS];  // other blocks' sums, for each consumer warp

  __device__ void set_unusual(int index, int helper, bool mine) {
    const bool any = __any_sync(~0u, mine);
    if (helper % 32 == 0) reinterpret_cast<u32*>(unusual + index)[helper / 32] = any;
  }

  __device__ bool is_unusual(int index) const {
    const uint4 flags = unusual[index];
    return FORMAT == mxfp4 && __any_sync(~0u, flags.x | flags.y | flags.z);
  }

  // A parity tells a stage only from the one before it in the same place, which must be complete.
  // Helpers finish stages in order, but copies do not, so without helpers each way keeps its
  // places.
  __device__ const Stage& acquire(const Cursor& cursor) {
    static_assert(kHelpers || STAGES % WAYS == 0);
    (kHelpers ? ready : loaded)[cursor.index].wait(cursor.parity);
    return stages[cursor.index];
  }

  __device__ void release(int index) { empty[index].arrive(); }

  // Ends a unit of K. After a stage's first, the tensor cores are done with the stage before it.
  // ptxas serialises every wgmma unless a branch parts the units, so the others branch on `never`.
  __device__ void end_unit(int unit, int previous, bool never) {
    if (unit + 1 < STAGE_K / UNIT_K && (unit ? never : previous >= 0)) release(previous);
  }
};

// This block's part of one tile.
struct Work {
  Tokens tokens;
  int first_row;
  int first_stage, end_stage;

  // Where the scales of a row of the tile start. Rows past the end repeat the last one.
  __device__ const u8* scales(const Product& product, int row) const {
    return product.scales_of(tokens) + product.scale_row(min(first_row + row, product.n - 1));
  }

  // How many bytes into `Stage::scales[row]` they start.
  __device__ u32 skew(const Product& product, int row) const {
    return kSkewedScales ? reinterpret_cast<u64>(scales(product, row)) % 4 : 0;
  }
};

// A consumer thread's part of a block's work.
struct Share {
  const Product& product;
  const Tokens& tokens;
  int first_stage, stages;  // every WAYS-th
  int row;                  // the first of its two
  u32 skews[2];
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
// so that their results are stored together.
__device__ inline int consumer_row() { return 2 * (keep(threadIdx.x / 4) % (kRows / 2)); }

using Sums = float[TOKENS / 2];

// One step of 16 along K on the bfloat16 tensor cores.
__device__ inline void multiply_step(Sums& sums, const u32 (&weights)[4], u32 tokens, int k) {
#pragma unroll
  for (int term = 0; term < TERMS; ++term)
    wgmma(sums, weights, tokens + ((term * kBoxes + k / kBoxK) * kBoxBytes + k % kBoxK * 2) / 16,
          true);
}
