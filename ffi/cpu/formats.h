// Scalar conversions. They have no branches, so that loops over them vectorise, and pass through
// no float32 subnormal, so that they hold when the processor flushes those.

#ifndef JAX_FP4_FFI_CPU_FORMATS_H_
#define JAX_FP4_FFI_CPU_FORMATS_H_

#include <cstdint>
#include <cstring>

namespace jax_fp4::cpu {

inline constexpr float kE2M1[16] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                    -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

inline uint32_t BitsOf(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float FloatOf(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint32_t Select(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

inline float FromBfloat16(uint32_t bits) { return FloatOf(bits << 16); }

inline float FromFloat16(uint32_t bits) {
  const int32_t magnitude = bits & 0x7FFF;
  const uint32_t normal = (magnitude << 13) + Select(magnitude >= 0x7C00, 224 << 23, 112 << 23);
  const uint32_t subnormal = BitsOf(static_cast<float>(magnitude) * 0x1p-24f);
  return FloatOf(Select(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16);
}

inline float FromE4M3(uint32_t bits) {
  const int32_t magnitude = bits & 0x7F;
  const uint32_t normal = Select(magnitude == 0x7F, 0x7FC00000, (magnitude << 20) + (120 << 23));
  const uint32_t subnormal = BitsOf(static_cast<float>(magnitude) * 0x1p-9f);
  return FloatOf(Select(magnitude < 8, subnormal, normal) | (bits & 0x80) << 24);
}

// Byte 0, which is 2^-127, flushes to zero.
inline float FromE8M0(uint32_t bits) {
  return FloatOf(Select(bits == 0xFF, 0x7FC00000, bits << 23));
}

inline uint16_t ToBfloat16(float value) {
  const uint32_t bits = BitsOf(value);
  const uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return Select((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, rounded);
}

inline uint16_t ToFloat16(float value) {
  const uint32_t magnitude = BitsOf(value) & 0x7FFFFFFF;
  const uint32_t normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 lie 2^-24 apart, as float16's subnormals do, so this sum rounds like them.
  const uint32_t subnormal = BitsOf(FloatOf(magnitude) + 0.5f) - BitsOf(0.5f);
  const uint32_t finite = Select(magnitude < (113 << 23), subnormal, normal);
  const uint32_t beyond = Select(magnitude > 0x7F800000, 0x7E00, 0x7C00);
  return Select(magnitude < (143 << 23), finite, beyond) | (BitsOf(value) >> 16 & 0x8000);
}

}  // namespace jax_fp4::cpu

#endif  // JAX_FP4_FFI_CPU_FORMATS_H_
