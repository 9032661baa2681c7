// What generated prologues and epilogues are made of. core/expression.py describes expressions, and
// printer.py prints them into generated.cuh.
#pragma once
#include "cuda/common/elements.cuh"

// An array that an expression reads. `side` is as in core/expression.py, or -1 for none.
struct Input {
  Dtype dtype;
  bool by_row, by_column;
  int side;

  __device__ constexpr int itemsize() const { return dtype == float32 ? 4 : 2; }

  // An element as a float32, given its bits. `half` says which half of them holds a 16-bit one.
  __device__ float value(u32 bits, int half = 0) const {
    if (dtype == float32) return __uint_as_float(bits);
    if (dtype == float16) return half_to_float(bits >> 16 * half);
    return __uint_as_float(half ? bits & 0xFFFF0000 : bits << 16);
  }

  // Loading and converting are separate, so that a load can be issued long before its use.
  __device__ u32 load(const void* array, i64 index) const {
    return dtype == float32 ? static_cast<const u32*>(array)[index]
                            : static_cast<const u16*>(array)[index];
  }
};

// These two propagate NaN, as JAX's do. `fmaxf` and `fminf` would drop it.
__device__ inline float maximum(float a, float b) { return a > b || a != a ? a : b; }
__device__ inline float minimum(float a, float b) { return a < b || a != a ? a : b; }

// The division that XLA uses too. It has no branch, and errs by at most two units in the last
// place.
__device__ inline float divide(float a, float b) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

__device__ inline float logistic(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }
