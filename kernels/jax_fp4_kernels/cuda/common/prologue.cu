// cuda_prologue: computes the activations with a generated prologue, such as a norm, quantises each
// row to FP8 if that is asked for, and writes the form that a matmul kernel reads. It also writes
// the prologue's saved values.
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

// A chunk that has been rounded to kType. Two 16-bit values share a register.
template <Dtype kType>
struct Rounded {
  static constexpr int kWords = kType == float32 ? 8 : 4;
  u32 words[kWords] = {};

  __device__ void set(const float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      words[i] = kType == float32 ? __float_as_uint(values[i])
                                  : round_pair<kType>(values[2 * i % 8], values[(2 * i + 1) % 8]);
  }

  __device__ float operator[](int j) const {
    return kType == float32 ? __uint_as_float(words[j % kWords])
                            : Input{kType}.value(words[j / 2], j % 2);
  }

  // The float32 bits of the largest magnitude. Magnitudes compare as their bits do, with NaN above
  // infinity.
  __device__ u32 largest() const {
    u32 most = 0;
#pragma unroll
    for (u32 word : words)
      most = kType == float32 ? max(most, word & 0x7FFFFFFF) : __vmaxu2(most, word & 0x7FFF7FFF);
    return kType == float32 ? most
                            : __float_as_uint(Input{kType}.value(max(most & 0xFFFF, most >> 16)));
  }

  // `element` is the index of the chunk's first in the whole matrix.
  __device__ void store(u8* matrix, u64 element) const {
    uint4* to = reinterpret_cast<uint4*>(matrix + element * (kWords / 2));
#pragma unroll
    for (int i = 0; i < kWords; i += 4)
      to[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
  }
};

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

#define SAVED_PARAMETER(i) , u8* saved##i
#define SAVE(i) save<i>(saved##i, u64(blockIdx.x) * k + first(c), row, chunks[c], sums);

extern "C" __global__ void __launch_bounds__(THREADS)
    cuda_prologue(u8* out, float* row_scales, const int* source_rows,
                  u32 k EACH_PROLOGUE_INPUT(PROLOGUE_PARAMETER) EACH_SAVED_VALUE(SAVED_PARAMETER)) {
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

  Rounded<A_DTYPE> values[CHUNKS];
  u32 largest = 0;
#pragma unroll
  for (int c = 0; c < CHUNKS; ++c) {
    if (first(c) >= k) continue;
    float eight[8];
    row.evaluate(eight, chunks[c], sums);
    values[c].set(eight);
    largest = max(largest, values[c].largest());
    EACH_SAVED_VALUE(SAVE)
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
    float eight[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) eight[j] = values[c][j];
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
    } else if constexpr (OUT_DTYPE == A_DTYPE && !QUANTIZED && !REORDERED) {
      if (chunk < row_chunks) values[c].store(out, 8 * (row_start + chunk));
    } else {
      store_chunk<OUT_DTYPE, A_TERMS, REORDERED>(reinterpret_cast<uint4*>(out) + row_start + chunk,
                                                 i64(gridDim.x) * row_chunks, eight,
                                                 chunk < row_chunks);
    }
  }
}
