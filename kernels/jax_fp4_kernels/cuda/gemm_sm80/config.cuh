// The compile-time parameters of the mma.sync GEMM, beyond those in cuda/common/config.cuh.
//
// `macros` in config.py defines these, and cuda/common/schedule.cuh lists the tile scheduler's.
//
//   N_WARPS          The warps that divide a tile's columns.
//   K_WARPS          The warps that divide each stage's K (sliced-K).
//   LANE_WORDS       The consecutive words of a column that a lane reads at once: 2 or 4.
//   PARKS_CURSORS    Whether a warp packs its scheduler state into one register (cursor.cuh).
//   STAGES           The depth of the pipeline in shared memory.
//   CTAS_PER_SM      How many CTAs should fit on an SM, which caps a thread's registers.
//   SHARED_BYTES     The launch's shared memory. The kernel checks that its structures fit.
//   SCALE_ALIGNMENT  The alignment in bytes, up to 16, of each stored row of plain scales.
#pragma once
#include "cuda/common/config.cuh"

constexpr int kWarps = N_WARPS * K_WARPS, kThreads = 32 * kWarps;

// One mma.sync covers 8 rows and 16 columns. A warp has this many along each axis.
constexpr int kMTiles = BLOCK_M / 8, kNTiles = BLOCK_N / 16 / N_WARPS;

// In one stage: the scales of a column, and the 16-byte chunks of a column of `b` and a row of `a`.
constexpr int kStageScales = BLOCK_K / kScaleBlock;
constexpr int kBChunks = BLOCK_K / 32, kAChunks = BLOCK_K / 8;
