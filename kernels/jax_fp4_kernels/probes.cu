// Instruments of the benchmark: a stopwatch that runs inside a CUDA graph, and the read floor.

// The low 32 bits of the device's nanosecond clock, less `*since` unless that is null.
extern "C" __global__ void bench_clock(const unsigned* since, unsigned* out) {
  unsigned now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  *out = now - (since ? *since : 0u);
}

// Reads `count` vectors and does as little else as can still be checked: each warp writes the
// XOR of its words. A thread issues all its loads before it uses any.
extern "C" __global__ void __launch_bounds__(THREADS)
    bench_read(const uint4* data, long long count, unsigned* out) {
  const long long first = (long long)blockIdx.x * THREADS * LOADS + threadIdx.x;
  uint4 loaded[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    const long long at = first + i * THREADS;
    loaded[i] = at < count ? __ldcs(data + at) : uint4{0, 0, 0, 0};
  }
  unsigned bits = 0;
#pragma unroll
  for (const uint4& v : loaded) bits ^= v.x ^ v.y ^ v.z ^ v.w;
#if __CUDA_ARCH__ >= 800
  bits = __reduce_xor_sync(0xFFFFFFFFu, bits);
#else
  for (int distance = 16; distance; distance /= 2) bits ^= __shfl_xor_sync(~0u, bits, distance);
#endif
  if (threadIdx.x % 32 == 0) out[(blockIdx.x * THREADS + threadIdx.x) / 32] = bits;
}
