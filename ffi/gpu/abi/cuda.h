// The part of the CUDA driver's ABI that we use. tests/launcher/abi_check.cc compares it with
// NVIDIA's header. Handles are void*, and enumerations int.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_fp4::gpu::cuda {

inline constexpr int kErrorInvalidImage = 200;
inline constexpr int kErrorNoBinaryForGpu = 209;

inline constexpr int kDeviceCapabilityMajor = 75;
inline constexpr int kDeviceCapabilityMinor = 76;

inline constexpr int kFunctionMaxDynamicSharedBytes = 8;
inline constexpr int kFunctionNonPortableClusterSizeAllowed = 14;

inline constexpr int kLaunchClusterDimension = 4;
inline constexpr int kLaunchProgrammaticStreamSerialization = 6;

// The driver's enumerations for these sizes start at 0, and go up by one as the size doubles.
constexpr int TensorMapType(uint32_t itemsize) { return itemsize / 2; }
constexpr int TensorMapSwizzle(uint32_t bytes) { return bytes == 128 ? 3 : bytes / 32; }
constexpr int TensorMapL2Promotion(uint32_t bytes) { return bytes == 256 ? 3 : bytes / 64; }
inline constexpr int kTensorMapPaddedFp4 = 14;
inline constexpr int kTensorMapNoInterleave = 0;
inline constexpr int kTensorMapFillWithZeros = 0;

struct LaunchAttribute {
  int id;
  alignas(8) uint32_t value[16];
};

struct LaunchConfig {
  uint32_t grid[3];
  uint32_t block[3];
  uint32_t shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  uint32_t attribute_count;
};

#define JAX_FP4_CUDA_FUNCTIONS(X)                                                         \
  X(int, cuGetErrorName, (int error, const char** name))                                  \
  X(int, cuGetErrorString, (int error, const char** text))                                \
  X(int, cuDriverGetVersion, (int* version))                                              \
  X(int, cuDeviceGet, (int* device, int ordinal))                                         \
  X(int, cuDeviceGetAttribute, (int* value, int attribute, int device))                   \
  X(int, cuCtxGetDevice, (int* device))                                                   \
  X(int, cuDevicePrimaryCtxRetain, (void** context, int device))                          \
  X(int, cuStreamGetCtx, (void* stream, void** context))                                  \
  X(int, cuCtxGetCurrent, (void** context))                                               \
  X(int, cuCtxSetCurrent, (void* context))                                                \
  X(int, cuModuleLoadData, (void** module, const void* image))                            \
  X(int, cuModuleUnload, (void* module))                                                  \
  X(int, cuModuleGetFunction, (void** function, void* module, const char* symbol))        \
  X(int, cuFuncSetAttribute, (void* function, int attribute, int value))                  \
  X(int, cuTensorMapEncodeTiled,                                                          \
    (void* map, int type, uint32_t rank, void* base, const uint64_t* shape,               \
     const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave, \
     int swizzle, int l2_promotion, int fill))                                            \
  X(int, cuLaunchKernelEx,                                                                \
    (const ::jax_fp4::gpu::cuda::LaunchConfig* config, void* function, void** arguments,  \
     void** extra))                                                                       \
  X(int, cuMemsetD8Async, (uint64_t start, unsigned char value, size_t bytes, void* stream))

}  // namespace jax_fp4::gpu::cuda
