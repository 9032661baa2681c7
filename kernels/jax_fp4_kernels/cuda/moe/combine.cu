// cuda_combine: each token's weighted sum of its experts' float32 results, choice by choice.
//
// A thread takes WIDTH columns of one token. `places` is from route.cu, which ended before the
// launch ahead let this one start.
#include "cuda/common/instructions.cuh"

struct alignas(4 * WIDTH) Columns {
  float values[WIDTH];
};

extern "C" __global__ void __launch_bounds__(256)
    cuda_combine(const Columns* results, const int* places, const void* weights, u8* out,
                 u32 across, u32 blocks_across) {
  const u32 token = blockIdx.x / blocks_across;
  const u32 column = blockIdx.x % blocks_across * blockDim.x + threadIdx.x;
  if (column >= across) return;
  int place[CHOICES];
  float weight[CHOICES];
#pragma unroll
  for (int j = 0; j < CHOICES; ++j) {
    place[j] = places[token * CHOICES + j];
    weight[j] = load_float<ROUTE_DTYPE>(weights, token * CHOICES + j);
  }
  wait_for_earlier_kernels();

  float sum[WIDTH] = {};
#pragma unroll
  for (int j = 0; j < CHOICES; ++j) {
    const Columns y = place[j] < 0 ? Columns{} : results[u64(place[j]) * across + column];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sum[i] += y.values[i] * (place[j] < 0 ? 0.f : weight[j]);
  }
  out += (u64(token) * across + column) * WIDTH * (OUT_DTYPE == float32 ? 4 : 2);
  if constexpr (WIDTH == 1) {
    store_float<OUT_DTYPE>(out, 0, sum[0]);
  } else if constexpr (OUT_DTYPE == float32) {
    *reinterpret_cast<float4*>(out) = {sum[0], sum[1], sum[2], sum[3]};
  } else {
    *reinterpret_cast<uint2*>(out) = {round_pair<OUT_DTYPE>(sum[0], sum[1]),
                                      round_pair<OUT_DTYPE>(sum[2], sum[3])};
  }
}
