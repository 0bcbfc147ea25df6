// A bias or a block mask as bits, for a dense batch with few queries. visible.cu writes them before the attention.
//
// There is a mask for each batch entry and key head, unless they share one. Its rows are the tokens, or if it differs
// between query heads, the rows of jobs/table.cuh.
#pragma once
#include "common/strided.cuh"

struct Visibility {
  u32* scores;           // [masks, rows, words]: a bit for each key
  u32* keys;             // [masks, words]: the keys that some row sees
  unsigned char* tiles;  // [masks, tile_pitch]: 1 for a tile with such a key, and else 0
  int batch_step, head_step;
  int rows, tile_pitch;  // the pitch is a multiple of 16

  DEVICE int mask(int batch, int kv_head) const { return batch * batch_step + kv_head * head_step; }
  DEVICE int words() const { return tile_pitch * (KEYS / 32); }
  DEVICE u32* of_row(int mask, int row) const { return scores + ((i64)mask * rows + row) * words(); }
  DEVICE u32* of_keys(int mask) const { return keys + (i64)mask * words(); }

  // A bit for each of 16 tiles, of which a lane takes those from `first` + 16 * lane.
  DEVICE u32 seen_tiles(int mask, int first) const {
    first += 16 * lane_index();
    if (first >= tile_pitch) return 0;
    const uint4 flags = *(const uint4*)(tiles + (i64)mask * tile_pitch + first);
    auto bits = [](u32 bytes) { return bytes * 0x10204080 >> 28; };
    return bits(flags.x) | bits(flags.y) << 4 | bits(flags.z) << 8 | bits(flags.w) << 12;
  }

  // Called by a whole warp.
  DEVICE int count_seen_tiles(int mask) const {
    u32 count = 0;
    for (int first = 0; first < tile_pitch; first += 16 * 32) count += __popc(seen_tiles(mask, first));
    return __reduce_add_sync(ALL_LANES, count);
  }
};

// A whole warp walks the tiles of a mask that have a visible key.
struct SeenTiles {
  const Visibility& visibility;
  int mask;
  int first = -16 * 32;  // of the tiles that `left` describes
  u32 left = 0;

  DEVICE int next() {
    u32 lanes;
    while (!(lanes = __ballot_sync(ALL_LANES, left))) load();
    const int lane = __ffs(lanes) - 1;
    const int tile = first + 16 * lane + __ffs(__shfl_sync(ALL_LANES, left, lane)) - 1;
    if (lane_index() == lane) left &= left - 1;
    return tile;
  }

  // There must be more than `count` left.
  DEVICE void skip(int count) {
    int through_own = warp_prefix_sum(__popc(left));
    for (int all; (all = __shfl_sync(ALL_LANES, through_own, 31)) <= count; count -= all) {
      load();
      through_own = warp_prefix_sum(__popc(left));
    }
    for (int own = count - (through_own - __popc(left)); own > 0 && left; --own) left &= left - 1;
  }

 private:
  DEVICE void load() {
    first += 16 * 32;
    left = visibility.seen_tiles(mask, first);
  }
};
