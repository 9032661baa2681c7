// Which tiles a persistent block computes: whole ones in waves, and then by Stream-K.
//
// The first tiles go round the BLOCKS whole, wave after wave, so that a wave shares its operands in
// L2. The stages of the others are laid end to end and cut into equal shares:
//
//   tiles   |    0    |    1    |    2    |    3    |
//   shares  |     a      |     b      |     c       |
//
// The block with a tile's first stage owns it. The others meet that tile first and leave their
// accumulators in scratch, and the owner adds them in the order of K (fixup.cuh). schedule.py
// makes the same division for the cost model.
#pragma once
#include "cuda/common/product.cuh"

// A block's part of one tile.
struct Work {
  Tokens tokens;
  int first_row;
  int first_stage, end_stage;
};

// Where each group ends, in tokens and in token tiles. It lies in shared memory.
struct GroupTable {
  static constexpr int kEach = GROUPED ? GROUPS / 32 : 0;
  u32 token_ends[32 * kEach + 1], slot_ends[32 * kEach + 1];  // with a zero in front

  // By one warp, whose lanes take kEach groups each.
  __device__ void build(const Groups& groups) {
    const u32 lane = threadIdx.x % 32, first = lane * kEach, m = groups.m;
    u32 tokens = 0, slots = 0;
#pragma unroll 16
    for (u32 g = first; g < first + kEach; ++g) {
      tokens = min(tokens + (g < groups.count ? groups.size(g) : 0), m);
      token_ends[g + 1] = tokens;
    }
    const u32 before = __shfl_up_sync(~0u, groups.running_sum(tokens), 1) * (lane > 0);
#pragma unroll 16
    for (u32 g = first, start = before; g < first + kEach; ++g) {
      const u32 end = min(before + token_ends[g + 1], m);
      slots += (end - start + TOKENS - 1) / TOKENS;
      token_ends[g + 1] = start = end, slot_ends[g + 1] = slots;
    }
    const u32 slots_before = groups.running_sum(slots) - slots;
#pragma unroll 16
    for (u32 g = first; g < first + kEach; ++g) slot_ends[g + 1] += slots_before;
    if (lane == 0) token_ends[0] = slot_ends[0] = 0;
  }

  __device__ u32 slots() const { return __shfl_sync(~0u, slot_ends[32 * kEach], 0); }

  __device__ int group_of(u32 slot) const {
    int group = 0;
#pragma unroll 8
    for (int i = 0; i < kEach; ++i)
      group += __popc(__ballot_sync(~0u, slot_ends[1 + 32 * i + threadIdx.x % 32] <= slot));
    return group;
  }

  // The first `threads` of every block write the zeros of the rows beyond the groups.
  __device__ void clear_rest(const Product& product, u32 threads) const {
    if (!GROUPED || ROWS != own) return;
    const u64 pitch = u64(product.width()) * kOutBytes / 2;
    for (u64 i = token_ends[32 * kEach] * pitch + (blockIdx.x * threads + threadIdx.x);
         i < product.m * pitch; i += u64(gridDim.x) * threads)
      static_cast<u16*>(product.out)[i] = 0;
  }
};

// The tiles of kTileRows rows by TOKENS tokens. Within a matrix they run through bands of four
// token tiles, so that neighbours share both operands. If kEven, a group's tiles get equal numbers
// of tokens, so that they take equally long where a tile's time follows that number.
template <int kRows, bool kEven = false>
struct Tiles {
  static constexpr int kTileRows = kRows;
  const Product& product;
  const GroupTable& groups;

  __device__ u32 columns() const { return (u32(product.n) + kTileRows - 1) / kTileRows; }
  __device__ u32 count() const {
    return columns() * (GROUPED ? groups.slots() : product.slots * (BATCHED ? product.batch : 1));
  }

  // Sets the work's tokens and rows. Returns whether the next tile only has the next rows. The
  // whole warp must call this together.
  __device__ bool locate(u32 tile, Work& work) const {
    constexpr u32 kBand = 4;
    u32 matrix = 0, first = 0, end = product.m, slots = product.slots;
    if (GROUPED) {
      matrix = groups.group_of(tile / columns());
      const auto uniform = [](u32 value) { return __shfl_sync(~0u, value, 0); };
      const u32 slots_before = uniform(groups.slot_ends[matrix]);
      first = uniform(groups.token_ends[matrix]), end = uniform(groups.token_ends[matrix + 1]);
      slots = (end - first + TOKENS - 1) / TOKENS, tile -= slots_before * columns();
    } else if (BATCHED) {
      matrix = tile / (slots * columns()), tile -= matrix * slots * columns();
    }
    u32 each = TOKENS;
    if (slots > 1) {
      if (kEven) each = (end - first + slots - 1) / slots;
      const u32 band = tile / (kBand * columns()) * kBand, within = tile - band * columns();
      const u32 height = min(kBand, slots - band);
      tile = within / height, first += (band + within - tile * height) * each;
    }
    work.tokens = {int(matrix), int(first), int(min(end - first, each))};
    work.first_row = tile * kTileRows;
    return slots == 1 && tile + 1 < columns();
  }
};

// `Schedule.balance`: every tile whole, Stream-K on the last waves, or equal shares of all tiles.
enum Balance { waves, tail, shares };

// Shares count down, so that an owner waits only for blocks that were started before it.
__device__ inline u32 share_index() { return gridDim.x - 1 - blockIdx.x; }

template <class Tiles>
class Schedule {
  static constexpr int kTileRows = Tiles::kTileRows;

 public:
  // A tile is split only if that shortens a share by more than `fixup_stages`.
  __device__ Schedule(const Tiles& tiles, u32 stages, u32 fixup_stages)
      : tiles(tiles), stages(stages), whole(tiles.count()) {
    if (BALANCE == waves) return;
    const u32 rest = BALANCE == shares || whole < BLOCKS ? whole : BLOCKS + whole % BLOCKS;
    const u32 even = (rest * stages + BLOCKS - 1) / BLOCKS;
    const u32 unsplit = (rest + BLOCKS - 1) / BLOCKS * stages;
    share = even + fixup_stages < unsplit ? even : unsplit;
    if (BALANCE == tail && share == unsplit) return;
    const u32 start = min(share_index() * share, rest * stages);
    left = min(share, rest * stages - start), whole -= rest;
    tile = start / stages, stage = start - tile * stages, tile += whole;
  }

  // Moves `work` on, and returns false once there is none. The whole warp calls this together.
  __device__ bool next(Work& work) {
    const bool is_whole = BALANCE != shares && wave_tile < whole;
    if (!is_whole && (BALANCE == waves || left == 0)) return false;
    if (BALANCE == shares && follows) {
      work.first_row += kTileRows, follows = work.first_row + kTileRows < tiles.product.n;
    } else {
      follows = tiles.locate(is_whole ? wave_tile : tile, work);
    }
    if (is_whole) {
      work.first_stage = 0, work.end_stage = stages, wave_tile += BLOCKS;
    } else {
      work.first_stage = stage, work.end_stage = min(stages, stage + left);
      left -= work.end_stage - stage, stage = 0, ++tile;
    }
    return true;
  }

  // How many of the next shares hold the rest of a tile that this block owns.
  __device__ u32 contributors(const Work& work) const {
    const bool is_split = BALANCE != waves && work.end_stage < stages;
    return is_split ? (stages - work.end_stage + share - 1) / share : 0;
  }

 private:
  const Tiles& tiles;
  u32 stages, whole, wave_tile = blockIdx.x;
  u32 share = 0, left = 0, tile = 0, stage = 0;
  bool follows = false;
};
