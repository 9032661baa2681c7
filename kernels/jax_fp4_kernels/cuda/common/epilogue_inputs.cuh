// The inputs of a generated epilogue, for one row and one pair of the product's columns.
#pragma once
#include "cuda/common/config.cuh"

#define COUNT_ONE(i) +1
constexpr int kEpilogueInputs = 0 EACH_EPILOGUE_INPUT(COUNT_ONE);
#undef COUNT_ONE

// Whether one load fetches an input for both columns of a pair.
__device__ constexpr bool loads_pair(Input input) {
  return !kGated && EVEN_N && input.by_column && input.itemsize() == 2;
}

// The registers that one row's inputs take.
__device__ constexpr int row_input_words(int i = 0) {
  if (i == kEpilogueInputs) return 0;
  const Input input = epilogue_input(i);
  const bool two = !kGated && input.by_column && !loads_pair(input);
  return input.by_row * (1 + two) + row_input_words(i + 1);
}

// The inputs that vary by row are loaded apart from those that do not, so that a thread loads the
// latter once for all its rows. The compiler drops the elements of `bits` that are not used.
template <bool kByRow>
struct EpilogueInputs {
  u32 bits[kEpilogueInputs + 1][2];  // C++ has no empty arrays.

  // `column` is the first of the pair, among the product's `n`. Columns past the end repeat the
  // last.
  __device__ void load(const void* const* arrays, i64 row, u32 column, u32 n) {
    column = min(column, n - 1) & ~1u;
#pragma unroll
    for (int i = 0; i < kEpilogueInputs; ++i) {
      const Input input = epilogue_input(i);
      if (input.by_row != kByRow) continue;
      const bool is_half_width = kGated && input.side < 0;
      const u32 width = !input.by_column ? 1 : is_half_width ? n / 2 : n;
      const u32 first = !input.by_column    ? 0
                        : !kGated           ? column
                        : is_half_width     ? column / 2
                        : PAIRING == halves ? column / 2 + input.side * (n / 2)
                                            : column + input.side;
      const i64 index = (kByRow ? row * width : 0) + first;
      if (loads_pair(input)) {
        bits[i][0] = static_cast<const u32*>(arrays[i])[index / 2];
      } else {
        bits[i][0] = bits[i][1] = input.load(arrays[i], index);
        if (!kGated && input.by_column)
          bits[i][1] = input.load(arrays[i], index + (column + 1 < n));
      }
    }
  }

  __device__ float value(int i, int column) const {
    const Input input = epilogue_input(i);
    return loads_pair(input) ? input.value(bits[i][0], column) : input.value(bits[i][column]);
  }
};

using ColumnInputs = EpilogueInputs<false>;
using RowInputs = EpilogueInputs<true>;

// The results for the product's values in a pair of columns. A gated epilogue gives one, in `x`.
__device__ inline float2 apply_epilogue(float2 y, const ColumnInputs& columns,
                                        const RowInputs& row) {
  const float product[2] = {y.x, y.y};
  float results[2] = {};
#pragma unroll
  for (int column = 0; column < (kGated ? 1 : 2); ++column) {
    float inputs[kEpilogueInputs + 1];
#pragma unroll
    for (int i = 0; i < kEpilogueInputs; ++i)
      inputs[i] = epilogue_input(i).by_row ? row.value(i, column) : columns.value(i, column);
    results[column] = epilogue(product + column, inputs);
  }
  return {results[0], results[1]};
}
