// cuBLASLt is column-major, so our row-major out = a @ b.T is its D = A.T @ B with our `b` as its A
// and our `a` as its B. That is also the only order that its FP4 and FP8 kernels take. In bfloat16
// our out = a @ b is its D = A @ B.
#include "ffi/gpu/cublaslt.h"

#include <map>

#include "ffi/gpu/error.h"
#include "ffi/gpu/library.h"

namespace jax_fp4::gpu {
namespace {

namespace lt = cublaslt;

struct Api {
  const Library library{{"libcublasLt.so.13", "libcublasLt.so.12"},
                        "Install it with: pip install 'nvidia-cublas>=13,<14'"};
  JAX_FP4_CUBLASLT_FUNCTIONS(JAX_FP4_IMPORT)
};

const Api& api() {
  static const Api api;
  return api;
}

void Check(int status, const char* call) {
  if (status == 0) return;
  Throw<std::runtime_error>(call, " failed (", status,
                            "): ", api().cublasLtGetStatusString(status));
}

// One for each device, for good: destroying a handle waits for the whole device, which would
// break a graph that another thread is capturing.
void* HandleFor(Device device) {
  static std::mutex mutex;
  static auto& handles = *new std::map<Device, void*>;
  const std::lock_guard lock(mutex);
  if (!handles.count(device)) {
    void* handle;
    Check(api().cublasLtCreate(&handle), "cublasLtCreate");
    handles[device] = handle;
  }
  return handles[device];
}

int TypeOf(CublasMatmul::Input input) {
  if (input == CublasMatmul::Input::kBfloat16) return lt::kBfloat16;
  return input == CublasMatmul::Input::kNvfp4 ? lt::kE2M1 : lt::kE4M3;
}

int TypeOf(CublasMatmul::Output output) {
  if (output == CublasMatmul::Output::kBfloat16) return lt::kBfloat16;
  return output == CublasMatmul::Output::kFloat16 ? lt::kFloat16 : lt::kFloat32;
}

bool TransposesB(const CublasMatmul& step) { return step.input != CublasMatmul::Input::kBfloat16; }

void* At(uintptr_t address) { return reinterpret_cast<void*>(address); }

}  // namespace

CublasCall::Descriptor CublasCall::Operation() {
  void* operation;
  Check(api().cublasLtMatmulDescCreate(&operation, lt::kCompute32F, lt::kFloat32),
        "cublasLtMatmulDescCreate");
  return {operation, api().cublasLtMatmulDescDestroy};
}

CublasCall::Descriptor CublasCall::Layout(int type, uint64_t rows, uint64_t columns) {
  void* layout;
  Check(api().cublasLtMatrixLayoutCreate(&layout, type, rows, columns, rows),
        "cublasLtMatrixLayoutCreate");
  return {layout, api().cublasLtMatrixLayoutDestroy};
}

template <typename T>
void CublasCall::Set(int attribute, T value) {
  Check(api().cublasLtMatmulDescSetAttribute(operation_.get(), attribute, &value, sizeof value),
        "cublasLtMatmulDescSetAttribute");
}

CublasCall::CublasCall(const CublasMatmul& step, Device device)
    : step_(step),
      handle_(HandleFor(device)),
      operation_(Operation()),
      a_(Layout(TypeOf(step.input), step.k, step.m)),
      b_(TransposesB(step) ? Layout(TypeOf(step.input), step.k, step.n)
                           : Layout(TypeOf(step.input), step.n, step.k)),
      out_(Layout(TypeOf(step.output), step.n, step.m)) {
  if (TransposesB(step)) Set(lt::kDescTransposeA, lt::kTranspose);
  if (!step.alpha.start.null()) Set(lt::kDescPointerMode, lt::kPointerModeDevice);
  if (!step.a_scales.start.null()) {
    const bool fp4 = step.input == CublasMatmul::Input::kNvfp4;
    for (const int attribute : {lt::kDescAScaleMode, lt::kDescBScaleMode}) {
      Set(attribute, fp4 ? lt::kScalePer16E4M3 : lt::kScalePerRowFloat32);
    }
    // The heuristic wants addresses, but looks only at their alignment.
    for (const int attribute : {lt::kDescAScalePointer, lt::kDescBScalePointer}) {
      Set(attribute, At(0x10010));
    }
  }
  ChooseAlgorithm();
}

void CublasCall::ChooseAlgorithm() {
  void* created;
  Check(api().cublasLtMatmulPreferenceCreate(&created), "cublasLtMatmulPreferenceCreate");
  const Descriptor preference(created, api().cublasLtMatmulPreferenceDestroy);
  const auto prefer = [&](int attribute, auto value) {
    Check(api().cublasLtMatmulPreferenceSetAttribute(created, attribute, &value, sizeof value),
          "cublasLtMatmulPreferenceSetAttribute");
  };
  prefer(lt::kPreferenceMaxWorkspaceBytes, step_.workspace_bytes - CublasMatmul::kReservedBytes);
  // The other schemes add partial sums in the result's type.
  prefer(lt::kPreferenceReductionSchemes, lt::kReduceInComputeType);
  for (const int attribute : lt::kPreferenceMinAlignments) prefer(attribute, uint32_t{16});

  lt::HeuristicResult best{};
  int found = 0;
  const int status =
      api().cublasLtMatmulAlgoGetHeuristic(handle_, operation_.get(), b_.get(), a_.get(),
                                           out_.get(), out_.get(), created, 1, &best, &found);
  if (status != lt::kStatusNotSupported) Check(status, "cublasLtMatmulAlgoGetHeuristic");
  if (status != 0 || found == 0) {
    constexpr const char* kNames[] = {"NVFP4", "FP8", "bfloat16"};
    Throw<std::runtime_error>("cuBLASLt has no ", kNames[static_cast<int>(step_.input)],
                              " algorithm on this GPU for M=", step_.m, ", N=", step_.n,
                              ", K=", step_.k, ". Choose another kernel");
  }
  algorithm_ = best.algorithm;
}

void CublasCall::Run(const Driver& driver, const Addresses& addresses, Stream stream) {
  static constexpr float kOne = 1, kZero = 0;
  const uintptr_t reserved = step_.workspace.In(addresses);
  const uintptr_t workspace = (reserved + CublasMatmul::kReservedBytes) / 256 * 256;
  // When alpha is on the device, beta has to be there too.
  const bool on_device = !step_.alpha.start.null();
  if (on_device) driver.Fill(reserved, 0, sizeof(float), stream);

  // One call for each entry: a strided batch cannot give each its own alpha.
  const std::lock_guard lock(mutex_);
  for (uint64_t i = 0; i < step_.batch; ++i) {
    if (!step_.a_scales.start.null()) {
      Set(lt::kDescAScalePointer, At(step_.b_scales.In(addresses, i)));
      Set(lt::kDescBScalePointer, At(step_.a_scales.In(addresses, i)));
    }
    void* out = At(step_.out.In(addresses, i));
    Check(api().cublasLtMatmul(
              handle_, operation_.get(), on_device ? At(step_.alpha.In(addresses, i)) : &kOne,
              At(step_.b.In(addresses, i)), b_.get(), At(step_.a.In(addresses, i)), a_.get(),
              on_device ? At(reserved) : &kZero, out, out_.get(), out, out_.get(), &algorithm_,
              At(workspace), step_.workspace_bytes - CublasMatmul::kReservedBytes, stream),
          "cublasLtMatmul");
  }
}

}  // namespace jax_fp4::gpu
