// What the conversion kernels share: launch order, dense element types and thread placement.
//
// Every instruction that only some GPUs have sits behind a test of __CUDA_ARCH__ with plain C++
// beside it, so the same source also builds for a CPU, where its logic is tested.
#pragma once
#include "common/layouts.cuh"

constexpr u32 kInfinityBits = 0x7F800000;
constexpr u32 kNanBits = 0x7FC00000;

// Waits for the launch ahead. If this one is `followed` by another of its plan, lets that start
// loading; see `Launch.dependent`. `first` is the first address that the thread will use, never
// null. Testing it makes the assembler compute it before the wait.
__device__ inline void follow_previous_launch(const void* first, bool followed) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{\n.reg .pred known;\nsetp.ne.u64 known, %0, 0;\n@known griddepcontrol.wait;\n}" ::"l"(first)
      : "memory");
  if (followed) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline float widen_float16(u16 bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  return __builtin_bit_cast(_Float16, bits);
#endif
}

__device__ inline u16 narrow_float16(float value) {
#ifdef __CUDA_ARCH__
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  return __builtin_bit_cast(u16, _Float16(value));
#endif
}

// Rounds two values to a 16-bit type, `low` in the low half.
template <Dtype dtype>
__device__ inline u32 narrow_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  if constexpr (dtype == bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  auto narrow = [](float value) -> u32 {
    if (dtype == float16) return narrow_float16(value);
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
#endif
}

// Where a thread works. A row is a run of units; `lanes` threads share it and take `steps` units
// each, and `slices` thread blocks lie side by side along it. A block never spans two matrices.
struct Place {
  u32 matrix, row, lane, slice, first_unit;

  __device__ Place(u32 tile, u32 row_groups, u32 slices, u32 lanes, u32 steps) {
    const u32 group = tile / slices;
    slice = tile % slices;
    matrix = group / row_groups;
    row = group % row_groups * (blockDim.x / lanes) + threadIdx.x / lanes;
    lane = threadIdx.x % lanes;
    first_unit = slice * lanes * steps + lane;
  }
};
