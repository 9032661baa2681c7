// Stream-K's fix-up: the contributors to a tile pass their accumulators to its owner.
//
// Scratch is uninitialised, and a launch to clear the flags would cost a microsecond. A raised flag
// therefore holds a 64-bit key made from its own address, and the owner lowers it again. No launch
// leaves a key in memory, so other data could pass for one only by a chance of 2^-64.
//
// No branch here depends on the lane. ptxas would take all that follows for divergent, and wait
// after every wgmma.
#pragma once
#include "common/schedule.cuh"

// A team of kThreads calls these together. Warps that are `active` have kFours float4 a lane.
template <int kThreads, int kFours>
struct Fixup {
  u64* flags;  // one for each share, and behind them the accumulators
  u32 team = 0;
  u32 thread = threadIdx.x % kThreads;

  __device__ void contribute(const float* acc, bool active = true) const {
#pragma unroll
    for (int i = 0; i < kFours; ++i)
      if (active)
        __stcg(place(share_index(), i),
               make_float4(acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]));
    sync();
    u64* flag = flags + share_index();
    asm volatile(
        "{ .reg .pred first; setp.eq.u32 first, %2, 0;\n"
        "@first st.release.gpu.global.u64 [%0], %1; }" ::"l"(flag),
        "l"(key(flag)), "r"(thread)
        : "memory");
  }

  __device__ void collect(float* acc, u32 contributors, bool active = true) const {
#pragma unroll 1
    for (u32 done = 0; is_first_warp() && done < contributors; done += 32) {
      u64 *flag = flags + share_index() + min(done + 1 + thread, contributors), seen;
      do {
        asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
      } while (__any_sync(~0u, seen != key(flag)));
      *flag = 0;
    }
    sync();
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

 private:
  __device__ float4* place(u32 share, int four) const {
    return reinterpret_cast<float4*>(flags + (BLOCKS + 15) / 16 * 16) +
           (share * kFours * kThreads + thread) + four * kThreads;
  }

  __device__ static u64 key(const u64* flag) {
    return 0x9E3779B97F4A7C15ull ^ reinterpret_cast<u64>(flag);
  }

  __device__ bool is_first_warp() const { return __any_sync(~0u, thread == 0); }

  __device__ void sync() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(kThreads) : "memory");
  }
};
