// The compile-time parameters of quantize.cu and quantize_tiles.cu. `_macros` in quantize.py
// defines them. The other kernels of this folder list their few parameters in their own headers.
//
// The operand is a stack of matrices `[rows, K]` whose scale blocks run along K. A unit is the 16
// elements of a row that one thread rounds together.
//
// The input:
//   IN_DTYPE       The `Dtype` of the dense input.
//   ALIGNED        Whether its rows start on multiples of 16 bytes, which allows vector loads.
//
// The result:
//   FORMAT         `mxfp4`, `nvfp4` or `fp8`.
//   LAYOUT         The `Layout` to write.
//   RULE           The `Rule` that chooses a block's scale.
//   STOCHASTIC     Whether elements are rounded stochastically, or to the nearest value.
//   ROW_SCALE      Whether the kernel computes a global scale for each row and writes it to
//                  `global`. Otherwise it reads `global`, unless that is null.
//   HAS_SUCCESSOR  Whether another launch of the plan follows, which may then start early.
//
// The options for training, any of which selects quantize_tiles.cu:
//   TRANSPOSED     Whether the input is stored as `[K, rows]`.
//   HADAMARD       Whether each unit goes through a Hadamard transform before it is rounded.
//   SQUARE_BLOCKS  Whether a scale covers a square, of as many rows as a block has elements.
#pragma once
#include "cuda/common/types.cuh"

constexpr u32 kScaleBlock = FORMAT == mxfp4 ? 32 : 16;
constexpr u32 kNanScale = nan_scale(FORMAT);
