// The general kernel on Intel's tile unit, which multiplies bfloat16 and sums in float32.
//
// An FP4 value times its block scale has at most six significant bits, so it is a bfloat16, and
// so is an FP8 value. Float16 and float32 activations are not, and stay on the vector unit.

// Linux lets a process use the tile registers only after it has asked for permission.
bool HasAmx() {
  constexpr unsigned kBfloat16Tiles = 1 << 22 | 1 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return HasAvx512() && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
         (d & kBfloat16Tiles) == kBfloat16Tiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

JAX_FP4_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")

// A row of a weight tile holds, for each of 16 columns, the weights at k and k + 1.
struct EmitPairs {
  float* panel;

  void operator()(int k, Floats even, Floats odd) const {
    Store(panel + k / 2 * kLanes, Words(even) >> 16 | (Words(odd) & 0xFFFF0000u));
  }
};

JAX_FP4_END_TARGET
JAX_FP4_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,amx-tile,amx-bf16")

// Tiles 0 to 3 hold 32 x 32 sums, 4 and 5 activations, and 6 and 7 weights.
struct AmxEngine {
  using Element = uint16_t;
  static constexpr int kWidth = 32, kRowStep = 16;
  static constexpr int kHalfPanel = kChunk / 2 * kLanes;

  static void ReadChunk(const ActivationRow& row, int64_t first, uint16_t* to) {
    float chunk[kChunk];
    row.ReadChunk(first, chunk);
    for (int i = 0; i < kChunk; ++i) to[i] = BitsOf(chunk[i]) >> 16;
  }

  template <Type kFormat>
  static void DecodePanel(const PackedMatrix& b, int64_t row, int64_t n, int64_t first,
                          float* panel) {
    DecodeTransposed<kFormat>(b, row, n, first, EmitPairs{panel});
    DecodeTransposed<kFormat>(b, row + kLanes, n, first, EmitPairs{panel + kHalfPanel});
  }

  static void Multiply(int64_t rows, const uint16_t* a, const float* panel, int64_t depth,
                       float* sums) {
    constexpr int64_t kPitch = Workspace::kStride * sizeof(float);
    asm volatile("" ::: "memory");  // GCC does not know that tile instructions touch memory.
    for (int64_t i = 0; i < rows; i += 32) {
      const bool both = i + 16 < rows;
      float* const upper = sums + i * Workspace::kStride;
      float* const lower = upper + 16 * Workspace::kStride;
      _tile_loadd(0, upper, kPitch);
      _tile_loadd(1, upper + 16, kPitch);
      if (both) {
        _tile_loadd(2, lower, kPitch);
        _tile_loadd(3, lower + 16, kPitch);
      }
      for (int64_t k = 0; k < depth; k += 32) {
        _tile_loadd(4, a + i * kChunk + k, 2 * kChunk);
        _tile_loadd(6, panel + k / 2 * kLanes, 64);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, panel + kHalfPanel + k / 2 * kLanes, 64);
        _tile_dpbf16ps(1, 4, 7);
        if (both) {
          _tile_loadd(5, a + (i + 16) * kChunk + k, 2 * kChunk);
          _tile_dpbf16ps(2, 5, 6);
          _tile_dpbf16ps(3, 5, 7);
        }
      }
      _tile_stored(0, upper, kPitch);
      _tile_stored(1, upper + 16, kPitch);
      if (both) {
        _tile_stored(2, lower, kPitch);
        _tile_stored(3, lower + 16, kPitch);
      }
    }
    asm volatile("" ::: "memory");
  }
};

struct alignas(64) TileConfig {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

void ComputeWithAmx(const Problem& p, const Tile& tile, Workspace& space) {
  const bool fits_bfloat16 = p.a.type != Type::kFloat16 && p.a.type != Type::kFloat32;
  if (!fits_bfloat16 || p.transposed || IsFewRows(p, tile)) return Compute(p, tile, space);
  static constexpr TileConfig kConfig;
  _tile_loadconfig(&kConfig);
  if (p.b.type == Type::kMxfp4) {
    ComputeManyRows<Type::kMxfp4, AmxEngine>(p, tile, space);
  } else {
    ComputeManyRows<Type::kNvfp4, AmxEngine>(p, tile, space);
  }
  _tile_release();
}

JAX_FP4_END_TARGET
