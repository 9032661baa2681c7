// Decoding that pairs neighbouring codes, so that activations need no reordering.
//
// `prmt` looks four codes up in a table of eight bytes, and gives zero for those whose top bit is
// set. Two such tables, one for each sign, make the byte 64 + 8 * value. Under a fixed high byte
// that is a 16-bit float which is linear in the value, and one fused multiply-add takes the bias
// off and applies the block scale. It is exact, since the scale times the bias is, and so is the
// result. In bfloat16 that holds for every scale.
#pragma once
#include "cuda/common/numbers.cuh"

// As `shortfall`.
template <Dtype kType>
__device__ constexpr float lookup_shortfall(Dtype format) {
  return kType == bfloat16 ? 32.f : format == nvfp4 ? 128.f : 8.f;
}

// Make it outside the main loop.
template <Dtype kType>
class Lookup {
 public:
  // The four codes in the low half of `codes`, as two biased pairs.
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
  // An instruction has room for one constant.
  const u32 positive = keep_uniform(0x4C484440), negative = keep_uniform(0x34383C40);
  const u32 high_byte = keep_uniform(kType == bfloat16 ? 0x3F : 0x3C);
};

// The multipliers of biased pairs, for the two scales in bytes `2 * half` onwards of a word. In
// float16 an E8M0 scale gives zero unless it folds.
template <Dtype kFormat, Dtype kType>
__device__ inline u32 lookup_multipliers(u32 word, int half) {
  if (kFormat == nvfp4 && kType == float16) return e4m3_to_halves(word >> 16 * half & 0x7F7F);
  const u32 spread = permute(word, 0, half ? 0x4342 : 0x4140);
  if (kType == float16) {
    const u32 low = e8m0_multiplier<float16>(spread & 0xFF);
    return multiply<float16>(low | e8m0_multiplier<float16>(spread >> 16) << 16, 0x20002000);
  }
  if (kFormat == mxfp4) return spread << 7;  // NaN reads as infinity, which the bias makes NaN.
  // Times 2^120. NaN reads as 480, which alone overflows when it is 1.125 * 2^119 times more.
  const u32 values = multiply(spread << 4 & 0x07F007F0, 0x7B807B80);
  return multiply_add(multiply(values, 0x7B107B10), 0, values);
}

// Two blocks' scales, as they apply to biased pairs.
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
