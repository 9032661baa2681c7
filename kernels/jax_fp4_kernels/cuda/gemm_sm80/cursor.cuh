// A warp's position in its CTA's sequence of tiles.
//
// It is needed only between tiles, and a large tile's main loop has no registers to spare for it.
// All lanes hold the same state, so PARKS_CURSORS packs it into one register during the main loop,
// with one word in each lane. The compiler would otherwise spill it to local memory.
#pragma once
#include "cuda/common/schedule.cuh"
#include "cuda/gemm_sm80/config.cuh"

// The whole warp must call every method together.
class Cursor {
 public:
  __device__ explicit Cursor(const TileScheduler<Tiles<>>& scheduler) : scheduler(scheduler) {
    park();
  }

  // Moves to the next tile, or returns false if there is none.
  __device__ bool next() {
    restore();
    if (!scheduler.next(work)) return false;
    park();
    return true;
  }

  // Call this before using the two fields below, if a main loop has run since `next`.
  __device__ void restore() { move_state<false>(); }

  TileScheduler<Tiles<>> scheduler;
  Work work{};

 private:
  __device__ void park() { move_state<true>(); }

  // Moves the state into the lanes of `parked`, or back out of them.
  template <bool kParks>
  __device__ void move_state() {
    static_assert(SCHEDULE == stream_k, "the other schedules have more state");
    if (!PARKS_CURSORS) return;
    const u32 own = kParks ? read_lane_id() : 0;
    move<kParks>(own, 0, scheduler.stages_per_cta, scheduler.tile, scheduler.same_rows,
                 work.rows.matrix, work.rows.first, work.rows.count, work.part, work.first_column,
                 work.first_stage, work.end_stage);
    // If the loop over tiles ends on the result of a shuffle, ptxas treats all of it as divergent.
    // It does that to a grouped product's loop anyway, so only those products pack these fields.
    if (GROUPED) move<kParks>(own, 10, scheduler.left, scheduler.stage);
  }

  // Moves each word to or from its own lane, starting at `lane`.
  template <bool kParks, class Word, class... Rest>
  __device__ void move(u32 own, u32 lane, Word& word, Rest&... rest) {
    if (kParks)
      parked = own == lane ? u32(word) : parked;
    else
      word = __shfl_sync(~0u, parked, lane);
    if constexpr (sizeof...(rest) > 0) move<kParks>(own, lane + 1, rest...);
  }

  u32 parked = 0;
};
