// What the kernels share: reading activations and scales, and finishing rows of the output.
// Compiled once per instruction set; see kernels.inc.

template <typename Vector>
inline Vector Load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Vector>
inline void Store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Prefetches a line into the second-level cache.
inline void Prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  asm volatile("");  // Without this, GCC drops calls to a function that only prefetches.
}

// As `DecodeScales`, for bytes that are not NaN. E4M3 bytes must also be positive and normal.
template <Type kFormat>
inline Floats DecodeUsualScales(Words bytes) {
  return Floats(kFormat == Type::kMxfp4 ? bytes << 23 : (bytes << 20) + (120 << 23));
}

// The scales of lanes that each hold one byte. An E4M3 scale's sign bit is ignored.
template <Type kFormat>
inline Floats DecodeScales(Words bytes) {
  if constexpr (kFormat == Type::kMxfp4) {
    const Floats scales = DecodeUsualScales<kFormat>(bytes);
    return Fma(scales, Floats{}, scales);  // Turns byte 255 from Inf to NaN.
  } else {
    const Ints magnitude = Ints(bytes & 0x7F);
    const Ints normal = Ints(DecodeUsualScales<kFormat>(Words(magnitude))) | (magnitude == 0x7F);
    const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-9f);
    return Floats(magnitude < 8 ? subnormal : normal);
  }
}

// `count` elements of a dense or FP8 array, from element `first`.
inline void ReadDense(Type type, const void* data, int64_t first, int64_t count,
                      float* __restrict to) {
  if (type == Type::kFloat32) {
    const float* from = static_cast<const float*>(data) + first;
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) Store(to + i, Load<Floats>(from + i));
    std::copy(from + i, from + count, to + i);
  } else if (type == Type::kFp8) {
    const uint8_t* from = static_cast<const uint8_t*>(data) + first;
    for (int64_t i = 0; i < count; ++i) to[i] = FromE4M3(from[i]);
  } else if (type == Type::kBfloat16) {
    const uint16_t* from = static_cast<const uint16_t*>(data) + first;
    for (int64_t i = 0; i < count; ++i) to[i] = FromBfloat16(from[i]);
  } else {
    const uint16_t* from = static_cast<const uint16_t*>(data) + first;
    for (int64_t i = 0; i < count; ++i) to[i] = FromFloat16(from[i]);
  }
}

// Rounds `count` values into a dense array, from its element `first`.
inline void WriteDense(const float* __restrict from, int64_t count, Type type, void* data,
                       int64_t first) {
  if (type == Type::kFloat32) {
    std::copy_n(from, count, static_cast<float*>(data) + first);
    return;
  }
  uint16_t* to = static_cast<uint16_t*>(data) + first;
  if (type == Type::kBfloat16) {
    for (int64_t i = 0; i < count; ++i) to[i] = ToBfloat16(from[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = ToFloat16(from[i]);
  }
}

// The kernels walk along K in chunks of this many elements.
constexpr int kChunk = 128;

// The activations of one output row as float32, without their global scale.
class ActivationRow {
 public:
  ActivationRow(const Problem& p, int64_t out_row)
      : p_(p), matrix_(p.MatrixOfA(out_row)), row_(p.RowOfA(out_row)) {}

  // Writes the chunk that starts at element `first`, with zeros beyond K.
  void ReadChunk(int64_t first, float* to) const {
    const int64_t count = std::min<int64_t>(kChunk, p_.k - first);
    if (p_.a.type == Type::kMxfp4) {
      ReadPacked<Type::kMxfp4>(first, to);
    } else if (p_.a.type == Type::kNvfp4) {
      ReadPacked<Type::kNvfp4>(first, to);
    } else {
      ReadDense(p_.a.type, p_.a.data, (matrix_ * p_.m + row_) * p_.k + first, count, to);
    }
    std::fill(to + count, to + kChunk, 0.0f);
  }

 private:
  template <Type kFormat>
  void ReadPacked(int64_t first, float* to) const {
    constexpr int kBlock = BlockSize(kFormat);
    const PackedMatrix a =
        PackedMatrix(kFormat, p_.a.layout, p_.m, p_.k).At(p_.a.data, p_.a.scales, matrix_);
    uint8_t spare_codes[kChunk / 2], spare_scales[kChunk / kBlock];
    const uint8_t* codes = a.Codes(row_, first / 2, kChunk / 2, spare_codes);
    const uint8_t* scales = a.Scales(row_, first / kBlock, kChunk / kBlock, spare_scales);
    for (int block = 0; block < kChunk / kBlock; ++block) {
      const uint8_t byte = scales[block];
      const float scale = kFormat == Type::kMxfp4 ? FromE8M0(byte) : FromE4M3(byte & 0x7F);
      for (int i = block * kBlock; i < (block + 1) * kBlock; i += kLanes) {
        Store(to + i, DecodeCodes(SpreadNibbles(codes + i / 2)) * scale);
      }
    }
  }

  const Problem& p_;
  int64_t matrix_, row_;
};

// Applies the global scales and the bias to a tile's sums, and rounds them into the output.
inline void Finish(const Problem& p, const Tile& tile, Workspace& space) {
  const int64_t columns = tile.columns;
  float global[Tile::kMaxColumns], bias[Tile::kMaxColumns];
  const bool is_applied = p.transposed && p.b.global_row_stride;  // See dgrad.inc.
  for (int64_t j = 0; j < columns; ++j) {
    global[j] = is_applied ? 1.0f : p.b.Global(tile.matrix, tile.column + j);
  }
  if (p.bias) {
    const int64_t first = (p.group_sizes ? tile.matrix * p.n : 0) + tile.column;
    ReadDense(p.bias_type, p.bias, first, columns, bias);
  }
  for (int64_t i = 0; i < tile.rows; ++i) {
    const int64_t row = tile.row + i, first = row * p.n + tile.column;
    float* __restrict sums = space.sums + i * Workspace::kStride;
    if (p.a.global || p.b.global) {
      const float of_row = p.a.Global(p.MatrixOfA(row), p.RowOfA(row));
      for (int64_t j = 0; j < columns; ++j) {
        // The scales' product may leave float32's range where the result does not.
        const float both = of_row * global[j];
        const bool is_normal = both >= 0x1p-126f && both <= 0x1.fffffep127f;
        sums[j] = sums[j] * (is_normal ? both : of_row) * (is_normal ? 1.0f : global[j]);
      }
    }
    if (p.bias) {
      for (int64_t j = 0; j < columns; ++j) sums[j] += bias[j];
    }
    WriteDense(sums, columns, p.out_type, p.out, first);
  }
}
