// The few-row kernel's compile-time parameters, beyond those in cuda/common/config.cuh.
//
// `_macros` in plan.py defines these two. The kernel is also compiled for the shape of its weights,
// with the parameters that cuda/common/streaming.cuh lists.
//
//   WARPS        The warps of a CTA, which divide K among them.
//   CTAS_PER_SM  How many CTAs should fit on an SM, which caps a thread's registers.
#pragma once
#include "cuda/common/config.cuh"

static_assert(BLOCK_M % 8 == 0 && BLOCK_N % 16 == 0 && BLOCK_K == 128);

// One mma.sync covers 8 rows and 16 columns. A CTA's tile holds this many along each axis.
constexpr int kMTiles = BLOCK_M / 8, kNTiles = BLOCK_N / 16;
