// What the conversion kernels share: the ordering of launches, and the position of a thread.
//
// In this folder, every instruction that only some GPUs have is guarded by the architecture, with
// plain C++ as the alternative. So the same source builds for sm_75, and for the tests' CPU
// emulator.
#pragma once
#include "cuda/common/elements.cuh"
#include "cuda/common/layouts.cuh"
#include "cuda/quantize/fp8.cuh"

// Waits for the previous launch. If another launch of the same plan follows this one, it then lets
// that launch start: see `Launch.dependent` in core/plan.py. `first` is the first address that the
// thread will use, and is never null. Testing it makes ptxas compute the address before the wait.
__device__ inline void follow_previous_launch(const void* first, bool has_successor) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{\n.reg .pred known;\nsetp.ne.u64 known, %0, 0;\n@known griddepcontrol.wait;\n}" ::"l"(first)
      : "memory");
  if (has_successor) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The units that a thread works on. Within a CTA, `lanes` threads share a row and take `steps`
// units each. `slices` CTAs lie side by side along a row, and `row_groups` CTAs divide a matrix's
// rows. A CTA never spans two matrices. `Tiling` in common.py chooses these numbers.
struct ThreadPosition {
  u32 matrix, row, lane, slice, first_unit;

  __device__ ThreadPosition(u32 tile, u32 row_groups, u32 slices, u32 lanes, u32 steps) {
    const u32 group = tile / slices;
    slice = tile % slices;
    matrix = group / row_groups;
    row = group % row_groups * (blockDim.x / lanes) + threadIdx.x / lanes;
    lane = threadIdx.x % lanes;
    first_unit = slice * lanes * steps + lane;
  }
};
