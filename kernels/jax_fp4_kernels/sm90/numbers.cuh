// FP4 codes and block scales to bfloat16, with integer instructions and no table.
//
// An E2M1 code with its sign at bit 15 and its other bits at 8..6 is the bfloat16 of its value
// times 2^-126, the subnormal 0.5 included. One multiplication then applies the block scale and
// undoes the 2^-126, exactly: the product has at most six significant bits.
#pragma once
#include "common/types.cuh"

constexpr u32 kCodeBits = 0x81C081C0;
constexpr u32 kTwoTo126 = 0x7E807E80;

// An E4M3 scale times 2^126 overflows, so decoded NVFP4 stays this much too small until the end.
constexpr float kNvfp4Shortfall = 128.f;

// The largest E8M0 byte whose scale times 2^126 is finite. Larger ones take two multiplications.
constexpr u32 kLargestFoldedE8m0 = 128;

__device__ inline u32 shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

__device__ inline void wait_for_earlier_kernels() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Only for a kernel that another of its plan follows, and only after the wait: the next kernel may
// then read the plan's inputs at once. See `Launch.dependent`.
__device__ inline void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

__device__ inline void fetch_into_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// Hides where a value came from, so that it stays in a register and is not worked out in every
// turn.
__device__ inline u32 keep(u32 value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

// The reverse: read anew each time, so that nothing derived from it holds a register meanwhile.
__device__ inline u32 fresh_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

__device__ inline u32 multiply(u32 a, u32 b) {
  u32 product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

// One half of a register in both. As an operand of `multiply` it costs no instruction.
__device__ inline u32 both_halves(u32 pair, int half) {
  u16 low, high;
  u32 result;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(result) : "h"(half ? high : low));
  return result;
}

__device__ inline u32 permute(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

__device__ inline u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(ones), "r"(zeros), "r"(mask));
  return result;
}

// Eight codes, as `pairs[i]` = (code i, code i + 4) times 2^-126. Eleven instructions.
__device__ inline void decode_word(u32 word, u32 (&pairs)[4]) {
  const u32 low = select_bits(0x01FC01FC, word << 2, word << 8);
  const u32 high = select_bits(0x01FC01FC, word >> 6, word);
  pairs[0] = (low << 4) & kCodeBits;
  pairs[1] = low & kCodeBits;
  pairs[2] = (high << 4) & kCodeBits;
  pairs[3] = high & kCodeBits;
}

// Elements i and i + 4 of eight bfloat16 values, to meet `pairs[i]` of decode_word.
__device__ inline u32 pair_for_word(const u32* eight, int i) {
  return permute(eight[i / 2], eight[2 + i / 2], i % 2 ? 0x7632 : 0x5410);
}

// The two codes of one byte, low nibble first, times 2^-126.
__device__ inline u32 decode_byte(u32 byte) {
  return (((byte * 0x1001) & 0x000F000F) * 0x1040) & kCodeBits;
}

__device__ inline float half_to_float(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

__device__ inline u32 e4m3_to_halves(u16 bytes) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bytes));
  return halves;
}

// Two E4M3 scales as the multipliers of their decoded codes. A scale's sign bit is ignored.
__device__ inline u32 e4m3_multipliers(u16 bytes) {
  const u32 halves = e4m3_to_halves(bytes);
  const float factor = 0x1p126f / kNvfp4Shortfall;
  return permute(__float_as_uint(fabsf(half_to_float(halves)) * factor),
                 __float_as_uint(fabsf(half_to_float(halves >> 16)) * factor), 0x7632);
}

// An E8M0 scale as bfloat16 bits. Byte 0, which is below 2^-126, flushes to zero.
__device__ inline u32 e8m0_value(u32 byte) { return byte == 255 ? 0x7FC0 : byte << 7; }

__device__ inline float e8m0_float(u32 byte) { return __uint_as_float(e8m0_value(byte) << 16); }

// The multiplier of codes whose scale byte is at most kLargestFoldedE8m0.
__device__ inline u32 e8m0_multiplier(u32 byte) { return (byte + 126) << 7; }
