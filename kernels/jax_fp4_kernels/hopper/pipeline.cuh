// The ring of stages in shared memory that the GEMM's producers fill and its consumers drain.
#pragma once
#include "hopper/async.cuh"
#include "hopper/product.cuh"

constexpr int kRows = 64 * ROW_TILES * CONSUMERS;
constexpr int kRowBytes = STAGE_K / 2;
constexpr int kStageBlocks = STAGE_K / kBlock;
constexpr int kBoxK = X_FORMAT == fp8 ? 128 : 64;  // one swizzled row of 128 bytes
constexpr int kBoxes = STAGE_K / kBoxK;
constexpr int kBoxBytes = TOKENS * 128;
constexpr int kScaleWarps = 3;

// A row's scales for one stage, in the form that the main loop wants them.
constexpr int kScaleWords = X_FORMAT == fp8 ? kStageBlocks / 2 : (kStageBlocks + 1) / 2;
struct alignas(kScaleWords < 4 ? 4 * kScaleWords : 16) RowScales {
  u32 words[kScaleWords];
};

struct alignas(1024) Stage {
  u8 x[TERMS][kBoxes][kBoxBytes];
  u8 w[kRows * kRowBytes];
  RowScales scales[kRows];
};

struct Pipeline {
  Stage stages[STAGES];
  uint4 unusual[STAGES];  // from each scale warp: whether some scale needs the general path
  Barrier full[STAGES], empty[STAGES];

  __device__ bool is_unusual(int index) const {
    const uint4 flags = unusual[index];
    return FORMAT == mxfp4 && __any_sync(~0u, flags.x | flags.y | flags.z);
  }

  // A consumer warp has finished with a stage. Both blocks of a pair write to it.
  __device__ void release(int index, u32 rank) {
    const u32 lane = threadIdx.x % 32;
    __syncwarp();
    if (PAIR == 1 && lane == 0) empty[index].arrive();
    if (PAIR == 2 && lane < 2) empty[index].arrive_in_block(rank ^ lane);
  }
};

struct Cursor {
  int index = 0;
  u32 parity = 0;

  __device__ void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }
};

// The 16 bytes that hold codes 32 * chunk onwards of a row, after the copy engine's swizzle.
__device__ inline const u8* codes_at(const Stage& stage, int row, int chunk) {
  const int swizzle = u32(row) * kRowBytes / 128 % (kRowBytes / 16);
  return stage.w + row * kRowBytes + 16 * (chunk ^ swizzle);
}

// Hides where a value came from, so that it stays in a register and is not worked out every stage.
__device__ inline u32 keep(u32 value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

// The first of a consumer thread's two rows; its further tiles follow 16 rows apart. The two are
// adjacent, not 8 apart as wgmma numbers them, so that their results are stored together.
__device__ inline int consumer_row() { return 2 * (keep(threadIdx.x / 32 * 8 * ROW_TILES + threadIdx.x % 32 / 4) % 128); }

using Sums = float[ROW_TILES][TOKENS / 2];
