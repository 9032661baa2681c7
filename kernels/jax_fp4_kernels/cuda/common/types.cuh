// The integer types, and the enumerations whose names the planners pass as the values of macros.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// `Operand.dtype`, or `none` for a buffer that is absent.
enum Dtype { none, bfloat16, float16, float32, mxfp4, nvfp4, fp8 };
enum Layout { plain, blocked, aiter, interleaved };

// The elements of K that share a scale.
__device__ constexpr int block_of(Dtype format) { return format == nvfp4 ? 16 : 32; }

// The scale byte that marks a block as NaN.
__device__ constexpr u32 nan_scale(Dtype format) { return format == mxfp4 ? 0xFF : 0x7F; }
