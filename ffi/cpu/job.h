// Cuts a product into tiles, which any number of threads then take in turn. Knows no XLA.

#ifndef JAX_FP4_FFI_CPU_JOB_H_
#define JAX_FP4_FFI_CPU_JOB_H_

#include <atomic>
#include <cstdint>
#include <vector>

#include "ffi/cpu/problem.h"
#include "ffi/cpu/variant.h"

namespace jax_fp4::cpu {

// One thread sums each output, in an order that depends on neither the number of threads nor
// their timing, so results repeat bit for bit.
class Job {
 public:
  // Reads the group sizes, and zeroes the rows beyond the groups.
  Job(const Problem& problem, const Variant& variant, int64_t threads);

  // How many threads are worth waking, the caller's included.
  int64_t workers() const { return workers_; }

  // Computes tiles until all are taken. Returns true in the one call that completes the output;
  // a call that begins after that touches no buffer.
  bool Work();

  // Once complete: whether tiles were skipped because a thread could get no workspace.
  bool out_of_memory() const { return out_of_memory_; }

 private:
  // Output rows that share their weights.
  struct Band {
    int64_t matrix, row, rows;
  };

  void AddBands(int64_t matrix, int64_t row, int64_t rows);

  const Problem problem_;
  const Variant& variant_;
  std::vector<Band> bands_;
  int64_t workers_, tile_columns_, tiles_per_band_, tiles_;
  std::atomic<int64_t> taken_ = 0, finished_ = 0;
  std::atomic<bool> out_of_memory_ = false;
};

}  // namespace jax_fp4::cpu

#endif  // JAX_FP4_FFI_CPU_JOB_H_
