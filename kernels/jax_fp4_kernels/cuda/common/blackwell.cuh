// Blackwell's conversions from E2M1 and E4M3. Those to bfloat16 need the compiler of CUDA 13.2.
#pragma once
#include "cuda/common/types.cuh"

template <Dtype kType>
constexpr bool kHardwareDecode =
    HAS_CVT_E2M1 && (kType == float16 || 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1302);

// Eight codes, as `pairs[i]` = (code 2 i, code 2 i + 1).
template <Dtype kType>
__device__ inline void convert_word(u32 word, u32 (&pairs)[4]) {
#define CONVERT(type)                                                                           \
  asm("{ .reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %4; cvt.rn." type                           \
      ".e2m1x2 %0, a; cvt.rn." type ".e2m1x2 %1, b; cvt.rn." type ".e2m1x2 %2, c; cvt.rn." type \
      ".e2m1x2 %3, d; }"                                                                        \
      : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])                          \
      : "r"(word))
  if constexpr (kType == float16) {
    CONVERT("f16x2");
  } else {
    CONVERT("bf16x2");
  }
#undef CONVERT
}

__device__ inline u32 e4m3_to_bfloat16s(u16 bytes) {
  u32 pair;
  asm("cvt.rn.bf16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
}
