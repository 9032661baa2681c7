// Stream-K's fix-up: the contributors to a tile pass their accumulators to its owner.
//
// Scratch is uninitialised, and a launch to clear the flags would cost a microsecond. A raised flag
// therefore holds a 64-bit key made from its own address, and the owner lowers it again. No launch
// leaves a key in memory, so other data could pass for one only by a chance of 2^-64.
//
// No branch here depends on the lane. ptxas would take all that follows for divergent, and wait
// after every wgmma.
#pragma once
#include "cuda/common/schedule.cuh"

// A team of kThreads contributes or collects together, each at most once in a launch. Its warps
// that are `active` have kFours float4 a lane. If kHelped, an idle warp outside the team calls
// `help` for every tile, and so spares it the fence and the polling.
template <int kThreads, int kFours, bool kHelped = false>
struct Fixup {
  u64* flags;  // one for each share, and behind them the accumulators

  __device__ void contribute(const float* acc, bool active = true) const {
#pragma unroll
    for (int i = 0; i < kFours; ++i)
      if (active)
        __stcg(place(share_index(), i),
               make_float4(acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]));
    meet<kStored, !kHelped>();
    if (!kHelped && is_first_warp()) raise();
  }

  __device__ void collect(float* acc, u32 contributors, bool active = true) const {
    if (!kHelped && is_first_warp()) await(contributors);
    meet<kArrived, true>();
#pragma unroll(kFours <= 2 ? 2 : 1)
    for (u32 from = 1; active && from <= contributors; ++from) {
#pragma unroll
      for (int i = 0; i < kFours; ++i) {
        const float4 four = __ldcg(place(share_index() + from, i));
        acc[4 * i] += four.x, acc[4 * i + 1] += four.y;
        acc[4 * i + 2] += four.z, acc[4 * i + 3] += four.w;
      }
    }
  }

  __device__ void help(const Work& work, u32 contributors) const {
    if (work.first_stage > 0) {
      meet<kStored, true>(), raise();
    } else if (contributors) {
      await(contributors), meet<kArrived, false>();
    }
  }

 private:
  static constexpr int kStored = 2, kArrived = 3;  // named barriers

  template <int kBarrier, bool kWaits>
  __device__ static void meet() {
    constexpr int kAll = kThreads + 32 * kHelped;
    if (kWaits) asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kAll) : "memory");
    if (!kWaits) asm volatile("bar.arrive %0, %1;" ::"n"(kBarrier), "n"(kAll) : "memory");
  }

  // By one lane, since a second store could land after the owner has lowered the flag.
  __device__ void raise() const {
    u64* flag = flags + share_index();
    asm volatile(
        "{ .reg .pred first; setp.eq.u32 first, %2, 0;\n"
        "@first st.release.gpu.global.u64 [%0], %1; }" ::"l"(flag),
        "l"(key(flag)), "r"(threadIdx.x % 32)
        : "memory");
  }

  __device__ void await(u32 contributors) const {
#pragma unroll 1
    for (u32 done = 0; done < contributors; done += 32) {
      u64 *flag = flags + share_index() + min(done + 1 + threadIdx.x % 32, contributors), seen;
      do {
        if constexpr (kHelped) {
          asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
        } else {
          asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
        }
      } while (__any_sync(~0u, seen != key(flag)));
      *flag = 0;
    }
    // Acquiring empties L1, so a helper, which polls for long, does it once. That needs sm_90.
    if constexpr (kHelped) asm volatile("fence.acquire.gpu;" ::: "memory");
  }

  __device__ float4* place(u32 share, int four) const {
    return reinterpret_cast<float4*>(flags + (BLOCKS + 15) / 16 * 16) +
           (share * kFours * kThreads + threadIdx.x % kThreads) + four * kThreads;
  }

  __device__ static u64 key(const u64* flag) {
    return 0x9E3779B97F4A7C15ull ^ reinterpret_cast<u64>(flag);
  }

  __device__ static bool is_first_warp() { return __any_sync(~0u, threadIdx.x % kThreads == 0); }
};
