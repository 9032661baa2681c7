// cuda_quantize: dense [batch, rows, K] to MXFP4, NVFP4 or row-scaled FP8, in one launch. See
// config.cuh.
//
// Ownership: a thread takes `steps` units of one row, so an MXFP4 block belongs to two neighbouring
//   threads. A thread that is out of bounds still runs every step, on zeros, because the shuffles
//   need whole warps.
// Why fast: the next unit is loaded while this one is rounded. With ROW_SCALE, every CTA that has a
//   slice of a row scans the whole row. That lets one long row spread over many SMs without a
//   second launch.
// Limits: a global scale for a matrix or a tensor must be given, or come from global_scale.cu.
#include "cuda/quantize/fp4_unit.cuh"

__device__ inline uint4 encode_fp8(const Unit<IN_DTYPE>& x, Divider divide) {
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

__device__ inline float row_scale(const u8* row, ThreadPosition at, u32 lanes, u32 k) {
  const u32 count = ((k + kUnit - 1) / kUnit + lanes - 1) / lanes;
  const u32 largest = group_max(scan_units<FORMAT != fp8>(row, at.lane, lanes, count, k), lanes);
  return FORMAT == fp8 ? fp8_row_scale(largest) : nvfp4_global_scale(largest);
}

// Asking for two CTAs on an SM gives the scan enough registers to issue all its loads at once.
extern "C" __global__ void __launch_bounds__(512, ROW_SCALE ? 2 : 0)
    cuda_quantize(const u8* x, const u32* seeds, u8* data, u8* scales, float* global,
                  u32 global_per_matrix, u32 global_per_row, u32 rows, u32 k, u32 row_groups,
                  u32 slices, u32 lanes, u32 steps) {
  const ThreadPosition at(blockIdx.x, row_groups, slices, lanes, steps);
  const u64 row = u64(at.matrix) * rows + at.row;
  const u32 blocks =
      LAYOUT == interleaved ? (k + 127) / 128 * 8 : (k + kScaleBlock - 1) / kScaleBlock;
  const u32 length = at.row < rows ? k : 0, own_blocks = at.row < rows ? blocks : 0;
  const u32 padded_blocks = at.row < (rows + 127) / 128 * 128 ? (blocks + 3) / 4 * 4 : 0;
  const u32 stored_blocks = LAYOUT == blocked ? padded_blocks : own_blocks;
  x += row * k * Unit<IN_DTYPE>::kItemsize;
  data += row * (FORMAT != fp8     ? blocks * (kScaleBlock / 2)
                 : LAYOUT == plain ? k
                                   : blocks * kScaleBlock);
  if (FORMAT != fp8) {
    scales += at.matrix * scales_per_matrix<LAYOUT>(rows, blocks);
    scales += scale_row_offset<LAYOUT>(at.row, blocks);
  }
  const u64 global_index = u64(at.matrix) * global_per_matrix + at.row * global_per_row;
  follow_previous_launch(x, HAS_SUCCESSOR);

  u32 unit = at.first_unit;
  Unit<IN_DTYPE> next(x, unit, length, LAYOUT);
  const u32 seed = STOCHASTIC && length ? seeds[row] : 0;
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
    const Unit<IN_DTYPE> values = next;
    next = Unit<IN_DTYPE>(x, unit + lanes, step < steps ? length : 0, LAYOUT);
    const u32 block = unit / (kScaleBlock / kUnit);
    if constexpr (FORMAT == fp8) {
      if (block < own_blocks) store_fp8(data, unit, k, encode_fp8(values, divide));
    } else {
      const u32 largest = block_largest(values);
      const auto error = [&](float multiplier) { return squared_error(values, multiplier); };
      u32 byte = choose_scale(largest, factor, inverse, error);
      uint2 codes = encode(values, multiplier_of<FORMAT>(byte, inverse), seed, unit);
      if (largest >= kInfinityBits) byte = kNanScale, codes = uint2{0, 0};

      if (block < own_blocks) reinterpret_cast<uint2*>(data)[unit] = codes;
      if (unit % (kScaleBlock / kUnit) == 0 && block < stored_blocks) {
        scales[scale_column_offset<LAYOUT>(block)] = block < own_blocks ? u8(byte) : 0;
      }
    }
  }
}
