#include "runtime.h"

#include <fenv.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// These two mirror the structures in execute.py.
struct Buffer {
  const char *name, *start;
  Bits nbytes;
  bool is_writable;
};

struct Launch {
  void (*kernel)(void* const* arguments, const unsigned* sizes);
  void* const* arguments;
  const unsigned* sizes;
  dim3 grid;
  unsigned threads, shared_bytes;
  const Buffer* buffers;  // in the order of their addresses, with `margin` bytes around each
  unsigned buffer_count, margin;
};

namespace {

constexpr unsigned kMaxThreads = 1024, kStackBytes = 256 * 1024;
constexpr unsigned kStaticStart = 1024, kDynamicStart = kStaticStart + kStaticSharedBytes;
constexpr unsigned kRoundsPerTurn = 1000;  // A warp that polls must not starve the others.
constexpr unsigned kMaxTurns = 2000;       // A block that takes more is taken to poll for ever.

struct Thread {
  jmp_buf context;
  bool is_started, is_done;
};

struct Warp {
  unsigned running, waiting;
  void* requests[32];
  void (*combines[32])(void* const*);
};

struct Barrier {
  unsigned arrived, generation;
};

const Launch* launch;
Thread threads[kMaxThreads];
alignas(16) char stacks[kMaxThreads][kStackBytes];
Warp warps[kMaxThreads / 32];
Barrier barriers[16];
unsigned running;
bool progress;
jmp_buf scheduler, failure;
char message[512];
alignas(1024) char shared[kDynamicStart + 512 * 1024];

void run_thread() {
  launch->kernel(launch->arguments, launch->sizes);
  threads[threadIdx.x].is_done = progress = true;
  warps[threadIdx.x / 32].running &= ~(1u << threadIdx.x % 32), --running;
  _longjmp(scheduler, 1);
}

// Threads start with setcontext and then switch with _longjmp, which makes no system call.
__attribute__((noinline)) void resume(unsigned index) {
  threadIdx.x = index;
  Thread& thread = threads[index];
  if (_setjmp(scheduler)) return;
  if (thread.is_started) _longjmp(thread.context, 1);
  thread.is_started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = stacks[index], .ss_size = kStackBytes};
  makecontext(&start, run_thread, 0);
  setcontext(&start);
}

// Returns whether the warp got any further.
bool run_warp(unsigned warp) {
  for (unsigned round = 0; round < kRoundsPerTurn; ++round) {
    progress = false;
    for (unsigned i = 32 * warp; i < 32 * warp + 32 && i < blockDim.x; ++i)
      if (!threads[i].is_done) resume(i);
    if (!progress) return round > 0;
  }
  return true;
}

void run_block() {
  memset(shared, 0xFF, kDynamicStart + launch->shared_bytes);
  memset(warps, 0, sizeof warps), memset(barriers, 0, sizeof barriers);
  running = blockDim.x;
  for (unsigned i = 0; i < blockDim.x; ++i) {
    threads[i].is_started = threads[i].is_done = false;
    warps[i / 32].running |= 1u << i % 32;
  }
  for (unsigned turn = 0; running > 0; ++turn) {
    bool has_moved = false;
    for (unsigned warp = 0; 32 * warp < blockDim.x; ++warp) has_moved |= run_warp(warp);
    if (!has_moved || turn == kMaxTurns) fail("deadlock: %u threads wait for ever", running);
  }
}

void run_grid() {
  if (launch->threads > kMaxThreads) fail("a block has %u threads", launch->threads);
  gridDim = launch->grid, blockDim = {launch->threads, 1, 1};
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
}

}  // namespace

void fail(const char* format, ...) {
  const int used = snprintf(message, sizeof message, "block (%u, %u, %u), thread %u: ", blockIdx.x,
                            blockIdx.y, blockIdx.z, threadIdx.x);
  va_list values;
  va_start(values, format);
  vsnprintf(message + used, sizeof message - used, format, values);
  va_end(values);
  _longjmp(failure, 1);
}

void yield() {
  if (!_setjmp(threads[threadIdx.x].context)) _longjmp(scheduler, 1);
}

void note_progress() { progress = true; }

void in_warp(unsigned mask, void* request, void (*combine)(void* const*)) {
  Warp& warp = warps[threadIdx.x / 32];
  const unsigned lane = threadIdx.x % 32;
  if (!(mask >> lane & 1)) fail("a lane is not in the mask of its own warp collective");
  warp.requests[lane] = request, warp.combines[lane] = combine, warp.waiting |= 1u << lane;
  progress = true;
  while (mask & warp.running & ~warp.waiting) {
    yield();
    if (!(warp.waiting >> lane & 1)) return;  // Another lane has completed the collective.
  }
  void* requests[32] = {};
  for (unsigned i = 0; i < 32; ++i) {
    if (!((mask & warp.waiting) >> i & 1)) continue;
    if (warp.combines[i] != combine) fail("a warp's lanes wait in different collectives");
    requests[i] = warp.requests[i];
  }
  combine(requests);
  warp.waiting &= ~mask, progress = true;
}

unsigned gather(unsigned mask, Bits value, Bits (&values)[32]) {
  struct Request {
    Bits value, *values;
    unsigned lanes;
  } mine{value, values};
  in_warp(mask, &mine, [](void* const* requests) {
    Bits all[32] = {};
    unsigned lanes = 0;
    for (unsigned i = 0; i < 32; ++i)
      if (requests[i]) all[i] = static_cast<Request*>(requests[i])->value, lanes |= 1u << i;
    for (unsigned i = 0; i < 32; ++i)
      if (auto* each = static_cast<Request*>(requests[i]))
        memcpy(each->values, all, sizeof all), each->lanes = lanes;
  });
  return mine.lanes;
}

void barrier(unsigned id, unsigned count, bool waits) {
  Barrier& state = barriers[id];
  const unsigned generation = state.generation;
  ++state.arrived, progress = true;
  while (state.generation == generation) {
    if (state.arrived >= (count ? count : running)) {
      state = {0, generation + 1}, progress = true;
    } else if (waits) {
      yield();
    } else {
      return;
    }
  }
}

char* shared_origin() { return shared; }
char* static_shared() { return shared + kStaticStart; }
char* dynamic_shared() { return shared + kDynamicStart; }

void check_access(const void* pointer, Bits nbytes, bool is_write) {
  const char* start = static_cast<const char*>(pointer);
  const char* verb = is_write ? "writes" : "reads";
  if (!start) fail("%s through a null pointer", verb);
  if (start >= shared && start < shared + sizeof shared) {
    if (start < static_shared() || start + nbytes > dynamic_shared() + launch->shared_bytes)
      fail("%s outside shared memory", verb);
    return;
  }
  const Buffer *buffer = launch->buffers, *last = buffer + launch->buffer_count - 1;
  if (start < buffer->start - launch->margin) return;
  if (start >= last->start + last->nbytes + launch->margin) return;
  while (buffer < last && start >= buffer->start + buffer->nbytes + launch->margin) ++buffer;
  if (start < buffer->start || start + nbytes > buffer->start + buffer->nbytes)
    fail("%s %llu bytes at offset %td of `%s`, which has %llu", verb, nbytes, start - buffer->start,
         buffer->name, buffer->nbytes);
  if (is_write && !buffer->is_writable) fail("writes to the input `%s`", buffer->name);
}

}  // namespace emulator

// Returns null, or why the launch failed.
extern "C" const char* emulator_launch(const emulator::Launch* launch) {
  emulator::launch = launch;
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);  // XLA's threads flush subnormals to zero.
  const char* volatile result = emulator::message;
  if (!_setjmp(emulator::failure)) emulator::run_grid(), result = nullptr;
  fesetenv(&callers);
  return result;
}

// Kernels are built with GCC's sanitizers, which call these for each access through a pointer.
#define CHECKS(suffix, nbytes, ...)                                              \
  extern "C" void __asan_load##suffix##_noabort(void* pointer, ##__VA_ARGS__) {  \
    emulator::check_access(pointer, nbytes, false);                              \
  }                                                                              \
  extern "C" void __asan_store##suffix##_noabort(void* pointer, ##__VA_ARGS__) { \
    emulator::check_access(pointer, nbytes, true);                               \
  }
CHECKS(1, 1)
CHECKS(2, 2)
CHECKS(4, 4)
CHECKS(8, 8)
CHECKS(16, 16)
CHECKS(N, nbytes, size_t nbytes)

extern "C" void __asan_handle_no_return() {}
extern "C" void __asan_before_dynamic_init() {}
extern "C" void __asan_after_dynamic_init() {}

struct SourceLocation {
  const char* file;
  unsigned line;
};

extern "C" void __ubsan_handle_type_mismatch_v1(const SourceLocation* at) {
  emulator::fail("misaligned access at %s:%u", at->file, at->line);
}
