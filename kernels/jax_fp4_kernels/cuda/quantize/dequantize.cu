// cuda_dequantize: FP4 [batch, rows, K] in any layout to a dense array. Each result is element *
// (scale * global scale).
//
// Ownership: a thread takes kSteps units of one row. Here a unit is 16 bytes of the result, so that
//   a warp's stores are contiguous.
// Why fast: the stores dominate. A thread loads all its codes and scales before it decodes any.
// Limits: every dimension is below 2^31.
//
// `dequantize_steps` in dequantize.py defines the parameters:
//
//   FORMAT         `mxfp4` or `nvfp4`.
//   LAYOUT         The `Layout` of the codes and scales.
//   OUT_DTYPE      The `Dtype` of the result.
//   ALIGNED        Whether the result's rows start on multiples of 16 bytes.
//   HAS_SUCCESSOR  Whether another launch of the plan follows, which may then start early.
#include "cuda/quantize/device.cuh"

constexpr u32 kUnit = OUT_DTYPE == float32 ? 4 : 8;
constexpr u32 kScaleBlock = FORMAT == mxfp4 ? 32 : 16;
constexpr u32 kSteps = 4;

__device__ inline float decode_scale(u32 byte) {
  if (FORMAT == mxfp4) return __uint_as_float(byte == 255 ? kNanBits : max(byte << 23, 1u << 22));
  const u32 magnitude = byte & 0x7F;
  return __fmul_rn(__uint_as_float(magnitude == 0x7F ? kNanBits : magnitude << 20), 0x1p120f);
}

// A code placed at the bottom of a float32's exponent field reads as its value times 2^-126. That
// also holds for the subnormal code.
__device__ inline float decode_element(u32 codes, int i) {
  const u32 bits = u32(int(codes << (28 - 4 * i)) >> 6) & 0x81C00000;
  return __fmul_rn(__uint_as_float(bits), 0x1p126f);
}

__device__ inline const u8* row_codes(const u8* data, ThreadPosition at, u32 rows, u32 k,
                                      u32 blocks) {
  if (LAYOUT != aiter) return data + (u64(at.matrix) * rows + at.row) * blocks * (kScaleBlock / 2);
  const u64 strip = u64(at.matrix) * ((rows + 15) / 16) + at.row / 16;
  return data + strip * ((k + 63) / 64) * 512 + at.row % 16 * 16;
}

__device__ inline u32 load_codes(const u8* row, u32 unit) {
  const u32 byte = unit * (kUnit / 2);
  const u8* from = row + (LAYOUT == aiter ? u64(byte / 16) * 256 + byte % 16 : byte);
  return kUnit == 8 ? *reinterpret_cast<const u32*>(from) : *reinterpret_cast<const u16*>(from);
}

__device__ inline void store_unit(u8* row, u32 unit, u32 k, u32 codes, float scale) {
  auto value = [&](int i) { return __fmul_rn(decode_element(codes, i), scale); };
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    words[i] = OUT_DTYPE == float32 ? __float_as_uint(value(i))
                                    : round_pair<OUT_DTYPE>(value(2 * i), value(2 * i + 1));
  }
  u8* to = row + u64(unit) * 16;
  if (ALIGNED) {
    *reinterpret_cast<uint4*>(to) = uint4{words[0], words[1], words[2], words[3]};
    return;
  }
#pragma unroll
  for (u32 i = 0; i < kUnit; ++i) {
    if (unit * kUnit + i >= k) break;
    if (OUT_DTYPE == float32) {
      reinterpret_cast<u32*>(to)[i] = words[i % 4];
    } else {
      reinterpret_cast<u16*>(to)[i] = u16(words[i / 2] >> i % 2 * 16);
    }
  }
}

extern "C" __global__ void __launch_bounds__(256)
    cuda_dequantize(const u8* data, const u8* scales, const float* global, u8* out,
                    u32 global_per_matrix, u32 global_per_row, u32 rows, u32 k, u32 row_groups,
                    u32 slices, u32 lanes) {
  const ThreadPosition at(blockIdx.x, row_groups, slices, lanes, kSteps);
  const u32 blocks = (k + kScaleBlock - 1) / kScaleBlock, units = (k + kUnit - 1) / kUnit;
  data = row_codes(data, at, rows, k, blocks);
  scales += at.matrix * scales_per_matrix<LAYOUT>(rows, blocks);
  scales += scale_row_offset<LAYOUT>(at.row, blocks);
  out += (u64(at.matrix) * rows + at.row) * k * (16 / kUnit);
  follow_previous_launch(data, HAS_SUCCESSOR);
  if (at.row >= rows || at.first_unit >= units) return;

  const float factor =
      global ? global[u64(at.matrix) * global_per_matrix + at.row * global_per_row] : 1.0f;
  u32 codes[kSteps], scale[kSteps];
#pragma unroll
  for (u32 step = 0; step < kSteps; ++step) {
    const u32 unit = min(at.first_unit + step * lanes, units - 1);
    codes[step] = load_codes(data, unit);
    scale[step] = scales[scale_column_offset<LAYOUT>(unit / (kScaleBlock / kUnit))];
  }
#pragma unroll
  for (u32 step = 0; step < kSteps; ++step) {
    const u32 unit = at.first_unit + step * lanes;
    if (step == 0 || unit < units) {
      store_unit(out, unit, k, codes[step], __fmul_rn(decode_scale(scale[step]), factor));
    }
  }
}
