// Decodes FP4 by table lookup. Unlike `decode_word`, it pairs neighbouring codes, so the
// activations can stay in their own order.
//
// `prmt` looks up four codes in a table of eight bytes, and gives zero for a code whose top bit is
// set. Two such tables, one for each sign, give the byte 64 + 8 * value. With a fixed high byte
// above it, that is a 16-bit float which is linear in the value. We call two of them a biased pair.
// One fused multiply-add removes the bias and applies the block scale. It is exact, because both
// the scale times the bias and the result are representable. In bfloat16 that holds for every
// scale.
#pragma once
#include "cuda/common/numbers.cuh"

// The counterpart of `rescale` for weights that are decoded by lookup.
template <Dtype kType>
__device__ constexpr float lookup_rescale(Dtype format) {
  return kType == bfloat16 ? 32.f : format == nvfp4 ? 128.f : 8.f;
}

// Construct this outside the main loop, so that its tables stay in registers.
template <Dtype kType>
class Lookup {
 public:
  // Decodes the four codes in the low half of `codes` to two biased pairs.
  __device__ void four(u32 codes, u32* pairs) const {
    const u32 bytes =
        permute(positive, 0x70605850, codes) + permute(negative, 0x10202830, codes ^ 0x8888);
    pairs[0] = permute(bytes, high_byte, 0x4140), pairs[1] = permute(bytes, high_byte, 0x4342);
  }

  // Eight codes in thirteen instructions. `pairs[i]` is (code 2 i, code 2 i + 1).
  __device__ void eight(u32 codes, u32 (&pairs)[4]) const {
    four(codes, pairs), four(codes >> 16, pairs + 2);
  }

 private:
  // An instruction can hold only one immediate, so the other halves of the tables need registers.
  const u32 positive = keep_uniform_in_register(0x4C484440),
            negative = keep_uniform_in_register(0x34383C40);
  const u32 high_byte = keep_uniform_in_register(kType == bfloat16 ? 0x3F : 0x3C);
};

// The multipliers of biased pairs, for the two scales in the low or high `half` of a word. In
// float16, an E8M0 scale gives zero unless `folds_into_half` accepts it.
template <Dtype kFormat, Dtype kType>
__device__ inline u32 lookup_multipliers(u32 word, int half) {
  if (kFormat == nvfp4 && kType == float16) return e4m3_to_halves(word >> 16 * half & 0x7F7F);
  const u32 spread = permute(word, 0, half ? 0x4342 : 0x4140);
  if (kType == float16) {
    const u32 low = e8m0_multiplier<float16>(spread & 0xFF);
    return multiply<float16>(low | e8m0_multiplier<float16>(spread >> 16) << 16, 0x20002000);
  }
  // A NaN scale becomes infinity here, and then NaN when the bias is subtracted.
  if (kFormat == mxfp4) return spread << 7;
  // Multiply by 2^120. The NaN byte becomes 480, the only value that overflows when multiplied by
  // 1.125 * 2^119. Adding zero times that product turns it into NaN.
  const u32 values = multiply(spread << 4 & 0x07F007F0, 0x7B807B80);
  return multiply_add(multiply(values, 0x7B107B10), 0, values);
}

// The scales of two blocks, in the form that applies them to biased pairs.
template <Dtype kType>
struct Scaling {
  u32 multipliers, addends;

  __device__ explicit Scaling(u32 multipliers)
      : multipliers(multipliers),
        addends(multiply<kType>(multipliers, kType == bfloat16 ? 0xBF40BF40 : 0xBC40BC40)) {}

  __device__ u32 apply(u32 pair, int half) const {
    return multiply_add<kType>(pair, both_halves(multipliers, half), both_halves(addends, half));
  }
};
