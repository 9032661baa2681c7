// The kernels for any little-endian processor, in 128-bit vectors: NEON on Arm, SSE2 on x86.

#include <algorithm>
#include <cstring>

#include "ffi/cpu/formats.h"
#include "ffi/cpu/variant.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed codes are read as words");

namespace jax_fp4::cpu {
namespace {

constexpr int kLanes = 4;
using Floats = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

constexpr int kFewRows = 4;
constexpr int FewRowsColumns(int rows) { return rows <= 2 ? 2 : 1; }

inline Floats Broadcast(float x) { return Floats{x, x, x, x}; }

#if defined(__aarch64__)

constexpr int kBlockRows = 5, kBlockVectors = 4;  // 20 of the 32 registers.

inline Floats Fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

// A byte look-up gives four times the value as an int8_t, which is read as a fixed-point number.
inline Floats DecodeCodes(Words words) {
  const int8x16_t table = {0, 2, 4, 6, 8, 12, 16, 24, 0, -2, -4, -6, -8, -12, -16, -24};
  const int8x16_t values = vqtbl1q_s8(table, uint8x16_t(words << 24 & 0x0F000000));
  return vcvtq_n_f32_s32(int32x4_t(values), 26);
}

#else

constexpr int kBlockRows = 4, kBlockVectors = 2;

inline Floats Fma(Floats a, Floats b, Floats c) { return a * b + c; }

inline Floats DecodeCodes(Words words) {
  const Ints magnitude = Ints(words << 22 & 7 << 22);  // Two exponent bits and a mantissa bit.
  const Ints bits = (magnitude & (magnitude > 1 << 22)) + (126 << 23 & (magnitude > 0));
  return Floats(Words(bits) | (words << 28 & 0x80000000u));
}

#endif

inline Words SpreadNibbles(const uint8_t* bytes) {
  const uint32_t low = bytes[0], high = bytes[1];
  return Words{low, low >> 4, high, high >> 4};
}

inline Words WidenBytes(const uint8_t* bytes) {
  return Words{bytes[0], bytes[1], bytes[2], bytes[3]};
}

inline Words WidenHalves(const uint16_t* halves) {
  return Words{halves[0], halves[1], halves[2], halves[3]};
}

template <unsigned kCopies>
inline Words SpreadBytes(const uint8_t* bytes) {
  return Words{bytes[0], bytes[0], bytes[2 / kCopies], bytes[2 / kCopies]};
}

inline void Transpose(Words* rows) {
  const Words a = rows[0], b = rows[1], c = rows[2], d = rows[3];
  JAX_FP4_UNROLL
  for (int i = 0; i < 4; ++i) rows[i] = Words{a[i], b[i], c[i], d[i]};
}

#include "ffi/cpu/kernels.inc"

}  // namespace

const Variant kPortable = {"portable", [] { return true; }, Compute,
                           Quantize,   FindMaxima,          Dequantize};

}  // namespace jax_fp4::cpu
