// Latent decoding: a key of 512 + 64 channels, of which the first 512 are also the value, and so are read once.
//
// Splits, segments and the merge are those of decode/config.cuh, with head blocks of 64 rows. One warpgroup holds most
// of the queries in its registers and makes the weights. Two more each hold half of the output's columns. A tile of
// keys comes in two halves, each with a ring of its own, and the weights take the place of its last 64 channels.
//
// The host also defines PAGE_ROWS: the keys that one copy brings, which divides the page size.
//
//   barrier            arrivals                                  who waits
//   segments.full      1: the scheduler                          the loader and all math warps
//   segments.empty     13: those                                 the scheduler
//   low, high .full    1: the loader, and its copies' bytes      the scoring warps
//   low.empty          4: the warps of the low columns           the loader
//   high.empty         8: those of both halves, for the weights  the loader
//   weights[h]         4: the scoring warps                      the warps of half h
//   named 1            the scoring warps                         each other, before they overwrite keys
#pragma once
#include "common/ring.cuh"
#include "common/tile.cuh"
#include "fmha/decode/splits.cuh"

constexpr int HALF = VALUE_DIM / 2;
constexpr int ROTARY_DIM = 64;
constexpr int STAGES = 3;
constexpr int LOW_STAGES = 2;      // the low columns are done with sooner
constexpr int REGISTER_DIM = 384;  // the channels of the queries that are in registers
constexpr int MATH_WARPS = 12;

using HalfTile = Tile<KEYS, HALF, 64>;
using SquareTile = Tile<64, 64, 64>;  // the rotary channels of the keys, or the weights
using QueryTile = Tile<ROWS, VALUE_DIM + ROTARY_DIM - REGISTER_DIM, 64>;

// A segment, as the other warps need it.
struct Work {
  int tiles;  // -1 ends the queue
  int first_key;
  int sequence, batch, q_start, q_len, kv_start;
  int high, diagonal;  // the end of the keys, and the key on the first query's diagonal
  int is_whole, is_start;
  int padding;
};
DEVICE volatile Work& work_at(u32 address) { return *(volatile Work*)__cvta_shared_to_generic(address); }

// The scoring warps say this of a row with each tile.
struct RowFactors {
  float shrink;   // for the output so far
  float inverse;  // of the sum of the weights, with the last tile
};

using SegmentQueue = Ring<4, sizeof(Work)>;
using LowRing = Ring<LOW_STAGES, HalfTile::BYTES>;
using HighRing = Ring<STAGES, HalfTile::BYTES + SquareTile::BYTES>;

struct Shared {
  LowRing low;
  HighRing high;
  SegmentQueue segments;
  u32 queries, all_factors, all_weights;

  static constexpr int TILE_BYTES = LowRing::BYTES + HighRing::BYTES + QueryTile::BYTES;
  static constexpr int FACTOR_BYTES = STAGES * ROWS * sizeof(RowFactors);
  static constexpr int BYTES = TILE_BYTES + FACTOR_BYTES + SegmentQueue::BYTES + SegmentQueue::BARRIER_BYTES +
                               LowRing::BARRIER_BYTES + HighRing::BARRIER_BYTES + 2 * STAGES * MBARRIER_BYTES;

  DEVICE explicit Shared(u32 base) {
    queries = base + LowRing::BYTES + HighRing::BYTES;
    all_factors = base + TILE_BYTES;
    segments = {all_factors + FACTOR_BYTES, all_factors + FACTOR_BYTES + SegmentQueue::BYTES};
    low = {base, segments.barriers + SegmentQueue::BARRIER_BYTES};
    high = {base + LowRing::BYTES, low.barriers + LowRing::BARRIER_BYTES};
    all_weights = high.barriers + HighRing::BARRIER_BYTES;
  }

  DEVICE void advance() {
    low.advance();
    high.advance();
  }
  DEVICE u32 last_channels() const { return high.buffer() + HalfTile::BYTES; }
  DEVICE u32 factors(int row) const { return all_factors + (high.stage() * ROWS + row) * sizeof(RowFactors); }
  DEVICE u32 weights_ready(int half) const { return all_weights + (2 * high.stage() + half) * MBARRIER_BYTES; }

  DEVICE void init() const {
    low.init(4);
    high.init(8);
    segments.init(MATH_WARPS + 1);
    if (lane_index() < 2 * STAGES) barrier_init(all_weights + lane_index() * MBARRIER_BYTES, 4);
  }
};
static_assert(ROWS == 64 && Shared::BYTES <= SHARED_BYTES);

DEVICE u32 own_split(const Params& p) { return p.head_blocks.quotient(blockIdx.x); }
DEVICE u32 own_head_block(const Params& p) { return p.head_blocks.remainder(blockIdx.x); }

// Runs `visit(work)` for each segment of the block. Called by a whole warp.
template <class Visit>
DEVICE void each_work(SegmentQueue& segments, Visit visit) {
  NO_UNROLL
  while (true) {
    segments.await_full();
    const volatile Work& work = work_at(segments.buffer());
    if (uniform(work.tiles) < 0) return;
    visit(work);
    __syncwarp();
    segments.release();
  }
}
