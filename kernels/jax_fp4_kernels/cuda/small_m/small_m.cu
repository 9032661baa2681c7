// hopper_decode and ampere_decode: a few rows of activations times FP4 weights. See config.cuh.
//
// Ownership: a CTA owns BLOCK_M rows and BLOCK_N columns. Its warps take steps of 128 along K in
//   turn, and then add their sums through shared memory in a fixed order.
// Why fast: weights go straight from global memory to registers, 16 bytes for each lane and one
//   step ahead, with no barrier in the loop. A lane decodes the 32 codes that it loaded in the
//   order that is cheapest, and permutes the activations to match. The order of K does not matter
//   to mma.sync.
// Limits: none on the shape. Every CTA reads its rows of activations whole, so the GEMMs are faster
//   for many rows.
#include "cuda/common/out_of_range.cuh"
#include "cuda/common/streaming.cuh"
#include "cuda/small_m/config.cuh"

// The address of a column's first codes, in any layout.
__device__ inline const u8* first_codes(const Product& product, const RowTile& rows, u32 column) {
  if (B_LAYOUT != aiter) return product.column_codes(rows, column);
  const u32 b_row = product.stored_row(column);
  const i64 band = i64(product.b_matrix(rows)) * ((product.matrix_rows() + 15) / 16) + b_row / 16;
  return product.array_of(column).codes + band * ((B_SCALE_BLOCKS + 1) / 2) * 512 + b_row % 16 * 16;
}

// Whether loads must check for the end of K, and whether a column ends halfway through 16 bytes.
constexpr bool kRagged =
    B_SCALE_BLOCKS * kScaleBlock % BLOCK_K || A_PITCH != B_SCALE_BLOCKS * kScaleBlock;
constexpr bool kOddBlocks = B_SCALE_BLOCKS * kScaleBlock % 32;
constexpr int kAWords = kDenseA ? 16 : 4;
constexpr float kRescale = rescale<kMmaType>(B_FORMAT) * rescale<bfloat16>(A_DTYPE);

// What a lane loads for one step: 32 consecutive elements of K in each of its columns and rows.
struct Step {
  u32 b[2 * kNTiles][4];
  u32 b_scales[2 * kNTiles];
  u32 a[A_TERMS][kMTiles][kAWords];
  u32 a_scales[kMTiles];
};

// A lane's position in its columns of `b` and its rows of `a`.
struct Pointers {
  const u8* b[2 * kNTiles];
  const u8* b_scales[2 * kNTiles];
  const u8* a[kMTiles];
  const u8* a_scales[kMTiles];
  i64 term_stride;
  int b_left, a_left;  // The elements from here to the end of K.

  // Advances by `k` elements, which must be a multiple of 256, or of 32 at the start of K.
  __device__ Pointers moved(u32 k) const {
    Pointers to = *this;
#pragma unroll
    for (int i = 0; i < 2 * kNTiles; ++i) {
      to.b[i] += B_LAYOUT == aiter ? u64(k) * 8 : k / 2;
      to.b_scales[i] += Product::scale_block_at(k / kScaleBlock);
    }
#pragma unroll
    for (int i = 0; i < kMTiles; ++i) {
      to.a[i] += kDenseA ? u64(k) * 2 : k / 2;
      to.a_scales[i] += k / kAScaleBlock;
    }
    to.b_left -= k, to.a_left -= k;
    return to;
  }

  // What lies past the end of K reads as zero.
  __device__ void load(Step& step) const {
    if (kRagged) step = Step{};
#pragma unroll
    for (int i = 0; i < 2 * kNTiles; ++i) {
      if (kOddBlocks) {  // These NVFP4 columns are aligned to only 8 bytes.
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          if (16 * j >= b_left) continue;
          const uint2 words = reinterpret_cast<const uint2*>(b[i])[j];
          step.b[i][2 * j] = words.x, step.b[i][2 * j + 1] = words.y;
          step.b_scales[i] |= b_scales[i][j] << 8 * j;
        }
      } else if (!kRagged || b_left > 0) {
        stream16(step.b[i], b[i]);
        step.b_scales[i] = load_bytes<32 / kScaleBlock>(b_scales[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kMTiles; ++i) {
      if (kDenseA) {
#pragma unroll
        for (int j = 0; j < 4 * A_TERMS; ++j)
          if (!kRagged || 8 * (j % 4) < a_left)
            load16(step.a[j / 4][i] + 4 * (j % 4), a[i] + j / 4 * term_stride + 16 * (j % 4));
      } else if (!kRagged || a_left > 0) {
        load16(step.a[0][i], a[i]);
        step.a_scales[i] = load_bytes<32 / kAScaleBlock>(a_scales[i]);
      }
    }
  }
};

using Accumulators = float[kNTiles][kMTiles][4];

// Adds one step's products. With kAnyScale it multiplies in bfloat16, so float16 activations are
// split into two terms.
template <bool kAnyScale>
__device__ inline void accumulate(Accumulators& acc, const Step& step) {
  constexpr Dtype kType = kAnyScale ? bfloat16 : kMmaType;
  constexpr int kTerms = kType == kMmaType ? A_TERMS : 2;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    u32 a[kMTiles][kTerms][4];
#pragma unroll
    for (int i = 0; i < A_TERMS * kMTiles; ++i) {
      const u32* raw = step.a[i / kMTiles][i % kMTiles];
      if constexpr (kDenseA) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const u32 pair = pair_for_word<kType>(raw + 4 * word, j);
          if constexpr (kType == kMmaType) a[i % kMTiles][i / kMTiles][j] = pair;
          if constexpr (kType != kMmaType) split_pair(pair, a[i], j);
        }
      } else {
        decode_scaled<A_DTYPE, bfloat16, true>(raw[word], step.a_scales[i], word, a[i][0]);
      }
    }
#pragma unroll
    for (int tile = 0; tile < kNTiles; ++tile) {
      u32 b[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        decode_scaled<B_FORMAT, kType, kAnyScale>(step.b[2 * tile + i][word],
                                                  step.b_scales[2 * tile + i], word, b[i]);
#pragma unroll
      for (int j = 0; j < 4; j += 2)
#pragma unroll
        for (int i = 0; i < kTerms * kMTiles; ++i)
          mma<kType>(acc[tile][i % kMTiles], b[0] + j, b[1] + j, a[i % kMTiles][i / kMTiles] + j);
    }
  }
}

// Whether any of the warp's scales does not fold into one multiplier.
__device__ inline bool needs_slow_path(const Step& step) {
  u32 largest = 0;
  bool out_of_range = false;
#pragma unroll
  for (u32 scale : step.b_scales)
    largest = max(largest, scale), out_of_range |= is_out_of_range(scale);
  return B_FORMAT == mxfp4 &&
         __any_sync(~0u, kChecksScaleRange ? out_of_range : largest > kLargestFoldedE8m0<>);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, CTAS_PER_SM)
    KERNEL_NAME(STREAMING_PARAMETERS) {
  const Product all = with_known_shape(PRODUCT);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const u32 n_tiles = all.n_tiles();
  const auto [part, first_column] = Product::tile_column(blockIdx.x % n_tiles);
  const Product product = all.part(part);
  wait_for_earlier_kernels();
  if (HAS_SUCCESSOR) start_next_kernel();
  const RowTile rows = product.row_tile(blockIdx.x / n_tiles);
  if (GROUPED && rows.count == 0) return;

  // Rows and columns past the end repeat the last one, and their results are never stored.
  Pointers pointers;
  pointers.term_stride = term_stride, pointers.b_left = B_SCALE_BLOCKS * kScaleBlock,
  pointers.a_left = A_PITCH;
#pragma unroll
  for (int i = 0; i < 2 * kNTiles; ++i) {
    const u32 column = first_column + i / 2 * 16 + lane / 4 * 2 + i % 2;
    pointers.b[i] = first_codes(product, rows, column);
    pointers.b_scales[i] = product.column_scales(rows, column);
  }
#pragma unroll
  for (int i = 0; i < kMTiles; ++i) {
    const i64 row = i64(product.a_matrix(rows)) * m +
                    product.a_row(rows.first + min(8 * i + lane / 4, rows.count - 1));
    pointers.a[i] = a + row * (kDenseA ? 2 * i64(A_PITCH) : A_PITCH / 2);
    pointers.a_scales[i] = a_scales + row * (A_PITCH / kAScaleBlock);
  }

  const int steps = GROUPED && rows.matrix < 0
                        ? 0
                        : (B_SCALE_BLOCKS + BLOCK_K / kScaleBlock - 1) / (BLOCK_K / kScaleBlock);
  pointers = pointers.moved(BLOCK_K * warp + lane % 4 * 32);
  Step next;
  if (warp < steps) pointers.load(next);

  // In the epilogue, thread i finishes pair i % kPairs of the columns, in every kSpread-th row.
  constexpr int kPairs = BLOCK_N / 2, kSpread = 32 * WARPS / kPairs;
  const int pair = threadIdx.x % kPairs, first_row = threadIdx.x / kPairs;
  const ColumnPair columns = product.column_pair(rows, first_column + 2 * pair);
  const float first_row_scale = product.row_scale(rows, first_row);
  const RowInputs first_row_inputs = product.row_inputs(rows, first_row, columns.first);

  Accumulators acc = {};
#pragma unroll 1
  for (int step = warp; step < steps; step += WARPS) {
    const Step now = next;
    pointers = pointers.moved(WARPS * BLOCK_K);
    if (step + WARPS < steps) pointers.load(next);
    __syncwarp();  // Stops the compiler from moving the loads below the arithmetic.
    if (needs_slow_path(now)) {
      accumulate<true>(acc, now);
    } else {
      accumulate<false>(acc, now);
    }
  }

  __shared__ float2 partial[WARPS][BLOCK_M][kPairs + 2];  // The padding avoids bank conflicts.
#pragma unroll
  for (int tile = 0; tile < kNTiles; ++tile)
#pragma unroll
    for (int i = 0; i < 2 * kMTiles; ++i)
      partial[warp][i / 2 * 8 + lane % 4 * 2 + i % 2][8 * tile + lane / 4] =
          make_float2(acc[tile][i / 2][i % 2], acc[tile][i / 2][2 + i % 2]);
  __syncthreads();
#pragma unroll 1
  for (int row = first_row; row < rows.count; row += kSpread) {
    float2 total = partial[0][row][pair];
#pragma unroll
    for (int i = 1; i < WARPS; ++i)
      total.x += partial[i][row][pair].x, total.y += partial[i][row][pair].y;
    const float scale = row == first_row ? first_row_scale : product.row_scale(rows, row);
    const RowInputs inputs =
        row == first_row ? first_row_inputs : product.row_inputs(rows, row, columns.first);
    const float2 y = Product::finish(scale, columns, total.x * kRescale, total.y * kRescale);
    product.store(product.result_at(rows, row, columns.first), columns.first < product.n,
                  columns.first, apply_epilogue(y, columns.inputs, inputs));
  }
}
