// The libraries are column-major, so our row-major out = a @ b.T is their D = A.T @ B with our `b`
// as their A and our `a` as their B. That is also the only order that FP4 and FP8 kernels take.
// When `b` is given transposed, our out = a @ b is their D = A @ B.
#include "ffi/gpu/blaslt.h"

#include <map>
#include <tuple>

#include "ffi/gpu/abi/hipblaslt.h"
#include "ffi/gpu/errata.h"
#include "ffi/gpu/error.h"
#include "ffi/gpu/library.h"

namespace jax_fp4::gpu {
namespace {

namespace cu = cublaslt;
namespace amd = hipblaslt;

struct Cublas {
  const Library library{{"libcublasLt.so.13", "libcublasLt.so.12"},
                        "Install it with: pip install 'nvidia-cublas>=13,<14', or "
                        "nvidia-cublas-cu12 for CUDA 12"};
  JAX_FP4_CUBLASLT_FUNCTIONS(JAX_FP4_IMPORT)
};

struct Hipblas {
  const Library library{{"libhipblaslt.so.1", "libhipblaslt.so.0", "libhipblaslt.so"},
                        "Install ROCm's hipblaslt package"};
  JAX_FP4_HIPBLASLT_FUNCTIONS(JAX_FP4_IMPORT)
};

template <typename T>
const T& Opened() {
  static const T opened;
  return opened;
}

struct CublasGrouped {
  const Library& library = Opened<Cublas>().library;
  JAX_FP4_CUBLASLT_GROUPED_FUNCTIONS(JAX_FP4_IMPORT)
};

// Finds a function of either library by cuBLASLt's name for it.
struct EitherLibrary {
  void* Find(const char* symbol) const {
    if (cuda) return Opened<Cublas>().library.Find(symbol);
    return Opened<Hipblas>().library.Find(std::string(symbol).replace(0, 2, "hip").c_str());
  }

  bool cuda;
};

}  // namespace

struct BlasLibrary {
  static const BlasLibrary& Get(Vendor vendor) {
    if (vendor == Vendor::kCuda) {
      static const BlasLibrary cublas{true};
      return cublas;
    }
    static const BlasLibrary hipblas{false};
    return hipblas;
  }

  void Check(int status, const char* call) const {
    if (status == 0) return;
    if (!cuda) Throw<std::runtime_error>("hipblasLt", call, " failed (", status, ")");
    Throw<std::runtime_error>("cublasLt", call, " failed (", status,
                              "): ", Opened<Cublas>().cublasLtGetStatusString(status));
  }

  // Handles are never destroyed: that waits for the whole device, which would break a graph that
  // another thread is capturing. Without `create`, it returns null if there is none yet.
  void* HandleFor(Device device, Stream stream = nullptr, bool create = true) const {
    static std::mutex mutex;
    static auto& handles = *new std::map<std::tuple<bool, Device, Stream>, void*>;
    const std::lock_guard lock(mutex);
    const auto found = handles.find({cuda, device, stream});
    if (found != handles.end()) return found->second;
    if (!create) return nullptr;
    void* handle;
    Check(cublasLtCreate(&handle), "Create");
    return handles[{cuda, device, stream}] = handle;
  }

  const bool cuda;
  const EitherLibrary library{cuda};
  const int not_supported = cuda ? cu::kStatusNotSupported : amd::kStatusNotSupported;
  const int compute_float32 = cuda ? cu::kCompute32F : amd::kCompute32F;
  const int compute_tf32 = cuda ? cu::kComputeTf32 : amd::kComputeTf32;
  const int32_t transpose = cuda ? cu::kTranspose : amd::kTranspose;
  const int desc_transpose_a = cuda ? cu::kDescTransposeA : amd::kDescTransposeA;
  const int desc_pointer_mode = cuda ? cu::kDescPointerMode : amd::kDescPointerMode;
  const int desc_epilogue = cuda ? cu::kDescEpilogue : amd::kDescEpilogue;
  const int desc_bias = cuda ? cu::kDescBiasPointer : amd::kDescBiasPointer;
  const int desc_a_scales = cuda ? cu::kDescAScalePointer : amd::kDescAScalePointer;
  const int desc_b_scales = cuda ? cu::kDescBScalePointer : amd::kDescBScalePointer;
  JAX_FP4_BLASLT_FUNCTIONS(JAX_FP4_IMPORT)
};

namespace {

int TypeOf(BlasMatmul::Input input) {
  constexpr int kTypes[] = {cu::kE2M1,    cu::kE4M3,    cu::kBfloat16,
                            cu::kFloat16, cu::kFloat32, cu::kE2M1};
  return kTypes[static_cast<int>(input)];
}

int TypeOf(BlasMatmul::Output output) {
  constexpr int kTypes[] = {cu::kBfloat16, cu::kFloat16, cu::kFloat32};
  return kTypes[static_cast<int>(output)];
}

void* At(uintptr_t address) { return reinterpret_cast<void*>(address); }

// The heuristic needs addresses, but looks only at their alignment.
constexpr uintptr_t kSomeAddress = 0x10010;

// How many of cuBLASLt's suggestions are searched for one that has no known fault.
constexpr int kMaxCandidates = 16;

constexpr size_t kFirstVersionWithGroupedNvfp4 = 130400;

}  // namespace

BlasCall::Descriptor BlasCall::Operation() const {
  const bool tf32 = step_.input == BlasMatmul::Input::kFloat32;
  void* operation;
  lt_.Check(lt_.cublasLtMatmulDescCreate(&operation, tf32 ? lt_.compute_tf32 : lt_.compute_float32,
                                         cu::kFloat32),
            "MatmulDescCreate");
  return {operation, lt_.cublasLtMatmulDescDestroy};
}

BlasCall::Descriptor BlasCall::Layout(int type, uint64_t rows, uint64_t columns,
                                      uint64_t pitch) const {
  void* layout;
  if (!step_.grouped()) {
    lt_.Check(lt_.cublasLtMatrixLayoutCreate(&layout, type, rows, columns, pitch),
              "MatrixLayoutCreate");
  } else if (LibraryVersion() >= kFirstVersionWithGroupedNvfp4) {
    void* const later = At(kSomeAddress);  // `RunGroups` says where the sizes are.
    lt_.Check(Opened<CublasGrouped>().cublasLtGroupedMatrixLayoutCreate(&layout, type, step_.batch,
                                                                        later, later, later),
              "GroupedMatrixLayoutCreate");
  } else {
    Throw<std::runtime_error>("cuBLASLt ", LibraryVersion(),
                              " has no grouped NVFP4 GEMM. Install cuBLAS 13.8.1 or later");
  }
  return {layout, lt_.cublasLtMatrixLayoutDestroy};
}

template <typename T>
void BlasCall::Set(int attribute, T value) {
  lt_.Check(lt_.cublasLtMatmulDescSetAttribute(operation_.get(), attribute, &value, sizeof value),
            "MatmulDescSetAttribute");
}

BlasCall::BlasCall(Vendor vendor, const BlasMatmul& step, Device device)
    : lt_(BlasLibrary::Get(vendor)),
      step_(step),
      device_(device),
      handle_(lt_.HandleFor(device)),
      operation_(Operation()),
      a_(Layout(TypeOf(step.input), step.k, step.m, step.k)),
      b_(step.b_transposed ? Layout(TypeOf(step.input), step.n, step.k, step.n)
                           : Layout(TypeOf(step.input), step.k, step.n, step.k)),
      out_(Layout(TypeOf(step.output), step.n, step.m, step.out_pitch)) {
  if (!step.b_transposed) Set(lt_.desc_transpose_a, lt_.transpose);
  if (!step.alpha.start.null()) {
    Set(lt_.desc_pointer_mode,
        step.alpha_per_column ? cu::kPointerModeAlphaVector : cu::kPointerModeDevice);
  }
  if (step.grouped()) {  // Alpha and beta are arrays of addresses, one for each group.
    Set(cu::kDescAlphaBatchStride, int64_t{1});
    Set(cu::kDescBetaBatchStride, int64_t{1});
  }
  if (!step.bias.null()) {
    Set(lt_.desc_epilogue, cu::kEpilogueBias);
    Set(lt_.desc_bias, At(kSomeAddress));
  }
  if (!step.a_scales.start.null()) {
    int32_t mode = cu::kScalePerRowFloat32;
    if (step.input == BlasMatmul::Input::kNvfp4) mode = cu::kScalePer16E4M3;
    if (step.input == BlasMatmul::Input::kMxfp4) mode = amd::kScalePer32E8M0;
    for (const int attribute : {cu::kDescAScaleMode, cu::kDescBScaleMode}) {
      Set(attribute, mode);
    }
    for (const int attribute : {lt_.desc_a_scales, lt_.desc_b_scales}) {
      Set(attribute, At(kSomeAddress));
    }
  }
  ChooseAlgorithm();
}

void BlasCall::ChooseAlgorithm() {
  void* created;
  lt_.Check(lt_.cublasLtMatmulPreferenceCreate(&created), "MatmulPreferenceCreate");
  const Descriptor preference(created, lt_.cublasLtMatmulPreferenceDestroy);
  const auto prefer = [&](int attribute, auto value) {
    lt_.Check(lt_.cublasLtMatmulPreferenceSetAttribute(created, attribute, &value, sizeof value),
              "MatmulPreferenceSetAttribute");
  };
  prefer(cu::kPreferenceMaxWorkspaceBytes, step_.workspace_bytes - BlasMatmul::kReservedBytes);
  if (lt_.cuda) {
    // The other reduction schemes would add partial sums in the result's type, and lose bits.
    prefer(cu::kPreferenceReductionSchemes, cu::kReduceInComputeType);
    for (const int attribute : cu::kPreferenceMinAlignments) prefer(attribute, uint32_t{16});
  }
  if (step_.grouped()) {
    const uint64_t averages[] = {step_.n, (step_.m + step_.batch - 1) / step_.batch, step_.k};
    for (int i = 0; i < 3; ++i) prefer(cu::kPreferenceGroupAverages[i], averages[i]);
  }

  // hipBLASLt's struct for a result is smaller than cuBLASLt's, so we can read only the first.
  cu::HeuristicResult candidates[kMaxCandidates]{};
  int found = 0;
  const int status = lt_.cublasLtMatmulAlgoGetHeuristic(
      handle_, operation_.get(), b_.get(), a_.get(), out_.get(), out_.get(), created,
      lt_.cuda ? kMaxCandidates : 1, candidates, &found);
  if (status != lt_.not_supported) lt_.Check(status, "MatmulAlgoGetHeuristic");

  std::string advice;
  for (int i = 0; status == 0 && i < found; ++i) {
    algorithm_ = candidates[i].algorithm;
    const char* fault = FaultOf(algorithm_);
    if (!fault) return;
    advice = std::string(", except ones that can give wrong results (NVIDIA's issue ") + fault +
             "). Install cuBLAS 13.8.1 or later";
  }
  constexpr const char* kNames[] = {"NVFP4", "FP8", "bfloat16", "float16", "TF32", "MXFP4"};
  Throw<std::runtime_error>(
      lt_.cuda ? "cuBLASLt" : "hipBLASLt", " has no ", kNames[static_cast<int>(step_.input)],
      " algorithm on this GPU for M=", step_.m, ", N=", step_.n, ", K=", step_.k, advice);
}

const char* BlasCall::FaultOf(const cu::Algorithm& algorithm) const {
  if (!lt_.cuda) return nullptr;
  AlgorithmUse use{LibraryVersion(), CudaCapability()};
  const auto read = [&](int attribute, auto* value) {
    size_t written;
    lt_.Check(Opened<Cublas>().cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, value,
                                                                    sizeof *value, &written),
              "MatmulAlgoConfigGetAttribute");
  };
  read(cu::kConfigId, &use.id);
  read(cu::kConfigSplitK, &use.split_k);
  read(cu::kConfigStages, &use.stages);
  return KnownFault(use, step_);
}

size_t BlasCall::LibraryVersion() const {
  if (lt_.cuda) return Opened<Cublas>().cublasLtGetVersion();
  int version;
  lt_.Check(Opened<Hipblas>().hipblasLtGetVersion(handle_, &version), "GetVersion");
  return version;
}

std::string BlasCall::AlgorithmId() const {
  return {reinterpret_cast<const char*>(&algorithm_),
          lt_.cuda ? sizeof algorithm_ : amd::kAlgorithmIdBytes};
}

void BlasCall::Prepare(Stream stream) const { lt_.HandleFor(device_, stream); }

void BlasCall::Run(const Driver& driver, const Addresses& addresses, Stream stream) {
  static constexpr float kOne = 1, kZero = 0;
  const uintptr_t reserved = step_.workspace.In(addresses);
  const uintptr_t workspace = (reserved + BlasMatmul::kReservedBytes) / 256 * 256;
  const bool has_alpha = !step_.alpha.start.null();
  // When a single alpha is on the device, beta has to be there too. The memset also keeps the
  // library from reading alpha too early: see errata.cc.
  const bool beta_on_device = has_alpha && !step_.alpha_per_column;
  if (beta_on_device) driver.Fill(reserved, 0, sizeof(float), stream);

  void* const own = lt_.cuda ? nullptr : lt_.HandleFor(device_, stream, false);

  const std::lock_guard lock(mutex_);
  if (step_.grouped()) return RunGroups(addresses, At(workspace), stream);
  // Each batch entry is a call of its own, because a strided batch has only one alpha.
  if (!step_.bias.null()) Set(lt_.desc_bias, At(step_.bias.In(addresses)));
  for (uint64_t i = 0; i < step_.batch; ++i) {
    if (!step_.a_scales.start.null()) {
      Set(lt_.desc_a_scales, At(step_.b_scales.In(addresses, i)));
      Set(lt_.desc_b_scales, At(step_.a_scales.In(addresses, i)));
    }
    void* out = At(step_.out.In(addresses, i));
    lt_.Check(
        lt_.cublasLtMatmul(own ? own : handle_, operation_.get(),
                           has_alpha ? At(step_.alpha.In(addresses, i)) : &kOne,
                           At(step_.b.In(addresses, i)), b_.get(), At(step_.a.In(addresses, i)),
                           a_.get(), beta_on_device ? At(reserved) : &kZero, out, out_.get(), out,
                           out_.get(), &algorithm_, At(workspace),
                           step_.workspace_bytes - BlasMatmul::kReservedBytes, stream),
        "Matmul");
  }
}

void BlasCall::RunGroups(const Addresses& addresses, void* workspace, Stream stream) {
  using Step = BlasMatmul;
  const auto array = [&](Step::Array which) {
    return At(step_.groups.In(addresses) + step_.OffsetOf(which));
  };
  const auto set_sizes = [&](const Descriptor& layout, Step::Array rows, Step::Array columns) {
    const void* const arrays[] = {array(rows), array(columns), array(rows)};
    for (int i = 0; i < 3; ++i) {
      lt_.Check(Opened<CublasGrouped>().cublasLtMatrixLayoutSetAttribute(
                    layout.get(), cu::kLayoutGroupArrays[i], &arrays[i], sizeof arrays[i]),
                "MatrixLayoutSetAttribute");
    }
  };
  set_sizes(a_, Step::kK, Step::kM);
  set_sizes(b_, Step::kK, Step::kN);
  set_sizes(out_, Step::kN, Step::kM);
  Set(lt_.desc_a_scales, array(Step::kBScales));
  Set(lt_.desc_b_scales, array(Step::kAScales));
  void* const out = array(Step::kOut);
  lt_.Check(lt_.cublasLtMatmul(handle_, operation_.get(), array(Step::kAlpha), array(Step::kB),
                               b_.get(), array(Step::kA), a_.get(), array(Step::kBeta), out,
                               out_.get(), out, out_.get(), &algorithm_, workspace,
                               step_.workspace_bytes - Step::kReservedBytes, stream),
            "Matmul");
}

}  // namespace jax_fp4::gpu
