// hopper_gemv and ampere_gemv: one row of activations times FP4 weights. See config.cuh.
//
// Ownership: a CTA owns 16 columns of one row. Its warps take steps of 256 along K in turn, and
//   then add their sums through shared memory in a fixed order. If ROUTING is `combined`, each of a
//   token's experts gets its own warps, and that last sum is also the weighted sum over the
//   experts.
// Why fast: decoding limits the speed, and here no code is multiplied by its scale. mma.sync
//   multiplies eight rows, of which a GEMV would leave seven idle. So each chunk of 32 along K gets
//   its own row of the eight, which is zero elsewhere. The tensor cores then return every
//   block's sum separately, and a scale is applied once for each block. The kernel uses so few
//   registers that 32 warps fit on an SM and hide the latency of memory.
// Prologue: a CTA may evaluate one on the activations as it loads them. It adds up the prologue's
//   sums on the way, and applies the factor that depends on them to its results.
// Limits: K is a multiple of 64, and the weights are in the plain or blocked layout. Every further
//   row reads the weights again.
#include "cuda/common/prologue_inputs.cuh"
#include "cuda/common/streaming.cuh"
#include "cuda/gemv/config.cuh"

// If `decode_word` gives values that are too small by 2^126, the activations are first multiplied
// by 2^113, so that no product underflows float32. Activations of 2^15 or more then overflow. A
// warp that detects this starts again and makes two passes: one over the small activations, which
// are prescaled, and one over the large ones, which are not.
constexpr u32 kPrescale = 0x78007800;
constexpr bool kPrescales = kCodeRescale<kMmaType> == 0x1p126f;
constexpr float kPrescaledRescale = kPrescales ? 0x1p13f : kCodeRescale<kMmaType>;
constexpr float kRescale = B_FORMAT == nvfp4 ? kPrescaledRescale : 1.f;

// Which activations a pass over K takes.
enum Pass { whole, small, large };

using Pairs = u32[A_TERMS][4];

// What a lane loads for one step. Lane t of a quad decodes chunks t and 4 + t of the quad's two
// columns, and receives the sums of chunks 2 t and 2 t + 1. It also loads eight activations on
// behalf of the whole warp.
struct Step {
  u32 b[2][2][4];
  u32 b_scales[2];
  Pairs a;
  u32 a_scale;
  Chunk prologue_inputs;
};

// A warp's activations in shared memory, indexed by term, word and chunk, and an array of zeros.
struct SharedActivations {
  uint4 pairs[A_TERMS][4][8], zeros[A_TERMS][4][8];
};

// Where in its warp's `SharedActivations` a lane writes its activations and reads its two chunks.
struct SharedAddresses {
  u32 to, from[2];

  __device__ explicit SharedAddresses(SharedActivations& shared) {
    const u32 chunk = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const u32 mine = shared_address(shared.pairs[0][0] + chunk);
    to = keep_in_register(mine + 128 * t);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // The other lanes all read the same zeros, from banks that this half's chunks do not use.
      const u32 zero = shared_address(shared.zeros[0][0] + 4 * (1 - half));
      from[half] = keep_in_register(chunk == 4 * half + t ? mine : zero);
    }
#pragma unroll
    for (int term = 0; term < A_TERMS; ++term) put(A_TERMS + term, {});
  }

  __device__ void put(int term, const u32 (&pairs)[4]) const {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to + 512 * term), "r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }

  __device__ void take(u32 (&pairs)[4], int term, int half, int word) const {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(from[half] + 512 * term + 128 * word)
                 : "memory");
  }
};

__device__ inline float scale_of(u32 scales, int block) {
  if (B_FORMAT == mxfp4) return e8m0_float(scales >> 8 * block & 0xFF);
  return fabsf(half_to_float(e4m3_to_halves(scales >> block / 2 * 16) >> block % 2 * 16));
}

// Adds `factor` times the products of the step's weights with `a` to the sums of two columns.
__device__ inline void accumulate(float (&acc)[2], const Step& step, const Pairs& a, float factor,
                                  const SharedAddresses& addresses) {
  __syncwarp();
#pragma unroll
  for (int term = 0; term < A_TERMS; ++term) addresses.put(term, a[term]);
  __syncwarp();

  float sums[kChunkBlocks][4] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      u32 b[2][4];
#pragma unroll
      for (int column = 0; column < 2; ++column)
        decode_word<kMmaType>(step.b[column][half][word], b[column]);
#pragma unroll
      for (int term = 0; term < A_TERMS; ++term) {
        u32 pairs[4];
        addresses.take(pairs, term, half, word);
        mma<kMmaType>(sums[8 * word / kScaleBlock], b[0], b[1], pairs);
        mma<kMmaType>(sums[8 * word / kScaleBlock], b[0] + 2, b[1] + 2, pairs + 2);
      }
    }
  }
#pragma unroll
  for (int column = 0; column < 2; ++column)
#pragma unroll
    for (int i = 0; i < 2 * kChunkBlocks; ++i)
      acc[column] += sums[i % kChunkBlocks][2 * column + i / kChunkBlocks] * factor *
                     scale_of(step.b_scales[column], i);
}

// Puts the step's activations in the order of `decode_word`, with zeros for those outside `pass`.
__device__ inline void select_activations(Pairs& a, const Step& step, int pass) {
  if constexpr (!kDenseA)
    decode_scaled<A_DTYPE, bfloat16, true>(step.a[0][0], step.a_scale, 0, a[0]);
#pragma unroll
  for (int i = 0; i < 4 * A_TERMS; ++i) {
    u32& pair = a[i / 4][i % 4];
    if (kDenseA) pair = pair_for_word<kMmaType>(step.a[i / 4], i % 4);
    if (!kPrescales) continue;
    const u32 prescaled = multiply(pair, kPrescale);
    const u32 overflowed =
        permute(multiply(prescaled, 0) << 1, 0, 0xBB99);  // Infinity times 0 is NaN.
    pair = pass == whole ? prescaled : pass == small ? prescaled & ~overflowed : pair & overflowed;
  }
}

// A lane's position in its two columns of `b` and in the row of `a`.
struct Pointers {
  const u8 *b, *b_scales, *a, *a_scales;
  i64 next_column, next_column_scales;
  i64 term_stride;
  int left;  // The elements from the start of this step to the end of K.
  PrologueRow prologue;
  u32 element;  // The first of this lane's eight activations.

  // In a partial step, what lies past the end of K reads as zero.
  __device__ void load(Step& step, bool partial) const {
    const int lane = partial ? read_lane_id() : 0;
    if (partial) step = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (!partial || i / 2 * 128 + lane % 4 * 32 < left)
        stream16(step.b[i % 2][i / 2], b + i % 2 * next_column + i / 2 * 64);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (!partial || lane % 4 * 64 < left)
        step.b_scales[i] = load_bytes<2 * kChunkBlocks>(b_scales + i * next_column_scales);
    if (partial && 8 * lane >= left) return;
    if (kPrologueInputs) return prologue.load(step.prologue_inputs, element);
#pragma unroll
    for (int term = 0; kDenseA && term < A_TERMS; ++term)
      load16(step.a[term], a + term * term_stride);
    if (!kDenseA) step.a[0][0] = load_bytes<4>(a), step.a_scale = load_bytes<1>(a_scales);
  }

  __device__ void advance(u32 steps) {
    b += steps * (BLOCK_K / 2),
        b_scales += steps * u32(Product::scale_block_at(BLOCK_K / kScaleBlock));
    a += steps * (kDenseA ? 2 * BLOCK_K : BLOCK_K / 2),
        a_scales += steps * (BLOCK_K / kAScaleBlock);
    left -= steps * BLOCK_K, element += steps * BLOCK_K;
  }
};

// This lane's part of the sum of squares of the warp's bfloat16 values. An mma.sync multiplies the
// values by their own transpose, which leaves the sums on the diagonal. That takes a third as many
// instructions as scalar code.
__device__ inline float sum_of_squares(const u32* eight) {
  const u32 lane = threadIdx.x % 32;
  float products[4] = {};
  mma<bfloat16>(products, eight, eight, eight);
  mma<bfloat16>(products, eight + 2, eight + 2, eight + 2);
  return lane % 4 != lane / 8 ? 0.f : lane & 4 ? products[1] : products[0];
}

// Computes the step's activations, and adds its terms to `sums`. A lane that is not `inside` K has
// loaded zeros, and must give zeros.
__device__ inline void evaluate_prologue(Step& step, Sums& sums, const PrologueRow& row,
                                         bool inside) {
  const Chunk& chunk = step.prologue_inputs;
  if constexpr (SQUARED_INPUT >= 0) sums[0] += sum_of_squares(chunk.words[SQUARED_INPUT]);
#pragma unroll
  for (int i = SQUARED_INPUT >= 0; i < kSums; ++i)
    if (inside) row.add_terms(sums[i], i, chunk, {});
  float values[8];
  row.evaluate(values, chunk, {});
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    step.a[0][i] = inside ? round_pair<bfloat16>(values[2 * i], values[2 * i + 1]) : 0;
    if (MULTIPLIES_INPUTS)
      step.a[0][i] = multiply(chunk.words[0][i], chunk.words[kPrologueInputs > 0][i]);
  }
}

__device__ inline void run_pass(float (&acc)[2], Sums& sums, Pointers pointers, int pass,
                                const SharedAddresses& addresses) {
  const auto take_step = [&](bool partial) {
    Step step;
    pointers.load(step, partial);
    if (kPrologueInputs)
      evaluate_prologue(step, sums, pointers.prologue, !partial || pointers.element < A_PITCH);
    Pairs a;
    select_activations(a, step, pass);
    accumulate(acc, step, a, (pass == large ? 0x1p126f : kPrescaledRescale) / kRescale, addresses);
  };
#pragma unroll 1
  for (; pointers.left >= BLOCK_K; pointers.advance(kKWarps)) take_step(false);
  if (A_PITCH % BLOCK_K && pointers.left > 0) take_step(true);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, CTAS_PER_SM)
    KERNEL_NAME(STREAMING_PARAMETERS EACH_PROLOGUE_INPUT(PROLOGUE_PARAMETER)) {
  __shared__ SharedActivations shared[WARPS];
  __shared__ float2 partial[WARPS][8];
  __shared__ Sums partial_sums[WARPS];
  const TileColumn tile = Product::tile_column(blockIdx.x);
  const Product product = with_known_shape(PRODUCT).part(tile.part);
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const auto first_column_of = [&](u32 lane) { return int(tile.first + lane / 4 * 2); };
  wait_for_earlier_kernels();
  if (HAS_SUCCESSOR) start_next_kernel();
  const RowTile out_row{int(blockIdx.z), int(blockIdx.y), 1};
  const RowTile rows =
      GROUPED ? product.row_tile(blockIdx.y * kExperts + (kExperts > 1 ? warp / kKWarps : 0))
              : out_row;
  if (GROUPED && rows.count == 0) return;

  PrologueRow prologue{{EACH_PROLOGUE_INPUT(PROLOGUE_POINTER)}};
  prologue.seek(rows.first, A_PITCH);

  // Columns past the end repeat the last ones, and their sums are never stored.
  const auto pointers = [&] {
    const u32 lane = read_lane_id(), t = lane % 4;
    const int first_column = first_column_of(lane);
    Pointers s;
    const u32 column = min(first_column, (product.n - 1) & ~1);
    const u8* scales = product.column_scales(rows, column);
    s.b = product.column_codes(rows, column) + 16 * t;
    s.b_scales = scales + Product::scale_block_at(64 * t / kScaleBlock);
    // The distance to the second column is the same for all lanes wherever the layout allows it.
    const u32 origin =
        EVEN_N && (PAIRING != halves || kHalvesApart || B_LAYOUT == plain) ? 0 : column;
    s.next_column = product.column_codes(rows, origin + 1) - product.column_codes(rows, origin);
    s.next_column_scales =
        product.column_scales(rows, origin + 1) - product.column_scales(rows, origin);
    const u64 element =
        (u64(u32(product.a_matrix(rows))) * u32(m) + product.a_row(rows.first)) * u32(A_PITCH) +
        8 * lane;
    s.a = a + (kDenseA ? 2 * element : element / 2);
    s.a_scales = a_scales + element / kAScaleBlock;
    s.term_stride = term_stride, s.left = GROUPED && rows.matrix < 0 ? 0 : A_PITCH;
    s.prologue = prologue, s.element = 8 * lane;
    s.advance(kExperts > 1 ? warp % kKWarps : warp);
    return s;
  };
  // The epilogue's operands are loaded first, because memory latency is high once the weights are
  // streaming. To save registers, a lane holds the operands of only one of its two columns, and
  // gets the others by a shuffle.
  ColumnPair columns =
      product.column_pair(rows, first_column_of(threadIdx.x % 32) + threadIdx.x % 2);
  const RowInputs row_inputs = product.row_inputs(rows, 0, columns.first);
  const float row_scale = product.row_scale(rows, 0);
  const float router_weight =
      ROUTING == combined ? load_float<ROUTER_DTYPE>(routes, rows.first) : 1.f;

  const SharedAddresses addresses(shared[warp]);
  float acc[2] = {};
  Sums sums = {};
  run_pass(acc, sums, pointers(), whole, addresses);
  // A sum that is not finite may come from an activation that overflowed when it was prescaled.
  if (kPrescales && __any_sync(~0u, !isfinite(acc[0] + acc[1]))) {
    acc[0] = acc[1] = 0;
    Sums unused = {};
#pragma unroll 1
    for (int pass = small; pass <= large; ++pass)
      run_pass(acc, unused, pointers(), pass, addresses);
  }

  const u32 lane = read_lane_id(), t = lane % 4;
  const int first_column = first_column_of(lane);
#pragma unroll
  for (int i = 0; i < 4; ++i) acc[i % 2] += __shfl_xor_sync(~0u, acc[i % 2], 1 + i / 2);
  const auto finish = [&] {
    constexpr float kBoth = kRescale * rescale<kMmaType>(A_DTYPE);
    columns.scale[1] = __shfl_down_sync(~0u, columns.scale[0], 1);
    columns.bias[1] = __shfl_down_sync(~0u, columns.bias[0], 1);
    return Product::finish(row_scale, columns, acc[0] * kBoth, acc[1] * kBoth);
  };
  // Each expert's result is finished and weighted before the warps' sums are added. Only the first
  // of an expert's warps adds the bias.
  if (ROUTING == combined) {
    if (warp % kKWarps) columns.bias[0] = 0;
    const float2 y = finish();
    acc[0] = rows.matrix < 0 ? 0 : y.x * router_weight;
    acc[1] = rows.matrix < 0 ? 0 : y.y * router_weight;
  }
  if (t == 0) partial[warp][lane / 4] = make_float2(acc[0], acc[1]);
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    const float sum = warp_sum(sums[i]);
    if (lane == 0) partial_sums[warp][i] = sum;
  }
  __syncthreads();
  if (warp > 0) return;
#pragma unroll
  for (int i = 1; i < WARPS; ++i)
    acc[0] += partial[i][lane / 4].x, acc[1] += partial[i][lane / 4].y;
  if (kSums) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      sums[i] = 0;
#pragma unroll
      for (const Sums& of_warp : partial_sums) sums[i] += of_warp[i];
    }
    PrologueValues values;
    prologue.read(values, {}, 0);
    const float factor = row_factor(values, sums);
    acc[0] *= factor, acc[1] *= factor;
  }
  const float2 y = ROUTING == combined ? make_float2(acc[0], acc[1]) : finish();
  product.store(product.result_at(ROUTING == combined ? out_row : rows, 0, first_column),
                t == 0 && first_column < product.n, first_column,
                apply_epilogue(y, columns.inputs, row_inputs));
}
