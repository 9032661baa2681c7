#include "ffi/gpu/plan.h"

#include <algorithm>
#include <initializer_list>

#include "ffi/gpu/error.h"

namespace jax_fp4::gpu {
namespace {

constexpr std::string_view kMagic = "JFP4PLAN";
constexpr uint64_t kNewestVersion = 4;
constexpr uint64_t kMaxBytes = uint64_t{1} << 48;  // Sums of a few such sizes cannot wrap.
constexpr uint64_t kMaxInt = 0x7fffffff;

uint64_t Times(uint64_t a, uint64_t b) {
  Require(b == 0 || a <= kMaxBytes / b, "the plan has a size past 2^48 bytes");
  return a * b;
}

uint64_t RoundUp(uint64_t n, uint64_t m) { return (n + m - 1) / m * m; }

class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  Plan Decode() && {
    Require(Take(kMagic.size()) == kMagic, "the attribute `plan` is not a plan");
    version_ = Word();
    Require(version_ >= 1 && version_ <= kNewestVersion, "the plan has version ", version_,
            ", but this release reads 1 to ", kNewestVersion, ". Upgrade jax_fp4");
    plan_.binary_count = Number("count of binaries", 0, 1024);
    ReadBuffers();
    plan_.input_count = plan_.buffers.size();
    ReadBuffers();
    for (uint64_t steps = Word(); steps > 0; --steps) plan_.steps.push_back(ReadStep());
    Require(rest_.empty(), "the plan has ", rest_.size(), " bytes after its end");
    return std::move(plan_);
  }

 private:
  std::string_view Take(uint64_t count) {
    Require(count <= rest_.size(), "the plan is cut short");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  uint64_t Word() {
    const std::string_view bytes = Take(8);
    uint64_t word = 0;
    for (int i = 7; i >= 0; --i) word = word << 8 | static_cast<uint8_t>(bytes[i]);
    return word;
  }

  uint64_t Number(const char* what, uint64_t low, uint64_t high) {
    const uint64_t word = Word();
    Require(low <= word && word <= high, "the plan's ", what, " must be ", low, " to ", high,
            ", got ", word);
    return word;
  }

  uint32_t OneOf(const char* what, std::initializer_list<uint32_t> allowed) {
    const uint64_t word = Word();
    Require(std::find(allowed.begin(), allowed.end(), word) != allowed.end(), "the plan's ", what,
            " cannot be ", word);
    return word;
  }

  std::string Name(const char* what) {
    const std::string_view name = Take(Number(what, 1, 4096));
    Require(std::all_of(name.begin(), name.end(), [](char c) { return c > ' ' && c <= '~'; }),
            "the plan has a name that is not printable");
    return std::string(name);
  }

  void ReadBuffers() {
    for (auto n = Number("count of buffers", 0, kMaxBuffers - plan_.buffers.size()); n > 0; --n) {
      plan_.buffers.push_back({Name("length of a buffer's name"),
                               Number("buffer size", 0, kMaxBytes),
                               OneOf("buffer alignment", {16, 32, 64, 128, 256})});
    }
  }

  Pointer ReadPointer() {
    const Pointer pointer{static_cast<uint32_t>(Number("buffer index", 0, plan_.buffers.size())),
                          Number("pointer offset", 0, kMaxBytes)};
    if (pointer.null()) {
      Require(pointer.offset == 0, "the plan has a null pointer with an offset");
    } else {
      CheckRange("a pointer", pointer, 0, 1);
    }
    return pointer;
  }

  void CheckRange(const char* what, Pointer start, uint64_t bytes, uint64_t alignment) const {
    Require(!start.null(), what, " is null in the plan");
    const Buffer& buffer = plan_.buffers[start.buffer - 1];
    Require(start.offset + bytes <= buffer.bytes, what, " reaches byte ", start.offset + bytes,
            " of `", buffer.name, "`, which has ", buffer.bytes);
    Require(start.offset % alignment == 0, what, " starts at byte ", start.offset, " of `",
            buffer.name, "`, which is not a multiple of ", alignment);
  }

  void CheckWritable(const char* what, Pointer start) const {
    Require(start.buffer > plan_.input_count, what, " would overwrite an input");
  }

  Step ReadStep() {
    const uint64_t kind = Number("kind of step", 0, 2);
    if (kind == 0) return ReadLaunch();
    if (kind == 1) return ReadMemset();
    return ReadBlasMatmul();
  }

  Launch ReadLaunch() {
    Launch launch{};
    Require(plan_.binary_count > 0, "the plan has a launch but no binary");
    launch.binary = Number("binary index", 0, plan_.binary_count - 1);
    launch.symbol = Name("length of a symbol");
    launch.grid[0] = Number("grid along x", 1, kMaxInt);
    launch.grid[1] = Number("grid along y", 1, 65535);
    launch.grid[2] = Number("grid along z", 1, 65535);
    for (int i = 0; i < 3; ++i) {
      launch.cluster[i] = Number("cluster", 1, 16);
      Require(launch.grid[i] % launch.cluster[i] == 0, "the plan's grid of ", launch.grid[i],
              " is not a multiple of its cluster of ", launch.cluster[i]);
    }
    launch.threads = Number("count of threads", 1, 1024);
    launch.shared_bytes = Number("shared memory", 0, kMaxInt);
    launch.dependent = Number("dependent flag", 0, 1);
    // In a CUDA graph, a dependent launch can follow only another kernel.
    if (!plan_.steps.empty() && !std::holds_alternative<Launch>(plan_.steps.back())) {
      launch.dependent = false;
    }
    launch.block = Take(Number("size of an argument block", 0, kMaxBlockBytes));
    for (auto n = Number("count of arguments", 0, kMaxArguments); n > 0; --n) {
      launch.arguments.push_back(ReadArgument(launch.block.size()));
    }
    return launch;
  }

  Argument ReadArgument(size_t block_bytes) {
    Argument argument{static_cast<uint32_t>(Number("argument offset", 0, kMaxBlockBytes)), {}};
    const uint64_t kind = Number("kind of argument", 0, version_ < 3 ? 2 : 3);
    if (kind == 1) argument.value = ReadPointer();
    if (kind >= 2) argument.value = ReadTensorMap(kind == 3);
    const size_t size = kind == 0 ? 1 : kind == 1 ? sizeof(uint64_t) : kTensorMapBytes;
    Require(argument.offset % size == 0 && argument.offset + size <= block_bytes,
            "the plan has an argument that is misaligned or outside its block");
    return argument;
  }

  TensorMap ReadTensorMap(bool padded_fp4) {
    TensorMap map{};
    map.padded_fp4 = padded_fp4;
    map.base = ReadPointer();
    map.itemsize = OneOf("tensor map itemsize", {1, 2, 4});
    map.swizzle = OneOf("tensor map swizzle", {0, 32, 64, 128});
    map.l2_promotion = OneOf("tensor map L2 promotion", {0, 64, 128, 256});
    map.rank = Number("tensor map rank", 1, 5);
    for (uint32_t i = 0; i < map.rank; ++i) {
      map.shape[i] = Number("tensor map extent", 1, uint64_t{1} << 32);
    }
    map.bytes = map.shape[0] * map.itemsize;
    Number("count of tensor map strides", map.rank - 1, map.rank - 1);
    for (uint32_t i = 1; i < map.rank; ++i) {
      const uint64_t stride = Number("tensor map stride", 0, (uint64_t{1} << 40) - 1);
      Require(stride % 16 == 0, "a tensor map's stride must be a multiple of 16, got ", stride);
      map.strides[i - 1] = stride;
      map.bytes += Times(map.shape[i] - 1, stride);
    }
    Number("rank of a tensor map's box", map.rank, map.rank);
    for (uint32_t i = 0; i < map.rank; ++i) map.box[i] = Number("tensor map box", 1, 256);
    const uint32_t row = map.box[0] * map.itemsize;
    Require(row % 16 == 0 && (map.swizzle == 0 || row <= map.swizzle),
            "a row of a tensor map's box must be a multiple of 16 bytes and fit its swizzle, got ",
            row);
    Require(!padded_fp4 || (map.itemsize == 1 && map.shape[0] % 64 == 0 && map.box[0] == 128),
            "a tensor map of padded FP4 needs rows and a box of 128 codes at a time");
    CheckRange("a tensor map", map.base, map.bytes, padded_fp4 ? 32 : 16);
    return map;
  }

  Memset ReadMemset() {
    const Memset fill{ReadPointer(), Number("memset size", 0, kMaxBytes),
                      static_cast<uint8_t>(Number("memset value", 0, 255))};
    CheckRange("a memset", fill.start, fill.bytes, 1);
    CheckWritable("a memset", fill.start);
    return fill;
  }

  BlasMatmul ReadBlasMatmul() {
    BlasMatmul step{};
    for (uint64_t* size : {&step.batch, &step.m, &step.n, &step.k}) {
      *size = Number("cuBLASLt size", 1, kMaxInt);
    }
    constexpr uint64_t kLastInput[] = {2, 4, 5, 5};  // By version.
    step.input = static_cast<BlasMatmul::Input>(
        Number("cuBLASLt operand type", 0, kLastInput[version_ - 1]));
    step.output = static_cast<BlasMatmul::Output>(Number("cuBLASLt result type", 0, 2));
    for (Strided* s : {&step.a, &step.b, &step.out, &step.a_scales, &step.b_scales, &step.alpha}) {
      *s = {ReadPointer(), Number("batch stride", 0, kMaxBytes)};
      Require(!s->start.null() || s->stride == 0, "the plan has a null pointer with a stride");
    }
    step.workspace = ReadPointer();
    step.workspace_bytes = Number("cuBLASLt workspace", BlasMatmul::kReservedBytes, kMaxBytes);
    if (version_ == 1) {
      step.b_transposed = step.dense();
      step.out_pitch = step.n;
    } else {
      step.b_transposed = Number("flag for a transposed `b`", 0, step.dense());
      step.alpha_per_column = Number("flag for an alpha per column", 0, 1);
      step.out_pitch = Number("pitch of `out`", step.n, kMaxInt);
      step.bias = ReadPointer();
    }
    if (version_ >= 4) step.groups = ReadPointer();
    CheckBlasMatmul(step);
    return step;
  }

  void CheckBlasMatmul(const BlasMatmul& step) const {
    const auto check = [&](const char* what, const Strided& s, uint64_t bytes, uint64_t alignment) {
      CheckRange(what, s.start, Times(step.batch - 1, s.stride) + bytes, alignment);
      Require(s.stride % alignment == 0, what, " has a batch stride of ", s.stride,
              ", which is not a multiple of ", alignment);
    };
    const bool fp4 = step.input == BlasMatmul::Input::kNvfp4;
    const uint64_t row = step.row_bytes(), out_row = step.n * step.out_itemsize();
    const uint64_t pitch = step.out_pitch * step.out_itemsize();
    Require(step.k % 2 == 0 && row % 16 == 0 && out_row % 16 == 0 && pitch % 16 == 0 &&
                (!step.b_transposed || step.n % 8 == 0),
            "cuBLASLt needs rows of a multiple of 16 bytes, got N=", step.n, " and K=", step.k);
    check("cuBLASLt's `a`", step.a, Times(step.m, row), 16);
    check("cuBLASLt's `b`", step.b, Times(step.n, row), 16);
    check("cuBLASLt's `out`", step.out, Times(step.m - 1, pitch) + out_row, 16);
    if (!step.bias.null()) CheckRange("cuBLASLt's `bias`", step.bias, out_row, 16);
    const bool mxfp4 = step.input == BlasMatmul::Input::kMxfp4;
    if (fp4 || mxfp4 || !step.a_scales.start.null() || !step.b_scales.start.null()) {
      Require(!step.dense(), "the plan gives cuBLASLt scales for dense operands");
      const auto bytes = [&](uint64_t rows) {
        if (mxfp4) return Times(rows, step.k / 32);
        return fp4 ? Times(RoundUp(rows, 128), RoundUp(step.k / 16, 4)) : rows * sizeof(float);
      };
      check("cuBLASLt's `a_scales`", step.a_scales, bytes(step.m), 16);
      check("cuBLASLt's `b_scales`", step.b_scales, bytes(step.n), 16);
    }
    if (step.alpha_per_column) {
      check("cuBLASLt's `alpha`", step.alpha, step.n * sizeof(float), 16);
    } else if (!step.alpha.start.null()) {
      check("cuBLASLt's `alpha`", step.alpha, sizeof(float), 4);
    }
    if (step.grouped()) {
      Require(fp4 && step.bias.null() && !step.alpha.start.null() && !step.alpha_per_column,
              "a grouped product needs NVFP4 operands, one alpha for each group and no bias");
      CheckRange("cuBLASLt's `groups`", step.groups, step.OffsetOf(BlasMatmul::kEnd), 16);
    }
    CheckRange("cuBLASLt's workspace", step.workspace, step.workspace_bytes, 16);
    CheckWritable("cuBLASLt's `out`", step.out.start);
    CheckWritable("cuBLASLt's workspace", step.workspace);
  }

  std::string_view rest_;
  uint64_t version_ = 0;
  Plan plan_{};
};

}  // namespace

Plan DecodePlan(std::string_view bytes) { return Decoder(bytes).Decode(); }

}  // namespace jax_fp4::gpu
