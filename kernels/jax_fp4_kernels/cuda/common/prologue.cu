// cuda_prologue: computes the activations with a generated prologue, such as a norm, quantises each
// row to FP8 if that is asked for, and writes the form that a matmul kernel reads.
//
// Ownership: a CTA owns one row. Each thread takes CHUNKS chunks of eight elements.
// Why fast: the row is read once and stays in registers, through every sum and through the search
//   for its largest magnitude. The product that follows starts early.
// Limits: K is a multiple of 8, and the row fits in the CTA's registers. Rows that are reordered
//   are padded with zeros to a multiple of 128.
//
// `launch` in prologue.py defines the parameters:
//
//   THREADS    The threads of a CTA.
//   CHUNKS     The chunks of each thread.
//   A_DTYPE    The dense `Dtype` that the prologue's values are rounded to.
//   QUANTIZED  Whether they are then divided by the row's scale and rounded to E4M3.
//   OUT_DTYPE  `bfloat16`, `float16` or `fp8`. E4M3 values can be written as bfloat16, exactly.
//              `float32` serves a quantiser that follows.
//   A_TERMS    2 to write float32 as the sum of two bfloat16 matrices, or 1.
//   REORDERED  Whether 16-bit rows are permuted, or FP8 rows are in the `interleaved` layout.
//   GATHERED   Whether row i of the result comes from row `source_rows[i]`.
//   REPEATS    Otherwise, row i comes from row i / REPEATS.
#include "cuda/common/prologue.cuh"
#include "cuda/common/staged_rows.cuh"
#include "cuda/quantize/fp8.cuh"

constexpr int kWarps = THREADS / 32;

// Combines a value from every thread of the CTA, in a fixed order, and gives all the result. Every
// call needs `shared` memory of its own. Zero must be neutral.
template <class T, class Combine>
__device__ inline T reduce_row(T value, T (&shared)[kWarps], Combine combine) {
  const auto across_warp = [&] {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(~0u, value, distance));
  };
  across_warp();
  if (kWarps == 1) return value;
  const u32 lane = threadIdx.x % 32;
  if (lane == 0) shared[threadIdx.x / 32] = value;
  __syncthreads();
  value = lane < kWarps ? shared[lane] : T();
  across_warp();
  return value;
}

__device__ inline void round_to_a_dtype(float (&values)[8]) {
#pragma unroll
  for (int j = 0; A_DTYPE != float32 && j < 8; j += 2) {
    const u32 pair = round_pair<A_DTYPE>(values[j], values[j + 1]);
    values[j] = Input{A_DTYPE}.value(pair, 0), values[j + 1] = Input{A_DTYPE}.value(pair, 1);
  }
}

// Stores a chunk of E4M3 values. In the interleaved layout its two words lie 16 bytes apart.
__device__ inline void store_fp8(u8* row, u32 chunk, const u32 (&pairs)[4]) {
  const uint2 words{pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  if (!REORDERED) {
    reinterpret_cast<uint2*>(row)[chunk] = words;
    return;
  }
  u32* to = reinterpret_cast<u32*>(row) + chunk / 4 * 8 + chunk % 4;
  to[0] = words.x, to[4] = words.y;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    cuda_prologue(u8* out, float* row_scales, const int* source_rows,
                  u32 k EACH_PROLOGUE_INPUT(PROLOGUE_PARAMETER)) {
  wait_for_earlier_kernels();
  start_next_kernel();
  PrologueRow row{{EACH_PROLOGUE_INPUT(PROLOGUE_POINTER)}};
  row.seek(GATHERED ? source_rows[blockIdx.x] : blockIdx.x / REPEATS, k);
  const auto first = [](int c) { return first_element<REORDERED>(threadIdx.x + THREADS * c); };

  Chunk chunks[CHUNKS] = {};
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c)
    if (first(c) < k) row.load(chunks[c], first(c));

  Sums sums = {};
  __shared__ float warp_sums[kSums + 1][kWarps];
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    float total = 0;
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c)
      if (first(c) < k) row.add_terms(total, i, chunks[c], sums);
    sums[i] = reduce_row(total, warp_sums[i], [](float a, float b) { return a + b; });
  }

  float values[CHUNKS][8] = {};
  u32 largest = 0;  // Magnitudes compare as their bits do, with NaN above infinity.
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c) {
    if (first(c) < k) row.evaluate(values[c], chunks[c], sums);
    if (QUANTIZED) round_to_a_dtype(values[c]);
#pragma unroll
    for (float value : values[c]) largest = max(largest, __float_as_uint(value) & 0x7FFFFFFF);
  }
  float scale = 1.f;
  if (QUANTIZED) {
    __shared__ u32 warp_largest[kWarps];
    scale =
        fp8_row_scale(reduce_row(largest, warp_largest, [](u32 a, u32 b) { return max(a, b); }));
    if (threadIdx.x == 0) row_scales[blockIdx.x] = scale;
  }

  const Divider divide_by_scale(scale);
  const u32 row_chunks = REORDERED ? (k + 127) / 128 * 16 : k / 8;
  const u64 row_start = u64(blockIdx.x) * row_chunks;
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c) {
    const u32 chunk = threadIdx.x + THREADS * c;
    float (&eight)[8] = values[c];
    u32 pairs[4];
#pragma unroll
    for (int j = 0; QUANTIZED && j < 4; ++j) {
      // A row with a NaN scale gets zeros.
      pairs[j] = pack_e4m3(divide_by_scale(eight[2 * j]), divide_by_scale(eight[2 * j + 1]));
      if (!(scale > 0.f)) pairs[j] = 0;
      const u32 halves = e4m3_to_halves(pairs[j]);
      eight[2 * j] = half_to_float(halves), eight[2 * j + 1] = half_to_float(halves >> 16);
    }
    if constexpr (OUT_DTYPE == fp8) {
      if (chunk < row_chunks) store_fp8(out + 8 * row_start, chunk, pairs);
    } else if constexpr (OUT_DTYPE == float32) {
      float4* to = reinterpret_cast<float4*>(out) + 2 * (row_start + chunk);
      if (chunk < row_chunks) to[0] = {eight[0], eight[1], eight[2], eight[3]};
      if (chunk < row_chunks) to[1] = {eight[4], eight[5], eight[6], eight[7]};
    } else {
      store_chunk<OUT_DTYPE, A_TERMS, REORDERED>(reinterpret_cast<uint4*>(out) + row_start + chunk,
                                                 i64(gridDim.x) * row_chunks, eight,
                                                 chunk < row_chunks);
    }
  }
}
