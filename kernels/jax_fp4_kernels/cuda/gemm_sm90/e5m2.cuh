// Decodes FP4 to E5M2, which holds every code times a power of two exactly, over 27 binades.
#pragma once
#include "cuda/common/numbers.cuh"

// The largest shift. It puts code 1.0 at 2^13, and code 6.0 in E5M2's last binade.
constexpr u32 kTopShift = 26;
constexpr float kUndoTopShift = 0x1p-13f;
// How narrow.cu marks a row whose scales span too many binades.
constexpr u32 kNoCommonScale = 255;

// A lookup table for `prmt`: the E5M2 magnitudes of codes 0 to 3 and of codes 4 to 7, multiplied by
// 2^shift. Code 0 stays zero for any shift.
struct Table {
  u32 small, large;

  __device__ static Table shifted(u32 shift) {
    return {0x0A080400 + shift * 0x04040400, 0x12100E0C + shift * 0x04040404};
  }

  // Decodes eight codes of column `half` of a lane's two into that column's registers of a
  // fragment.
  __device__ void decode(u32 word, u32 (&fragment)[4], int half) const {
    const u32 sizes = word & 0x77777777;
    // Selectors 8 to F fill a byte with the top bit of the byte that they select.
    const u32 even = word << 4;
    // `later` is `sizes >> 16`. A shift would use the same pipe as `prmt`, which is busy.
    u32 later;
    asm("dp2a.lo.u32.u32 %0, %1, 0x100, 0;" : "=r"(later) : "r"(sizes));
    fragment[half] =
        select_bits(0x80808080, permute(even, word, 0xD9C8), permute(small, large, sizes));
    fragment[2 + half] =
        select_bits(0x80808080, permute(even, word, 0xFBEA), permute(small, large, later));
  }
};
