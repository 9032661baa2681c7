// cuda_widen: converts dense or FP8 activations to the 16-bit rows that the matmul kernels read.
//
// Ownership: each thread converts eight elements of one row.
// Why fast: loads and stores are as wide as the types allow, and the product that follows starts
//   early.
// Limits: none. Rows are padded with zeros to a multiple of 8, or of 128 if they are permuted.
//
// `_widen` in activations.py defines the parameters:
//
//   IN_DTYPE   The `Dtype` of the activations.
//   OUT_DTYPE  `bfloat16` or `float16`.
//   A_TERMS    2 to write float32 as the sum of two bfloat16 matrices, or 1. Two terms keep 16 bits
//              of each value, where TF32 keeps 11.
//   PERMUTED   Whether to write each row in the order of `permuted_index` in product.cuh.
#include "cuda/common/staged_rows.cuh"

constexpr int kBytes = IN_DTYPE == float32 ? 4 : IN_DTYPE == fp8 ? 1 : 2;

struct alignas(kBytes == 1 ? 8 : 16) Eight {
  u8 bytes[8 * kBytes];
};

__device__ inline float value_at(const u8* bytes) {
  return IN_DTYPE == fp8 ? half_to_float(e4m3_to_halves(*bytes)) : load_float<IN_DTYPE>(bytes, 0);
}

extern "C" __global__ void __launch_bounds__(256)
    cuda_widen(const u8* a, uint4* out, i64 rows, int k) {
  wait_for_earlier_kernels();
  start_next_kernel();
  const u32 row_chunks = PERMUTED ? (u32(k) + 127) / 128 * 16 : (u32(k) + 7) / 8;
  const u64 index = u64(blockIdx.x) * 256 + threadIdx.x;
  const u32 inside = index < rows * row_chunks ? k : 0;
  const u64 row = index / row_chunks;
  const u32 first = first_element<PERMUTED>(index - row * row_chunks);
  a += (row * k + first) * kBytes;

  float values[8] = {};
  if (k % 8 == 0 && first < inside) {
    const Eight eight = *reinterpret_cast<const Eight*>(a);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = value_at(eight.bytes + i * kBytes);
  } else if (first < inside) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (first + i < k) values[i] = value_at(a + i * kBytes);
  }

  const DenseChunk<OUT_DTYPE, A_TERMS, PERMUTED> chunk(values);
  if (inside) chunk.store(out + index, rows * row_chunks);
}
