#include "ffi/gpu/program.h"

#include <cstring>

#include "ffi/gpu/blaslt.h"
#include "ffi/gpu/error.h"

namespace jax_fp4::gpu {
namespace {

void Start(const Driver& driver, Function function, const Launch& launch,
           const Addresses& addresses, Stream stream) {
  alignas(kTensorMapBytes) std::byte block[kMaxBlockBytes];
  std::memcpy(block, launch.block.data(), launch.block.size());
  for (const Argument& argument : launch.arguments) {
    if (const auto* pointer = std::get_if<Pointer>(&argument.value)) {
      const uint64_t address = pointer->In(addresses);
      std::memcpy(block + argument.offset, &address, sizeof address);
    } else if (const auto* map = std::get_if<TensorMap>(&argument.value)) {
      driver.Encode(*map, map->base.In(addresses), block + argument.offset);
    }
  }
  driver.Start(function, launch, block, stream);
}

}  // namespace

struct Program::OnDevice {
  struct Step {
    Function function = nullptr;
    std::unique_ptr<BlasCall> blas;
  };

  Device device;
  std::vector<Step> steps;
  std::unique_ptr<const OnDevice> next;
};

Program::Program(Vendor vendor, std::string_view plan, const std::vector<std::string_view>& images)
    : vendor_(vendor), plan_(DecodePlan(plan)) {
  Require(images.size() == plan_.binary_count, "the plan needs ", plan_.binary_count,
          " binaries, got ", images.size());
  for (const std::string_view image : images) {
    binaries_.push_back(Binary::Share(image));
    Require(binaries_.back()->vendor() == vendor, "the program was lowered for ",
            vendor == Vendor::kCuda ? "an AMD GPU, not for NVIDIA's" : "an NVIDIA GPU, not AMD's");
  }
  for (const Step& step : plan_.steps) {
    const auto* matmul = std::get_if<BlasMatmul>(&step);
    if (vendor == Vendor::kCuda || !matmul) continue;
    // hipBLASLt reads any alpha on the device as one for each column.
    const bool known = matmul->dense() || matmul->input == BlasMatmul::Input::kMxfp4;
    Require(known && (matmul->alpha_per_column || matmul->alpha.start.null()),
            "the plan uses cuBLASLt's own features, which need an NVIDIA GPU");
  }
}

Program::~Program() { delete devices_.load(); }

const Program::OnDevice& Program::LoadOn(const Driver& driver, Device device) {
  const auto find = [&] {
    const OnDevice* entry = devices_.load(std::memory_order_acquire);
    while (entry && entry->device != device) entry = entry->next.get();
    return entry;
  };
  if (const OnDevice* entry = find()) return *entry;
  const std::lock_guard lock(loading_);
  if (const OnDevice* entry = find()) return *entry;

  const DeviceScope scope(driver, device);
  auto entry = std::make_unique<OnDevice>();
  entry->device = device;
  for (const Step& step : plan_.steps) {
    OnDevice::Step& loaded = entry->steps.emplace_back();
    if (const auto* launch = std::get_if<Launch>(&step)) {
      loaded.function = binaries_[launch->binary]->FunctionFor(*launch, driver, device);
    } else if (const auto* matmul = std::get_if<BlasMatmul>(&step)) {
      loaded.blas = std::make_unique<BlasCall>(vendor_, *matmul, device);
    }
  }
  entry->next.reset(devices_.load());
  devices_.store(entry.get(), std::memory_order_release);
  return *entry.release();
}

void Program::Load(const Driver& driver, Stream stream) {
  const OnDevice& loaded = LoadOn(driver, driver.DeviceOf(stream));
  if (vendor_ == Vendor::kCuda) return;
  const DeviceScope scope(driver, loaded.device);
  for (const OnDevice::Step& step : loaded.steps) {
    if (step.blas) step.blas->Prepare(stream);
  }
}

void Program::Run(const Driver& driver, const Addresses& addresses, Stream stream) {
  const OnDevice& loaded = LoadOn(driver, driver.DeviceOf(stream));
  const DeviceScope scope(driver, loaded.device);
  for (size_t i = 0; i < plan_.steps.size(); ++i) {
    if (const auto* launch = std::get_if<Launch>(&plan_.steps[i])) {
      Start(driver, loaded.steps[i].function, *launch, addresses, stream);
    } else if (const auto* fill = std::get_if<Memset>(&plan_.steps[i])) {
      if (fill->bytes) driver.Fill(fill->start.In(addresses), fill->value, fill->bytes, stream);
    } else {
      loaded.steps[i].blas->Run(driver, addresses, stream);
    }
  }
}

}  // namespace jax_fp4::gpu
