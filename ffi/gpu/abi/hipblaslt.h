// Where hipBLASLt's ABI differs from cuBLASLt's, in ROCm 6 and 7. It has the functions of
// JAX_FP4_BLASLT_FUNCTIONS with "hip" for "cu", and the same numbers for types, pointer modes, the
// attributes for scale modes, the bias epilogue and the workspace preference. Its heuristic's
// result is smaller, and starts with the algorithm too.
#pragma once

#include <cstdint>

namespace jax_fp4::gpu::hipblaslt {

inline constexpr int kStatusNotSupported = 7;
inline constexpr int kCompute32F = 2;
inline constexpr int kComputeTf32 = 6;
inline constexpr int32_t kTranspose = 112;

inline constexpr int kDescTransposeA = 0;
inline constexpr int kDescEpilogue = 2;
inline constexpr int kDescBiasPointer = 3;
inline constexpr int kDescAScalePointer = 5;
inline constexpr int kDescBScalePointer = 6;
inline constexpr int kDescPointerMode = 13;

inline constexpr int32_t kScalePer32E8M0 = 2;

inline constexpr int kAlgorithmIdBytes = 4;  // The rest is padding and the workspace's size.

#define JAX_FP4_HIPBLASLT_FUNCTIONS(X) X(int, hipblasLtGetVersion, (void* handle, int* version))

}  // namespace jax_fp4::gpu::hipblaslt
