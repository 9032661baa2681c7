// What the conversion kernels share: launch order and thread placement.
//
// Every instruction that only some GPUs have sits behind a test of __CUDA_ARCH__ with plain C++
// beside it, so the same source also builds for a CPU, where its logic is tested.
#pragma once
#include "cuda/common/elements.cuh"
#include "cuda/common/layouts.cuh"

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
