// The quantisers. They give the same bits as jax_fp4/_reference/quantize.py.
//
// Each vector lane holds a block of its own, so no step combines lanes. The lanes are neighbouring
// blocks of one row, or if the input is transposed, the same block of neighbouring rows. FP8 has no
// blocks, and is read in runs of 16 for convenience.

constexpr int32_t kInfinityBits = 0x7F800000;

template <typename Vector>
inline Vector Min(Vector a, Vector b) {
  return a < b ? a : b;  // This gives `b` if `a` is NaN.
}

template <typename Vector>
inline Vector Max(Vector a, Vector b) {
  return a > b ? a : b;
}

inline Floats Magnitude(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }
inline Ints Truncate(Floats x) { return __builtin_convertvector(x, Ints); }

// The nearest integer to a value from 0 to 255, with ties to even.
inline Ints Round(Floats x) { return Ints(x + 0x1p23f) & 0xFF; }

// The E4M3 code of a magnitude, saturating at 448. Subnormal codes are never rounded `up`.
inline Ints EncodeE4M3(Floats size, bool up = false) {
  size = Min(size, Broadcast(448));
  const Ints bits = Ints(size), carry = up ? Ints{} + 0xFFFFF : 0x7FFFF + (bits >> 20 & 1);
  return size < 0x1p-6f ? Round(size * 512) : ((bits + carry) >> 20) - (120 << 3);
}

// A magnitude on the E2M1 grid, saturating at 6. The grid's step is half of `power`.
struct Element {
  Floats size, power;

  explicit Element(Floats magnitude)
      : size(Min(Max(magnitude, Floats{}), Broadcast(6))),  // `Max` also clears NaN.
        power(Max(Floats(Ints(size) & kInfinityBits), Broadcast(1))) {}

  // Floats next to this lie one step apart, so adding it rounds to the grid, with ties to even.
  Floats Rounder() const { return Floats(Ints(power) + (22 << 23)); }

  Floats NearestValue() const { return size + Rounder() - Rounder(); }
  Ints NearestCode() const { return Code(Ints(size + Rounder())); }

  // Rounds up where the noise is below the distance from the value below, as a fraction of a step.
  Ints RandomCode(Floats noise) const {
    const Floats steps = size * Floats((255 << 23) - Ints(power));  // times 2 / power
    const Ints below = Truncate(steps);
    return Code(below - (noise < steps - __builtin_convertvector(below, Floats)));
  }

  // From the number of steps in the low bits. The code is 2 more for each doubling of `power`.
  Ints Code(Ints steps) const { return (steps + (Ints(power) >> 22) + 2) & 7; }
};

// Up to kLanes blocks of the input.
template <Type kFormat>
class Blocks {
 public:
  static constexpr int kSize = BlockSize(kFormat);

  Floats values[kSize];  // Element i of each block. Elements past the end of K are zero.
  int count;

  Blocks(const Quantization& q, const Patch& patch, int64_t row, int64_t block)
      : q_(q), matrix_(patch.matrix), row_(row), block_(block) {
    const int64_t left = q.transposed ? patch.end_row - row : patch.end_block - block;
    count = std::min<int64_t>(left, kLanes);
    q.transposed ? ReadColumns() : ReadRow();
    for (int i = 0; q.hadamard && i < kSize; i += 16) Hadamard(values + i);
  }

  // A lane's row, counted through all the matrices, and its block in that row.
  int64_t Row(int lane) const { return matrix_ * q_.rows + row_ + lane * q_.transposed; }
  int64_t Block(int lane) const { return block_ + lane * !q_.transposed; }

  int64_t GlobalIndex(int lane) const {
    return matrix_ * q_.global_matrix_stride + (row_ + lane * q_.transposed) * q_.global_row_stride;
  }

  Floats GlobalScales() const {
    Floats scales = Broadcast(q_.global[GlobalIndex(0)]);
    for (int lane = 1; VariesByLane() && lane < count; ++lane) {
      scales[lane] = q_.global[GlobalIndex(lane)];
    }
    return scales;
  }

  // Whether the lanes have different global scales.
  bool VariesByLane() const { return q_.transposed && q_.global_row_stride; }

  // The bits of each block's largest magnitude. NaN counts as larger than infinity.
  Ints Largest() const {
    Ints largest = {};
    for (const Floats& x : values) largest = Max(largest, Ints(Magnitude(x)));
    return largest;
  }

 private:
  void ReadRow() {
    float row[kLanes * kSize];
    const int64_t first = block_ * kSize, present = std::min<int64_t>(count * kSize, q_.k - first);
    ReadDense(q_.x_type, q_.x, Row(0) * q_.k + first, present, row);
    std::fill(row + present, row + kLanes * kSize, 0.0f);
    for (int i = 0; i < kSize; i += kLanes) {
      Words square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = Load<Words>(row + lane * kSize + i);
      Transpose(square);
      for (int j = 0; j < kLanes; ++j) values[i + j] = Floats(square[j]);
    }
  }

  void ReadColumns() {
    for (int i = 0; i < kSize; ++i) {
      float lanes[kLanes] = {};
      const int64_t k = block_ * kSize + i, first = (matrix_ * q_.k + k) * q_.rows + row_;
      if (k < q_.k && count == kLanes) {
        ReadDense(q_.x_type, q_.x, first, kLanes, lanes);  // A constant count makes this one load.
      } else if (k < q_.k) {
        ReadDense(q_.x_type, q_.x, first, count, lanes);
      }
      values[i] = Load<Floats>(lanes);
    }
  }

  // The signed, orthonormal transform of 16 elements.
  static void Hadamard(Floats* x) {
    constexpr int kSigns = 0x4B71;
    for (int i = 0; i < 16; ++i) x[i] *= kSigns >> i & 1 ? -0.25f : 0.25f;
    for (int distance = 1; distance < 16; distance *= 2) {
      for (int i = 0; i < 16; ++i) {
        if (i & distance) continue;
        const Floats low = x[i], high = x[i + distance];
        x[i] = low + high, x[i + distance] = low - high;
      }
    }
  }

  const Quantization& q_;
  int64_t matrix_, row_, block_;
};

// Calls `Step::Run(q, blocks, arguments...)` for all of a patch, in the order of the input.
template <Type kFormat, typename Step, typename... Arguments>
void ForEachBlocks(const Quantization& q, const Patch& patch, Arguments... arguments) {
  const int64_t rows = patch.end_row - patch.row, blocks = patch.end_block - patch.block;
  for (int64_t outer = 0; outer < (q.transposed ? blocks : rows); ++outer) {
    for (int64_t inner = 0; inner < (q.transposed ? rows : blocks); inner += kLanes) {
      const int64_t row = q.transposed ? inner : outer, block = q.transposed ? outer : inner;
      Step::Run(q, Blocks<kFormat>(q, patch, patch.row + row, patch.block + block), arguments...);
    }
  }
}

struct RaiseMaxima {
  template <Type kFormat>
  static void Run(const Quantization&, const Blocks<kFormat>& x, std::atomic<uint32_t>* maxima) {
    Ints largest = x.Largest();
    // A block that is not finite gets a NaN scale of its own. FP8 has none, so its row gets it.
    if (kFormat != Type::kFp8) largest = largest < kInfinityBits ? largest : 0;
    if (!x.VariesByLane()) {
      int32_t all = 0;
      for (int lane = 0; lane < kLanes; ++lane) all = std::max(all, largest[lane]);
      return Raise(maxima[x.GlobalIndex(0)], all);
    }
    for (int lane = 0; lane < x.count; ++lane) Raise(maxima[x.GlobalIndex(lane)], largest[lane]);
  }

  static void Raise(std::atomic<uint32_t>& maximum, uint32_t value) {
    uint32_t seen = maximum.load(std::memory_order_relaxed);
    while (seen < value && !maximum.compare_exchange_weak(seen, value)) continue;
  }
};

struct RoundToFp8 {
  static void Run(const Quantization& q, const Blocks<Type::kFp8>& x) {
    const Floats global = x.GlobalScales();
    Words words[4] = {};
    for (int i = 0; i < 16; ++i) {
      const Ints sign = Ints(x.values[i]) >> 24 & 0x80;
      const Ints code = EncodeE4M3(Magnitude(x.values[i]) / global) | sign;
      words[i / 4] |= Words(global == global ? code : 0) << i % 4 * 8;
    }
    for (int lane = 0; lane < x.count; ++lane) {
      const uint32_t run[] = {words[0][lane], words[1][lane], words[2][lane], words[3][lane]};
      const int64_t first = x.Block(lane) * 16;
      uint8_t* to = q.codes + x.Row(lane) * q.k + first;
      first + 16 <= q.k ? std::memcpy(to, run, 16) : std::memcpy(to, run, q.k - first);
    }
  }
};

template <Type kFormat>
struct RoundToFp4 {
  static constexpr int kSize = BlockSize(kFormat);
  static constexpr bool kPowersOfTwo = kFormat == Type::kMxfp4;

  static void Run(const Quantization& q, const Blocks<kFormat>& x) {
    const Floats global = q.global ? x.GlobalScales() : Broadcast(1), reciprocal = 1 / global;
    const Ints largest = x.Largest(), is_finite = largest < kInfinityBits;
    Ints scales = UsualScales(q, largest & is_finite, global);
    if (q.rule == Rule::kMse) scales = LeastErrorScales(x, scales, reciprocal);

    const Floats multiplier = Multiplier(scales, reciprocal);
    Words words[kSize / 8] = {}, seeds = {};
    for (int lane = 0; q.seeds && lane < x.count; ++lane) {
      seeds[lane] = q.seeds[x.Row(lane)] + uint32_t(x.Block(lane) * (kSize / 2)) * kWeylStep;
    }
    JAX_FP4_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const Element element(Magnitude(x.values[i]) * multiplier);
      const Ints code = q.seeds ? element.RandomCode(Noise(seeds, i)) : element.NearestCode();
      words[i / 8] |= (Words(code) | Words(x.values[i]) >> 31 << 3) << i % 8 * 4;
    }

    const Ints is_kept = q.hadamard ? is_finite & (scales > 0) : is_finite;
    scales = is_finite ? scales : kPowersOfTwo ? 0xFF : 0x7F;
    for (Words& word : words) word &= Words(is_kept);
    const int64_t blocks = CeilDiv(q.k, kSize);
    for (int lane = 0; lane < x.count; ++lane) {
      const int64_t at = x.Row(lane) * blocks + x.Block(lane);
      q.scales[at] = scales[lane];
      for (int i = 0; i < kSize / 8; ++i) {
        Store(q.codes + at * (kSize / 2) + 4 * i, uint32_t{words[i][lane]});
      }
    }
  }

 private:
  static constexpr uint32_t kWeylStep = 0x9E3779B9;

  static Ints UsualScales(const Quantization& q, Ints largest, Floats global) {
    if constexpr (!kPowersOfTwo) {
      return EncodeE4M3(Max(Floats(largest) / 6 / global, Broadcast(0x1p-6f)), q.seeds);
    }
    // The sum carries into the exponent if the significand is at least 1.75, or above 1.5.
    const int32_t carry = q.rule == Rule::kEven ? 0x200000 : q.rule == Rule::kRceil ? 0x3FFFFF : 0;
    const Ints scales = Max(((largest + carry) >> 23) - 2, Ints{});
    // For this one value, a sixth of it is subnormal and rounds down onto 2^-127.
    return largest == 0x01400001 ? 0 : scales;
  }

  static Floats Multiplier(Ints scales, Floats reciprocal) {
    if constexpr (kPowersOfTwo) return Floats((254 - scales) << 23);
    return reciprocal / DecodeScales<kFormat>(Words(scales));
  }

  // The scale near `usual` with the least squared error in each block. Ties go to the first.
  static Ints LeastErrorScales(const Blocks<kFormat>& x, Ints usual, Floats reciprocal) {
    constexpr int kE8M0Steps[] = {0, 1, -1}, kE4M3Steps[] = {0, -2, -1, 1, 2, 3, 4, 5, 6};
    constexpr int kLeast = kPowersOfTwo ? 0 : 0x08, kMost = kPowersOfTwo ? 0xFE : 0x7E;
    Ints best = usual;
    Floats least_error = Broadcast(FloatOf(kInfinityBits));
    for (int i = 0; i < (kPowersOfTwo ? 3 : 9); ++i) {
      const int step = kPowersOfTwo ? kE8M0Steps[i] : kE4M3Steps[i];
      const Ints tried = Min(Max(usual + step, Ints{} + kLeast), Ints{} + kMost);
      const Floats multiplier = Multiplier(tried, reciprocal);
      Words squares = {};  // in fixed point, so that the order of the sum cannot change it
      for (const Floats& value : x.values) {
        const Floats size = Min(Magnitude(value) * multiplier, Broadcast(16));
        const Floats rounded = Element(size).NearestValue();
        const Words miss = Words(Truncate(size * 1024) - Truncate(rounded * 1024));
        squares += miss * miss;
      }
      const Floats unit = DecodeScales<kFormat>(Words(kPowersOfTwo ? 127 + tried - usual : tried));
      const Floats error = __builtin_convertvector(squares, Floats) * (unit * unit);
      best = error < least_error ? tried : best;
      least_error = Min(error, least_error);
    }
    return best;
  }

  // A multiple of 2^-16 in [0, 1) for element `i` of each block. Each pair of elements shares a
  // word, which is a Weyl sequence passed through MurmurHash3's finaliser.
  static Floats Noise(Words seeds, int i) {
    Words word = seeds + uint32_t(i / 2) * kWeylStep;
    word = (word ^ word >> 16) * 0x85EBCA6B;
    word = (word ^ word >> 13) * 0xC2B2AE35;
    word ^= word >> 16;
    return __builtin_convertvector(Ints(~word >> i % 2 * 16 & 0xFFFF), Floats) * 0x1p-16f;
  }
};

void FindMaxima(const Quantization& q, const Patch& patch, std::atomic<uint32_t>* maxima) {
  if (q.format == Type::kFp8) return ForEachBlocks<Type::kFp8, RaiseMaxima>(q, patch, maxima);
  ForEachBlocks<Type::kNvfp4, RaiseMaxima>(q, patch, maxima);
}

void Quantize(const Quantization& q, const Patch& patch) {
  constexpr Type kMxfp4 = Type::kMxfp4, kNvfp4 = Type::kNvfp4;
  if (q.format == kMxfp4) return ForEachBlocks<kMxfp4, RoundToFp4<kMxfp4>>(q, patch);
  if (q.format == kNvfp4) return ForEachBlocks<kNvfp4, RoundToFp4<kNvfp4>>(q, patch);
  ForEachBlocks<Type::kFp8, RoundToFp8>(q, patch);
}
