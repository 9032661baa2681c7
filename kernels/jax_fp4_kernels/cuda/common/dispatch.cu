// cuda_dispatch: copies each 16-bit token of an expert layer to the sorted rows of its choices. A
// choice whose id is out of range gets no copy.
//
// Ownership: a warp takes 256 consecutive elements of one token.
// Why fast: a token is read and permuted once, and then written TOP_K times. With few tokens, each
//   warp counts the choices that come before its token's, which saves the launch of moe/route.cu.
//   The kernel then writes `sizes` and `sorted_rows` as that one would.
// Limits: K is a multiple of 8. Permuted rows are padded with zeros to a multiple of 128.
//
// `_dispatch` in activations.py defines the parameters:
//
//   A_DTYPE   `bfloat16` or `float16`.
//   PERMUTED  Whether to write each row in the order of `permuted_index` in product.cuh.
//   TOP_K     The experts that each token chooses.
//   LANE_IDS  The ids that each lane holds if the kernel sorts, or 0 if route.cu has done that.
#include "cuda/common/staged_rows.cuh"

constexpr int kWarps = 8;

// All the choices, dealt to a warp's lanes. The whole warp must call every method together.
struct Choices {
  static constexpr u32 kCapacity = 32 * (LANE_IDS + !LANE_IDS);
  const u32* ids;
  u32 experts;
  u32 keys[kCapacity / 32];

  __device__ Choices(const u32* ids, u32 count, u32 experts) : ids(ids), experts(experts) {
#pragma unroll
    for (int i = 0; i < LANE_IDS; ++i) {
      const u32 choice = 32 * i + threadIdx.x % 32;
      keys[i] = choice < count ? key(choice) : ~0u;
    }
  }

  // The choices are sorted by expert and then by index, with ids that are out of range last.
  __device__ u32 key(u32 choice) const { return min(ids[choice], experts) * kCapacity + choice; }

  __device__ int sorted_row(u32 key) const {
    const int before = count_between(0, key);
    return key < experts * kCapacity ? before : -1;
  }

  __device__ int size(u32 expert) const {
    return count_between(expert * kCapacity, (expert + 1) * kCapacity);
  }

 private:
  __device__ u32 count_between(u32 first, u32 end) const {
    u32 count = 0;
#pragma unroll
    for (int i = 0; i < LANE_IDS; ++i) count += keys[i] - first < end - first;
    return __reduce_add_sync(~0u, count);
  }
};

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    cuda_dispatch(const u16* a, const u32* ids, int* sizes, int* sorted_rows, uint4* out,
                  u32 tokens, u32 k, u32 experts) {
  const u32 row_chunks = PERMUTED ? (k + 127) / 128 * 16 : k / 8;
  const u32 row_warps = (row_chunks + 31) / 32, warp = blockIdx.x * kWarps + threadIdx.x / 32;
  const u32 token = warp / row_warps, chunk = (warp - token * row_warps) * 32 + threadIdx.x % 32;
  if (token >= tokens) return;

  // If route.cu runs before this, it has waited for the tokens, which can be read while it sorts.
  if (LANE_IDS) wait_for_earlier_kernels(), start_next_kernel();
  const u32 first = first_element<PERMUTED>(chunk);
  const uint4 eight =
      first < k ? *reinterpret_cast<const uint4*>(a + u64(token) * k + first) : uint4{};
  if (!LANE_IDS) wait_for_earlier_kernels(), start_next_kernel();

  const Choices choices(ids, tokens * TOP_K, experts);
  int rows[TOP_K];
#pragma unroll
  for (int j = 0; j < TOP_K; ++j)
    rows[j] = LANE_IDS ? choices.key(token * TOP_K + j) : sorted_rows[token * TOP_K + j];
  if (LANE_IDS) {
#pragma unroll
    for (int& row : rows) row = choices.sorted_row(row);
#pragma unroll
    for (int j = 0; j < TOP_K; ++j)
      if (chunk == 0) sorted_rows[token * TOP_K + j] = rows[j];
    for (u32 expert = warp; expert < experts; expert += tokens * row_warps)
      if (const int size = choices.size(expert); threadIdx.x % 32 == 0) sizes[expert] = size;
  }

  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = load_float<A_DTYPE>(&eight, i);
  const DenseChunk<A_DTYPE, 1, PERMUTED> copy(values);
#pragma unroll
  for (const int row : rows)
    if (row >= 0 && chunk < row_chunks) copy.store(out + u64(row) * row_chunks + chunk);
}
