// How prologue.cu rounds, quantises and stores a chunk.
#pragma once
#include "cuda/common/expression.cuh"
#include "cuda/common/staged_rows.cuh"
#include "cuda/prologue/config.cuh"
#include "cuda/quantize/rounding.cuh"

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

  // Moves the warp's chunks from the lanes that read them in order to the lanes that write them
  // reordered.
  __device__ void reorder() {
#pragma unroll
    for (u32& word : words)
      word = __shfl_sync(~0u, word, first_element<true>(threadIdx.x % 32) / 8);
  }

  // `element` is the index of the chunk's first in the whole matrix.
  __device__ void store(u8* matrix, u64 element) const {
    uint4* to = reinterpret_cast<uint4*>(matrix + element * (kWords / 2));
#pragma unroll
    for (int i = 0; i < kWords; i += 4)
      to[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
  }
};

using Values = Rounded<A_DTYPE>;

// The float32 bits of the largest magnitude that shares a scale with the chunk, as far as the warp
// knows it. The whole warp must call this together.
__device__ inline u32 block_largest(const Values& values) {
  u32 largest = values.largest();
#pragma unroll
  for (int distance = 1; kFp4 && distance < block_of(QUANTIZER) / 8; distance *= 2)
    largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
  return largest;
}

// Where a row's results go. `chunk` counts from the start of the row, which has `row_chunks`.
struct Results {
  const Copies& copies;
  u8 *data, *scales;
  u32 rows, row_chunks;
  float global_scale;

  // The whole warp must call this together.
  __device__ void store(u32 chunk, const Values& values) const {
    float eight[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) eight[j] = values[j];
    if constexpr (kFp4) {
      store_fp4(chunk, eight, block_largest(values));
    } else if constexpr (QUANTIZER == fp8) {
      store_fp8(chunk, eight);
    } else if constexpr (OUT_DTYPE == A_DTYPE && !REORDERED) {
      each_copy(chunk, [&](u64 index) { values.store(data, 8 * index); });
    } else {
      store_dense(chunk, eight);
    }
  }

 private:
  // Calls `store` with the index in the whole result of each copy of a chunk.
  template <class Store>
  __device__ void each_copy(u32 chunk, Store store) const {
    if (chunk < row_chunks) copies.each([&](u64 row) { store(row * row_chunks + chunk); });
  }

  __device__ void store_dense(u32 chunk, float (&eight)[8]) const {
    const DenseChunk<OUT_DTYPE, A_TERMS, REORDERED> dense(eight);
    each_copy(chunk, [&](u64 index) {
      dense.store(reinterpret_cast<uint4*>(data) + index, i64(rows) * row_chunks);
    });
  }

  __device__ void store_fp8(u32 chunk, float (&eight)[8]) const {
    const Divider divide_by_scale(global_scale);
    u32 pairs[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      pairs[j] = pack_e4m3(divide_by_scale(eight[2 * j]), divide_by_scale(eight[2 * j + 1]));
      if (!(global_scale > 0.f)) pairs[j] = 0;  // A row with a NaN scale gets zeros.
      const u32 halves = e4m3_to_halves(pairs[j]);
      eight[2 * j] = half_to_float(halves), eight[2 * j + 1] = half_to_float(halves >> 16);
    }
    if (OUT_DTYPE != fp8) return store_dense(chunk, eight);
    const uint2 words{pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
    each_copy(chunk, [&](u64 index) {
      if (REORDERED) {  // In the interleaved layout, a chunk's two words lie 16 bytes apart.
        u32* to = reinterpret_cast<u32*>(data) + index / 4 * 8 + index % 4;
        to[0] = words.x, to[4] = words.y;
      } else {
        reinterpret_cast<uint2*>(data)[index] = words;
      }
    });
  }

  __device__ void store_fp4(u32 chunk, float (&eight)[8], u32 largest) const {
    constexpr int kBlockChunks = block_of(QUANTIZER) / 8;
    const u32 byte =
        QUANTIZER == mxfp4 ? e8m0_scale<RULE>(largest) : e4m3_scale<false>(largest, global_scale);
    const float multiplier = multiplier_of<QUANTIZER>(byte, __fdiv_rn(1.f, global_scale));
#pragma unroll
    for (float& value : eight) value = __fmul_rn(value, multiplier);
    const bool is_finite = largest < kInfinityBits;
    if (OUT_DTYPE == bfloat16) {
      const float scale = !is_finite           ? __uint_as_float(kNanBits)
                          : QUANTIZER == mxfp4 ? e8m0_float(byte)
                                               : normal_e4m3(byte);
#pragma unroll
      for (float& value : eight) value = copysignf(nearest_e2m1(fabsf(value)), value) * scale;
      Rounded<bfloat16> decoded;
      decoded.set(eight);
      if (REORDERED) decoded.reorder();
#pragma unroll
      for (int j = 0; j < 8; ++j) eight[j] = decoded[j];
      return store_dense(chunk, eight);
    }
    const u32 codes = is_finite ? pack_e2m1(eight) : 0;
    each_copy(chunk, [&](u64 index) {
      reinterpret_cast<u32*>(data)[index] = codes;
      if (index % kBlockChunks == 0)
        scales[index / kBlockChunks] = is_finite ? byte : nan_scale(QUANTIZER);
    });
  }
};
