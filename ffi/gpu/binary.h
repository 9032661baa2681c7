#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "ffi/gpu/driver.h"
#include "ffi/gpu/plan.h"

namespace jax_fp4::gpu {

// The vendor of `image`. Drivers take an image without its length, so this throws
// std::invalid_argument unless it is a GPU's ELF file with every table and section inside it.
Vendor InspectImage(std::string_view image);

// A cubin or code object. The process has one for each distinct content, however many calls use
// it. It is loaded once on each device, and unloaded when the last program releases it.
class Binary {
 public:
  static std::shared_ptr<Binary> Share(std::string_view image);
  static size_t LoadedModules();

  ~Binary();

  Vendor vendor() const { return vendor_; }

  // The launch's function on `device`, which must be current, with the limits that it needs.
  Function FunctionFor(const Launch& launch, const Driver& driver, Device device);

 private:
  struct Kernel {
    Function function = nullptr;
    uint32_t shared_bytes = 0;  // The largest amount that any plan has requested.
  };
  struct Loaded {
    const Driver& driver;
    Module module;
    std::map<std::string, Kernel> kernels;
  };

  explicit Binary(std::string_view image) : vendor_(InspectImage(image)), image_(image) {}

  const Vendor vendor_;
  const std::string image_;
  std::mutex mutex_;
  std::map<Device, Loaded> loaded_;
};

}  // namespace jax_fp4::gpu
