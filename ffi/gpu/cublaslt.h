#pragma once

#include <memory>
#include <mutex>

#include "ffi/gpu/abi/cublaslt.h"
#include "ffi/gpu/driver.h"
#include "ffi/gpu/plan.h"

namespace jax_fp4::gpu {

// A CublasMatmul step's descriptors and algorithm on one device, which must be current.
class CublasCall {
 public:
  CublasCall(const CublasMatmul& step, Device device);

  void Run(const Driver& driver, const Addresses& addresses, Stream stream);

 private:
  using Descriptor = std::unique_ptr<void, int (*)(void*)>;

  static Descriptor Operation();
  static Descriptor Layout(int type, uint64_t rows, uint64_t columns);
  template <typename T>
  void Set(int attribute, T value);
  void ChooseAlgorithm();

  const CublasMatmul& step_;
  void* const handle_;
  std::mutex mutex_;  // The operation holds the addresses of the scales, which vary by call.
  const Descriptor operation_, a_, b_, out_;
  cublaslt::Algorithm algorithm_;
};

}  // namespace jax_fp4::gpu
