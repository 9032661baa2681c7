// What cuBLASLt cannot apply itself: two global scales, scales by row, and a bias of any dtype.
//
// Macros: OUT_DTYPE, BIAS_DTYPE.
// Ownership: a thread has one matrix in `cuda_alpha`, and four adjacent results in `cuda_finish`.
#include "convert/device.cuh"

__device__ inline float factor(const float* global, u64 index) {
  return global ? global[index] : 1.0f;
}

// Each matrix's product of global scales, 16 bytes apart so that every one is aligned alike.
extern "C" __global__ void cuda_alpha(const float* a, const float* b, float* alpha,
                                      u32 a_per_matrix, u32 b_per_matrix, u32 batch) {
  const u32 matrix = blockIdx.x * blockDim.x + threadIdx.x;
  follow_previous_launch(alpha, true);
  if (matrix >= batch) return;
  alpha[4 * matrix] = factor(a, matrix * a_per_matrix) * factor(b, matrix * b_per_matrix);
}

__device__ inline float load_bias(const u8* bias, u32 column) {
  if (BIAS_DTYPE == float32) return reinterpret_cast<const float*>(bias)[column];
  const u16 bits = reinterpret_cast<const u16*>(bias)[column];
  return BIAS_DTYPE == float16 ? widen_float16(bits) : __uint_as_float(u32(bits) << 16);
}

// out = sums * (a * b) + bias, rounded once. N is a multiple of 4. `out` may be `sums`.
extern "C" __global__ void __launch_bounds__(256)
    cuda_finish(const uint4* sums, const float* a, const float* b, const u8* bias, u8* out,
                u32 a_per_matrix, u32 a_per_row, u32 b_per_matrix, u32 b_per_row, u32 m, u32 n,
                u32 row_groups, u32 slices, u32 lanes) {
  const Place at(blockIdx.x, row_groups, slices, lanes, 1);
  const u64 index = (u64(at.matrix) * m + at.row) * (n / 4) + at.first_unit;
  follow_previous_launch(sums + index, false);
  if (at.row >= m || at.first_unit >= n / 4) return;

  const uint4 loaded = sums[index];
  const u32 bits[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
  const float row_factor = factor(a, u64(at.matrix) * a_per_matrix + at.row * a_per_row);
  float y[4];
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    const u32 column = 4 * at.first_unit + i;
    const float column_factor = factor(b, u64(at.matrix) * b_per_matrix + column * b_per_row);
    y[i] = __uint_as_float(bits[i]) * (row_factor * column_factor);
    if (bias) y[i] += load_bias(bias, column);
  }
  if (OUT_DTYPE == float32) {
    reinterpret_cast<uint4*>(out)[index] = uint4{__float_as_uint(y[0]), __float_as_uint(y[1]),
                                                 __float_as_uint(y[2]), __float_as_uint(y[3])};
  } else {
    reinterpret_cast<uint2*>(out)[index] =
        uint2{narrow_pair<OUT_DTYPE>(y[0], y[1]), narrow_pair<OUT_DTYPE>(y[2], y[3])};
  }
}
