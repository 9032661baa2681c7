#include "ffi/cpu/job.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jax_fp4::cpu {
namespace {

// Decoding a weight takes about as long as this many multiply-adds.
constexpr double kDecodeCost = 2;
// Waking a thread pays from about this many multiply-adds, some 25 microseconds' worth.
constexpr double kWorkPerThread = 1.5e6;
// Enough that a thread which starts late, or is interrupted, holds up little.
constexpr int64_t kTilesPerThread = 8;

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

// Kept for the thread's life: fresh pages would cost a small product more than its arithmetic.
Workspace* ThreadWorkspace() {
  thread_local std::unique_ptr<Workspace> space;
  if (!space) space.reset(new (std::nothrow) Workspace);
  return space.get();
}

}  // namespace

Job::Job(const Problem& problem, const Variant& variant, int64_t threads)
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
  workers_ = std::max<int64_t>(1, std::min<double>(threads, work / kWorkPerThread));

  const int64_t bands = bands_.size();
  const int64_t wanted = workers_ == 1 ? 1 : CeilDiv(workers_ * kTilesPerThread, bands);
  tile_columns_ =
      RoundUp(CeilDiv(p.n, std::max(wanted, CeilDiv(p.n, Tile::kMaxColumns))), Tile::kColumnStep);
  tiles_per_band_ = CeilDiv(p.n, tile_columns_);
  tiles_ = bands * tiles_per_band_;
  workers_ = std::clamp<int64_t>(tiles_, 1, workers_);
}

void Job::AddBands(int64_t matrix, int64_t row, int64_t rows) {
  for (int64_t left = CeilDiv(rows, Tile::kMaxRows); left > 0; --left) {
    const int64_t share = CeilDiv(rows, left);
    bands_.push_back({matrix, row, share});
    row += share;
    rows -= share;
  }
}

bool Job::Work() {
  int64_t index = taken_++;
  if (index >= tiles_) return tiles_ == 0;

  [[maybe_unused]] const FloatingPointMode mode;
  Workspace* space = ThreadWorkspace();
  if (space) {
    space->held_row = -1;
  } else {
    out_of_memory_ = true;
  }
  int64_t count = 0;
  for (; index < tiles_; index = taken_++, ++count) {
    const Band& band = bands_[index / tiles_per_band_];
    const int64_t column = index % tiles_per_band_ * tile_columns_;
    const Tile tile = {band.matrix, band.row, band.rows, column,
                       std::min(tile_columns_, problem_.n - column)};
    if (space) variant_.compute(problem_, tile, *space);
  }
  return (finished_ += count) == tiles_;
}

}  // namespace jax_fp4::cpu
