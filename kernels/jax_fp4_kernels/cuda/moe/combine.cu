// cuda_combine: each token's weighted sum of its experts' float32 results, in the order of its
// choices.
//
// Ownership: a thread takes VECTOR_SIZE columns of one token.
// Why fast: it reads the routing while the second product still runs. That is safe because
//   the sort, which wrote `sorted_rows`, ended before that product allowed this launch to start.
// Limits: a token's choices must fit in registers.
//
// `combine` in routing.py defines the parameters:
//
//   VECTOR_SIZE   4 if the number of columns is a multiple of 4, or 1.
//   TOP_K         The experts that each token chooses.
//   ROUTER_DTYPE  The `Dtype` of the router's weights.
//   OUT_DTYPE     The `Dtype` of the result.
#include "cuda/common/instructions.cuh"

struct alignas(4 * VECTOR_SIZE) Vector {
  float values[VECTOR_SIZE];
};

// These loads ask L2 to evict their lines first. Otherwise they would push out the latest results,
// which are still there.
__device__ inline Vector read_once(const Vector* from) {
#if VECTOR_SIZE == 4
  const float4 four = __ldcs(reinterpret_cast<const float4*>(from));
  return {{four.x, four.y, four.z, four.w}};
#else
  return {{__ldcs(from->values)}};
#endif
}

extern "C" __global__ void __launch_bounds__(256)
    cuda_combine(const Vector* results, const int* sorted_rows, const void* weights, u8* out,
                 u32 row_vectors, u32 row_ctas) {
  const u32 token = blockIdx.x / row_ctas;
  const u32 column = blockIdx.x % row_ctas * blockDim.x + threadIdx.x;
  if (column >= row_vectors) return;
  int sorted_row[TOP_K];
  float weight[TOP_K];
#pragma unroll
  for (int j = 0; j < TOP_K; ++j) {
    sorted_row[j] = sorted_rows[token * TOP_K + j];
    weight[j] = load_float<ROUTER_DTYPE>(weights, token * TOP_K + j);
  }
  wait_for_earlier_kernels();

  float sum[VECTOR_SIZE] = {};
#pragma unroll
  for (int j = 0; j < TOP_K; ++j) {
    const Vector y = sorted_row[j] < 0
                         ? Vector{}
                         : read_once(results + u64(sorted_row[j]) * row_vectors + column);
#pragma unroll
    for (int i = 0; i < VECTOR_SIZE; ++i)
      sum[i] += y.values[i] * (sorted_row[j] < 0 ? 0.f : weight[j]);
  }
  out += (u64(token) * row_vectors + column) * VECTOR_SIZE * (OUT_DTYPE == float32 ? 4 : 2);
  if constexpr (VECTOR_SIZE == 1) {
    store_float<OUT_DTYPE>(out, 0, sum[0]);
  } else if constexpr (OUT_DTYPE == float32) {
    *reinterpret_cast<float4*>(out) = {sum[0], sum[1], sum[2], sum[3]};
  } else {
    *reinterpret_cast<uint2*>(out) = {round_pair<OUT_DTYPE>(sum[0], sum[1]),
                                      round_pair<OUT_DTYPE>(sum[2], sum[3])};
  }
}
