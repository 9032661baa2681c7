// Runs plans against a driver whose device memory is the heap, so that AddressSanitizer sees any
// access that the decoder should have refused. Then does so with randomly damaged plans and images.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <stdexcept>
#include <thread>

#include "ffi/gpu/program.h"

namespace jax_fp4::gpu {
namespace {

#define EXPECT(condition) \
  ((condition) ? void()   \
               : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::abort()))

void Touch(uintptr_t address) { static_cast<void>(*reinterpret_cast<volatile char*>(address)); }

class HeapDriver final : public Driver {
 public:
  mutable std::atomic<int> launches{0};

  Device DeviceOf(Stream stream) const override { return reinterpret_cast<Device>(stream); }
  Device DeviceAt(int ordinal) const override { return ordinal; }
  Device Current() const override { return current_; }
  void MakeCurrent(Device device) const override { current_ = device; }
  Module Load(const void*) const override { return new Device(current_); }
  void Unload(Module module) const override {
    EXPECT(*static_cast<Device*>(module) == current_);
    delete static_cast<Device*>(module);
  }
  Function Find(Module module, const char*) const override { return module; }
  void AllowSharedBytes(Function, uint32_t) const override {}
  void AllowLargeClusters(Function) const override {}
  void Encode(const TensorMap& map, uintptr_t base, std::byte* descriptor) const override {
    uintptr_t last = base + map.shape[0] * map.itemsize - 1;
    for (uint32_t i = 1; i < map.rank; ++i) last += (map.shape[i] - 1) * map.strides[i - 1];
    Touch(base), Touch(last);
    std::memset(descriptor, 0, kTensorMapBytes);
  }
  void Start(Function function, const Launch& launch, std::byte*, Stream stream) const override {
    EXPECT(*static_cast<Device*>(function) == current_ && current_ == DeviceOf(stream));
    for (const Argument& argument : launch.arguments) EXPECT(argument.offset < launch.block.size());
    ++launches;
  }
  void Fill(uintptr_t start, uint8_t value, size_t bytes, Stream) const override {
    std::memset(reinterpret_cast<void*>(start), value, bytes);
  }

 private:
  static inline thread_local Device current_ = 0;
};

HeapDriver driver;

std::string Words(std::initializer_list<uint64_t> words) {
  return {reinterpret_cast<const char*>(words.begin()), 8 * words.size()};
}

// Written from the grammar in encoding.py. Names fill whole words, so tests can damage any word.
std::string SamplePlan(uint64_t grid, bool cublas = false) {
  std::string plan = "JFP4PLAN" + Words({1, 1});
  plan += Words({1, 8}) + "operands" + Words({4096, 16});
  plan += Words({1, 8}) + "products" + Words({2048, 16});
  plan += Words({cublas ? 3u : 2u, /*memset*/ 1, 2, 48, 2000, 7});
  plan +=
      Words({/*launch*/ 0, 0, 8}) + "a_kernel" + Words({grid, 2, 1, 1, 2, 1, 128, 50000, 1, 256});
  plan += std::string(256, '\0') + Words({3, /*scalar*/ 0, 0, /*pointer*/ 8, 1, 2, 16});
  plan += Words({/*tensor map*/ 128, 2, 1, 0, 4, 128, 128, 2, 32, 32, 1, 128, 2, 32, 8});
  if (!cublas) return plan;
  plan += Words({/*BLAS*/ 2, 2, 4, 8, 32, 0, 1});
  plan += Words({/*a*/ 1, 3968, 64, /*b*/ 1, 3968, 0, /*out*/ 2, 1920, 64});
  plan += Words({/*scales*/ 1, 3072, 512, 1, 3584, 0, /*alpha*/ 1, 4088, 4});
  return plan + Words({/*workspace*/ 2, 1024, 1024});
}

// A cubin's header, one program header and one section header, each describing the last 8 bytes.
std::string SampleImage() {
  std::string image = std::string("\177ELF\2\1").append(10, '\0');
  image += Words({190 << 16, 0, 64, 120, uint64_t{56} << 48, 1 | 64 << 16 | uint64_t{1} << 32});
  return image + Words({1, 184, 0, 0, 8, 8, 8}) +
         Words({uint64_t{1} << 32, 0, 0, 184, 8, 0, 0, 0, 0});
}

// cuBLASLt's accesses, which the heap driver cannot stand in for.
void TouchMatrices(const BlasMatmul& s, const Addresses& addresses) {
  const bool fp4 = s.input == BlasMatmul::Input::kNvfp4;
  const auto touch = [&](const Strided& strided, uint64_t bytes) {
    if (!strided.start.null()) Touch(strided.In(addresses, s.batch - 1) + bytes - 1);
  };
  const auto scales = [&](uint64_t rows) {
    return fp4 ? (rows + 127) / 128 * ((s.k + 63) / 64) * 512 : rows * 4;
  };
  touch(s.a, s.m * s.row_bytes()), touch(s.b, s.n * s.row_bytes());
  touch(s.alpha, s.alpha_per_column ? 4 * s.n : 4), touch({s.bias, 0}, s.n * s.out_itemsize());
  touch(s.a_scales, scales(s.m)), touch(s.b_scales, scales(s.n));
  touch(s.out, ((s.m - 1) * s.out_pitch + s.n) * s.out_itemsize());
  touch({s.workspace, 0}, s.workspace_bytes);
}

void Run(Program& program, Device device) {
  std::vector<std::vector<char>> memory;
  Addresses addresses{};
  for (const Buffer& buffer : program.plan().buffers) {
    if (buffer.bytes > 1 << 16) return;
    const char* start = memory.emplace_back(buffer.bytes).data();
    addresses[memory.size()] = reinterpret_cast<uintptr_t>(start);
  }
  for (const Step& step : program.plan().steps) {
    if (const auto* cublas = std::get_if<BlasMatmul>(&step))
      return TouchMatrices(*cublas, addresses);
  }
  program.Run(driver, addresses, reinterpret_cast<Stream>(device));
  EXPECT(driver.Current() == 0);
}

// The bytes are copied to blocks of their exact size, so that reading past them is caught.
bool Accepts(const std::string& plan, const std::string& image) {
  const std::vector<char> p(plan.begin(), plan.end()), i(image.begin(), image.end());
  try {
    Program program(Vendor::kCuda, {p.data(), p.size()}, {{i.data(), i.size()}});
    Run(program, 1);
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

void EveryTruncationIsRefused() {
  const std::string plan = SamplePlan(1, true), image = SampleImage();
  EXPECT(Accepts(plan, image) && !Accepts(plan + '\0', image));
  for (size_t n = 0; n < plan.size(); ++n) EXPECT(!Accepts(plan.substr(0, n), image));
  for (size_t n = 0; n < image.size(); ++n) EXPECT(!Accepts(plan, image.substr(0, n)));
}

void DamageIsRefusedOrHarmless() {
  std::mt19937_64 random(1);
  const auto damage = [&](std::string bytes) {
    for (int edits = 1 + random() % 3; edits > 0; --edits) {
      char* at = &bytes[random() % (bytes.size() / 8) * 8];
      uint64_t word;
      std::memcpy(&word, at, 8);
      const uint64_t bit = uint64_t{1} << random() % 64, small = random() % 33;
      const uint64_t choices[] = {word + small, word - small, word ^ bit, small, bit, -small};
      std::memcpy(at, &choices[random() % 6], 8);
    }
    return bytes;
  };
  constexpr int kRounds = 30000;
  const std::string plans[] = {SamplePlan(1), SamplePlan(1, true)}, image = SampleImage();
  int accepted = 0;
  for (int i = 0; i < kRounds; ++i) {
    accepted += i % 5 ? Accepts(damage(plans[i % 2]), image) : Accepts(plans[0], damage(image));
  }
  EXPECT(accepted > kRounds / 20 && accepted < kRounds / 2);  // Both outcomes were explored.
}

// Programs come and go on every thread, so binaries are shared while others destroy them.
void ThreadsShareBinariesAndLeakNone() {
  const int launches = driver.launches;
  const std::string image = SampleImage(), other = image + "other";
  {
    Program kept(Vendor::kCuda, SamplePlan(1), {other});
    std::vector<std::thread> threads;
    for (Device t = 0; t < 4; ++t) {
      threads.emplace_back([&, t] {
        for (int m = 1; m <= 1000; ++m) {
          Program passing(Vendor::kCuda, SamplePlan(m), {image});
          Run(passing, 1 + t % 2), Run(kept, 1 + m % 3);
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    EXPECT(Binary::LoadedModules() == 3);
  }
  EXPECT(Binary::LoadedModules() == 0 && driver.launches - launches == 8000);
}

}  // namespace
}  // namespace jax_fp4::gpu

int main() {
  jax_fp4::gpu::EveryTruncationIsRefused();
  jax_fp4::gpu::DamageIsRefusedOrHarmless();
  jax_fp4::gpu::ThreadsShareBinariesAndLeakNone();
}
