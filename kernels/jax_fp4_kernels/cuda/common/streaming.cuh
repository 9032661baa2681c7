// What the two kernels for few tokens share: they stream weights from memory into registers.
#pragma once
#include "cuda/common/product.cuh"

// In the order of `arguments` in streaming.py.
#define STREAMING_PARAMETERS const u8 *x, PRODUCT_PARAMETERS, i64 term_stride

// A warp here lives for a few steps, so the arithmetic before its first load counts. These kernels
// are therefore compiled for the shape of the weights, though not for a count of tokens.
__device__ inline Product with_known_shape(Product product) {
  product.n = W_ROWS, product.blocks = W_BLOCKS, product.w_scales_stride = W_SCALES_STRIDE;
  product.w_global_batch = W_GLOBAL_BATCH, product.w_global_row = W_GLOBAL_ROW;
  product.x_batched = X_BATCHED, product.w_batched = W_BATCHED;
  return product;
}

constexpr int kXBlock = block_of(X_FORMAT);

// Weights are read once, so they are the first to leave L1, which keeps the activations and scales.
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
