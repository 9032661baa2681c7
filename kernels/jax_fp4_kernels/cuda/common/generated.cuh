// The code that is generated for each problem. This file is what a problem with nothing fused gets.
// For any other, `header` in printer.py writes a replacement that defines the same names.
#pragma once
#include "cuda/common/expression.cuh"

// These call X with the number of each array of weights after the first, each result after the
// first, and each input of the epilogue and of the prologue.
#define EACH_FURTHER_ARRAY(X)
#define EACH_FURTHER_RESULT(X)
#define EACH_EPILOGUE_INPUT(X)
#define EACH_PROLOGUE_INPUT(X)

// The columns of each part, if the product has several results.
__device__ constexpr int part_columns(int i) { return 0; }

__device__ constexpr Input epilogue_input(int i) { return {}; }
__device__ constexpr Input prologue_input(int i) { return {}; }

// One element of the result, from the product's one or two values and those of the inputs.
__device__ inline float epilogue(const float* product, const float* input) { return product[0]; }

// The prologue's sums over a row, and one element's term of sum `i`, given the sums before it.
constexpr int kSums = 0;
__device__ inline float summand(int i, const float* input, const float* sums) { return 0.f; }

// One element of the activations.
__device__ inline float prologue(const float* input, const float* sums) { return input[0]; }

// The values that the prologue also writes to memory: the list of them, their types and an element.
#define EACH_SAVED_VALUE(X)
__device__ constexpr Dtype saved_dtype(int i) { return {}; }
__device__ inline float saved_value(int i, const float* input, const float* sums) { return 0.f; }

// A kernel that multiplies before it knows the sums gets a `prologue` that needs none of them, and
// multiplies its results by this.
__device__ inline float row_factor(const float* input, const float* sums) { return 1.f; }
