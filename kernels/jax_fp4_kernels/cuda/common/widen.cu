// cuda_widen: dense or FP8 activations to the 16-bit rows that the matmul kernels read.
//
// Rows are padded with zeros to a multiple of 8, or if PERMUTED to one of 128, in the order of
// `permuted_place` in product.cuh. With TERMS = 2 they become two bfloat16 matrices whose sum is
// a float32 value to 16 bits, where TF32 keeps 11. If GATHERED, row i comes from row `sources[i]`.
#include "cuda/common/numbers.cuh"

constexpr int kBytes = SOURCE == float32 ? 4 : SOURCE == fp8 ? 1 : 2;

struct alignas(kBytes == 1 ? 8 : 16) Eight {
  u8 bytes[8 * kBytes];
};

__device__ inline float value_at(const u8* bytes) {
  return SOURCE == fp8 ? half_to_float(e4m3_to_halves(*bytes)) : load_float<SOURCE>(bytes, 0);
}

// Word j of lane t of a quad becomes word t of lane j, so that stores fill whole sectors.
__device__ inline void transpose_quad(u32 (&words)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int bit = 1 + i / 2, low = i % 2 * (3 - bit);
    const bool upper = threadIdx.x & bit;
    const u32 got = __shfl_xor_sync(~0u, upper ? words[low] : words[low + bit], bit);
    words[low] = upper ? got : words[low], words[low + bit] = upper ? words[low + bit] : got;
  }
}

extern "C" __global__ void __launch_bounds__(256)
    cuda_widen(const u8* x, const int* sources, uint4* out, i64 rows, int k) {
  wait_for_earlier_kernels();
  start_next_kernel();
  const u32 across = PERMUTED ? (u32(k) + 127) / 128 * 16 : (u32(k) + 7) / 8;
  const u64 index = u64(blockIdx.x) * 256 + threadIdx.x;
  const u32 inside = index < rows * across ? k : 0;
  const u64 row = index / across;
  const u32 place = index - row * across, t = place % 4;
  const u32 first = PERMUTED ? place / 16 * 128 + 32 * t + place / 4 % 4 * 8 : 8 * place;
  x += ((GATHERED && inside ? sources[row] : row) * k + first) * kBytes;

  float values[8] = {};
  if (k % 8 == 0 && first < inside) {
    const Eight eight = *reinterpret_cast<const Eight*>(x);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = value_at(eight.bytes + i * kBytes);
  } else if (first < inside) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (first + i < k) values[i] = value_at(x + i * kBytes);
  }

  if (!inside) return;

#pragma unroll
  for (int term = 0; term < TERMS; ++term) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float &low = values[PERMUTED ? i : 2 * i], &high = values[PERMUTED ? i + 4 : 2 * i + 1];
      pairs[i] = RESULT == float16 ? round_pair<float16>(low, high) : take_term(term, low, high);
    }
    if (PERMUTED) transpose_quad(pairs);
    out[term * rows * across + index] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
  }
}
