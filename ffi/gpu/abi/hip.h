// The part of HIP's ABI that we use. tests/launcher/abi_check.cc compares it with AMD's header.
// Handles are void*, and enumerations int.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_fp4::gpu::hip {

// Keys of a launch's `extra` list. Unlike CUDA's, it does not end with 0.
inline constexpr uintptr_t kLaunchBufferPointer = 1;
inline constexpr uintptr_t kLaunchBufferSize = 2;
inline constexpr uintptr_t kLaunchEnd = 3;

#define JAX_FP4_HIP_FUNCTIONS(X)                                                                \
  X(const char*, hipGetErrorName, (int error))                                                  \
  X(const char*, hipGetErrorString, (int error))                                                \
  X(int, hipGetLastError, ())                                                                   \
  X(int, hipGetStreamDeviceId, (void* stream))                                                  \
  X(int, hipGetDevice, (int* device))                                                           \
  X(int, hipSetDevice, (int device))                                                            \
  X(int, hipModuleLoadData, (void** module, const void* image))                                 \
  X(int, hipModuleUnload, (void* module))                                                       \
  X(int, hipModuleGetFunction, (void** function, void* module, const char* symbol))             \
  X(int, hipModuleLaunchKernel,                                                                 \
    (void* function, uint32_t grid_x, uint32_t grid_y, uint32_t grid_z, uint32_t block_x,       \
     uint32_t block_y, uint32_t block_z, uint32_t shared_bytes, void* stream, void** arguments, \
     void** extra))                                                                             \
  X(int, hipMemsetD8Async, (void* start, unsigned char value, size_t bytes, void* stream))

}  // namespace jax_fp4::gpu::hip
