// cuda_dgrad: a bfloat16 cotangent [M, N] times FP4 weights [N, K], dense or grouped. It sums along
// N, across the scale blocks, from the same packed bytes that the forward pass reads. See
// dgrad_config.cuh.
//
// Ownership: a CTA owns 256 columns of the result and up to BLOCK_M rows of one batch entry or
//   group. Each of its eight warps takes 32 of those columns. If N_SPLITS > 1, a CTA sums only a
//   part of N, into float32 scratch, and cuda_dgrad_reduce adds the parts in order.
// Why fast: a transposing `ldmatrix` gives each lane four codes from each of two stored rows in one
//   word, which `decode_word` turns into the tensor cores' pairs. So weights are decoded once for
//   each tile, in registers. A tile's height follows its group's size, in steps of 32.
// Limits: N is a multiple of 8 and K of 32, and the weights are in the plain or blocked layout.
#include "cuda/common/groups.cuh"
#include "cuda/gemm_sm80/dgrad_pipeline.cuh"

// A lane's codes and multipliers for one stage: a word of each for every 8 stored rows.
struct Words {
  u32 codes[8];
  alignas(16) u32 multipliers[kMultiplierTerms][8];

  __device__ explicit Words(const Stage& stage) {
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const u32 block = warp * kBlocksPerWarp + (B_FORMAT == nvfp4 ? lane / 16 : 0);
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      load_transposed(codes + i, shared_address(stage.codes) + swizzled(8 * i + lane, warp));
#pragma unroll
      for (int term = 0; term < kMultiplierTerms; ++term)
        *reinterpret_cast<uint4*>(multipliers[term] + i) =
            *reinterpret_cast<const uint4*>(&stage.multipliers[term][block][4 * i + lane % 4 * 4]);
    }
  }
};

// Adds the products over 16 elements of N, for two tiles of 16 columns and kHeight rows.
template <int kHeight>
__device__ inline void multiply_step(float (&acc)[2][kHeight / 2], u32 (&b)[2][4], u32 tile,
                                     int step) {
  const u32 lane = threadIdx.x % 32;
  const u32 first = tile + swizzled(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
#pragma unroll
  for (int j = 0; j < kHeight / 16; ++j) {
    u32 a[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                 : "r"(first + j * 16 * 128)
                 : "memory");
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 upper[] = {b[0][2 * i], b[1][2 * i]};
      const u32 lower[] = {b[0][2 * i + 1], b[1][2 * i + 1]};
      mma<bfloat16>(acc[i] + 8 * j, upper, lower, a);
      mma<bfloat16>(acc[i] + 8 * j + 4, upper, lower, a + 2);
    }
  }
}

template <Dtype kType>
__device__ inline void store_four(void* out, i64 index, float4 four) {
  if constexpr (kType == float32) {
    *reinterpret_cast<float4*>(static_cast<float*>(out) + index) = four;
  } else {
    *reinterpret_cast<uint2*>(static_cast<u16*>(out) + index) = {round_pair<kType>(four.x, four.y),
                                                                 round_pair<kType>(four.z, four.w)};
  }
}

constexpr Dtype kStored = N_SPLITS > 1 ? float32 : OUT_DTYPE;

__device__ inline i64 result_index(const Arguments& args, const Tile& tile, int row, int column) {
  return (i64(tile.entry) * args.m + tile.first_row + row) * args.k + column;
}

template <int kHeight>
__device__ inline void compute_tile(const Arguments& args, const Tile& tile) {
  Pipeline<kHeight> pipeline(args, tile);
  const float factor =
      !B_GLOBAL_ALONG_SUM && args.global ? args.global[u64(tile.matrix) * args.global_stride] : 1.f;

  float acc[2][kHeight / 2] = {};
  int n = tile.first_n, current = 0;
#pragma unroll 1
  do {
    const int next = current + 1 == STAGES ? 0 : current + 1;
    pipeline.wait();
    const Words words(stages[current]);
    u32 weights[4][2][4];
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int i = 2 * step; i < 2 * step + 2; ++i) {
        decode_word(words.codes[i], weights[step][i % 2]);
#pragma unroll
        for (u32& pair : weights[step][i % 2])
          pair =
              scale_pair(pair, words.multipliers[0][i], words.multipliers[kMultiplierTerms - 1][i]);
      }
      multiply_step<kHeight>(acc, weights[step], shared_address(stages[current].cotangent), step);
      pipeline.after_step(step, current, n);
    }
    current = next, n += kBlockN;
  } while (n < tile.end_n);

  const auto scaled = [&](float sum) { return sum * kTransposedRescale * factor; };
  const int lane = threadIdx.x % 32, column = tile.first_k + threadIdx.x / 32 * 32 + lane / 4 * 4;
  if (column >= args.k) return;
  i64 index = result_index(args, tile, lane % 4 * 2, column);
  const int rows_left = tile.rows - lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < kHeight / 4; ++i) {  // A lane has two rows of every eight.
    const int at = i / 2 * 4 + i % 2;
    const float4 four = {scaled(acc[0][at]), scaled(acc[0][at + 2]), scaled(acc[1][at]),
                         scaled(acc[1][at + 2])};
    if (i / 2 * 8 + i % 2 < rows_left) store_four<kStored>(args.out, index, four);
    index += i % 2 ? 7 * i64(args.k) : args.k;
  }
}

template <int kHeight = GROUPED ? 32 : BLOCK_M>
__device__ inline void compute_shortest(const Arguments& args, const Tile& tile) {
  if constexpr (kHeight < BLOCK_M) {
    if (tile.rows > kHeight) return compute_shortest<kHeight + 32>(args, tile);
  }
  compute_tile<kHeight>(args, tile);
}

__device__ inline void clear_tile(const Arguments& args, const Tile& tile) {
  const int column = tile.first_k + threadIdx.x % 64 * 4;
  for (int row = threadIdx.x / 64; row < tile.rows && column < args.k; row += blockDim.x / 64)
    store_four<kStored>(args.out, result_index(args, tile, row, column), {});
}

extern "C" __global__ void __launch_bounds__(kThreads, CTAS_PER_SM)
    cuda_dgrad(const u8* cotangent, const u8* codes, const u8* scales, const float* global,
               const int* group_sizes, void* out, int global_stride, int batch, int m, int n, int k,
               int split_n) {
  const u32 k_tiles = (u32(k) + kBlockK - 1) / kBlockK, m_tile = blockIdx.x / k_tiles;
  Tile tile;
  if constexpr (GROUPED) {
    const RowTile found = Groups{group_sizes, batch, m}.row_tile<BLOCK_M>(m_tile);
    if (found.count == 0) return;
    tile = {0, found.matrix, found.first, found.count};
  } else {
    const u32 m_tiles = (u32(m) + BLOCK_M - 1) / BLOCK_M;
    const int entry = m_tile / m_tiles, row = m_tile % m_tiles * BLOCK_M;
    tile = {entry, entry, row, min(m - row, BLOCK_M)};
  }
  tile.first_k = blockIdx.x % k_tiles * kBlockK, tile.first_n = blockIdx.y * split_n;
  tile.end_n = tile.first_n + min(split_n, n - tile.first_n);
  if (N_SPLITS > 1)
    out = static_cast<float*>(out) + u64(blockIdx.y) * (GROUPED ? 1 : batch) * m * k;
  const Arguments arguments{cotangent, codes, scales, global, out, global_stride, m, n, k};
  if (tile.matrix < 0) return clear_tile(arguments, tile);
  compute_shortest(arguments, tile);
}

extern "C" __global__ void cuda_dgrad_reduce(const float4* partials, void* out, i64 fours) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= fours) return;
  float4 total = partials[i];
#pragma unroll
  for (int split = 1; split < N_SPLITS; ++split) {
    const float4 more = partials[split * fours + i];
    total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
  }
  store_four<OUT_DTYPE>(out, 4 * i, total);
}
