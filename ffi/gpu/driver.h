// The launcher's interface to a GPU driver. All code that uses it is shared by CUDA and HIP.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>

#include "ffi/gpu/plan.h"

namespace jax_fp4::gpu {

enum class Vendor { kCuda, kHip };

using Stream = void*;
using Module = void*;
using Function = void*;
using Device = uintptr_t;  // A CUDA context or a HIP device number.

// Methods throw std::runtime_error with the driver's message. From `Load` on, they act on the
// calling thread's current device.
class Driver {
 public:
  // Opens the driver on first use.
  static const Driver& Get(Vendor vendor);

  virtual Device DeviceOf(Stream stream) const = 0;
  virtual Device DeviceAt(int ordinal) const = 0;  // The one that XLA uses for that GPU.
  virtual Device Current() const = 0;
  virtual void MakeCurrent(Device device) const = 0;

  virtual Module Load(const void* image) const = 0;
  virtual void Unload(Module module) const = 0;
  virtual Function Find(Module module, const char* symbol) const = 0;
  virtual void AllowSharedBytes(Function function, uint32_t bytes) const = 0;
  virtual void AllowLargeClusters(Function function) const = 0;

  virtual void Encode(const TensorMap& map, uintptr_t base, std::byte* descriptor) const = 0;
  virtual void Start(Function function, const Launch& launch, std::byte* block,
                     Stream stream) const = 0;
  virtual void Fill(uintptr_t start, uint8_t value, size_t bytes, Stream stream) const = 0;

 protected:
  ~Driver() = default;
};

const Driver& CudaDriver();
const Driver& HipDriver();

// The compute capability of the calling thread's current NVIDIA GPU: 103 for 10.3.
int CudaCapability();

inline const Driver& Driver::Get(Vendor vendor) {
  return vendor == Vendor::kCuda ? CudaDriver() : HipDriver();
}

// Makes a device current, and restores the thread's previous device afterwards.
class DeviceScope {
 public:
  DeviceScope(const Driver& driver, Device device)
      : driver_(driver), before_(driver.Current()), switched_(before_ != device) {
    if (switched_) driver.MakeCurrent(device);
  }
  DeviceScope(const DeviceScope&) = delete;

  ~DeviceScope() {
    try {
      if (switched_) driver_.MakeCurrent(before_);
    } catch (const std::exception&) {
      // This fails only if the driver has failed permanently, and its next call then reports that.
    }
  }

 private:
  const Driver& driver_;
  const Device before_;
  const bool switched_;
};

}  // namespace jax_fp4::gpu
