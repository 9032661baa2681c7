// A stage of the dgrad's pipeline, which holds 64 rows of N, and what fills it.
#pragma once
#include "common/layouts.cuh"
#include "common/numbers.cuh"
#include "dgrad/tensor_cores.cuh"

constexpr int kConsumers = 256, kProducers = HAS_WGMMA ? 128 : 0;
constexpr int kTileK = 256, kStageN = 64;
constexpr int kBlocksPerWarp = 32 / block_of(FORMAT);
// With a global scale for each row, a multiplier is the sum of two bfloat16 terms.
constexpr int kTerms = ROW_SCALES ? 2 : 1;

struct alignas(1024) Stage {
  u8 cotangent[ROWS * 128];
  u8 codes[kStageN * 128];
  // For each block of K, the multipliers of 32 pairs of rows. The padding spreads the stores.
  u32 multipliers[kTerms][8 * kBlocksPerWarp][36];
};
static_assert(sizeof(Stage) == STAGE_BYTES);

extern __shared__ Stage stages[];

// A kernel's parameters. The cotangent and the codes are tensor maps where there is TMA.
#if HAS_WGMMA
#define SOURCE const __grid_constant__ TensorMap
using Source = const TensorMap&;
#else
#define SOURCE const u8*
using Source = const u8*;
#endif

struct Arguments {
  Source cotangent, codes;
  const u8* scales;
  const float* global;
  void* out;
  int global_stride, m, n, k;
};

// A block's part of the problem. Its rows of the cotangent and the result are in `entry` of the
// batch, and meet `matrix` of the weights.
struct Tile {
  int entry, matrix, first_row, rows;
  int first_k, first_n, end_n;
};

// Turns scales into a stage's multipliers, by kTeam threads. Thread 8 i + c takes pairs of rows,
// from pair i on, for the columns of warp c. Rows of scales need not be aligned for a copy, so they
// pass through registers.
template <int kTeam>
struct Scales {
  static constexpr int kStride = kTeam / 8, kEach = kStageN / 2 / kStride;
  const u32 first_pair = threadIdx.x % kTeam / 8, warp = threadIdx.x % 8;
  const u8* scales;
  const float* global;
  u32 blocks, end_n, bytes[kEach][2];
  float2 factors = {};  // of the pair of rows that has this lane's number

  __device__ Scales(const Arguments& a, const Tile& tile)
      : blocks(a.k / block_of(FORMAT)), end_n(tile.end_n) {
    const u32 column = min(tile.first_k + 32 * warp, a.k - 32);
    scales = a.scales + tile.matrix * scales_per_matrix<LAYOUT>(a.n, blocks) +
             scale_column_offset<LAYOUT>(column / block_of(FORMAT));
    global = a.global + u64(tile.matrix) * a.global_stride;
  }

  __device__ void read(u32 n) {
#pragma unroll
    for (int i = 0; i < 2 * kEach; ++i) {
      const u32 row = n + 2 * (first_pair + i / 2 * kStride) + i % 2;
      const u8* at = scales + scale_row_offset<LAYOUT>(row, blocks);
      u32& own = bytes[i / 2][i % 2] = 0;
      if (row < end_n) own = FORMAT == nvfp4 ? __ldg(reinterpret_cast<const u16*>(at)) : __ldg(at);
    }
    if (ROW_SCALES)
      factors =
          __ldg(reinterpret_cast<const float2*>(global + min(n + threadIdx.x % 32 * 2, end_n - 2)));
  }

  __device__ void store(Stage& stage) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      // In an order that gives a lane the multipliers of four words in one load.
      const u32 pair = first_pair + i * kStride;
      const u32 place = pair / 16 * 16 + pair % 4 * 4 + pair / 4 % 4;
      float2 own = {};
      if (ROW_SCALES) own = {__shfl_sync(~0u, factors.x, pair), __shfl_sync(~0u, factors.y, pair)};
#pragma unroll
      for (int block = 0; block < kBlocksPerWarp; ++block) {
        const u32 first = bytes[i][0], second = bytes[i][1];
        const u32 two = FORMAT == nvfp4
                            ? e4m3_multipliers(permute(first, second, 0x40 + 0x11 * block))
                            : e8m0_value(first) | e8m0_value(second) << 16;
        const float low = __uint_as_float(two << 16) * 0x1p-119f * own.x;
        const float high = __uint_as_float(two & 0xFFFF0000) * 0x1p-119f * own.y;
        const u32 lead = ROW_SCALES ? round_pair<bfloat16>(low, high) : two;
        stage.multipliers[0][warp * kBlocksPerWarp + block][place] = lead;
        if (ROW_SCALES)
          stage.multipliers[kTerms - 1][warp * kBlocksPerWarp + block][place] =
              round_pair<bfloat16>(low - __uint_as_float(lead << 16),
                                   high - __uint_as_float(lead & 0xFFFF0000));
      }
    }
  }
};

#if HAS_WGMMA

// They follow the stages. One is full once its copies and its multipliers have arrived.
__device__ inline Barrier& full(int index) {
  return reinterpret_cast<Barrier*>(stages + STAGES)[index];
}
__device__ inline Barrier& empty(int index) { return full(STAGES + index); }

// The four warps of the last warpgroup take turns to fill a stage, the codes and the cotangent by
// TMA. Rows of the cotangent past the tile's feed only results that are not stored.
__device__ inline void produce(const Arguments& a, const Tile& tile) {
  static_assert(STAGES >= 4, "A warp must never be two phases ahead of a barrier.");
  const bool is_leader = threadIdx.x % 32 == 0;
  const int rows = (tile.rows + BOX_ROWS - 1) / BOX_ROWS * BOX_ROWS;
  const u32 count = (u32(tile.end_n - tile.first_n) + kStageN - 1) / kStageN;
  Scales<32> scales(a, tile);
#pragma unroll 1
  for (u32 i = threadIdx.x / 32 % 4; i < count; i += 4) {
    const int index = i % STAGES, n = tile.first_n + i * kStageN;
    Stage& stage = stages[index];
    scales.read(n);
    if (i >= STAGES) empty(index).wait((i / STAGES - 1) % 2);
    if (is_leader) {
      full(index).arrive_expecting((rows + kStageN) * 128);
      copy_box(stage.codes, a.codes, tile.first_k / 2, n, tile.matrix, full(index));
#pragma unroll 1
      for (int row = 0; row < rows; row += BOX_ROWS)
        copy_box(stage.cotangent + 128 * row, a.cotangent, n, tile.first_row + row, tile.entry,
                 full(index));
    }
    __syncwarp();
    scales.store(stage);
    __syncwarp();
    if (is_leader) full(index).arrive();
  }
}

// Runs the producers to their end, and returns whether this thread is a consumer.
__device__ inline bool take_roles(const Arguments& a, const Tile& tile) {
  if (threadIdx.x < STAGES) {
    full(threadIdx.x).init(2), empty(threadIdx.x).init(kConsumers / 32);
    fence_for_tma();
  }
  __syncthreads();
  if (__shfl_sync(~0u, threadIdx.x, 0) < kConsumers) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    return true;
  }
  asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
  produce(a, tile);
  return false;
}

template <int kWidth>
struct Pipeline {
  const int first_n;

  __device__ Pipeline(const Arguments&, const Tile& tile) : first_n(tile.first_n) {}

  __device__ void wait(int index, u32 parity) const { full(index).wait(parity); }

  // Once a stage's first step has begun, `wgmma` has finished with the stage before it.
  __device__ void after_step(int step, int index, int n) const {
    if (step == 0 && n > first_n && threadIdx.x % 32 == 0)
      empty(index == 0 ? STAGES - 1 : index - 1).arrive();
  }
};

#else

__device__ inline bool take_roles(const Arguments&, const Tile&) { return true; }

// Every thread both loads and multiplies. Thread 8 i + c takes chunk c of rows i, i + 32 and so on.
template <int kWidth>
struct Pipeline {
  static constexpr int kAhead = STAGES - 1;
  const u32 row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  const Arguments& a;
  const Tile& tile;
  Scales<kConsumers> scales;
  const u8 *cotangent, *codes;

  __device__ Pipeline(const Arguments& a, const Tile& tile) : a(a), tile(tile), scales(a, tile) {
    cotangent = a.cotangent + (u64(tile.entry) * a.m + tile.first_row + row) * a.n * 2 + 16 * chunk;
    codes = a.codes + ((u64(tile.matrix) * a.n + row) * a.k + tile.first_k) / 2 + 16 * chunk;
    scales.read(tile.first_n);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) copy(i, tile.first_n + i * kStageN);
    scales.store(stages[0]);
    scales.read(tile.first_n + kStageN);
  }

  __device__ static void copy_or_clear(u32 to, const void* from, bool inside) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(inside ? 16 : 0)
                 : "memory");
  }

  __device__ void copy(int index, int n) const {
    const u32 place = swizzled(row, chunk);
    if (n < tile.end_n) {
#pragma unroll
      for (int i = 0; i < kStageN; i += 32)
        copy_or_clear(shared_address(stages[index].codes) + place + 128 * i,
                      codes + u64(n + i) * u32(a.k / 2),
                      tile.first_k + 32 * chunk < a.k && n + i + row < a.n);
#pragma unroll
      for (int i = 0; i < kWidth; i += 32)
        copy_or_clear(shared_address(stages[index].cotangent) + place + 128 * i,
                      cotangent + (u64(i) * u32(a.n) + n) * 2,
                      i + row < tile.rows && n + 8 * chunk < a.n);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  __device__ void wait(int, u32) const {
    asm volatile("cp.async.wait_group %0;" ::"n"(kAhead - 1) : "memory");
    __syncthreads();
  }

  // The loads are spread over a stage's steps, so that the tensor cores have work meanwhile.
  __device__ void after_step(int step, int index, int n) {
    if (step == 0) copy((index + kAhead) % STAGES, n + kAhead * kStageN);
    if (step == 1) scales.store(stages[(index + 1) % STAGES]), scales.read(n + 2 * kStageN);
  }
};

#endif
