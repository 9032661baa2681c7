// The dgrad's pipeline in shared memory, in which a stage holds 64 elements of the sum along N.
#pragma once
#include "cuda/common/layouts.cuh"
#include "cuda/common/transposed.cuh"
#include "cuda/gemm_sm80/dgrad_config.cuh"

// Where 16-byte `chunk` of a 128-byte `row` lies in a swizzled tile.
__device__ inline u32 swizzled(u32 row, u32 chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

struct alignas(1024) Stage {
  u8 cotangent[BLOCK_M * 128];
  u8 codes[kBlockN * 128];
  // For each scale block, the multipliers of 32 pairs of stored rows. The padding avoids bank
  // conflicts when they are written.
  u32 multipliers[kMultiplierTerms][8 * kBlocksPerWarp][36];
};
static_assert(sizeof(Stage) == STAGE_BYTES);

extern __shared__ Stage stages[];

struct Arguments {
  const u8 *cotangent, *codes, *scales;
  const float* global;
  void* out;
  int global_stride, m, n, k;
};

// A CTA's part of the problem. Its rows of the cotangent and of the result are in batch entry
// `entry`, and it uses matrix `matrix` of the weights.
struct Tile {
  int entry, matrix, first_row, rows;
  int first_k, first_n, end_n;
};

// Converts scales to a stage's multipliers. Thread 8 i + c takes pair i of the stored rows, for the
// columns of warp c. Scales may not be aligned enough for cp.async, so they pass through registers.
struct Scales {
  const u32 pair = threadIdx.x / 8, warp = threadIdx.x % 8;
  const u8* scales;
  const float* global;
  u32 blocks, end_n, bytes[2];
  float2 factors = {};

  __device__ Scales(const Arguments& args, const Tile& tile)
      : blocks(args.k / block_of(B_FORMAT)), end_n(tile.end_n) {
    const u32 column = min(tile.first_k + 32 * warp, args.k - 32);
    scales = args.scales + tile.matrix * scales_per_matrix<B_LAYOUT>(args.n, blocks) +
             scale_column_offset<B_LAYOUT>(column / block_of(B_FORMAT));
    global = args.global + u64(tile.matrix) * args.global_stride;
  }

  __device__ void read(u32 n) {
    n += 2 * pair;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u8* at = scales + scale_row_offset<B_LAYOUT>(n + i, blocks);
      bytes[i] = 0;
      if (n < end_n)
        bytes[i] = B_FORMAT == nvfp4 ? __ldg(reinterpret_cast<const u16*>(at)) : __ldg(at);
    }
    if (B_GLOBAL_ALONG_SUM)
      factors = __ldg(reinterpret_cast<const float2*>(global + min(n, end_n - 2)));
  }

  __device__ void store(Stage& stage) const {
#pragma unroll
    for (int block = 0; block < kBlocksPerWarp; ++block) {
      const Multiplier multiplier(permute(bytes[0], bytes[1], 0x40 + 0x11 * block), factors);
#pragma unroll
      for (int term = 0; term < kMultiplierTerms; ++term)
        stage.multipliers[term][warp * kBlocksPerWarp + block][multiplier_index(pair)] =
            multiplier.terms[term];
    }
  }
};

// Every thread is a producer as well as a consumer. Thread 8 i + c copies chunk c of rows i, i + 32
// and so on, in both the codes and the cotangent.
template <int kHeight>
struct Pipeline {
  static constexpr int kAhead = STAGES - 1;
  const u32 row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  const Arguments& args;
  const Tile& tile;
  Scales scales;
  const u8 *cotangent, *codes;

  __device__ Pipeline(const Arguments& args, const Tile& tile)
      : args(args), tile(tile), scales(args, tile) {
    cotangent = args.cotangent + (u64(tile.entry) * args.m + tile.first_row + row) * args.n * 2 +
                16 * chunk;
    codes =
        args.codes + ((u64(tile.matrix) * args.n + row) * args.k + tile.first_k) / 2 + 16 * chunk;
    scales.read(tile.first_n);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) copy(i, tile.first_n + i * kBlockN);
    scales.store(stages[0]);
    scales.read(tile.first_n + kBlockN);
  }

  __device__ static void copy_or_clear(u32 to, const void* from, bool inside) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(inside ? 16 : 0)
                 : "memory");
  }

  __device__ void copy(int index, int n) const {
    const u32 offset = swizzled(row, chunk);
    if (n < tile.end_n) {
#pragma unroll
      for (int i = 0; i < kBlockN; i += 32)
        copy_or_clear(shared_address(stages[index].codes) + offset + 128 * i,
                      codes + u64(n + i) * u32(args.k / 2),
                      tile.first_k + 32 * chunk < args.k && n + i + row < args.n);
#pragma unroll
      for (int i = 0; i < kHeight; i += 32)
        copy_or_clear(shared_address(stages[index].cotangent) + offset + 128 * i,
                      cotangent + (u64(i) * u32(args.n) + n) * 2,
                      i + row < tile.rows && n + 8 * chunk < args.n);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  __device__ void wait() const {
    asm volatile("cp.async.wait_group %0;" ::"n"(kAhead - 1) : "memory");
    __syncthreads();
  }

  // The loads are spread over a stage's steps, so that the tensor cores have work meanwhile.
  __device__ void after_step(int step, int index, int n) {
    if (step == 0) copy((index + kAhead) % STAGES, n + kAhead * kBlockN);
    if (step == 1) scales.store(stages[(index + 1) % STAGES]), scales.read(n + 2 * kBlockN);
  }
};
