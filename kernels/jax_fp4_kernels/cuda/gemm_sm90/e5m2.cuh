// FP4 codes to E5M2, in which a code times a power of two is exact over 27 binades.
#pragma once
#include "cuda/common/numbers.cuh"

constexpr u32 kTopShift = 26;  // puts code 1.0 at 2^13 and code 6.0 in E5M2's last binade
constexpr float kUndoTopShift = 0x1p-13f;
constexpr u32 kNoCommonScale = 255;  // as narrow.cu marks a row

// The E5M2 magnitudes of codes 0 to 3 and 4 to 7, `shift` binades up, for prmt to look codes up in.
// Code 0 stays zero for any shift.
struct Table {
  u32 small, large;

  __device__ static Table shifted(u32 shift) {
    return {0x0A080400 + shift * 0x04040400, 0x12100E0C + shift * 0x04040404};
  }

  // Eight codes of one row, into its two registers of a fragment.
  __device__ void decode(u32 word, u32 (&fragment)[4], int half) const {
    const u32 sizes = word & 0x77777777;
    const u32 even = word << 4;  // selectors 8 to F spread a byte's top bit
    u32 later;                   // sizes >> 16, off the pipe that prmt keeps busy
    asm("dp2a.lo.u32.u32 %0, %1, 0x100, 0;" : "=r"(later) : "r"(sizes));
    fragment[half] =
        select_bits(0x80808080, permute(even, word, 0xD9C8), permute(small, large, sizes));
    fragment[2 + half] =
        select_bits(0x80808080, permute(even, word, 0xFBEA), permute(small, large, later));
  }
};
