// Deals tiles to the persistent clusters.
//
// A cluster's first tile is its own number. With a counter it claims each further one, a tile ahead, so a cluster that
// starts late, because another kernel holds its multiprocessors, delays only one tile.
#pragma once
#include "common/job_counters.cuh"
#include "sparse24/product_config.cuh"

DEVICE u32 count_tiles(const Params& p) { return p.row_tiles * p.column_tiles; }

DEVICE void arrive_at_first_block(u32 barrier) {
  if constexpr (CLUSTER == 1) {
    barrier_arrive(barrier);
  } else {
    barrier_arrive_at(barrier, 0);
  }
}

// Run by one thread of a cluster. Each tile leads to one claim, so the last wraps the counter back to zero.
DEVICE void claim_tiles(const Params& p, NextTile next) {
  u32 tile;
  NO_UNROLL
  do {
    next.await_empty();
    tile = gridDim.x / CLUSTER + atomicInc(p.counter, count_tiles(p) - 1);
    if constexpr (CLUSTER == 1) {
      store_shared(next.buffer(), __uint_as_float(tile));
      barrier_arrive(next.full());
    } else {
      UNROLL
      for (int rank = 0; rank < CLUSTER; ++rank) send_word(next.buffer(), tile, next.full(), rank);
    }
    next.advance();
  } while (tile < count_tiles(p));
}

// Calls visit(first row, first column) for each tile of this block. Run by a whole warp, or by the loader's one lane.
template <bool WholeWarp, class Visit>
DEVICE void for_each_tile(const Params& p, NextTile next, Visit visit) {
  NO_UNROLL
  for (u32 tile = blockIdx.x / CLUSTER; tile < count_tiles(p);) {
    const u32 band_tiles = p.band * p.column_tiles;
    const u32 top = tile / band_tiles * p.band;
    const u32 within = tile % band_tiles;
    const u32 height = min(p.band, p.row_tiles - top);
    visit(((top + within % height) * CLUSTER + blockIdx.x % CLUSTER) * ROWS, within / height * COLUMNS);
    if (!p.counter) {
      tile += gridDim.x / CLUSTER;
      continue;
    }
    if constexpr (CLUSTER == 1) {
      next.await_full();
    } else {
      barrier_wait_for_cluster(next.full(), next.phase());
    }
    tile = __float_as_uint(load_shared_float(next.buffer()));
    if constexpr (WholeWarp) tile = uniform(tile);
    if (tile < count_tiles(p) && (!WholeWarp || lane_index() == 0)) arrive_at_first_block(next.empty());
    next.advance();
  }
}
