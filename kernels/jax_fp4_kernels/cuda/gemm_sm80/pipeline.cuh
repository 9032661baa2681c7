// The GEMM's pipeline in shared memory, and the cp.async copies that fill it.
//
// A stage holds BLOCK_K elements of a tile's codes, scales and activations. Within each 16 columns,
// the even ones are stored before the odd ones, so that mma.sync gives a lane two adjacent columns.
// Chunks of 16 bytes are swizzled, so that neither the copies nor the reads have bank conflicts.
#pragma once
#include "cuda/common/barrier.cuh"
#include "cuda/common/scale_alignment.cuh"
#include "cuda/gemm_sm80/cursor.cuh"

// A column's scales for one stage are copied in kScalePieces pieces, as large as their alignment
// allows.
constexpr int kAlignedScales = SCALE_ALIGNMENT < kStageScales ? SCALE_ALIGNMENT : kStageScales;
constexpr int kPieceBytes = B_LAYOUT == plain && kAlignedScales > 4 ? kAlignedScales : 4;
constexpr int kScalePitch = kStageScales + 4 * kUnalignedScales;
constexpr int kScalePieces = kScalePitch / kPieceBytes;

struct alignas(128) Stage {
  uint4 a[A_TERMS][BLOCK_M][kAChunks];
  uint4 codes[BLOCK_N][kBChunks];
  u8 scales[BLOCK_N][kScalePitch];
};

// The main loop has no __syncthreads. Warps that ran in lockstep would all wait for shared memory
// at the same time, and leave the tensor cores idle.
struct Pipeline {
  Stage stages[STAGES];
  Barrier full[STAGES];
  // Signals that the stage before the one in use is free. Every thread arrives, because
  // compute-sanitizer's racecheck cannot follow one lane that arrives for its whole warp.
  Barrier empty;

  __device__ void init() {
    if (threadIdx.x < STAGES) full[threadIdx.x].init(kThreads);
    if (threadIdx.x == STAGES) empty.init(kThreads);
  }
};

// The column of the tile that a stage holds at `b_row`.
__device__ inline u32 tile_column(u32 b_row) {
  return (b_row & ~15) + b_row % 8 * 2 + b_row / 8 % 2;
}

// The swizzled position of a chunk of codes, and of a chunk of activations.
__device__ inline u32 b_chunk(u32 b_row, u32 chunk) {
  return chunk ^ (kBChunks < 8 ? b_row / 2 * LANE_WORDS % 4 : b_row * LANE_WORDS % 8);
}

__device__ inline u32 a_chunk(u32 row, u32 chunk) { return chunk ^ (chunk / 4 & 2) ^ row % 2; }

__device__ inline void copy_chunk(u32 to, const u8* from, bool zeros, bool wanted) {
  asm volatile(
      "{ .reg .pred zeros, wanted; setp.ne.u32 zeros, %2, 0; setp.ne.u32 wanted, %3, 0;\n"
      "@wanted cp.async.cg.shared.global.L2::128B"
      " [%0], [%1], 16, zeros; }" ::"r"(to),
      "l"(from), "r"(u32(zeros)), "r"(u32(wanted))
      : "memory");
}

__device__ constexpr int passes(int items) { return (items + kThreads - 1) / kThreads; }

// Every thread is a producer as well as a consumer. Its copies run STAGES - 1 stages ahead of its
// arithmetic, across the ends of tiles.
class Producer {
 public:
  // Fills all stages but the last.
  __device__ Producer(Pipeline& pipeline, const Product& product,
                      const TileScheduler<Tiles<>>& scheduler, const u8* a, u32 a_pitch,
                      i64 term_stride)
      : pipeline(pipeline),
        product(product),
        cursor(scheduler),
        a(a),
        a_pitch(a_pitch),
        term_stride(term_stride) {
#pragma unroll 1
    for (; index < STAGES - 1; ++index) begin(), start_copies<1>(0), end();
  }

  // Releases the stage in use, and waits for the next. `copy` then refills the released one.
  __device__ Stage& acquire() {
    pipeline.empty.arrive();
    begin();
    phases ^= 1;
    if (++index == STAGES) index = 0, phases ^= 2;
    pipeline.full[index].wait(phases >> 1);
    return pipeline.stages[index];
  }

  __device__ Stage& in_use() const { return pipeline.stages[index]; }

  // Call this before each of the kParts parts of the work on a stage. With more than two stages,
  // the copies start halfway, when the other warps have probably released theirs. They are spread
  // over the remaining parts, because a burst would hold up the reads of shared memory.
  template <int kParts>
  __device__ void copy(int part) {
    constexpr int kFirst = STAGES > 2 ? kParts / 2 : 0, kCount = STAGES > 2 ? kParts - kFirst : 1;
    if (part == kFirst) pipeline.empty.wait(phases & 1);
    start_copies<kCount>(part - kFirst);
    if (part == kFirst + kCount - 1) end();
  }

 private:
  __device__ void begin() {
    if (stages_left == 0) {
      rows_left = 0;
      if (cursor.next()) begin_tile(cursor.work);
    }
    stage = shared_address(pipeline.stages + index), full = pipeline.full + index;
    if (kRereadsPitches) code_pitch = product.b_pitch(), a_pitch_bytes = 2 * a_pitch;
    // Without this, the compiler widens the pitches before the loop and then multiplies in 64 bits.
    asm volatile("" : "+r"(code_pitch), "+r"(a_pitch_bytes));
  }

  template <int kParts>
  __device__ void start_copies(int part) const {
    constexpr int kCopies = kCodePasses + A_TERMS * kAPasses;
    if (part == 0) {
      const bool near_end =
          !kUnalignedScales || k + BLOCK_K + 4 * kScaleBlock > 2 * product.b_pitch();
      near_end ? copy_scales<true>() : copy_scales<false>();
    }
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i * kParts / kCopies != part) continue;
      if (i < kCodePasses) {
        copy_codes(i);
      } else {
        copy_activations((i - kCodePasses) / kAPasses, (i - kCodePasses) % kAPasses);
      }
    }
  }

  __device__ void end() {
    full->arrive_after_copies();
    stages_left = max(stages_left - 1, 0), k += BLOCK_K;
    codes += BLOCK_K / 2, activations += 2 * BLOCK_K;
#pragma unroll
    for (const u8*& piece : scales) piece += Product::scale_block_at(kStageScales);
  }

  // The widest tiles have no registers in which to keep the pitches from one stage to the next.
  static constexpr bool kRereadsPitches = BLOCK_N == 256 && PARKS_CURSORS;
  static constexpr int kCodePasses = passes(BLOCK_N * kBChunks);
  static constexpr int kScalePasses = passes(BLOCK_N * kScalePieces);
  static constexpr int kAPasses = passes(BLOCK_M * kAChunks);
  static constexpr int kPassColumns = kThreads / kBChunks, kPassRows = kThreads / kAChunks;
  static_assert(kPassColumns % 4 == 0 && kPassRows % 2 == 0, "each pass has the same swizzle");

  __device__ void begin_tile(const Work& work) {
    // Rereading the lane's id keeps the values derived from it out of the main loop's registers.
    const u32 thread = threadIdx.x / 32 * 32 + read_lane_id();
    stages_left = work.end_stage - work.first_stage, k = work.first_stage * BLOCK_K;
    const Product part = product.part(work.part);
    static_assert(!kHalvesApart || kPassColumns % 16 == 0, "a thread must copy from one array");
    codes = part.matrix_codes(work.rows, tile_column(thread / kBChunks)) +
            (u32(k) / 2 + thread % kBChunks * 16);
    activations = a + u64(product.a_matrix(work.rows)) * product.m * a_pitch * 2 +
                  (2 * u32(k) + thread % kAChunks * 16);
#pragma unroll
    for (int i = 0; i < kCodePasses; ++i)
      b_rows[i] =
          part.stored_row(work.first_column + tile_column(thread / kBChunks + i * kPassColumns));
#pragma unroll
    for (int i = 0; i < kScalePasses; ++i) {
      const u32 item = thread + i * kThreads;
      scales[i] =
          part.column_scales(work.rows, work.first_column + tile_column(item / kScalePieces)) +
          Product::scale_block_at(u32(k) / kScaleBlock + item % kScalePieces * kPieceBytes);
    }
    const int row = thread / kAChunks;
    rows_left = work.rows.count - row;
    if (ROUTING != gathered) activations += u64(u32(work.rows.first + row)) * a_pitch_bytes;
#pragma unroll
    for (int i = 0; ROUTING == gathered && i < kAPasses; ++i)
      if (i * kPassRows < rows_left)
        a_rows[i] = product.a_row(work.rows.first + row + i * kPassRows);
    part.prefetch_column(work.rows, work.first_column + thread % BLOCK_N);
  }

  __device__ void copy_codes(int i) const {
    const bool in_tile =
        (i + 1) * kPassColumns <= BLOCK_N || threadIdx.x / kBChunks + i * kPassColumns < BLOCK_N;
    copy_chunk(stage + codes_to + 16 * kThreads * i, codes + u64(b_rows[i]) * code_pitch,
               k >= codes_end, stages_left > 0 && in_tile);
  }

  // Scales past the end of K become zero.
  template <bool kNearEnd>
  __device__ void copy_scales() const {
#pragma unroll
    for (int i = 0; i < kScalePasses; ++i) {
      const u32 item = threadIdx.x + i * kThreads;
      const int misalignment = kUnalignedScales ? reinterpret_cast<u64>(scales[i]) % 4 : 0;
      const int left = product.scale_blocks + misalignment - u32(k) / kScaleBlock -
                       item % kScalePieces * kPieceBytes;
      const int inside = !kNearEnd                        ? kPieceBytes
                         : SCALE_ALIGNMENT >= kPieceBytes ? (left > 0) * kPieceBytes
                                                          : min(max(left, 0), kPieceBytes);
      const bool in_tile =
          (i + 1) * kThreads <= BLOCK_N * kScalePieces || item < BLOCK_N * kScalePieces;
      copy_async<kPieceBytes>(stage + kScalesAt + item * kPieceBytes, scales[i] - misalignment,
                              inside, stages_left > 0 && in_tile);
    }
  }

  // Rows past the end are not copied. Their stale values reach only accumulators that are not
  // stored.
  __device__ void copy_activations(int term, int i) const {
    const u32 row = ROUTING == gathered ? a_rows[i] : i * kPassRows;
    copy_chunk(stage + activations_to + term * sizeof(Stage::a[0]) + 16 * kThreads * i,
               activations + term * term_stride + u64(row) * a_pitch_bytes, k >= activations_end,
               i * kPassRows < rows_left);
  }

  Pipeline& pipeline;
  const Product& product;
  Cursor cursor;
  const u8* a;
  u32 a_pitch;
  i64 term_stride;

  // The offsets in a stage of this thread's first chunks, and the value of `k` from which those
  // chunks lie past the end of K.
  static constexpr u32 kCodesAt = sizeof(Stage::a), kScalesAt = kCodesAt + sizeof(Stage::codes);
  const u32 codes_to =
      keep_in_register(kCodesAt + 16 * b_chunk(threadIdx.x / kBChunks, threadIdx.x));
  const u32 activations_to = keep_in_register(16 * a_chunk(threadIdx.x / kAChunks, threadIdx.x));
  const int codes_end = 2 * product.b_pitch() - threadIdx.x % kBChunks * 32;
  const int activations_end = a_pitch - threadIdx.x % kAChunks * 8;

  u32 code_pitch = product.b_pitch(), a_pitch_bytes = 2 * a_pitch;
  int stages_left = 0, rows_left = 0, k = 0;
  u32 index = 0;   // The stage in use.
  u32 phases = 3;  // Bit 0 is the phase of the `empty` barrier, and bit 1 that of the `full` ones.
  u32 stage;
  Barrier* full;
  const u8 *codes, *activations, *scales[kScalePasses];
  u32 b_rows[kCodePasses], a_rows[kAPasses] = {};
};
