#include "ffi/cpu/problem.h"

#include <algorithm>
#include <cstring>

namespace jax_fp4::cpu {

PackedMatrix::PackedMatrix(Type type, Layout layout, int64_t rows, int64_t k)
    : layout_(layout),
      rows_(rows),
      blocks_(CeilDiv(k, BlockSize(type))),
      row_bytes_(blocks_ * BlockSize(type) / 2) {}

int64_t PackedMatrix::code_bytes() const {
  if (layout_ == Layout::kAiter) return RoundUp(rows_, 16) * RoundUp(row_bytes_, 32);
  return rows_ * row_bytes_;
}

int64_t PackedMatrix::scale_bytes() const {
  if (layout_ == Layout::kBlocked) return RoundUp(rows_, 128) * RoundUp(blocks_, 4);
  if (layout_ == Layout::kAiter) return RoundUp(rows_, 256) * RoundUp(blocks_, 8);
  return rows_ * blocks_;
}

PackedMatrix PackedMatrix::At(const void* codes, const uint8_t* scales, int64_t index) const {
  PackedMatrix matrix = *this;
  matrix.codes_ = static_cast<const uint8_t*>(codes) + index * code_bytes();
  matrix.scales_ = scales + index * scale_bytes();
  return matrix;
}

const uint8_t* PackedMatrix::GatherCodes(int64_t row, int64_t first, int64_t count,
                                         uint8_t* spare) const {
  const int64_t present = std::min(count, row_bytes_ - first);
  if (layout_ == Layout::kAiter) {
    // Tiles of 16 rows by 16 bytes.
    const uint8_t* from = codes_ + row / 16 * 16 * RoundUp(row_bytes_, 32) + row % 16 * 16;
    int64_t i = 0;
    for (; i + 16 <= present; i += 16) std::memcpy(spare + i, from + (first + i) * 16, 16);
    if (i < present) std::memcpy(spare + i, from + (first + i) * 16, present - i);
  } else {
    std::memcpy(spare, codes_ + row * row_bytes_ + first, present);
  }
  std::fill(spare + present, spare + count, 0);
  return spare;
}

const uint8_t* PackedMatrix::GatherScales(int64_t row, int64_t first, int64_t count,
                                          uint8_t* spare) const {
  const int64_t present = std::min(count, blocks_ - first);
  if (layout_ == Layout::kBlocked) {
    // Tiles of 128 rows by 4 scales.
    const uint8_t* from = scales_ + row / 128 * 128 * RoundUp(blocks_, 4) + row % 32 * 16 +
                          row / 32 % 4 * 4 + first * 128;
    int64_t i = 0;
    for (; i + 4 <= present; i += 4) std::memcpy(spare + i, from + i * 128, 4);
    if (i < present) std::memcpy(spare + i, from + i * 128, present - i);
  } else if (layout_ == Layout::kAiter) {
    // Tiles of 32 rows by 8 scales.
    const uint8_t* from =
        scales_ + row / 32 * 32 * RoundUp(blocks_, 8) + row % 16 * 4 + row / 16 % 2;
    for (int64_t i = 0; i < present; ++i) {
      const uint64_t block = first + i;
      spare[i] = from[block / 8 * 256 + block % 4 * 64 + block / 4 % 2 * 2];
    }
  } else {
    std::memcpy(spare, scales_ + row * blocks_ + first, present);
  }
  std::fill(spare + present, spare + count, 0);
  return spare;
}

}  // namespace jax_fp4::cpu
