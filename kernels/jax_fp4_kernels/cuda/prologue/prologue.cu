// cuda_prologue: computes the activations with a generated prologue, such as a norm, and writes
// them in the form that a matmul kernel reads. On the way it can rotate and quantise them, and it
// writes the prologue's saved values. See config.cuh.
//
// Ownership: a CTA owns one row, a slice of one, or a few short ones. Each thread takes CHUNKS
//   chunks of eight elements.
// Why fast: the row is read once and stays in registers, through every sum and through the search
//   for its largest magnitude. The product that follows starts early.
// Limits: K is a multiple of 8, and of the block size for FP4. The row fits in the CTA's registers.
//   Rows that are reordered are padded with zeros to a multiple of 128.
#include "cuda/common/prologue_inputs.cuh"
#include "cuda/prologue/narrowed.cuh"
#include "cuda/prologue/results.cuh"
#include "cuda/prologue/rotation.cuh"

// Combines a value from every thread of a row, in a fixed order, and gives all the result.
// `across_warp` does that for one warp, and zero must be neutral to it. Every call needs `shared`
// memory of its own.
template <class T, class Reduce>
__device__ inline T reduce_row(T value, T (&shared)[kWarps], Reduce across_warp) {
  value = across_warp(value);
  if (kWarps == 1) return value;
  const u32 lane = threadIdx.x % 32;
  if (lane == 0) shared[threadIdx.x / 32] = value;
  __syncthreads();
  return across_warp(lane < kWarps ? shared[lane] : T());
}

template <int kNumber>
__device__ inline void save(u8* matrix, u64 element, const PrologueRow& row, const Chunk& chunk,
                            const Sums& sums) {
  float values[8];
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    PrologueValues inputs;
    row.read(inputs, chunk, j);
    values[j] = saved_value(kNumber, inputs, sums);
  }
  Rounded<saved_dtype(kNumber)> rounded;
  rounded.set(values);
  rounded.store(matrix, element);
}

// The global scale of a row. For NVFP4 it is taken over the finite blocks.
__device__ inline float row_scale(const Values (&values)[CHUNKS]) {
  u32 largest = 0;
#pragma unroll
  for (const Values& chunk : values)
    if (const u32 bits = block_largest(chunk); !kFp4 || bits < kInfinityBits)
      largest = max(largest, bits);
  __shared__ u32 warp_largest[kWarps];
  largest = reduce_row(largest, warp_largest, [](u32 x) { return __reduce_max_sync(~0u, x); });
  return kFp4 ? nvfp4_global_scale(largest) : fp8_row_scale(largest);
}

// Rotating a long row could take so many registers that an SM held only one row at a time.
constexpr int kLeastCtasPerSm = ROTATION && THREADS > 256 && THREADS <= 512 ? 2 : 0;

#define SAVED_PARAMETER(i) , u8* saved##i
#define SAVE(i) save<i>(saved##i, u64(my_row()) * k + first(c), row, chunk, sums);

// A given global scale is one number for all rows.
extern "C" __global__ void __launch_bounds__(THREADS* CTA_ROWS, kLeastCtasPerSm)
    cuda_prologue(u8* data, u8* scales, float* global_scales, const int* sorted_rows,
                  const float* matrix, u32 rows,
                  u32 k EACH_PROLOGUE_INPUT(PROLOGUE_PARAMETER) EACH_SAVED_VALUE(SAVED_PARAMETER)) {
  wait_for_earlier_kernels();
  start_next_kernel();
  if (CTA_ROWS > 1 && my_row() * COPIES >= rows) return;
  PrologueRow row{{EACH_PROLOGUE_INPUT(PROLOGUE_POINTER)}};
  row.seek(my_row() / (TOP_K / COPIES), k);
  const Copies copies(sorted_rows);
  const auto first = [](int c) { return first_element<kReadsReordered>(my_chunk(c)); };

  // Without sums, only the rounded values need to stay in registers, so later chunks load later.
  constexpr int kAhead = kSums ? CHUNKS : CHUNKS < 4 ? CHUNKS : 4;
  // Inputs that all rows share stay in L1. Loading them late saves a thread with many chunks the
  // registers to hold them.
  constexpr Loaded kLoadedEarly = CHUNKS > 2 ? matrices : all_inputs;
  Chunk chunks[CHUNKS] = {};
#pragma unroll
  for (int c = 0; c < kAhead; ++c)
    if (first(c) < k) row.load<kLoadedEarly>(chunks[c], first(c));
  const auto whole_chunk = [&](int c) {
    Chunk chunk = chunks[c];
    if (kLoadedEarly == matrices) row.load<vectors>(chunk, first(c));
    return chunk;
  };
  float global_scale = QUANTIZER == nvfp4 && !ROW_SCALE ? *global_scales : 1.f;
  __shared__ Rotation rotation;
  // `__syncwarp` stops the compiler from delaying the loads above until the matrix has arrived.
  if (ROTATION) __syncwarp(), rotation.load(matrix), __syncthreads();

  Sums sums = {};
  __shared__ float warp_sums[kSums + 1][kWarps];
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    float total = 0;
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c)
      if (first(c) < k) row.add_terms(total, i, whole_chunk(c), sums);
    sums[i] = reduce_row(total, warp_sums[i], warp_sum);
  }

  // The tensor cores rotate two chunks at a time.
  Values values[CHUNKS];
#pragma unroll
  for (int two = 0; two < CHUNKS; two += 2) {
    float results[2][8] = {};
#pragma unroll
    for (int c = two; c < min(two + 2, CHUNKS); ++c) {
      if (first(c) >= k) continue;
      const Chunk chunk = whole_chunk(c);
      row.evaluate(results[c - two], chunk, sums);
      EACH_SAVED_VALUE(SAVE)
    }
#pragma unroll
    for (int c = two + kAhead; c < min(two + kAhead + 2, CHUNKS); ++c)
      if (first(c) < k) row.load<kLoadedEarly>(chunks[c], first(c));
    if (ROTATION) rotation.apply(results);
#pragma unroll
    for (int c = two; c < min(two + 2, CHUNKS); ++c) {
      values[c].set(results[c - two]);
      if (REORDERED && !kReadsReordered && !kFp4) values[c].reorder();
    }
  }
  if (ROW_SCALE) {
    global_scale = row_scale(values);
    if (row_thread() == 0 && blockIdx.y == 0)
      copies.each([&](u64 out_row) { global_scales[out_row] = global_scale; });
  }

  // If several CTAs compute the same row, each stores one contiguous part of it. The warps that
  // store are then consecutive, so they run on different warp schedulers.
  const auto is_mine = [](int c) {
    return kSlicesRead || my_chunk(c) / 32 * SLICES / (kWarps * CHUNKS) == blockIdx.y;
  };
  if constexpr (kNarrows) {
    u32 block_scales[CHUNKS], range = 0;
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
      block_scales[c] = mxfp4_scale(values[c]);
      range = __vmaxu2(range, NarrowedRow::range_of(block_scales[c]));
    }
    __shared__ u32 ranges[kWarps];
    range = reduce_row(range, ranges, NarrowedRow::range_of_warp);
    const NarrowedResults results(copies, data, scales, k, range);
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c)
      if (is_mine(c)) results.store(c, values[c], block_scales[c]);
    return;
  }

  const Results results{copies,      data, scales, rows, REORDERED ? (k + 127) / 128 * 16 : k / 8,
                        global_scale};
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c)
    if (is_mine(c)) results.store(my_chunk(c), values[c]);
}
