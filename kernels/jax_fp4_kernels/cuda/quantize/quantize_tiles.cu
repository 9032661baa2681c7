// cuda_quantize_tiles: dense matrices to MXFP4 or NVFP4, with the options for training: a
// transposed input, a Hadamard transform and square blocks. See config.cuh.
//
// Ownership: a thread has the same unit in four neighbouring rows, a warp has 32 rows by 4 units,
//   and a CTA has 64 rows by 16 units. A square block therefore lies within one warp. Elements out
//   of bounds read as zero, so that whole warps take part in the shuffles.
// Why fast: a thread issues all its loads at once and transposes them in registers. Whether or not
//   the input is transposed, warps read and write whole sectors without using shared memory.
// Limits: it writes the plain layout, and takes no global scale for each row.
#include "cuda/quantize/fp4_unit.cuh"

constexpr u32 kThreadRows = 4;
constexpr u32 kTileRows = 64, kTileUnits = 16;
// Bit i is set if element i of a unit is negated before the transform.
constexpr u32 kHadamardSigns = 0x4B71;
constexpr Dtype kRounded = HADAMARD ? float32 : IN_DTYPE;

// A thread's first row and its unit. CTAs are numbered so that neighbours read neighbouring memory.
struct TilePosition {
  u32 matrix, row, unit;

  __device__ TilePosition(u32 tile, u32 rows, u32 k) {
    const u32 down = (rows + kTileRows - 1) / kTileRows;
    const u32 across = (k + kTileUnits * kUnit - 1) / (kTileUnits * kUnit);
    const u32 within = tile % (down * across), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    matrix = tile / (down * across);
    row = (TRANSPOSED ? within % down : within / across) * kTileRows + warp % 2 * 32 +
          lane / 4 * kThreadRows;
    unit = (TRANSPOSED ? within / down : within % across) * kTileUnits + warp / 2 * 4 + lane % 4;
  }
};

// Reads `x [K, rows]` into a unit for each of four rows.
__device__ inline void load_transposed(const u8* x, TilePosition at, u32 rows, u32 k,
                                       Unit<IN_DTYPE> (&units)[kThreadRows]) {
  constexpr u32 kItemsize = Unit<IN_DTYPE>::kItemsize;
  const u64 stride = u64(rows) * kItemsize;
  const u32 count = at.row < rows && at.unit * kUnit < k ? k - at.unit * kUnit : 0;
  x += at.unit * kUnit * stride + u64(at.row) * kItemsize;
  u32 lines[kUnit][kItemsize] = {};  // The four rows' elements at each K.
#pragma unroll
  for (u32 i = 0; i < kUnit; ++i, x += stride) {
    if (i >= count) continue;
    if constexpr (ALIGNED && kItemsize == 2) {
      const uint2 v = *reinterpret_cast<const uint2*>(x);
      lines[i][0] = v.x, lines[i][1] = v.y;
    } else if constexpr (ALIGNED) {
      const uint4 v = *reinterpret_cast<const uint4*>(x);
      lines[i][0] = v.x, lines[i][1] = v.y;
      lines[i][kItemsize - 2] = v.z, lines[i][kItemsize - 1] = v.w;
    } else {
#pragma unroll
      for (u32 r = 0; r < kThreadRows; ++r) {
        if (at.row + r >= rows) continue;
        if (kItemsize == 2)
          lines[i][r / 2] |= u32(reinterpret_cast<const u16*>(x)[r]) << r % 2 * 16;
        if (kItemsize == 4) lines[i][r % kItemsize] = reinterpret_cast<const u32*>(x)[r];
      }
    }
  }
#pragma unroll
  for (u32 r = 0; r < kThreadRows; ++r) {
#pragma unroll
    for (u32 i = 0; i < Unit<IN_DTYPE>::kWords; ++i) {
      if constexpr (kItemsize == 4) {
        units[r].words[i] = lines[i][r];
      } else {
        const u32 halves = r % 2 ? 0x7632 : 0x5410;
        units[r].words[i] = __byte_perm(lines[2 * i][r / 2], lines[2 * i + 1][r / 2], halves);
      }
    }
  }
}

__device__ inline void load(const u8* x, TilePosition at, u32 rows, u32 k,
                            Unit<IN_DTYPE> (&units)[kThreadRows]) {
  x += u64(at.matrix) * rows * k * Unit<IN_DTYPE>::kItemsize;
  follow_previous_launch(x, HAS_SUCCESSOR);
  if (TRANSPOSED) return load_transposed(x, at, rows, k, units);
#pragma unroll
  for (u32 r = 0; r < kThreadRows; ++r) {
    const u8* row = x + u64(at.row + r) * k * Unit<IN_DTYPE>::kItemsize;
    units[r] = Unit<IN_DTYPE>(row, at.unit, at.row + r < rows ? k : 0);
  }
}

// The values to round: `x`, or its orthonormal Hadamard transform.
template <Dtype dtype>
__device__ inline Unit<kRounded> to_round(const Unit<dtype>& x) {
  if constexpr (dtype == kRounded && !HADAMARD) {
    return x;
  } else {
    float y[kUnit];
#pragma unroll
    for (u32 i = 0; i < kUnit; ++i) y[i] = x[i] * (kHadamardSigns >> i & 1 ? -0.25f : 0.25f);
#pragma unroll
    for (u32 distance = 1; distance < kUnit; distance *= 2) {
#pragma unroll
      for (u32 i = 0; i < kUnit; ++i) {
        if (i & distance) continue;
        const float low = y[i], high = y[i + distance];
        y[i] = low + high, y[i + distance] = low - high;
      }
    }
    Unit<kRounded> out;
#pragma unroll
    for (u32 i = 0; i < Unit<kRounded>::kWords; ++i) out.words[i] = __float_as_uint(y[i]);
    return out;
  }
}

// Combines `of(unit)` over the rows of a square.
template <class Of, class Combine>
__device__ inline u32 over_square(const Unit<IN_DTYPE> (&units)[kThreadRows], Of of,
                                  Combine combine) {
  u32 value = 0;
#pragma unroll
  for (u32 r = 0; r < kThreadRows; ++r) value = combine(value, of(units[r]));
#pragma unroll
  for (u32 distance = 4; distance < kScaleBlock; distance *= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

__device__ inline u32 square_largest(const Unit<IN_DTYPE> (&units)[kThreadRows]) {
  const auto largest = [](const Unit<IN_DTYPE>& x) { return block_largest(x); };
  return over_square(units, largest, [](u32 a, u32 b) { return max(a, b); });
}

// Writes the largest magnitude among each CTA's finite blocks, for `cuda_global_scale`. Tiles are
// read from last to first, so the quantiser starts on those that are still in L2.
extern "C" __global__ void __launch_bounds__(256)
    cuda_quantize_tiles_maxima(const u8* x, u32* maxima, u32 rows, u32 k) {
  const u32 tile = gridDim.x - 1 - blockIdx.x;
  Unit<IN_DTYPE> units[kThreadRows];
  load(x, TilePosition(tile, rows, k), rows, k, units);
  u32 top = 0;
#pragma unroll
  for (u32 r = 0; r < (SQUARE_BLOCKS ? 1 : kThreadRows); ++r) {
    const u32 largest = SQUARE_BLOCKS ? square_largest(units) : block_largest(to_round(units[r]));
    if (largest < kInfinityBits) top = max(top, largest);
  }
  top = group_max(top, blockDim.x);
  if (threadIdx.x == 0) maxima[tile] = top;
}

extern "C" __global__ void __launch_bounds__(256, IN_DTYPE == float32 ? 2 : 3)
    cuda_quantize_tiles(const u8* x, const u32* seeds, u8* data, u8* scales, const float* global,
                        u32 global_per_matrix, u32 rows, u32 k) {
  const TilePosition at(blockIdx.x, rows, k);
  const u32 blocks = (k + kScaleBlock - 1) / kScaleBlock, block = at.unit / (kScaleBlock / kUnit);
  const u64 first_row = u64(at.matrix) * rows + at.row;
  Unit<IN_DTYPE> units[kThreadRows];
  load(x, at, rows, k, units);
  u32 seed[kThreadRows] = {};
#pragma unroll
  for (u32 r = 0; r < kThreadRows; ++r) {
    if (STOCHASTIC && at.row + r < rows) seed[r] = seeds[first_row + r];
  }
  const float factor = FORMAT == nvfp4 && global ? global[at.matrix * global_per_matrix] : 1.0f;
  const float inverse = __fdiv_rn(1.0f, factor);

  u32 largest, byte;
  if (SQUARE_BLOCKS) {
    largest = square_largest(units);
    byte = choose_scale(largest, factor, inverse, [&](float multiplier) {
      // Dropping five bits from each error lets the sum over 32 rows fit in 32 bits.
      const auto error = [&](const Unit<IN_DTYPE>& u) { return squared_error(u, multiplier) >> 5; };
      return over_square(units, error, [](u32 a, u32 b) { return a + b; });
    });
  }
  data += first_row * blocks * (kScaleBlock / 2) + u64(at.unit) * 8;
  scales += first_row * blocks + block;
#pragma unroll
  for (u32 r = 0; r < kThreadRows; ++r, data += u64(blocks) * (kScaleBlock / 2), scales += blocks) {
    const Unit<kRounded> values = to_round(units[r]);
    if (!SQUARE_BLOCKS) {
      largest = block_largest(values);
      const auto error = [&](float multiplier) { return squared_error(values, multiplier); };
      byte = choose_scale(largest, factor, inverse, error);
    }
    const uint2 codes = encode(values, multiplier_of<FORMAT>(byte, inverse), seed[r], at.unit);
    const bool finite = largest < kInfinityBits;
    if (at.row + r >= rows || block >= blocks) continue;
    const bool flushed = HADAMARD && byte == 0;
    *reinterpret_cast<uint2*>(data) = finite && !flushed ? codes : uint2{0, 0};
    if (at.unit % (kScaleBlock / kUnit) == 0) *scales = finite ? byte : kNanScale;
  }
}
