// The ring of stages in shared memory that gemm.cu fills with cp.async.
//
// A stage holds STAGE_K of a tile's codes, scales and activations. Of each 16 rows, the first of
// every pair comes first, as mma.sync numbers them. Chunks of 16 bytes are swizzled, so that
// neither the copies nor the warps' reads meet a bank twice.
#pragma once
#include "cuda/common/barrier.cuh"
#include "cuda/common/schedule.cuh"
#include "cuda/common/skew.cuh"

constexpr int kWarps = ROW_WARPS * K_WARPS, kThreads = 32 * kWarps;
constexpr int kRows = 16 * ROW_TILES * ROW_WARPS;
constexpr int kStageBlocks = STAGE_K / kBlock;
constexpr int kRowChunks = STAGE_K / 32, kTokenChunks = STAGE_K / 8;

constexpr int kAlignedScales = SCALE_ALIGNMENT < kStageBlocks ? SCALE_ALIGNMENT : kStageBlocks;
constexpr int kPieceBytes = LAYOUT == plain && kAlignedScales > 4 ? kAlignedScales : 4;
constexpr int kScalePitch = kStageBlocks + 4 * kSkewedScales;
constexpr int kRowPieces = kScalePitch / kPieceBytes;

struct alignas(128) Stage {
  uint4 x[TERMS][TOKENS][kTokenChunks];
  uint4 codes[kRows][kRowChunks];
  u8 scales[kRows][kScalePitch];
};

// Warps never meet in the main loop. In step, they would all wait for shared memory at once, and
// all leave the tensor cores idle.
struct Ring {
  Stage stages[STAGES];
  Barrier filled[STAGES];
  // The stage before the one in use. Every thread arrives: racecheck does not follow one lane that
  // arrives for its warp.
  Barrier left;

  __device__ void init() {
    if (threadIdx.x < STAGES) filled[threadIdx.x].init(kThreads);
    if (threadIdx.x == STAGES) left.init(kThreads);
  }
};

// The row of the tile that a row of a stage holds.
__device__ inline u32 tile_row(u32 row) { return (row & ~15) + row % 8 * 2 + row / 8 % 2; }

__device__ inline u32 code_chunk(u32 row, u32 chunk) {
  return chunk ^ (kRowChunks < 8 ? row / 2 * WORDS % 4 : row * WORDS % 8);
}

__device__ inline u32 token_chunk(u32 token, u32 chunk) {
  return chunk ^ (chunk / 4 & 2) ^ token % 2;
}

__device__ inline void copy_chunk(u32 to, const u8* from, bool zeros, bool wanted) {
  asm volatile(
      "{ .reg .pred zeros, wanted; setp.ne.u32 zeros, %2, 0; setp.ne.u32 wanted, %3, 0;\n"
      "@wanted cp.async.cg.shared.global.L2::128B"
      " [%0], [%1], 16, zeros; }" ::"r"(to),
      "l"(from), "r"(u32(zeros)), "r"(u32(wanted))
      : "memory");
}

__device__ constexpr int passes(int items) { return (items + kThreads - 1) / kThreads; }

// Every thread's part in filling the ring. It runs STAGES - 1 ahead, across the ends of tiles.
class Loader {
 public:
  // Fills all stages but the last.
  __device__ Loader(Ring& ring, const Product& product, const Schedule<Tiles<kRows>>& schedule,
                    const u8* x, u32 x_k, i64 term_stride)
      : ring(ring), product(product), schedule(schedule), x(x), x_k(x_k), term_stride(term_stride) {
#pragma unroll 1
    for (; slot < STAGES - 1; ++slot) begin(), start_copies<1>(0), end();
  }

  // Leaves the stage in use, and waits for the next. `copy` then fills the one that was left.
  __device__ Stage& acquire() {
    ring.left.arrive();
    begin();
    phase ^= 1;
    if (++slot == STAGES) slot = 0, parity ^= 1;
    ring.filled[slot].wait(parity);
    return ring.stages[slot];
  }

  __device__ Stage& in_use() const { return ring.stages[slot]; }

  // Call this before each of kParts of the work on a stage. The copies wait until the other warps
  // will have caught up, and are spread out, or they would hold up the reads of shared memory.
  template <int kParts>
  __device__ void copy(int part) {
    constexpr int kFirst = STAGES > 2 ? kParts / 2 : 0, kCount = STAGES > 2 ? kParts - kFirst : 1;
    if (part == kFirst) ring.left.wait(phase);
    start_copies<kCount>(part - kFirst);
    if (part == kFirst + kCount - 1) end();
  }

 private:
  __device__ void begin() {
    if (stages_left == 0) {
      tokens_left = 0;
      if (schedule.next(work)) begin_tile();
    }
    stage = shared_address(ring.stages + slot), filled = ring.filled + slot;
    // Or the compiler widens them before the loop, and multiplies in 64 bits.
    asm volatile("" : "+r"(code_pitch), "+r"(token_pitch));
  }

  template <int kParts>
  __device__ void start_copies(int part) const {
    constexpr int kCopies = kCodePasses + TERMS * kTokenPasses;
    if (part == 0) {
      const bool near_end = !kSkewedScales || k + STAGE_K + 4 * kBlock > 2 * product.row_bytes();
      near_end ? copy_scales<true>() : copy_scales<false>();
    }
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i * kParts / kCopies != part) continue;
      if (i < kCodePasses) {
        copy_codes(i);
      } else {
        copy_tokens((i - kCodePasses) / kTokenPasses, (i - kCodePasses) % kTokenPasses);
      }
    }
  }

  __device__ void end() {
    filled->arrive_after_copies();
    stages_left = max(stages_left - 1, 0), k += STAGE_K;
    codes += STAGE_K / 2, tokens += 2 * STAGE_K;
#pragma unroll
    for (const u8*& piece : scales) piece += Product::scale_column(kStageBlocks);
  }

  static constexpr int kCodePasses = passes(kRows * kRowChunks);
  static constexpr int kScalePasses = passes(kRows * kRowPieces);
  static constexpr int kTokenPasses = passes(TOKENS * kTokenChunks);
  static constexpr int kPassRows = kThreads / kRowChunks, kPassTokens = kThreads / kTokenChunks;
  static_assert(kPassRows % 4 == 0 && kPassTokens % 2 == 0, "each pass has the same swizzle");

  __device__ void begin_tile() {
    stages_left = work.end_stage - work.first_stage, k = work.first_stage * STAGE_K;
    codes = product.codes_of(work.tokens) + (u32(k) / 2 + threadIdx.x % kRowChunks * 16);
    tokens = x + u64(product.x_matrix(work.tokens)) * product.m * x_k * 2 +
             (2 * u32(k) + threadIdx.x % kTokenChunks * 16);
#pragma unroll
    for (int i = 0; i < kCodePasses; ++i)
      rows[i] =
          product.stored_row(work.first_row + tile_row(threadIdx.x / kRowChunks + i * kPassRows));
#pragma unroll
    for (int i = 0; i < kScalePasses; ++i) {
      const u32 item = threadIdx.x + i * kThreads;
      scales[i] = row_scales(product, work.tokens, work.first_row + tile_row(item / kRowPieces)) +
                  Product::scale_column(u32(k) / kBlock + item % kRowPieces * kPieceBytes);
    }
    const int token = threadIdx.x / kTokenChunks;
    tokens_left = work.tokens.count - token;
    if (ROWS != gathered) tokens += u64(u32(work.tokens.first + token)) * token_pitch;
#pragma unroll
    for (int i = 0; ROWS == gathered && i < kTokenPasses; ++i)
      if (i * kPassTokens < tokens_left)
        x_rows[i] = product.x_row(work.tokens.first + token + i * kPassTokens);
    product.prefetch_row(work.tokens, work.first_row + threadIdx.x % kRows);
  }

  __device__ void copy_codes(int i) const {
    const bool in_tile =
        (i + 1) * kPassRows <= kRows || threadIdx.x / kRowChunks + i * kPassRows < kRows;
    copy_chunk(stage + codes_to + 16 * kThreads * i, codes + u64(rows[i]) * code_pitch,
               k >= codes_end, stages_left > 0 && in_tile);
  }

  // Scales past the end of K become zero.
  template <bool kNearEnd>
  __device__ void copy_scales() const {
#pragma unroll
    for (int i = 0; i < kScalePasses; ++i) {
      const u32 item = threadIdx.x + i * kThreads;
      const int skew = kSkewedScales ? reinterpret_cast<u64>(scales[i]) % 4 : 0;
      const int left = product.blocks + skew - u32(k) / kBlock - item % kRowPieces * kPieceBytes;
      const int inside = !kNearEnd                        ? kPieceBytes
                         : SCALE_ALIGNMENT >= kPieceBytes ? (left > 0) * kPieceBytes
                                                          : min(max(left, 0), kPieceBytes);
      const bool in_tile = (i + 1) * kThreads <= kRows * kRowPieces || item < kRows * kRowPieces;
      copy_bytes<kPieceBytes>(stage + kScalesAt + item * kPieceBytes, scales[i] - skew, inside,
                              stages_left > 0 && in_tile);
    }
  }

  // Tokens past the end are not copied. Whatever lies there meets only their own accumulators.
  __device__ void copy_tokens(int term, int i) const {
    const u32 row = ROWS == gathered ? x_rows[i] : i * kPassTokens;
    copy_chunk(stage + tokens_to + term * sizeof(Stage::x[0]) + 16 * kThreads * i,
               tokens + term * term_stride + u64(row) * token_pitch, k >= tokens_end,
               i * kPassTokens < tokens_left);
  }

  Ring& ring;
  const Product& product;
  Schedule<Tiles<kRows>> schedule;
  const u8* x;
  u32 x_k;
  i64 term_stride;

  // Where in a stage this thread's first chunks go, and from which `k` they are past the end.
  static constexpr u32 kCodesAt = sizeof(Stage::x), kScalesAt = kCodesAt + sizeof(Stage::codes);
  const u32 codes_to = keep(kCodesAt + 16 * code_chunk(threadIdx.x / kRowChunks, threadIdx.x));
  const u32 tokens_to = keep(16 * token_chunk(threadIdx.x / kTokenChunks, threadIdx.x));
  const int codes_end = 2 * product.row_bytes() - threadIdx.x % kRowChunks * 32;
  const int tokens_end = x_k - threadIdx.x % kTokenChunks * 8;

  u32 code_pitch = product.row_bytes(), token_pitch = 2 * x_k;
  Work work{};
  int stages_left = 0, tokens_left = 0, k = 0;
  u32 slot = 0, parity = 1, phase = 1;  // of the stage in use, of `filled` and of `left`
  u32 stage;
  Barrier* filled;
  const u8 *codes, *tokens, *scales[kScalePasses];
  u32 rows[kCodePasses], x_rows[kTokenPasses] = {};
};
