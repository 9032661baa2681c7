// The kernels for AVX2 with FMA.

#if defined(__x86_64__)

#include <immintrin.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "ffi/cpu/formats.h"
#include "ffi/cpu/variant.h"

namespace jax_fp4::cpu {
namespace {

bool HasAvx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

JAX_FP4_BEGIN_TARGET("avx2,fma")

constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

constexpr int kBlockRows = 6, kBlockVectors = 2;  // 12 of the 16 registers.
constexpr int kFewRows = 4;
constexpr int FewRowsColumns(int rows) { return rows <= 2 ? 2 : 1; }

constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7};

inline Floats Broadcast(float x) { return _mm256_set1_ps(x); }
inline Floats Fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// A permutation looks up only the eight magnitudes. The whole code is then XORed into the top four
// bits to set the sign, and the table cancels the other three in advance.
inline Floats DecodeCodes(Words words) {
  const Words table = Words(_mm256_loadu_ps(kE2M1)) ^ kLane << 28;
  return Floats(Words(_mm256_permutevar8x32_epi32(__m256i(table), __m256i(words))) ^ words << 28);
}

inline Words SpreadNibbles(const uint8_t* bytes) {
  uint32_t word;
  std::memcpy(&word, bytes, sizeof word);
  return (Words{} + word) >> (kLane * 4);
}

inline Words WidenBytes(const uint8_t* bytes) {
  return Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes))));
}

inline Words WidenHalves(const uint16_t* halves) {
  return Words(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves))));
}

template <unsigned kCopies>
inline Words SpreadBytes(const uint8_t* bytes) {
  std::conditional_t<kCopies == 2, int32_t, int16_t> run;
  std::memcpy(&run, bytes, sizeof run);
  const __m256i all = kCopies == 2 ? _mm256_set1_epi32(run) : _mm256_set1_epi16(run);
  return Words(_mm256_shuffle_epi8(all, __m256i(kLane / kCopies | 0x80808000)));  // 0x80 gives 0.
}

// Transposes the 4 x 4 quarters, then swaps the two that are off the diagonal.
inline void Transpose(Words* rows) {
  __m256i pairs[8], quarters[8];
  JAX_FP4_UNROLL
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_epi32(__m256i(rows[i]), __m256i(rows[i + 1]));
    pairs[i + 1] = _mm256_unpackhi_epi32(__m256i(rows[i]), __m256i(rows[i + 1]));
  }
  JAX_FP4_UNROLL
  for (int i = 0; i < 8; i += 2) {
    const int from = i / 4 * 4 + i / 2 % 2;
    quarters[i] = _mm256_unpacklo_epi64(pairs[from], pairs[from + 2]);
    quarters[i + 1] = _mm256_unpackhi_epi64(pairs[from], pairs[from + 2]);
  }
  JAX_FP4_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = Words(_mm256_permute2x128_si256(quarters[i], quarters[i + 4], 0x20));
    rows[i + 4] = Words(_mm256_permute2x128_si256(quarters[i], quarters[i + 4], 0x31));
  }
}

#include "ffi/cpu/kernels.inc"

JAX_FP4_END_TARGET

}  // namespace

const Variant kAvx2 = {"avx2", HasAvx2, Compute, Quantize, FindMaxima, Dequantize};

}  // namespace jax_fp4::cpu

#endif  // defined(__x86_64__)
