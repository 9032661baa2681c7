// The compile-time parameters of cuda_dgrad. `_macros` in dgrad.py defines them.
//
// M, N and K are those of the forward product, so the result is [M, K] and the sum runs along N.
//
//   BLOCK_M             The most rows in a CTA's tile, a multiple of 32.
//   N_SPLITS            The CTAs that divide the sum of one tile.
//   STAGES              The depth of the pipeline in shared memory.
//   STAGE_BYTES         The planner's figure for `sizeof(Stage)`, which the kernel checks.
//   CTAS_PER_SM         How many CTAs should fit on an SM, which caps a thread's registers.
//   GROUPED             Whether the rows are divided among several matrices of weights.
//   B_FORMAT            `mxfp4` or `nvfp4`.
//   B_LAYOUT            The `Layout` of the weights.
//   B_GLOBAL_ALONG_SUM  Whether the weights have a global scale for each index of N.
//   OUT_DTYPE           The `Dtype` of the result.
#pragma once
#include "cuda/common/types.cuh"

constexpr int kThreads = 256;
// The columns of a CTA's tile, and the part of the sum that one stage holds.
constexpr int kBlockK = 256, kBlockN = 64;
constexpr int kBlocksPerWarp = 32 / block_of(B_FORMAT);
