// What the GEMV and the few-row kernel share. Both stream weights from global memory into
// registers.
//
// A warp of theirs lives for only a few iterations, so the address arithmetic before its first load
// matters. They are therefore compiled for the shape of the weights, though not for M.
// `launch_plan` in streaming.py defines these parameters:
//
//   SHAPE_N                 N, which counts the columns of all parts.
//   A_PITCH                 The elements in a row of `a`, which is K with any padding.
//   A_BATCHED               Whether `a` has a matrix for each batch entry.
//   B_SCALE_BLOCKS          The scale blocks in a column of `b`.
//   B_BATCHED               Whether `b` has a matrix for each batch entry or group.
//   B_GLOBAL_BATCH_STRIDE   The stride of the global scale of `b` from one matrix to the next.
//   B_GLOBAL_COLUMN_STRIDE  Its stride from one column to the next.
#pragma once
#include "cuda/common/product.cuh"

// The kernels' arguments. `term_stride` is the bytes from one term of `a` to the next.
#define STREAMING_PARAMETERS const u8 *a, PRODUCT_PARAMETERS, i64 term_stride

// Replaces arguments by the compile-time constants that equal them.
__device__ inline Product with_known_shape(Product product) {
  product.n = SHAPE_N, product.scale_blocks = B_SCALE_BLOCKS,
  product.b_scales_stride = scales_per_matrix<B_LAYOUT>(product.matrix_rows(), B_SCALE_BLOCKS);
  product.b_global_batch_stride = B_GLOBAL_BATCH_STRIDE,
  product.b_global_column_stride = B_GLOBAL_COLUMN_STRIDE;
  product.a_batched = A_BATCHED, product.b_batched = B_BATCHED;
  return product;
}

constexpr int kAScaleBlock = block_of(A_DTYPE);

// Loads 16 bytes of weights. They are read only once, so L1 is told to evict them first, which
// keeps the activations and the scales there.
__device__ inline void stream16(u32* to, const u8* from) {
  asm volatile("ld.global.nc.L1::evict_first.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from));
}

__device__ inline void load16(u32* to, const u8* from) {
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from));
}

template <int kBytes>
__device__ inline u32 load_bytes(const u8* from) {
  u32 bytes;
  if (kBytes == 1) asm volatile("ld.global.L2::128B.u8 %0, [%1];" : "=r"(bytes) : "l"(from));
  if (kBytes == 2) asm volatile("ld.global.L2::128B.u16 %0, [%1];" : "=r"(bytes) : "l"(from));
  if (kBytes == 4) asm volatile("ld.global.L2::128B.u32 %0, [%1];" : "=r"(bytes) : "l"(from));
  return bytes;
}
