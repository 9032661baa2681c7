// The part of cuBLASLt's ABI that we use. tests/launcher/abi_check.cc compares it with NVIDIA's
// header. Handles are void*, and enumerations int.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_fp4::gpu::cublaslt {

inline constexpr int kStatusNotSupported = 15;
inline constexpr int kCompute32F = 68;
inline constexpr int kComputeTf32 = 77;
inline constexpr int32_t kTranspose = 1;

inline constexpr int kFloat32 = 0;
inline constexpr int kFloat16 = 2;
inline constexpr int kBfloat16 = 14;
inline constexpr int kE4M3 = 28;
inline constexpr int kE2M1 = 33;

inline constexpr int kDescPointerMode = 2;
inline constexpr int kDescTransposeA = 3;
inline constexpr int kDescEpilogue = 7;
inline constexpr int kDescBiasPointer = 8;
inline constexpr int kDescAScalePointer = 17;
inline constexpr int kDescBScalePointer = 18;
inline constexpr int kDescAScaleMode = 31;
inline constexpr int kDescBScaleMode = 32;
inline constexpr int kDescAlphaBatchStride = 39;
inline constexpr int kDescBetaBatchStride = 40;

inline constexpr int kLayoutGroupArrays[] = {9, 10, 11};  // Of rows, columns and pitches.

inline constexpr int32_t kPointerModeDevice = 1;
inline constexpr int32_t kPointerModeAlphaVector = 4;  // With beta on the host.
inline constexpr uint32_t kEpilogueBias = 4;
inline constexpr int32_t kScalePer16E4M3 = 1;
inline constexpr int32_t kScalePerRowFloat32 = 3;

inline constexpr int kPreferenceMaxWorkspaceBytes = 1;
inline constexpr int kPreferenceReductionSchemes = 3;
inline constexpr int kPreferenceMinAlignments[] = {5, 6, 7, 8};  // Of A, B, C and D.
// The average M, N and K of a grouped product. The library takes them only as 64-bit integers,
// although its header says uint32_t.
inline constexpr int kPreferenceGroupAverages[] = {14, 15, 13};
inline constexpr uint32_t kReduceInComputeType = 2;

inline constexpr int kConfigId = 0;
inline constexpr int kConfigSplitK = 2;
inline constexpr int kConfigStages = 6;
inline constexpr uint32_t kStages768 = 38;

struct Algorithm {
  uint64_t opaque[8];
};

struct HeuristicResult {
  Algorithm algorithm;
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
};

#define JAX_FP4_CUBLASLT_FUNCTIONS(X)                                                  \
  X(const char*, cublasLtGetStatusString, (int status))                                \
  X(int, cublasLtMatmulAlgoConfigGetAttribute,                                         \
    (const ::jax_fp4::gpu::cublaslt::Algorithm* algorithm, int attribute, void* value, \
     size_t bytes, size_t* written))                                                   \
  X(size_t, cublasLtGetVersion, ())

// These are needed only for grouped products, which older libraries lack.
#define JAX_FP4_CUBLASLT_GROUPED_FUNCTIONS(X)                                    \
  X(int, cublasLtGroupedMatrixLayoutCreate,                                      \
    (void** layout, int type, int groups, const void* rows, const void* columns, \
     const void* pitches))                                                       \
  X(int, cublasLtMatrixLayoutSetAttribute,                                       \
    (void* layout, int attribute, const void* value, size_t bytes))

// hipBLASLt has equivalents of these.
#define JAX_FP4_BLASLT_FUNCTIONS(X)                                                             \
  X(int, cublasLtCreate, (void** handle))                                                       \
  X(int, cublasLtMatmulDescCreate, (void** desc, int compute_type, int scale_type))             \
  X(int, cublasLtMatmulDescDestroy, (void* desc))                                               \
  X(int, cublasLtMatmulDescSetAttribute,                                                        \
    (void* desc, int attribute, const void* value, size_t bytes))                               \
  X(int, cublasLtMatrixLayoutCreate,                                                            \
    (void** layout, int type, uint64_t rows, uint64_t columns, int64_t pitch))                  \
  X(int, cublasLtMatrixLayoutDestroy, (void* layout))                                           \
  X(int, cublasLtMatmulPreferenceCreate, (void** preference))                                   \
  X(int, cublasLtMatmulPreferenceDestroy, (void* preference))                                   \
  X(int, cublasLtMatmulPreferenceSetAttribute,                                                  \
    (void* preference, int attribute, const void* value, size_t bytes))                         \
  X(int, cublasLtMatmulAlgoGetHeuristic,                                                        \
    (void* handle, void* desc, void* a_layout, void* b_layout, void* c_layout, void* d_layout,  \
     void* preference, int wanted, ::jax_fp4::gpu::cublaslt::HeuristicResult* results,          \
     int* found))                                                                               \
  X(int, cublasLtMatmul,                                                                        \
    (void* handle, void* desc, const void* alpha, const void* a, void* a_layout, const void* b, \
     void* b_layout, const void* beta, const void* c, void* c_layout, void* d, void* d_layout,  \
     const ::jax_fp4::gpu::cublaslt::Algorithm* algorithm, void* workspace,                     \
     size_t workspace_bytes, void* stream))

}  // namespace jax_fp4::gpu::cublaslt
