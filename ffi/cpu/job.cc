#include "ffi/cpu/job.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>

#include "ffi/cpu/formats.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jax_fp4::cpu {
namespace {

// Decoding a weight takes about as long as this many multiply-adds.
constexpr double kDecodeCost = 2;
// Waking a thread is worthwhile from about this many multiply-adds, which take 25 microseconds.
constexpr double kWorkPerThread = 1.5e6;
// With this many tiles each, a thread that starts late or is interrupted delays the others little.
constexpr int64_t kTilesPerThread = 8;
// A transposed product reads one tile's width of weights at a time, so it uses fewer, wider tiles.
constexpr int64_t kTransposedTilesPerThread = 2;
// Quantising and dequantising an element take about as long as this many multiply-adds.
constexpr double kQuantizeCost = 16, kDequantizeCost = 8;
constexpr int64_t kDequantizeTaskElements = 1 << 17;

// Rounds to nearest and flushes subnormals, as XLA does, whichever thread takes a tile.
class FloatingPointMode {
 public:
#if defined(__x86_64__)
  FloatingPointMode() : saved_(_mm_getcsr()) { _mm_setcsr(0x9FC0); }
  ~FloatingPointMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#elif defined(__aarch64__)
  FloatingPointMode() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(uint64_t{1} << 24));
  }
  ~FloatingPointMode() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }

 private:
  uint64_t saved_;
#endif
};

// A thread keeps its workspace, because page faults would cost a small product more than its sums.
Workspace* ThreadWorkspace() {
  thread_local std::unique_ptr<Workspace> space;
  if (!space) space.reset(new (std::nothrow) Workspace);
  return space.get();
}

}  // namespace

int64_t Job::WorkersFor(double work, int64_t threads) {
  return std::max<int64_t>(1, std::min<double>(threads, work / kWorkPerThread));
}

void Job::SetTasks(int64_t tasks, int64_t workers) {
  tasks_ = tasks;
  workers_ = std::clamp<int64_t>(tasks, 1, workers);
}

bool Job::Work() {
  int64_t task = taken_++;
  if (task >= tasks_) return tasks_ == 0;

  [[maybe_unused]] const FloatingPointMode mode;
  Workspace* space = ThreadWorkspace();
  if (space) {
    space->held_row = -1;
  } else {
    out_of_memory_ = true;
  }
  int64_t count = 0;
  for (; task < tasks_; task = taken_++, ++count) {
    if (space) Run(task, *space);
  }
  if ((finished_ += count) < tasks_) return false;
  Complete();
  return true;
}

ProductJob::ProductJob(const Problem& problem, const Variant& variant, int64_t threads)
    : problem_(problem), variant_(variant) {
  const Problem& p = problem_;
  if (p.group_sizes) {
    int64_t row = 0;
    for (int64_t group = 0; group < p.batch; ++group) {
      const int64_t rows = std::clamp<int64_t>(p.group_sizes[group], 0, p.m - row);
      AddBands(group, row, rows);
      row += rows;
    }
    const int64_t row_bytes = p.n * (p.out_type == Type::kFloat32 ? 4 : 2);
    std::memset(static_cast<char*>(p.out) + row * row_bytes, 0, (p.m - row) * row_bytes);
  } else if (p.b.batched) {
    for (int64_t entry = 0; entry < p.batch; ++entry) AddBands(entry, entry * p.m, p.m);
  } else {
    AddBands(0, 0, p.batch * p.m);
  }

  double work = 0;
  for (const Band& band : bands_) work += (band.rows + kDecodeCost) * p.n * p.k;
  const int64_t workers = WorkersFor(work, threads), bands = bands_.size();
  const int64_t each = p.transposed ? kTransposedTilesPerThread : kTilesPerThread;
  const int64_t wanted = workers == 1 ? 1 : CeilDiv(workers * each, bands);
  // A transposed tile must start at a multiple of four scales: see `PackedMatrix::Scales`.
  const int64_t step = p.transposed ? 4 * BlockSize(Type::kMxfp4) : Tile::kColumnStep;
  tile_columns_ = RoundUp(CeilDiv(p.n, std::max(wanted, CeilDiv(p.n, Tile::kMaxColumns))), step);
  tiles_per_band_ = CeilDiv(p.n, tile_columns_);
  SetTasks(bands * tiles_per_band_, workers);
}

void ProductJob::AddBands(int64_t matrix, int64_t row, int64_t rows) {
  for (int64_t left = CeilDiv(rows, Tile::kMaxRows); left > 0; --left) {
    const int64_t share = CeilDiv(rows, left);
    bands_.push_back({matrix, row, share});
    row += share;
    rows -= share;
  }
}

void ProductJob::Run(int64_t task, Workspace& space) {
  const Band& band = bands_[task / tiles_per_band_];
  const int64_t column = task % tiles_per_band_ * tile_columns_;
  const int64_t columns = std::min(tile_columns_, problem_.n - column);
  variant_.compute(problem_, {band.matrix, band.row, band.rows, column, columns}, space);
}

QuantizeJob::QuantizeJob(const Quantization& q, const Variant& variant, int64_t threads)
    : problem_(q),
      variant_(variant),
      patch_rows_(Patch::kRows),
      patch_blocks_(Patch::kK / BlockSize(q.format)),
      maxima_(q.codes ? 0
                      : 1 + (q.batch - 1) * q.global_matrix_stride +
                            (q.rows - 1) * q.global_row_stride) {
  if (q.transposed) {
    // Finding maxima writes no codes, so its patches may follow the input's memory order.
    patch_rows_ = q.codes ? Patch::kTransposedRows : Patch::kK;
    patch_blocks_ = (q.codes ? Patch::kTransposedK : Patch::kRows) / BlockSize(q.format);
  }
  const int64_t workers = WorkersFor(kQuantizeCost * q.batch * q.rows * q.k, threads);
  const int64_t across = CeilDiv(q.k, patch_blocks_ * BlockSize(q.format));
  const auto tasks = [&] { return q.batch * CeilDiv(q.rows, patch_rows_) * across; };
  while (patch_rows_ > 64 && tasks() < 2 * workers) patch_rows_ /= 2;
  SetTasks(tasks(), workers);
}

void QuantizeJob::Run(int64_t task, Workspace& space) {
  const Quantization& q = problem_;
  const int64_t blocks = CeilDiv(q.k, BlockSize(q.format));
  const int64_t across = CeilDiv(blocks, patch_blocks_), down = CeilDiv(q.rows, patch_rows_);
  const int64_t row = task / across % down * patch_rows_, block = task % across * patch_blocks_;
  const Patch patch = {task / across / down, row, std::min(row + patch_rows_, q.rows), block,
                       std::min(block + patch_blocks_, blocks)};
  q.codes ? variant_.quantize(q, patch, space) : variant_.find_maxima(q, patch, maxima_.data());
}

void QuantizeJob::Complete() {
  // The lower limits keep the quantiser's reciprocals finite.
  const bool is_fp8 = problem_.format == Type::kFp8;
  const float top = is_fp8 ? 448 : 6 * 448, least = is_fp8 ? 0x1p-126f : 0x1p-120f;
  for (size_t i = 0; i < maxima_.size(); ++i) {
    const uint32_t bits = maxima_[i];
    const float scale = bits == 0 ? 1 : std::max(FloatOf(bits) / top, least);
    problem_.global[i] = bits < 0x7F800000 ? scale : FloatOf(0x7FC00000);
  }
}

DequantizeJob::DequantizeJob(const Problem& p, bool transposed, const Variant& variant,
                             int64_t threads)
    : problem_(p),
      variant_(variant),
      transposed_(transposed),
      tile_rows_(transposed ? Tile::kMaxColumns : CeilDiv(kDequantizeTaskElements, p.k)),
      tile_k_(transposed ? kDequantizeTaskElements / Tile::kMaxColumns : p.k) {
  SetTasks(p.batch * CeilDiv(p.n, tile_rows_) * CeilDiv(p.k, tile_k_),
           WorkersFor(kDequantizeCost * p.batch * p.n * p.k, threads));
}

void DequantizeJob::Run(int64_t task, Workspace& space) {
  const Problem& p = problem_;
  const int64_t down = CeilDiv(p.n, tile_rows_), across = CeilDiv(p.k, tile_k_);
  const int64_t row = task / across % down * tile_rows_, k = task % across * tile_k_;
  const Tile tile = {task / across / down, row, std::min(tile_rows_, p.n - row), k,
                     std::min(tile_k_, p.k - k)};
  variant_.dequantize(p, tile, transposed_, space);
}

}  // namespace jax_fp4::cpu
