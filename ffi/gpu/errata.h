// The cuBLASLt algorithms that NVIDIA's release notes list as giving wrong results.
//
// The launcher skips them when it chooses an algorithm. It does so on the machine that runs
// the program, so exported programs are protected too.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ffi/gpu/plan.h"

namespace jax_fp4::gpu {

struct AlgorithmUse {
  size_t version;  // As cublasLtGetVersion gives it: 130602 for 13.6.2.
  int capability;  // The GPU's compute capability: 103 for 10.3.
  int32_t id, split_k;
  uint32_t stages;
};

// NVIDIA's number for the fault that this algorithm has in this step, or null if it has none.
const char* KnownFault(const AlgorithmUse& use, const BlasMatmul& step);

}  // namespace jax_fp4::gpu
