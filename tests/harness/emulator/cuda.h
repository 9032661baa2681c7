// CUDA C++ for g++: the qualifiers, vector types and intrinsics that kernels use.
//
// It includes almost no standard header, so that a kernel compiles in a fraction of a second.
#pragma once
#include "instructions.h"

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __align__(n) __attribute__((aligned(n)))

#define VECTORS(name, T)                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(uint, unsigned)
VECTORS(int, int)
VECTORS(float, float)
#undef VECTORS

// Arithmetic. The approximate intrinsics are as accurate as the C library's functions.

extern "C" {
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float);
float sinf(float), cosf(float), tanhf(float), erff(float), erfcf(float), sqrtf(float);
float fabsf(float), floorf(float), ceilf(float), rintf(float), roundf(float), truncf(float);
float powf(float, float), fminf(float, float), fmaxf(float, float), copysignf(float, float);
float nextafterf(float, float), fmaf(float, float, float);
}

template <class A, class B>
constexpr auto min(A a, B b) {
  using T = decltype(a + b);
  return T(b) < T(a) || a != a ? T(b) : T(a);
}
template <class A, class B>
constexpr auto max(A a, B b) {
  using T = decltype(a + b);
  return T(b) > T(a) || a != a ? T(b) : T(a);
}

inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline bool isnan(float x) { return __builtin_isnan(x); }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline float rsqrtf(float x) { return 1 / __builtin_sqrt(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a * (fabsf(b) > 0x1p126f ? 0 : 1 / b); }
inline float __fmul_ru(float a, float b) {
  const float nearest = a * b;
  return nearest < double(a) * b ? nextafterf(nearest, __builtin_inff()) : nearest;
}
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  return ptx::permute(low, high, selector & 0x7777);
}
inline unsigned __vmaxu2(unsigned a, unsigned b) {
  return max(a >> 16, b >> 16) << 16 | max(a & 0xFFFF, b & 0xFFFF);
}
inline unsigned __vminu2(unsigned a, unsigned b) { return ~__vmaxu2(~a, ~b); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned n) {
  return (ptx::Bits(high) << 32 | low) << n % 32 >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned n) {
  return (ptx::Bits(high) << 32 | low) >> n % 32;
}

// Memory. Threads never run at the same time, so atomics are plain operations.

template <class T>
T __ldg(const T* at) {
  return *at;
}
template <class T>
T __ldcg(const T* at) {
  return *at;
}
template <class T>
T __ldcs(const T* at) {
  return *at;
}
template <class T>
void __stcg(T* at, T value) {
  *at = value;
}
template <class T, class U>
T atomicAdd(T* at, U value) {
  const T old = *at;
  return *at += value, old;
}
inline void __threadfence() {}

inline ptx::Bits __cvta_generic_to_shared(const void* pointer) {
  return static_cast<const char*>(pointer) - emulator::shared_origin();
}
inline void* __cvta_shared_to_generic(ptx::Bits address) {
  return emulator::shared_origin() + address;
}

// Synchronisation and warp collectives.

namespace emulator {

// The `value` of lane `source`, or this lane's own if there is no such lane.
template <class T>
T shuffle(unsigned mask, T value, unsigned source) {
  Bits values[32];
  const unsigned lanes = gather(mask, ptx::read_operand(value), values);
  if (source < 32 && lanes >> source & 1) ptx::write_operand(value, values[source]);
  return value;
}

// Folds `step(result, lane, that lane's value)` over the lanes that take part.
template <class Step>
unsigned fold(unsigned mask, unsigned value, unsigned result, Step step) {
  Bits values[32];
  const unsigned lanes = gather(mask, value, values);
  for (unsigned i = 0; i < 32; ++i)
    if (lanes >> i & 1) result = step(result, i, unsigned(values[i]));
  return result;
}

}  // namespace emulator

inline void __syncthreads() { emulator::barrier(0, 0, true); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::shuffle(mask, 0, 0); }

template <class T>
auto __shfl_sync(unsigned mask, T value, unsigned lane) {
  return emulator::shuffle(mask, +value, lane % 32);
}
template <class T>
auto __shfl_xor_sync(unsigned mask, T value, unsigned bits) {
  return emulator::shuffle(mask, +value, threadIdx.x % 32 ^ bits);
}
template <class T>
auto __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  return emulator::shuffle(mask, +value, threadIdx.x % 32 - distance);
}
template <class T>
auto __shfl_down_sync(unsigned mask, T value, unsigned distance) {
  return emulator::shuffle(mask, +value, threadIdx.x % 32 + distance);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  return emulator::fold(mask, vote, 0, [](auto all, auto lane, auto x) { return all | x << lane; });
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline bool __all_sync(unsigned mask, bool vote) { return !__ballot_sync(mask, !vote); }
inline unsigned __match_any_sync(unsigned mask, unsigned value) {
  return emulator::fold(mask, value, 0, [value](auto all, auto lane, auto x) {
    return all | unsigned(x == value) << lane;
  });
}
inline unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  return emulator::fold(mask, value, 0, [](auto all, auto, auto x) { return max(all, x); });
}
inline unsigned __reduce_min_sync(unsigned mask, unsigned value) {
  return emulator::fold(mask, value, ~0u, [](auto all, auto, auto x) { return min(all, x); });
}
inline unsigned __reduce_add_sync(unsigned mask, unsigned value) {
  return emulator::fold(mask, value, 0, [](auto all, auto, auto x) { return all + x; });
}

// What build.py puts in place of `__shared__`, and after each kernel.

namespace emulator {

static unsigned static_shared_used;

template <class T>
T& allocate_shared() {
  const unsigned start = (static_shared_used + 127) / 128 * 128;
  if ((static_shared_used = start + sizeof(T)) > kStaticSharedBytes)
    fail("static shared memory exceeds %u bytes", kStaticSharedBytes);
  return *reinterpret_cast<T*>(static_shared() + start);
}

// `sizes` has the size of each argument, and then a zero.
template <class... Ts>
void call(void (*kernel)(Ts...), void* const* arguments, const unsigned* sizes) {
  if (!((*sizes++ == sizeof(Ts)) && ...) || *sizes != 0)
    fail("the plan's arguments are not the kernel's parameters");
  ptx::forget_copies();
  struct Call {
    Call(void (*kernel)(Ts...), Ts... values) { kernel(values...); }
  };
  Call{kernel, *static_cast<Ts*>(*arguments++)...};  // Braces evaluate from left to right.
}

}  // namespace emulator
