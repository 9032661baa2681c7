// An mbarrier: a barrier in shared memory, at which a thread arrives and waits in separate steps.
#pragma once
#include "cuda/common/instructions.cuh"

// `try_wait`, which can suspend the thread, came with sm_90, as dependent launches did.
#if HAS_PDL
#define BARRIER_TEST "mbarrier.try_wait"
#else
#define BARRIER_TEST "mbarrier.test_wait"
#endif

struct Barrier {
  u64 state;

  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Arrives once all the cp.async copies that this thread has started are complete.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  // Arrives, and makes the phase also wait for `bytes` of asynchronous copies. Needs sm_90.
  __device__ void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // Waits until the phase with this phase bit has completed.
  __device__ void wait(u32 phase) {
    asm volatile("{\n.reg .pred done;\nagain:\n" BARRIER_TEST
                 ".parity.shared.b64 done, [%0], %1;\n"
                 "@!done bra again;\n}" ::"r"(shared_address(this)),
                 "r"(phase)
                 : "memory");
  }
};
