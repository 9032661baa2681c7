// The sources are the release notes of CUDA 13.4 Update 1 and of cuBLAS's patch releases. Two other
// faults that they list need no check:
// - 6059292 ignores the scale of an NVFP4 *result*. We ask for no such result, and pass global
//   scales as alpha.
// - CUB-10409 reads alpha before the kernel that writes it has ended. `BlasCall::Run` puts a memset
//   between the two, and a launch cannot start early behind a memset.
#include "ffi/gpu/errata.h"

#include <algorithm>

#include "ffi/gpu/abi/cublaslt.h"

namespace jax_fp4::gpu {
namespace {

constexpr int kFaultyFamily = 66;  // The algorithm that nearly all of the faults are in.

// Whether a version has the fixes of 13.3, some of which went into a patch of each older branch.
bool HasFixesOf13_3(size_t version) {
  for (const size_t patch : {120805, 120902, 130101, 130202}) {
    if (version / 100 == patch / 100) return version >= patch;
  }
  return version >= 130300;
}

}  // namespace

const char* KnownFault(const AlgorithmUse& use, const BlasMatmul& step) {
  const auto between = [&](size_t first, size_t fixed) {
    return first <= use.version && use.version < fixed;
  };
  const bool nvfp4 = step.input == BlasMatmul::Input::kNvfp4;
  // Grouped products. Our source is a summary of later release notes, which names no algorithm.
  if (step.grouped() && between(130700, 130801)) return "6798616";
  // NVFP4 on sm_103, unless cuBLASLt's M, which is our N, is a multiple of 64.
  if (nvfp4 && use.capability == 103 && step.n % 64 && use.version < 130300) return "CUB-9577";
  if (use.id != kFaultyFamily) return nullptr;

  // A split that does not divide K, on Hopper too. The notes limit the fault to certain stage
  // sizes, but the library does not report those in elements, so every such split is avoided.
  if (use.split_k > 1 && step.k % use.split_k && between(120603, 130800)) return "6580689";
  // NVIDIA lists this one for sm_103 and sm_107.
  if (nvfp4 && use.stages == cublaslt::kStages768 &&
      (between(130501, 130602) || between(130700, 130800))) {
    return "CUB-10573";
  }
  if (HasFixesOf13_3(use.version)) return nullptr;
  // It fails beside any other kernel that uses tensor memory, and XLA may run two kernels at once.
  if (use.capability / 10 == 10 || use.capability / 10 == 11) return "5807900";
  const uint64_t longest_row = std::max(step.row_bytes(), step.out_pitch * step.out_itemsize());
  return use.version >= 120603 && longest_row >= uint64_t{1} << 31 ? "CUB-9572" : nullptr;
}

}  // namespace jax_fp4::gpu
