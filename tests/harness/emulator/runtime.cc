#include "runtime.h"

#include <fenv.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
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
  unsigned cluster, threads, shared_bytes;  // Clusters lie along x.
  const Buffer* buffers;  // in the order of their addresses, with `margin` bytes around each
  unsigned buffer_count, margin;
};

namespace {

constexpr unsigned kStackBytes = 256 * 1024;
// Dynamic shared memory comes first, because wgmma's descriptors hold only 18 bits of an address.
constexpr unsigned kDynamicStart = 1024, kStaticStart = 256 * 1024;
constexpr unsigned kRoundsPerTurn = 1000;  // A warp that polls must not starve the others.
constexpr unsigned kMaxFullTurns = 20000;  // A cluster that takes more is polling for ever.
constexpr unsigned kSharedBytes = kStaticStart + kStaticSharedBytes;

struct Thread {
  jmp_buf context;
  bool is_started, is_done;
  unsigned cluster_generation;
};

struct Warp {
  unsigned running, waiting;
  void* requests[32];
  void (*combines[32])(void* const*);
};

struct Barrier {
  unsigned arrived, generation;
};

struct Block {
  Thread threads[kMaxThreads];
  Warp warps[kMaxThreads / 32];
  Barrier barriers[16];
  unsigned running;
  char saved_shared[kSharedBytes];  // while another block of the cluster runs
};

const Launch* launch;
Block blocks[kMaxClusterSize], *block = blocks;
Barrier cluster_barrier;
unsigned running_in_cluster, full_turns;
bool progress;
jmp_buf scheduler, failure;
char message[512];
alignas(1024) char shared[kSharedBytes];
char* const stacks = static_cast<char*>(
    mmap(nullptr, Bits(kMaxClusterSize) * kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

void run_thread() {
  launch->kernel(launch->arguments, launch->sizes);
  block->threads[threadIdx.x].is_done = progress = true;
  block->warps[threadIdx.x / 32].running &= ~(1u << threadIdx.x % 32);
  --block->running, --running_in_cluster;
  _longjmp(scheduler, 1);
}

// Threads start with setcontext and then switch with _longjmp, which makes no system call.
__attribute__((noinline)) void resume(unsigned index) {
  threadIdx.x = index;
  Thread& thread = block->threads[index];
  if (_setjmp(scheduler)) return;
  if (thread.is_started) _longjmp(thread.context, 1);
  thread.is_started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = stacks + Bits(cluster_rank() * kMaxThreads + index) * kStackBytes;
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, run_thread, 0);
  setcontext(&start);
}

// Returns whether the warp got any further.
bool run_warp(unsigned warp) {
  for (unsigned round = 0; round < kRoundsPerTurn; ++round) {
    progress = false;
    for (unsigned i = 32 * warp; i < 32 * warp + 32 && i < blockDim.x; ++i)
      if (!block->threads[i].is_done) resume(i);
    if (!progress) return round > 0;
  }
  if (++full_turns > kMaxFullTurns) fail("deadlock: a warp polls for ever");
  return true;
}

// Kernels find shared memory at a fixed address, so the blocks of a cluster take turns there.
void switch_to(Block& next) {
  if (block == &next) return;
  memcpy(block->saved_shared, shared, kSharedBytes);
  memcpy(shared, next.saved_shared, kSharedBytes);
  block = &next;
}

void start_block() {
  memset(shared, 0xFF, kSharedBytes);
  memset(block->warps, 0, sizeof block->warps), memset(block->barriers, 0, sizeof block->barriers);
  block->running = blockDim.x;
  for (unsigned i = 0; i < blockDim.x; ++i) {
    block->threads[i].is_started = block->threads[i].is_done = false;
    block->warps[i / 32].running |= 1u << i % 32;
  }
}

void run_cluster(unsigned first) {
  for (unsigned rank = 0; rank < launch->cluster; ++rank) switch_to(blocks[rank]), start_block();
  running_in_cluster = launch->cluster * blockDim.x, full_turns = 0, cluster_barrier = {};
  while (running_in_cluster > 0) {
    bool has_moved = false;
    for (unsigned rank = 0; rank < launch->cluster; ++rank) {
      switch_to(blocks[rank]), blockIdx.x = first + rank;
      for (unsigned warp = 0; 32 * warp < blockDim.x; ++warp) has_moved |= run_warp(warp);
    }
    if (!has_moved) fail("deadlock: %u threads wait for ever", running_in_cluster);
  }
}

void run_grid() {
  if (launch->threads > kMaxThreads || launch->cluster > kMaxClusterSize)
    fail("a cluster has %u blocks of %u threads", launch->cluster, launch->threads);
  gridDim = launch->grid, blockDim = {launch->threads, 1, 1};
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (unsigned first = 0; first < gridDim.x; first += launch->cluster) run_cluster(first);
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
  if (!_setjmp(block->threads[threadIdx.x].context)) _longjmp(scheduler, 1);
}

void note_progress() { progress = true; }

void in_warp(unsigned mask, void* request, void (*combine)(void* const*)) {
  Warp& warp = block->warps[threadIdx.x / 32];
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
  Barrier& state = block->barriers[id];
  const unsigned generation = state.generation;
  ++state.arrived, progress = true;
  while (state.generation == generation) {
    if (state.arrived >= (count ? count : block->running)) {
      state = {0, generation + 1}, progress = true;
    } else if (waits) {
      yield();
    } else {
      return;
    }
  }
}

void cluster_arrive() {
  block->threads[threadIdx.x].cluster_generation = cluster_barrier.generation;
  ++cluster_barrier.arrived, progress = true;
}

void cluster_wait() {
  const unsigned generation = block->threads[threadIdx.x].cluster_generation;
  while (cluster_barrier.generation == generation) {
    if (cluster_barrier.arrived < running_in_cluster) {
      yield();
    } else {
      cluster_barrier = {0, generation + 1}, progress = true;
    }
  }
}

unsigned cluster_rank() { return block - blocks; }

char* shared_origin(unsigned rank) {
  if (rank >= launch->cluster || !blocks[rank].running)
    fail("block %u of the cluster does not run", rank);
  return rank == cluster_rank() ? shared : blocks[rank].saved_shared;
}

char* shared_origin() { return shared; }
char* static_shared() { return shared + kStaticStart; }
char* dynamic_shared() { return shared + kDynamicStart; }

void check_access(const void* pointer, Bits nbytes, bool is_write) {
  const char* start = static_cast<const char*>(pointer);
  const char* verb = is_write ? "writes" : "reads";
  if (!start) fail("%s through a null pointer", verb);
  if (start >= shared && start < shared + sizeof shared) {
    const char* end =
        start < static_shared() ? dynamic_shared() + launch->shared_bytes : shared + kSharedBytes;
    if (start < dynamic_shared() || start + nbytes > end) fail("%s outside shared memory", verb);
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
