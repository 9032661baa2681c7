// The kernels, written once with vector extensions. Each instruction set includes this file in an
// unnamed namespace, after <algorithm>, <cstring>, formats.h and variant.h, and after defining:
//
//   kLanes; Floats, Words, Ints   vectors of kLanes float, uint32_t and int32_t
//   kBlockRows, kBlockVectors     the register block of the general kernel
//   kFewRows, FewRowsColumns(m)   the most rows for the few-rows kernel, and how many rows of
//                                 weights it takes at a time
//   Broadcast(x), Fma(a, b, c)
//   DecodeCodes(words)            the E2M1 value of each lane's low four bits, ignoring the rest
//   SpreadNibbles(bytes)          nibble i in the low four bits of lane i
//   WidenBytes(bytes)             byte i in lane i
//   WidenHalves(halves)           16-bit word i in lane i
//   SpreadBytes<n>(bytes)         byte i / n in lane i
//   Transpose(words)              of kLanes vectors, in place

#include "ffi/cpu/rows.inc"

#include "ffi/cpu/many_rows.inc"

#include "ffi/cpu/few_rows.inc"

#include "ffi/cpu/dgrad.inc"

#include "ffi/cpu/quantize.inc"

#include "ffi/cpu/dequantize.inc"

template <Type kFormat>
void ComputeFormat(const Problem& p, const Tile& tile, Workspace& space) {
  if (p.transposed) return ComputeTransposed<kFormat>(p, tile, space);
  if (IsFewRows(p, tile)) return ComputeFewRows<kFormat>(p, tile, space);
  ComputeManyRows<kFormat>(p, tile, space);
}

void Compute(const Problem& p, const Tile& tile, Workspace& space) {
  if (p.b.type == Type::kMxfp4) return ComputeFormat<Type::kMxfp4>(p, tile, space);
  ComputeFormat<Type::kNvfp4>(p, tile, space);
}
