// Calls to the vendor's GEMM: cuBLASLt, or hipBLASLt, which follows its interface.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "ffi/gpu/abi/cublaslt.h"
#include "ffi/gpu/driver.h"
#include "ffi/gpu/plan.h"

namespace jax_fp4::gpu {

struct BlasLibrary;

// A BlasMatmul step's descriptors and algorithm on one device, which must be current.
class BlasCall {
 public:
  BlasCall(Vendor vendor, const BlasMatmul& step, Device device);

  // Gives `stream` a handle of its own, as hipBLASLt asks. It must not be capturing a graph.
  void Prepare(Stream stream) const;
  void Run(const Driver& driver, const Addresses& addresses, Stream stream);

  // Together these identify the code that `Run` launches.
  size_t LibraryVersion() const;
  std::string AlgorithmId() const;

 private:
  using Descriptor = std::unique_ptr<void, int (*)(void*)>;

  Descriptor Operation() const;
  Descriptor Layout(int type, uint64_t rows, uint64_t columns, uint64_t pitch) const;
  template <typename T>
  void Set(int attribute, T value);
  void ChooseAlgorithm();
  void RunGroups(const Addresses& addresses, void* workspace, Stream stream);
  const char* FaultOf(const cublaslt::Algorithm& algorithm) const;

  const BlasLibrary& lt_;
  const BlasMatmul& step_;
  const Device device_;
  // For choosing an algorithm, and for streams that have no handle of their own.
  void* const handle_;
  std::mutex mutex_;  // The descriptors hold addresses, which differ from one call to the next.
  const Descriptor operation_, a_, b_, out_;
  cublaslt::Algorithm algorithm_;
};

}  // namespace jax_fp4::gpu
