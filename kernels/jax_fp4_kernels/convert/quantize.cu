// quantize: dense [batch, rows, K] to MXFP4, NVFP4 or row-scaled FP8, in one pass.
//
// Macros: FORMAT, RULE, STOCHASTIC, LAYOUT, DTYPE, ALIGNED, FOLLOWED, and ROW_SCALE (compute a
//   float32 scale for each row and write it to `global`; otherwise read `global`, if there is one).
// Ownership: a unit is 16 elements, so an MXFP4 block belongs to two neighbouring threads. Every
//   thread takes every step, on zeros where it is out of bounds, so shuffles see whole warps.
// Why fast: the next unit loads while this one is rounded. Under ROW_SCALE each slice of a row
//   scans all of it, which lets one long row spread over many processors in a single launch.
#include "convert/rounding.cuh"
#include "convert/units.cuh"

constexpr u32 kBlock = FORMAT == mxfp4 ? 32 : 16;

// The code of each element times `multiplier`, eight to a word, the first in the lowest nibble.
__device__ inline uint2 encode(const Unit<DTYPE>& x, float multiplier, const Unit<float32>& noise) {
  u32 words[2];
#pragma unroll
  for (u32 w = 0; w < 2; ++w) {
    float y[8];
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      y[i] = __fmul_rn(x[8 * w + i], multiplier);
      if (STOCHASTIC) y[i] = round_stochastically(y[i], noise[8 * w + i]);
    }
    words[w] = pack_e2m1(y);
  }
  return uint2{words[0], words[1]};
}

// Divides by a row's scale with no branch: a product by the reciprocal, then one correction by the
// exact remainder, which rounds as division does. Tiny rows are lifted so that none underflows.
struct Divider {
  float lift, divisor, reciprocal;

  __device__ explicit Divider(float scale)
      : lift(scale < 0x1p-64f ? 0x1p64f : 1.0f),
        divisor(scale * lift),
        reciprocal(__fdiv_rn(1.0f, divisor)) {}

  __device__ float operator()(float x) const {
    const float dividend = __fmul_rn(x, lift), estimate = __fmul_rn(dividend, reciprocal);
    return fmaf(fmaf(estimate, divisor, -dividend), -reciprocal, estimate);
  }
};

__device__ inline uint4 encode_fp8(const Unit<DTYPE>& x, Divider divide) {
  u32 words[4];
#pragma unroll
  for (u32 w = 0; w < 4; ++w) {
    auto y = [&](u32 i) { return divide(x[4 * w + i]); };
    words[w] = pack_e4m3(y(0), y(1)) | pack_e4m3(y(2), y(3)) << 16;
  }
  return divide.divisor > 0.0f ? uint4{words[0], words[1], words[2], words[3]} : uint4{};
}

__device__ inline void store_fp8(u8* row, u32 unit, u32 k, uint4 codes) {
  const u32 words[4] = {codes.x, codes.y, codes.z, codes.w};
  if (LAYOUT == interleaved || k % kUnit == 0) {
    reinterpret_cast<uint4*>(row)[unit] = codes;
    return;
  }
#pragma unroll
  for (u32 i = 0; i < kUnit; ++i) {
    if (unit * kUnit + i < k) row[unit * kUnit + i] = u8(words[i / 4] >> i % 4 * 8);
  }
}

// The squared error of a block under a scale, in units of 2^-20 of the scale squared. Integer sums
// do not depend on their order, so every backend picks the same scale.
__device__ inline u32 squared_error(const Unit<DTYPE>& x, float multiplier) {
  u32 sum = 0;
#pragma unroll
  for (u32 i = 0; i < kUnit; ++i) {
    const float y = fminf(fabsf(__fmul_rn(x[i], multiplier)), 16.0f);
    const u32 nearest = __float_as_uint(fmaf(nearest_e2m1(y), 1024.0f, 0x1p23f)) - 0x4B000000;
    const u32 error = u32(y * 1024.0f) - nearest;
    sum += error * error;
  }
  return FORMAT == mxfp4 ? sum + __shfl_xor_sync(~0u, sum, 1) : sum;
}

// What elements are multiplied by under a scale byte. `inverse` is 1 / global.
__device__ inline float multiplier_of(u32 byte, float inverse) {
  if (FORMAT == mxfp4) return __uint_as_float((254 - byte) << 23);
  // Finite, so that zeros stay zeros under a tiny global scale.
  return fminf(__fdiv_rn(inverse, normal_e4m3(byte)), 0x1.fffffep127f);
}

__device__ inline u32 least_error_scale(const Unit<DTYPE>& x, u32 start, float inverse) {
  constexpr int candidates = FORMAT == mxfp4 ? 3 : 9;
  constexpr int lowest = FORMAT == mxfp4 ? 0 : 0x08, highest = FORMAT == mxfp4 ? 254 : 0x7E;
  u32 best = start;
  float least = __uint_as_float(kInfinityBits);
#pragma unroll 1
  for (int i = 0; i < candidates; ++i) {
    // Ties go to the first: 0, 1, -1 for MXFP4, and 0, -2, -1, 1, ..., 6 for NVFP4.
    const int offset = i == 0 ? 0 : FORMAT == mxfp4 ? 3 - 2 * i : i - 2 - (i <= 2);
    const int byte = min(max(int(start) + offset, lowest), highest);
    const float size =
        FORMAT == mxfp4 ? __uint_as_float(u32(127 + byte - int(start)) << 23) : normal_e4m3(byte);
    const float cost = float(squared_error(x, multiplier_of(byte, inverse))) * (size * size);
    if (cost < least) least = cost, best = byte;
  }
  return best;
}

__device__ inline float row_scale(const u8* row, Place at, u32 lanes, u32 k) {
  const u32 count = ((k + kUnit - 1) / kUnit + lanes - 1) / lanes;
  const u32 largest = group_max(scan_units<FORMAT != fp8>(row, at.lane, lanes, count, k), lanes);
  if (FORMAT != fp8) return nvfp4_global_scale(largest);
  if (largest >= kInfinityBits) return __uint_as_float(kNanBits);
  return largest ? fmaxf(__fdiv_rn(__uint_as_float(largest), 448.0f), 0x1p-126f) : 1.0f;
}

// Asking for two blocks to a processor lets the scan use the registers to issue all its loads.
extern "C" __global__ void __launch_bounds__(512, ROW_SCALE ? 2 : 0)
    cuda_quantize(const u8* x, const u8* noise, u8* data, u8* scales, float* global,
                  u32 global_per_matrix, u32 global_per_row, u32 rows, u32 k, u32 row_groups,
                  u32 slices, u32 lanes, u32 steps) {
  const Place at(blockIdx.x, row_groups, slices, lanes, steps);
  const u64 row = u64(at.matrix) * rows + at.row;
  const u32 blocks = LAYOUT == interleaved ? (k + 127) / 128 * 8 : (k + kBlock - 1) / kBlock;
  const u32 length = at.row < rows ? k : 0, own_blocks = at.row < rows ? blocks : 0;
  const u32 padded_blocks = at.row < (rows + 127) / 128 * 128 ? (blocks + 3) / 4 * 4 : 0;
  const u32 stored_blocks = LAYOUT == blocked ? padded_blocks : own_blocks;
  x += row * k * Unit<DTYPE>::kItemsize;
  if (STOCHASTIC) noise += row * k * 4;
  data += row * (FORMAT != fp8 ? blocks * (kBlock / 2) : LAYOUT == plain ? k : blocks * kBlock);
  if (FORMAT != fp8) {
    scales += at.matrix * scales_per_matrix<LAYOUT>(rows, blocks);
    scales += scale_row_offset<LAYOUT>(at.row, blocks);
  }
  const u64 global_index = u64(at.matrix) * global_per_matrix + at.row * global_per_row;
  follow_previous_launch(x, FOLLOWED);

  u32 unit = at.first_unit;
  Unit<DTYPE> next(x, unit, length, LAYOUT);
  float factor = 1.0f;
  if (ROW_SCALE) {
    factor = row_scale(x, at, lanes, length);
    if (unit == 0 && length) global[global_index] = factor;
  } else if (FORMAT == nvfp4 && global && length) {
    factor = global[global_index];
  }
  const float inverse = __fdiv_rn(1.0f, factor);
  const Divider divide(factor);

#pragma unroll 2
  for (u32 step = 1; step <= steps; ++step, unit += lanes) {
    const Unit<DTYPE> values = next;
    next = Unit<DTYPE>(x, unit + lanes, step < steps ? length : 0, LAYOUT);
    const u32 block = unit / (kBlock / kUnit);
    if constexpr (FORMAT == fp8) {
      if (block < own_blocks) store_fp8(data, unit, k, encode_fp8(values, divide));
    } else {
      u32 largest = values.largest();
      if (FORMAT == mxfp4) largest = max(largest, __shfl_xor_sync(~0u, largest, 1));
      u32 byte =
          FORMAT == mxfp4 ? e8m0_scale<RULE>(largest) : e4m3_scale<STOCHASTIC>(largest, factor);
      if (RULE == Rule::mse) byte = least_error_scale(values, byte, inverse);
      const Unit<float32> uniform(noise, unit, STOCHASTIC ? length : 0);
      uint2 codes = encode(values, multiplier_of(byte, inverse), uniform);
      if (largest >= kInfinityBits) byte = FORMAT == mxfp4 ? 0xFF : 0x7F, codes = uint2{0, 0};

      if (block < own_blocks) reinterpret_cast<uint2*>(data)[unit] = codes;
      if (unit % (kBlock / kUnit) == 0 && block < stored_blocks) {
        scales[scale_column_offset<LAYOUT>(block)] = block < own_blocks ? u8(byte) : 0;
      }
    }
  }
}
