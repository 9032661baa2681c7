#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "ffi/gpu/binary.h"
#include "ffi/gpu/driver.h"
#include "ffi/gpu/plan.h"

namespace jax_fp4::gpu {

// One call site: a plan with its binaries. Any threads may use it on any devices at once. Once it
// is loaded on a device, running it allocates nothing, and locks only for a BLAS step.
class Program {
 public:
  // Needs no driver, so a program can be compiled where it cannot run.
  Program(Vendor vendor, std::string_view plan, const std::vector<std::string_view>& images);
  ~Program();

  const Plan& plan() const { return plan_; }

  // Does all that must not happen during graph capture, once for the stream's device.
  void Load(const Driver& driver, Stream stream);

  // Only enqueues work, so the stream may be capturing.
  void Run(const Driver& driver, const Addresses& addresses, Stream stream);

 private:
  struct OnDevice;

  const OnDevice& LoadOn(const Driver& driver, Device device);

  const Vendor vendor_;
  const Plan plan_;
  std::vector<std::shared_ptr<Binary>> binaries_;
  std::mutex loading_;
  std::atomic<const OnDevice*> devices_{nullptr};  // A list that only grows, at its head.
};

}  // namespace jax_fp4::gpu
