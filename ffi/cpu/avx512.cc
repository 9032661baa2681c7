// The kernels for AVX-512, where one permutation looks up sixteen E2M1 codes.

#if defined(__x86_64__)

// GCC 12 warns about its own intrinsics, which leave vectors undefined on purpose.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "ffi/cpu/formats.h"
#include "ffi/cpu/variant.h"

#if JAX_FP4_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace jax_fp4::cpu {
namespace {

bool HasAvx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

JAX_FP4_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")

constexpr int kLanes = 16;
using Floats = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

constexpr int kBlockRows = 6, kBlockVectors = 4;  // 24 of the 32 registers.
constexpr int kFewRows = 4;
constexpr int FewRowsColumns(int rows) { return rows == 1 ? 8 : 4; }

constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

inline Floats Broadcast(float x) { return _mm512_set1_ps(x); }
inline Floats Fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Floats DecodeCodes(Words words) {
  return _mm512_permutexvar_ps(__m512i(words), _mm512_loadu_ps(kE2M1));
}

inline Words SpreadNibbles(const uint8_t* bytes) {
  const __m128i pair = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes));
  const __m512i words = _mm512_permutexvar_epi32(__m512i(kLane / 8), _mm512_castsi128_si512(pair));
  return Words(words) >> (kLane % 8 * 4);
}

inline Words WidenBytes(const uint8_t* bytes) {
  return Words(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
}

inline Words WidenHalves(const uint16_t* halves) {
  return Words(_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(halves))));
}

template <unsigned kCopies>
inline Words SpreadBytes(const uint8_t* bytes) {
  std::conditional_t<kCopies == 2, int64_t, int32_t> run;
  std::memcpy(&run, bytes, sizeof run);
  const __m512i all = kCopies == 2 ? _mm512_set1_epi64(run) : _mm512_set1_epi32(run);
  return Words(_mm512_shuffle_epi8(all, __m512i(kLane / kCopies | 0x80808000)));  // 0x80 gives 0.
}

// Transposes 16 x 16 words by four rounds of perfect shuffles.
inline void Transpose(Words* rows) {
  const Words low = kLane / 2 + kLane % 2 * 16, high = low + 8;
  JAX_FP4_UNROLL
  for (int round = 0; round < 4; ++round) {
    Words mixed[16];
    JAX_FP4_UNROLL
    for (int i = 0; i < 16; ++i) {
      const __m512i index = __m512i(i % 2 ? high : low);
      mixed[i] =
          Words(_mm512_permutex2var_epi32(__m512i(rows[i / 2]), index, __m512i(rows[i / 2 + 8])));
    }
    JAX_FP4_UNROLL
    for (int i = 0; i < 16; ++i) rows[i] = mixed[i];
  }
}

#include "ffi/cpu/kernels.inc"

JAX_FP4_END_TARGET

#if JAX_FP4_AMX
#include "ffi/cpu/amx.inc"
#endif

}  // namespace

const Variant kAvx512 = {"avx512", HasAvx512, Compute, Quantize, FindMaxima, Dequantize};
#if JAX_FP4_AMX
const Variant kAmx = {"amx", HasAmx, ComputeWithAmx, Quantize, FindMaxima, Dequantize};
#endif

}  // namespace jax_fp4::cpu

#endif  // defined(__x86_64__)
