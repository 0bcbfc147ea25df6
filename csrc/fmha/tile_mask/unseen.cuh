// Keys that no query sees may hold NaN, which a weight of 0 would let through. A tile that has some lands on a barrier
// of the loader's own, and is handed on once the loader has zeroed their rows.
#pragma once
#include "common/sm90.cuh"
#include "fmha/tile_mask/layout.cuh"

// This covers the 64 rows from `first`. The swizzle keeps a row's chunks within the row.
template <class TileType>
DEVICE void zero_unseen_rows(u32 tile, int first, u64 seen) {
  const u32 lane = thread_here() % 32;
  NO_UNROLL
  for (u32 row = lane / TileType::ROW_CHUNKS; row < MASK_TILE; row += 32 / TileType::ROW_CHUNKS) {
    if (seen >> row & 1) continue;
    const u32 chunk = tile + (first + row) * TileType::ROW_BYTES + lane % TileType::ROW_CHUNKS * 16;
    UNROLL
    for (int slab = 0; slab < TileType::SLABS; ++slab) store_shared(chunk + slab * TileType::SLAB_BYTES, int4{});
  }
}

struct Landing {
  u32 barrier;
  u32 phase = 0;

  // Called by the whole loader warp, and counts as one arrival on `full`. `copy(barrier)` starts the copies.
  template <class Copy, class Zero>
  DEVICE void fill(u32 full, int bytes, bool has_unseen_keys, Copy copy, Zero zero) {
    if (elect_lane()) {
      const u32 target = has_unseen_keys ? barrier : full;
      barrier_expect(target, bytes);
      copy(target);
    }
    if (has_unseen_keys) {
      barrier_wait(barrier, phase);
      phase ^= 1;
      zero();
      fence_async();
      __syncwarp();
      barrier_arrive_warp(full);
    }
  }
};
