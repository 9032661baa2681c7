// The compile-time parameters that every matmul kernel shares, and the terms that the kernels use.
//
// A product is `out [M, N] = a [M, K] @ b [K, N]`, where `a` is the activations and `b` the FP4
// weights. A row is a row of `a` and of `out`. A column is a column of `b` and of `out`. Each
// column of `b` is contiguous in memory, so where its address matters it is called a stored row, or
// `b_row`. A CTA is a thread block; "block" alone means the run of weights that share one scale. A
// quad is four consecutive lanes, and a word is 32 bits, which hold eight FP4 codes.
//
// `product.macros` in product.py defines these parameters. Each kernel's own config.cuh lists the
// ones that it adds, and instructions.cuh lists the target's features.
//
// The launch:
//   KERNEL_NAME         The kernel's symbol.
//   BLOCK_M             The rows of a CTA's tile.
//   BLOCK_N             The columns of a CTA's tile.
//   BLOCK_K             The elements of K in one iteration of the main loop.
//   BATCHED             Whether there is more than one batch entry or group.
//   GROUPED             Whether the rows are divided among several matrices of weights.
//   HAS_SUCCESSOR       Whether another launch of the plan follows, which may then start early.
//
// The operands:
//   A_DTYPE             The `Dtype` in which the kernel reads `a`, after any conversion.
//   A_TERMS             2 if float32 activations arrive as the sum of two bfloat16 matrices, or 1.
//   A_GLOBAL            Whether the epilogue multiplies by a global scale of `a`.
//   B_FORMAT            `mxfp4` or `nvfp4`.
//   B_LAYOUT            The `Layout` of the weights.
//   B_GLOBAL            Whether the epilogue multiplies by a global scale of `b`.
//   B_GLOBAL_RUN        How many consecutive stored rows of `b` share a global scale, if not all.
//   B_TRANSPOSED        Whether the stored rows of `b` run along N, so that the sum runs across
//                       them. That is the backward pass.
//   B_GLOBAL_ALONG_SUM  Whether a transposed `b` has a global scale for each stored row. Such a
//                       scale varies along the sum, so it cannot wait for the epilogue.
//
// The result:
//   OUT_DTYPE           The `Dtype` of `out`.
//   BIAS_DTYPE          The `Dtype` of the bias, or `none`.
//   PAIRING             Which two columns make one column of the result, if the epilogue is gated.
//   EVEN_N              Whether N is even, so that a pair of columns can be stored at once.
//   PERMUTED_OUT        Whether results are stored in the order of `permuted_index`, for a
//                       second product that reads them so.
//   OUT_PADDING         The zeros that pad a row of permuted results to a multiple of 128.
//
// Expert layers:
//   ROUTING             How the product finds its rows: see `Routing`.
//   TOP_K               The experts of each token if ROUTING is `repeated` or `combined`, or 1.
//   ROUTER_DTYPE        The `Dtype` of the router's weights, if ROUTING is `combined`.
#pragma once
#include "cuda/common/generated.cuh"

// `Function.pairing` in core/expression.py. `alternate` is its "interleaved".
enum Pairing { unpaired, halves, alternate };

// `Variant.routing` in variant.py, which explains the values.
enum Routing { unrouted, sorted, gathered, repeated, combined };

constexpr int kScaleBlock = block_of(B_FORMAT);
constexpr int kOutBytes = OUT_DTYPE == float32 ? 4 : 2;
constexpr bool kDenseA = A_DTYPE == bfloat16 || A_DTYPE == float16;

// The type in which the 16-bit tensor cores multiply.
constexpr Dtype kMmaType = A_DTYPE == float16 ? float16 : bfloat16;

constexpr bool kGated = PAIRING != unpaired;

// The weights may lie in several arrays. Either each is a part with a result of its own, such as
// the queries, keys and values, or there are two, which are the halves of a gated product.
#define COUNT_ONE(i) +1
constexpr int kArrays = 1 EACH_FURTHER_ARRAY(COUNT_ONE), kParts = 1 EACH_FURTHER_RESULT(COUNT_ONE);
#undef COUNT_ONE
constexpr bool kHalvesApart = kArrays > kParts;
