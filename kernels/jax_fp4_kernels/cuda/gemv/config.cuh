// The GEMV's compile-time parameters, beyond those in cuda/common/config.cuh.
//
// `_macros` in plan.py defines these. The GEMV is also compiled for the shape of its weights,
// with the parameters that cuda/common/streaming.cuh lists.
//
//   WARPS        The warps of a CTA, which divide K among them.
//   CTAS_PER_SM  How many CTAs should fit on an SM, which caps a thread's registers.
//
// These select hand-written code for two steps of a bfloat16 RMSNorm, to save instructions:
//   SQUARED_INPUT      The input of the prologue whose squares its first sum adds up, or -1.
//   MULTIPLIES_INPUTS  Whether the activations are the product of the prologue's first two inputs.
#pragma once
#include "cuda/common/config.cuh"

static_assert(BLOCK_M == 1 && BLOCK_N == 16 && BLOCK_K == 256);

// A chunk is 32 elements of K, which is one 16-byte load of codes.
constexpr int kChunkBlocks = 32 / kScaleBlock;
// The experts whose results a CTA adds up, and the warps that divide K for each of them.
constexpr int kExperts = ROUTING == combined ? TOP_K : 1, kKWarps = WARPS / kExperts;
