// The compile-time parameters of the wgmma GEMM, beyond those in cuda/common/config.cuh.
//
// `macros` in config.py defines these, and cuda/common/schedule.cuh lists the tile scheduler's.
//
// The division of work:
//   MAINLOOP          Which of the four main loops below runs.
//   K_SLICES          The sets of consumer warpgroups that take a CTA's stages in turn (sliced-K).
//   K_SPLITS          The CTAs of a cluster that divide one tile's K (split-K).
//   UNIT_K            The elements of K that are decoded between two commits of wgmmas. A stage
//                     has BLOCK_K / UNIT_K such units.
//   M_SUBTILES        2 if a tile's rows are loaded and multiplied in two halves, or 1.
//   TILE_HEIGHTS      The counts of rows for which the main loop is compiled, rising to BLOCK_M.
//   WGMMA_STATEMENTS  The wgmma instruction for each count of rows: see `wgmma`.
//
// The pipeline:
//   A_STAGES          The depth of the activations' pipeline, in subtiles.
//   B_STAGES          The depth of the weights' pipeline.
//   SHARED_BYTES      The launch's shared memory. The kernel checks that `Pipeline` fits.
//   HAS_PREDECESSOR   Whether the launch before this one belongs to the same plan and writes only
//                     activations. The weights and group sizes can then be read without waiting.
//
// Global memory:
//   HALVES_IN_TWO_BOXES  Whether PAIRING is `halves`, for the preprocessor.
//   TMA_STORE         Whether results leave through shared memory and TMA.
//   TMA_INPUT         The epilogue's input that arrives through TMA where the results leave,
//                     such as a residual, or -1.
//   B_EVICT_FIRST     Whether each line of codes is read once, so that L2 should evict it first.
//   SCALES_BYPASS_L1  Whether a tile's lines of scales would overflow L1, and should bypass it.
//   SCALE_ALIGNMENT   The alignment in bytes, up to 16, of each stored row of plain scales.
#pragma once
#include "cuda/common/scale_alignment.cuh"
#include "cuda/common/schedule.cuh"

// The values of MAINLOOP. They are macros because they choose which header gemm.cu includes.
#define MAINLOOP_ORDERED 0
#define MAINLOOP_PERMUTED 1
#define MAINLOOP_FP8 2
#define MAINLOOP_TRANSPOSED 3

// Each consumer warpgroup has 64 columns, and a slice has enough warpgroups to cover the tile.
constexpr int kNWarpgroups = BLOCK_N / 64;
constexpr int kSliceWarps = 4 * kNWarpgroups;
constexpr int kConsumerWarps = kSliceWarps * K_SLICES;

// The registers of a thread once the producer warpgroup has handed its spare ones to the consumers.
constexpr int kConsumerRegisters = M_SUBTILES > 1         ? 240
                                   : kConsumerWarps == 8  ? 232
                                   : kConsumerWarps == 12 ? 152
                                                          : 104;
constexpr int kProducerRegisters = M_SUBTILES > 1         ? 24
                                   : kConsumerWarps == 8  ? 40
                                   : kConsumerWarps == 12 ? 56
                                                          : 64;

// The partial sums of one tile, counting every slice of every CTA in the cluster.
constexpr int kKParts = K_SPLITS * K_SLICES;
// Whether a CTA takes several tiles. One that does not may reduce in the pipeline's memory.
constexpr bool kPersistent = kKParts == 1 || SCHEDULE != data_parallel;
// Whether the slices add up their sums with `chain_reduce`.
constexpr bool kChained = kPersistent && K_SLICES > 1;

// A fragment is four of a thread's accumulators: two rows by two columns. A thread has one for
// every 8 rows. Unless the CTA is persistent, each of the kKParts finishes only some of them.
constexpr int kFragments = BLOCK_M / 8;
constexpr int kOwnedFragments = kPersistent ? kFragments : (kFragments + kKParts - 1) / kKParts;

// A stage of weights has kStoredRows stored rows of kStoredLength codes each.
constexpr int kStoredRows = B_TRANSPOSED ? BLOCK_K : BLOCK_N;
constexpr int kStoredLength = B_TRANSPOSED ? BLOCK_N : BLOCK_K;
constexpr int kStagePitch = kStoredLength / 2;
constexpr int kStageScales = kStoredLength / kScaleBlock;
constexpr int kScaleWords = kStageScales / 4 + kUnalignedScales;

// A stage of activations is copied as kBoxes TMA boxes, whose rows are 128 swizzled bytes.
constexpr int kBoxK = kDenseA ? 64 : 128;
constexpr int kBoxes = BLOCK_K / kBoxK;
constexpr int kSubtileRows = BLOCK_M / M_SUBTILES;
constexpr int kBoxBytes = kSubtileRows * 128;

// The words for each column that the two scale warps prepare from a stage's scales, and the threads
// of those warps. The permuted loop needs none. `_prepared_words` in config.py counts the same.
constexpr int kPreparedWords = MAINLOOP == MAINLOOP_PERMUTED ? 0
                               : MAINLOOP == MAINLOOP_FP8
                                   ? (B_FORMAT == nvfp4 ? 5 : 2)
                                   : BLOCK_K / kScaleBlock / 2 * (1 + B_GLOBAL_ALONG_SUM);
constexpr int kScaleThreads = kPreparedWords ? 64 : 0;

// The lookup tables of e4m3.cuh: one for each of 8 mantissas and 19 exponents.
constexpr int kE4m3Tables = MAINLOOP == MAINLOOP_FP8 && B_FORMAT == nvfp4 ? 8 * 19 : 0;
