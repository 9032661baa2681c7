// The machine that emulated kernels run on: threads, barriers, warp collectives and memory checks.
//
// Clusters run one after another, in the order of their indices. Their threads are coroutines. One
// warp runs as far as it can before the next starts, so a missing barrier usually shows as a wrong
// result. Timing and the memory model are not emulated.
#pragma once

struct dim3 {
  unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

using Bits = unsigned long long;

constexpr unsigned kMaxThreads = 1024, kMaxClusterSize = 8;
constexpr unsigned kStaticSharedBytes = 48 * 1024;

// Ends the launch. The message reaches Python as an `EmulationError`.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

// Lets other threads run. A polling loop must call it. Code that ends a wait calls `note_progress`.
void yield();
void note_progress();

// Waits until every running lane in `mask` has called this. One of them then calls `combine` with
// each lane's `request`, or null for a lane that is absent.
void in_warp(unsigned mask, void* request, void (*combine)(void* const* requests));

// Gives each lane in `mask` the `value` of every such lane, and returns the lanes that took part.
unsigned gather(unsigned mask, Bits value, Bits (&values)[32]);

// A named barrier for `count` threads, or for all that still run if `count` is zero.
void barrier(unsigned id, unsigned count, bool waits);

// The two halves of the barrier for all the threads of a cluster that still run.
void cluster_arrive();
void cluster_wait();
unsigned cluster_rank();

// Shared memory is filled with NaN before each block. Addresses in it count from `shared_origin`.
char* shared_origin();
char* shared_origin(unsigned rank);  // of any block in the cluster
char* static_shared();
char* dynamic_shared();

// Fails if an access near a buffer or in shared memory is out of bounds, or changes an input.
void check_access(const void* pointer, Bits nbytes, bool is_write);

}  // namespace emulator
