// The kernels of each instruction set, and the choice among them.

#ifndef JAX_FP4_FFI_CPU_VARIANT_H_
#define JAX_FP4_FFI_CPU_VARIANT_H_

#include <atomic>
#include <cstdint>
#include <string_view>
#include <vector>

#include "ffi/cpu/problem.h"

#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define JAX_FP4_AMX 1
#else
#define JAX_FP4_AMX 0
#endif

namespace jax_fp4::cpu {

// A rectangle of the output, which one thread computes over the whole of K.
struct Tile {
  static constexpr int64_t kMaxRows = 256, kMaxColumns = 512;
  static constexpr int64_t kColumnStep = 64;  // Only the last tile of a row is not a multiple.

  int64_t matrix;  // The batch entry or expert whose weights it uses.
  int64_t row, rows, column, columns;
};

// A rectangle of one matrix's rows and blocks, which one thread quantises.
struct Patch {
  // The largest sizes, in elements. Transposed or not, the input is read in long runs.
  static constexpr int64_t kRows = 16, kK = 8192, kTransposedRows = 1024, kTransposedK = 512;

  int64_t matrix, row, end_row, block, end_block;
};

// One thread's memory. Its size is fixed, and fits a second-level cache.
struct Workspace {
  static constexpr int64_t kActivations = 128 * 1024;
  static constexpr int64_t kStride = Tile::kMaxColumns + 16;  // Spreads rows over cache sets.

  alignas(64) float activations[kActivations];
  alignas(64) float sums[Tile::kMaxRows * kStride];
  alignas(64) float panel[8 * 1024];

  // The first of the rows that `activations` holds whole, for the next tile to reuse, or -1.
  int64_t held_row = -1;
  // One bit for each of those rows that is outside the range of the few-rows kernel.
  uint32_t extreme_rows = 0;
};

struct Variant {
  std::string_view name;
  bool (*is_supported)();
  void (*compute)(const Problem&, const Tile&, Workspace&);
  void (*quantize)(const Quantization&, const Patch&, Workspace&);
  // Raises each global scale's entry to the bits of the largest magnitude that it covers.
  void (*find_maxima)(const Quantization&, const Patch&, std::atomic<uint32_t>* maxima);
  // Writes a tile of `b [batch, n, k]` to `out`, which is `[batch, k, n]` if `transposed`.
  void (*dequantize)(const Problem&, const Tile&, bool transposed, Workspace&);
};

// Each is defined only where it can be compiled.
extern const Variant kAmx, kAvx512, kAvx2, kPortable;

// The variants that this processor can run, the default first.
const std::vector<const Variant*>& SupportedVariants();

}  // namespace jax_fp4::cpu

// Functions defined between these two may use the given x86 features, whatever the compiler's
// flags. Include all headers first, or their inline functions could use those features on
// processors that lack them.
#define JAX_FP4_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define JAX_FP4_BEGIN_TARGET(features) \
  JAX_FP4_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define JAX_FP4_END_TARGET JAX_FP4_PRAGMA(clang attribute pop)
#else
#define JAX_FP4_BEGIN_TARGET(features) \
  JAX_FP4_PRAGMA(GCC push_options) JAX_FP4_PRAGMA(GCC target(features))
#define JAX_FP4_END_TARGET JAX_FP4_PRAGMA(GCC pop_options)
#endif

#define JAX_FP4_UNROLL JAX_FP4_PRAGMA(GCC unroll 16)

#endif  // JAX_FP4_FFI_CPU_VARIANT_H_
