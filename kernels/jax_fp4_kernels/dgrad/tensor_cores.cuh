// One step of the dgrad: accumulators += weights [K, 16 of N] x cotangent [16 of N, kWidth rows].
//
// Each warp gives two 16 x 16 tiles of weights from its registers. `wgmma` and `mma.sync` lay out
// those and the accumulators alike, and both read the cotangent with the 128-byte swizzle.
#pragma once
#include "common/instructions.cuh"

// Where 16-byte `chunk` of a 128-byte `row` lies in a swizzled tile.
__device__ inline u32 swizzled(u32 row, u32 chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

#if HAS_WGMMA
#include "sm90/async.cuh"

// The weights and the descriptor come first among the operands, as outputs that are never written,
// so that the accumulators have the same numbers at every width.
#define TEXT_32 "%5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20"
#define TEXT_64 \
  TEXT_32 ", %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36"
#define TEXT_96 \
  TEXT_64 ", %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52"
#define TEXT_128 \
  TEXT_96 ", %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68"
#define TEXT_160 \
  TEXT_128 ", %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84"
#define FOUR(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define ACC_32 SIXTEEN(0)
#define ACC_64 ACC_32, SIXTEEN(16)
#define ACC_96 ACC_64, SIXTEEN(32)
#define ACC_128 ACC_96, SIXTEEN(48)
#define ACC_160 ACC_128, SIXTEEN(64)
#define WGMMA(width)                                                                         \
  if constexpr (kWidth == width)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.bf16.bf16 {" TEXT_##width \
               "}, {%0, %1, %2, %3}, %4, 1, 1, 1, 0;"                                        \
               : "+r"(a0), "+r"(a1), "+r"(a2), "+r"(a3), "+l"(descriptor), ACC_##width)

template <int kWidth>
__device__ inline void wgmma(float (&acc)[kWidth / 2], u32& a0, u32& a1, u32& a2, u32& a3,
                             u64& descriptor) {
  WGMMA(32);
  WGMMA(64);
  WGMMA(96);
  WGMMA(128);
  WGMMA(160);
}

// Returns while this step is still running, and once the one before it has ended.
template <int kWidth>
__device__ inline void multiply_step(float (&acc)[2][kWidth / 2], u32 (&w)[2][4], u32 tile,
                                     int step) {
  // K-major, with the 128-byte swizzle, and groups of eight rows 1024 bytes apart.
  constexpr u64 kLayout = u64(1) << 62 | u64(1024 >> 4) << 32 | 1 << 16;
  u64 descriptor = kLayout | (tile + 32 * step) >> 4;
  pin(w[0]), pin(w[1]);
  __syncwarp();
  wgmma_fence();
  wgmma<kWidth>(acc[0], w[0][0], w[0][1], w[1][0], w[1][1], descriptor);
  wgmma<kWidth>(acc[1], w[0][2], w[0][3], w[1][2], w[1][3], descriptor);
  wgmma_commit();
  wgmma_wait<1>();
}

template <int kCount>
__device__ inline void finish_steps(float (&acc)[2][kCount]) {
  wgmma_wait<0>();
  pin(acc[0]), pin(acc[1]);
}

#else

template <int kWidth>
__device__ inline void multiply_step(float (&acc)[2][kWidth / 2], u32 (&w)[2][4], u32 tile,
                                     int step) {
  const u32 lane = threadIdx.x % 32;
  const u32 first = tile + swizzled(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
#pragma unroll
  for (int j = 0; j < kWidth / 16; ++j) {
    u32 x[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(first + j * 16 * 128)
                 : "memory");
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 upper[] = {w[0][2 * i], w[1][2 * i]};
      const u32 lower[] = {w[0][2 * i + 1], w[1][2 * i + 1]};
      mma<bfloat16>(acc[i] + 8 * j, upper, lower, x);
      mma<bfloat16>(acc[i] + 8 * j + 4, upper, lower, x + 2);
    }
  }
}

template <int kCount>
__device__ inline void finish_steps(float (&)[2][kCount]) {}

#endif
