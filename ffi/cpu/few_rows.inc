// The kernel for up to kFewRows rows, with vector lanes along K.
//
// Why fast: weights go from memory to registers and no further. A vector of packed words holds
//   eight consecutive weights in each lane, all of one block. The activations are permuted to
//   match, so that a weight costs a shift, a table look-up and one multiply-add per row, and a
//   lane's eight products share one multiplication by their scale.
// Limits: summing before scaling could overflow or underflow where the true products do not. Rows
//   with activations near the ends of float32 are therefore redone by the general kernel.

constexpr int kStep = 8 * kLanes;  // The weights in one vector of words.
constexpr int kStretch = 4096;     // The most weights of a row that are gathered at once.
static_assert(kChunk % kStep == 0);

inline bool IsFewRows(const Problem& p, const Tile& tile) {
  return tile.rows <= kFewRows && tile.rows * RoundUp(p.k, kChunk) <= Workspace::kActivations;
}

// Whether a sum of eight unscaled products could overflow or lose bits. That is so if an activation
// is finite and 48 times it, or half of its last bit, is not a normal float32.
inline bool HasExtreme(const float* chunk) {
  uint32_t found = 0;
  for (int i = 0; i < kChunk; ++i) {
    const uint32_t exponent = BitsOf(chunk[i]) >> 23 & 0xFF;
    found |= (exponent - 1 < 24) | (exponent - 249 < 6);
  }
  return found;
}

// Holds the activations as [step][nibble][row][lane].
inline void HoldPermuted(const Problem& p, const Tile& tile, Workspace& space) {
  space.held_row = tile.row;
  space.extreme_rows = 0;
  for (int64_t i = 0; i < tile.rows; ++i) {
    const ActivationRow row(p, tile.row + i);
    for (int64_t first = 0; first < p.k; first += kChunk) {
      float chunk[kChunk];
      row.ReadChunk(first, chunk);
      space.extreme_rows |= HasExtreme(chunk) << i;
      for (int step = 0; step < kChunk; step += kStep) {
        float* to = space.activations + (first + step) * tile.rows + i * kLanes;
        for (int nibble = 0; nibble < 8; ++nibble, to += tile.rows * kLanes) {
          for (int lane = 0; lane < kLanes; ++lane) to[lane] = chunk[step + 8 * lane + nibble];
        }
      }
    }
  }
}

inline float SumOfLanes(Floats vector) {
  float lanes[kLanes];
  Store(lanes, vector);
  JAX_FP4_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

// The same stretch of K in each of kColumns rows of weights.
template <int kColumns>
struct Stretch {
  int64_t count;  // The weights in each row.
  const uint8_t *codes[kColumns], *scales[kColumns];

  // Whether `DecodeUsualScales` can decode every scale. Quantisers rarely write any other.
  template <Type kFormat>
  bool HasUsualScales() const {
    constexpr bool kIsE4M3 = kFormat == Type::kNvfp4;
    constexpr uint8_t kLeast = kIsE4M3 ? 0x08 : 0, kNaN = kIsE4M3 ? 0x7F : 0xFF;
    uint8_t farthest = 0;
    for (int64_t i = 0; i < count / BlockSize(kFormat); ++i) {
      JAX_FP4_UNROLL
      for (const uint8_t* row : scales) farthest = std::max<uint8_t>(farthest, row[i] - kLeast);
    }
    return farthest < kNaN - kLeast;
  }
};

// Adds the products of a stretch to `totals`. Meanwhile it prefetches as many bytes as it reads,
// from `ahead` on. Decoding the scales here takes less time than a pass of their own, because this
// loop is limited by its shifts and look-ups and leaves the other vector units partly idle.
template <Type kFormat, bool kHasUsualScales, int kRows, int kColumns>
[[gnu::always_inline]] inline void AddStretch(const Stretch<kColumns>& w, const float* x,
                                              uintptr_t ahead, Floats (&totals)[kRows][kColumns]) {
  constexpr int kBlock = BlockSize(kFormat);
  for (int64_t step = 0; step < w.count / kStep; ++step) {
    Words words[kColumns];
    Floats parts[kRows][kColumns];
    JAX_FP4_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      Prefetch(ahead);
      ahead += kStep / 2;
      words[j] = Load<Words>(w.codes[j] + step * (kStep / 2));
    }
    JAX_FP4_UNROLL
    for (int nibble = 0; nibble < 8; ++nibble, x += kRows * kLanes) {
      JAX_FP4_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        const Floats weights = DecodeCodes(words[j] >> (4 * nibble));
        JAX_FP4_UNROLL
        for (int i = 0; i < kRows; ++i) {
          const Floats values = Load<Floats>(x + i * kLanes);
          parts[i][j] = nibble == 0 ? weights * values : Fma(weights, values, parts[i][j]);
        }
      }
    }
    JAX_FP4_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      const Words bytes = SpreadBytes<kBlock / 8>(w.scales[j] + step * (kStep / kBlock));
      const Floats scale =
          kHasUsualScales ? DecodeUsualScales<kFormat>(bytes) : DecodeScales<kFormat>(bytes);
      JAX_FP4_UNROLL
      for (int i = 0; i < kRows; ++i) totals[i][j] = Fma(parts[i][j], scale, totals[i][j]);
    }
  }
}

// The sums of kRows rows with the kColumns weight rows from `column` on.
template <Type kFormat, int kRows, int kColumns>
inline void DotRows(const Problem& p, const PackedMatrix& b, int64_t column, const float* x,
                    float* sums) {
  constexpr int kBlock = BlockSize(kFormat);
  Floats totals[kRows][kColumns] = {};
  Stretch<kColumns> w;
  for (int64_t first = 0; first < p.k; first += w.count) {
    // A last partial chunk gets a stretch of its own, so that only it is copied for padding.
    w.count = std::min<int64_t>(kStretch, std::max<int64_t>((p.k - first) / kChunk, 1) * kChunk);
    alignas(64) uint8_t spare_codes[kColumns][kStretch / 2];
    alignas(64) uint8_t spare_scales[kColumns][kStretch / kBlock];
    for (int j = 0; j < kColumns; ++j) {
      const int64_t row = std::min(column + j, p.n - 1);
      w.codes[j] = b.Codes(row, first / 2, w.count / 2, spare_codes[j]);
      w.scales[j] = b.Scales(row, first / kBlock, w.count / kBlock, spare_scales[j]);
      for (int64_t i = 0; i < w.count / kBlock; i += 64) {
        Prefetch(b.ScalesAddress(row + kColumns, first / kBlock + i));
      }
    }
    // Later rows are prefetched in the order of their addresses. Following the kColumns rows side
    // by side instead takes a quarter longer when the weights come from main memory.
    const uintptr_t ahead = b.CodesAhead(column, kColumns) + first / 2 * kColumns;
    if (w.template HasUsualScales<kFormat>()) {
      AddStretch<kFormat, true>(w, x + first * kRows, ahead, totals);
    } else {
      AddStretch<kFormat, false>(w, x + first * kRows, ahead, totals);
    }
  }
  JAX_FP4_UNROLL
  for (int i = 0; i < kRows; ++i) {
    JAX_FP4_UNROLL
    for (int j = 0; j < kColumns; ++j) sums[i * Workspace::kStride + j] = SumOfLanes(totals[i][j]);
  }
}

template <Type kFormat, int kRows = kFewRows>
void ComputeFewRows(const Problem& p, const Tile& tile, Workspace& space) {
  if constexpr (kRows > 1) {
    if (tile.rows < kRows) return ComputeFewRows<kFormat, kRows - 1>(p, tile, space);
  }
  constexpr int kColumns = FewRowsColumns(kRows);
  static_assert(Tile::kColumnStep % kColumns == 0);
  if (space.held_row != tile.row) HoldPermuted(p, tile, space);
  const PackedMatrix b = p.Weights(tile.matrix);
  for (int64_t j = 0; j < tile.columns; j += kColumns) {
    DotRows<kFormat, kRows, kColumns>(p, b, tile.column + j, space.activations, space.sums + j);
  }
  Finish(p, tile, space);

  for (int i = 0; i < kRows; ++i) {
    if (space.extreme_rows >> i & 1) {
      space.held_row = -1;
      ComputeManyRows<kFormat>(p, {tile.matrix, tile.row + i, 1, tile.column, tile.columns}, space);
      space.held_row = -1;
    }
  }
}
