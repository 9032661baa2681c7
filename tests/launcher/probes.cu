// Kernels whose results show whether a launch was set up as its plan says.

// Sleeps first, so that a successor that ignores the order of the stream reads stale values.
extern "C" __global__ void affine(const float* x, int count, float* out, float factor,
                                  long long offset, int sleeps) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  for (int i = 0; i < sleeps; ++i) __nanosleep(1000);
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = x[i] * factor + offset;
}

extern "C" __global__ void reverse_through_shared(const float* x, float* out, int start) {
  extern __shared__ float staged[];
  staged[start + threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = staged[start + blockDim.x - 1 - threadIdx.x];
}

#if __CUDA_ARCH__ >= 900
extern "C" __global__ void cluster_rank(float* out) {
  unsigned rank, size;
  asm("mov.u32 %0, %%cluster_ctarank; mov.u32 %1, %%cluster_nctarank;" : "=r"(rank), "=r"(size));
  out[blockIdx.y * gridDim.x + blockIdx.x] = size * 100 + rank;
}

struct alignas(64) TensorMap {
  char opaque[128];
};

// Copies one box of 4096 bytes to `out` as it lands in shared memory. Needs 1024 threads.
extern "C" __global__ void copy_box(float* out, const __grid_constant__ TensorMap map, int column,
                                    int row) {
  __shared__ alignas(1024) float box[1024];
  __shared__ unsigned long long arrived;
  const unsigned to = __cvta_generic_to_shared(box), barrier = __cvta_generic_to_shared(&arrived);
  if (threadIdx.x == 0) {
    asm volatile(
        "mbarrier.init.shared.b64 [%1], 1;"
        "fence.proxy.async;"
        "mbarrier.arrive.expect_tx.shared.b64 _, [%1], 4096;"
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%2, {%3, %4}], [%1];" ::"r"(to),
        "r"(barrier), "l"(&map), "r"(column), "r"(row)
        : "memory");
  }
  __syncthreads();
  for (unsigned done = 0; !done;) {
    asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
        : "=r"(done)
        : "r"(barrier)
        : "memory");
  }
  out[threadIdx.x] = box[threadIdx.x];
}
#endif
