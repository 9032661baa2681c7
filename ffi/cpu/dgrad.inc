// The kernel for a transposed product, which sums across the blocks, as the backward pass does.
//
// A stored row of the weights is a row of the general kernel's panel, so decoding transposes
// nothing. Each output adds its products in order within a chunk, and then its chunks in order.

// The codes and the decoded scales of a tile's columns, in one chunk of stored rows.
template <Type kFormat>
struct StoredChunk {
  static constexpr int kBlock = BlockSize(kFormat), kBlocks = Tile::kMaxColumns / kBlock;

  const uint8_t* codes[kChunk];
  float scales[kChunk][kBlocks];
  uint8_t spare[kChunk][Tile::kMaxColumns / 2];

  void Read(const Problem& p, const Tile& tile, int64_t first, int64_t depth) {
    const PackedMatrix b = p.Weights(tile.matrix);
    const int64_t columns = RoundUp(tile.columns, kPanelWidth);
    const int64_t blocks = RoundUp(CeilDiv(columns, kBlock), kLanes);
    for (int64_t i = 0; i < depth; ++i) {
      const int64_t row = first + i;
      // A global scale for each stored row varies along the sum, so it cannot wait for `Finish`.
      const float global = p.b.global_row_stride ? p.b.Global(tile.matrix, row) : 1.0f;
      const uint8_t* bytes = b.Scales(row, tile.column / kBlock, blocks, spare[i]);
      for (int64_t j = 0; j < blocks; j += kLanes) {
        Store(scales[i] + j, DecodeScales<kFormat>(WidenBytes(bytes + j)) * global);
      }
      codes[i] = b.Codes(row, tile.column / 2, columns / 2, spare[i]);
      // The rows of a tile lie too far apart for the processor's own prefetcher.
      Prefetch(b.ScalesAddress(row + kChunk, tile.column / kBlock));
      for (int64_t j = 0; j < columns / 2; j += 64) {
        Prefetch(b.CodesAddress(row + kChunk, tile.column / 2 + j));
      }
    }
  }

  // Decodes the panel that starts `column` into the tile.
  void Decode(uint64_t column, int64_t depth, float* __restrict panel) const {
    for (int64_t i = 0; i < depth; ++i) {
      const uint8_t* const bytes = codes[i] + column / 2;
      JAX_FP4_UNROLL
      for (int j = 0; j < kPanelWidth; j += kLanes) {
        const Floats values = DecodeCodes(SpreadNibbles(bytes + j / 2));
        Store(panel + i * kPanelWidth + j, values * scales[i][(column + j) / kBlock]);
      }
    }
  }
};

template <Type kFormat>
void ComputeTransposed(const Problem& p, const Tile& tile, Workspace& space) {
  for (int64_t i = 0; i < tile.rows; ++i) {
    std::fill_n(space.sums + i * Workspace::kStride, RoundUp(tile.columns, kPanelWidth), 0.0f);
  }
  StoredChunk<kFormat> chunk;
  for (int64_t first = 0; first < p.k; first += kChunk) {
    const int64_t depth = std::min<int64_t>(kChunk, p.k - first);
    for (int64_t i = 0; i < tile.rows; ++i) {
      ActivationRow(p, tile.row + i).ReadChunk(first, space.activations + i * kChunk);
    }
    chunk.Read(p, tile, first, depth);
    for (int64_t j = 0; j < tile.columns; j += kPanelWidth) {
      chunk.Decode(j, depth, space.panel);
      Float32Engine::Multiply(tile.rows, space.activations, space.panel, depth, space.sums + j);
    }
  }
  Finish(p, tile, space);
}
