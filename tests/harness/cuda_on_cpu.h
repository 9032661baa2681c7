// Just enough of CUDA to run the conversion kernels on a CPU.
//
// Thread blocks run one after another. Their threads are coroutines that yield while they wait at
// a shuffle or a barrier. This checks indexing and arithmetic, not timing or races.
#include <stdlib.h>
#include <ucontext.h>

#include <utility>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define fabsf __builtin_fabsf
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define fmaf __builtin_fmaf
#define floorf __builtin_floorf
#define copysignf __builtin_copysignf

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
static struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmul_ru(float a, float b) {
  const float nearest = a * b;
  return nearest < double(a) * b ? __builtin_nextafterf(nearest, __builtin_inff()) : nearest;
}
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return picked;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, int n) {
  return high << n | low >> (32 - n);
}

namespace emulator {

struct Thread {
  ucontext_t context;
  unsigned shuffles, barriers, offered[64];
  bool done;
  char stack[32768];
};
static Thread threads[1024];
static ucontext_t scheduler;
static void (*body)();
static void** arguments;
static bool progress;

inline void wait_until(const unsigned& count, unsigned wanted) {
  progress = true;
  while (count < wanted) swapcontext(&threads[threadIdx.x].context, &scheduler);
}

inline void enter() {
  body();
  threads[threadIdx.x].done = progress = true;
}

// False if the block's threads wait for one another for ever.
inline bool run_block() {
  for (unsigned i = 0; i < blockDim.x; ++i) {
    Thread& thread = threads[i];
    thread.shuffles = thread.barriers = thread.done = 0;
    getcontext(&thread.context);
    thread.context.uc_stack = {.ss_sp = thread.stack, .ss_size = sizeof thread.stack};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, enter, 0);
  }
  for (;;) {
    bool waiting = progress = false;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      if (!threads[threadIdx.x].done) swapcontext(&scheduler, &threads[threadIdx.x].context);
      waiting |= !threads[threadIdx.x].done;
    }
    if (!waiting || !progress) return !waiting;
  }
}

template <auto kernel, class... Ts, size_t... i>
void call(void (*)(Ts...), std::index_sequence<i...>) {
  kernel(*static_cast<Ts*>(arguments[i])...);
}

// 0 on success, 1 if the arguments' sizes are not the kernel's, 2 on a deadlock.
template <auto kernel, class... Ts>
int launch(void (*)(Ts...), unsigned blocks, unsigned block, void** values, const unsigned* sizes) {
  if (!((*sizes++ == sizeof(Ts)) && ...) || *sizes != 0) return 1;
  gridDim.x = blocks, blockDim.x = block, arguments = values;
  body = [] { call<kernel>(kernel, std::index_sequence_for<Ts...>()); };
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (!run_block()) return 2;
  }
  return 0;
}

}  // namespace emulator

inline unsigned __shfl_xor_sync(unsigned, unsigned value, unsigned distance) {
  using namespace emulator;
  Thread &self = threads[threadIdx.x], &other = threads[threadIdx.x ^ distance];
  const unsigned turn = self.shuffles++;
  self.offered[turn % 64] = value;
  wait_until(other.shuffles, turn + 1);
  return other.offered[turn % 64];
}

inline void __syncthreads() {
  using namespace emulator;
  const unsigned turn = ++threads[threadIdx.x].barriers;
  for (unsigned i = 0; i < blockDim.x; ++i) wait_until(threads[i].barriers, turn);
}

#define EXPORT(kernel)                                                                            \
  extern "C" int launch_##kernel(unsigned blocks, unsigned block, void** args, unsigned* sizes) { \
    return emulator::launch<kernel>(kernel, blocks, block, args, sizes);                          \
  }
