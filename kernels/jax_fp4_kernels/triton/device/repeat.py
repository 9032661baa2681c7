"""Fills a vector with one value that is on the device."""

import triton
import triton.language as tl


@triton.jit
def repeat(out, value, count, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(out + at, tl.load(value), at < count)
