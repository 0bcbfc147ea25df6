// Turns lists of blocks into cells and bits. `splits` blocks share each tile of queries of each mask.
//
// The host defines GROUPS and OVER_KEYS as for the attention kernel. Without HAS_FUNCTION, a partial block is full.
// With HAS_BITS, a matrix of bits takes the place of the lists and the function.
#include "common/sm80.cuh"
#include "fmha/gate.cuh"
#include "fmha/tile_mask/blocks.cuh"
#include "fmha/tile_mask/evaluate.cuh"

struct Params {
  TileMask mask;
  int* slots_taken;          // zeroed
  BlockLists partial, full;  // without the first, every tile is partial
  int list_batch_step, list_head_step, block_rows;
  int tiles_down, tiles_across;  // of a block
  int heads;                     // of the masks
  int q_len, kv_len, splits, slots;
  const u64* bit_rows;  // contiguous [masks, bit_row_count, key tiles], with one row or all
  int bit_row_count, padding;
  Gate gate;
  Captured captured;
};
#include "generated/params.cuh"

constexpr int WARPS = 8;

// The bits of the scores that exist. A fixed query past the end is never written out, so it need not be hidden.
DEVICE u32 existing_word(int warp, int queries, int keys) {
  const int rows = OVER_KEYS ? keys : MASK_TILE;
  const int columns = OVER_KEYS ? queries : keys;
  if (rows >= MASK_TILE && columns >= MASK_TILE) return ~0u;
  u32 word = 0;
  UNROLL
  for (int i = 0; i < 32; ++i) word |= (u32)(row_of_bit(warp, i) < rows && column_of_bit(i) < columns) << i;
  return word;
}

DEVICE void write_shared_slots(const Params& p) {
  const int warp = threadIdx.x / 32;
  p.mask.bits[EMPTY * SLOT_WORDS + threadIdx.x] = 0;
  for (int past = 0; past <= PAST_KEYS + PAST_QUERIES; ++past) {
    const int queries = past & PAST_QUERIES ? p.q_len % MASK_TILE : MASK_TILE;
    const int keys = past & PAST_KEYS ? p.kv_len % MASK_TILE : MASK_TILE;
    p.mask.bits[(FULL + past) * SLOT_WORDS + threadIdx.x] = existing_word(warp, queries, keys);
  }
}

// The keys that this lane's words show.
DEVICE u64 keys_seen(const u32 (&words)[4]) {
  u64 seen = 0;
  if constexpr (OVER_KEYS) {
    constexpr u32 UPPER_ROW = 0x33333333;
    UNROLL
    for (int warp = 0; warp < 4; ++warp) {
      seen |= (u64)((words[warp] & UPPER_ROW) != 0) << row_of_bit(warp, 0);
      seen |= (u64)((words[warp] & ~UPPER_ROW) != 0) << row_of_bit(warp, 2);
    }
  } else {
    const u32 any_warp = words[0] | words[1] | words[2] | words[3];
    const u32 any_row = any_warp | any_warp >> 2;
    UNROLL
    for (int i = 0; i < 32; i += 4) seen |= (u64)(any_row >> i & 3) << column_of(i);
    seen <<= column_of_bit(0);
  }
  return seen;
}

DEVICE u64 of_any_lane(u64 own) {
  return (u64)__reduce_or_sync(ALL_LANES, (u32)(own >> 32)) << 32 | __reduce_or_sync(ALL_LANES, (u32)own);
}

// Lane l has the bits of queries l and 32 + l.
DEVICE void to_accumulator_order(u32 (&words)[4], const u64 (&rows)[2]) {
  UNROLL
  for (u32& word : words) word = 0;
  if constexpr (OVER_KEYS) {
    UNROLL
    for (int i = 0; i < 32; ++i) {
      if (half_of(i)) continue;
      const u64 row = of_lane(rows[column_of(i) / 32], column_of_bit(i) % 32) >> row_of_bit(0, 0);
      UNROLL
      for (int eighth = 0; eighth < 8; ++eighth)
        words[eighth / 2] |= (u32)(row >> 8 * eighth & 1) << i + 2 * (eighth % 2);
    }
  } else {
    UNROLL
    for (int eighth = 0; eighth < 8; ++eighth) {
      const u64 row = of_lane(rows[eighth / 4], (8 * eighth + row_of_bit(0, 0)) % 32) >> column_of_bit(0);
      UNROLL
      for (int i = 0; i < 32; i += 4) words[eighth / 2] |= (u32)(row >> column_of(i) & 3) << i + 2 * (eighth % 2);
    }
  }
}

// One tile of queries of one mask.
struct Row {
  const Params& p;
  int mask, batch, head, tile;

  DEVICE i64 list_index() const {
    return (i64)(batch * p.list_batch_step + head * p.list_head_step) * p.block_rows + tile / p.tiles_down;
  }
  DEVICE int key_tiles() const { return ceil_div(p.kv_len, MASK_TILE); }
  DEVICE int listed_tiles(const BlockLists& lists) const {
    return lists.counts ? clamp(lists.counts[list_index()], 0, lists.width) * p.tiles_across : 0;
  }
  // Or -1, if it lies outside the keys.
  DEVICE int listed_tile(const BlockLists& lists, int n) const {
    const i64 block = lists.columns[list_index() * lists.width + n / p.tiles_across];
    const i64 key_tile = block * p.tiles_across + n % p.tiles_across;
    return block >= 0 && key_tile < key_tiles() ? key_tile : -1;
  }
  DEVICE int& cell(int key_tile) const {
    return OVER_KEYS ? p.mask.cells_of(mask, key_tile, GROUPS)[tile] : p.mask.cells_of(mask, tile, GROUPS)[key_tile];
  }

  DEVICE void mark_full(int key_tile) const {
    const bool past_keys = (key_tile + 1) * MASK_TILE > p.kv_len;
    const bool past_queries = OVER_KEYS && (tile + 1) * MASK_TILE > p.q_len;
    cell(key_tile) = FULL + past_keys * PAST_KEYS + past_queries * PAST_QUERIES;
    *p.mask.seen_in(mask, key_tile) = ~0ull;
  }

  DEVICE void mark_all_full(const BlockLists& lists, int first, int step) const {
    const int count = listed_tiles(lists);
    for (int n = first; n < count; n += step) {
      const int key_tile = listed_tile(lists, n);
      if (key_tile >= 0) mark_full(key_tile);
    }
  }

  // Called by a whole warp.
  DEVICE void evaluate(int key_tile) const {
    const Window window{batch, head, tile * MASK_TILE, key_tile * MASK_TILE, p.q_len, p.kv_len};
    const int keys = p.kv_len - window.key;
    u32 words[4] = {};
    bool some_hidden = false;
    NO_UNROLL
    for (int warp = 0; warp < 4; ++warp) {
      const u32 word = evaluate_word(p.captured, window, warp);
      some_hidden |= word != ~0u;
      UNROLL
      for (int n = 0; n < 3; ++n) words[n] = words[n + 1];
      words[3] = word & existing_word(warp, p.q_len - window.query, keys);
    }
    if (!__any_sync(ALL_LANES, some_hidden)) {
      if (lane_index() == 0) mark_full(key_tile);
      return;
    }
    const u64 seen = of_any_lane(keys_seen(words));
    if (!seen) return;
    mark_partial(key_tile, take_slot(), words, seen);
  }

  // Called by a whole warp. Each lane reads two rows.
  DEVICE void read_bits(int key_tile) const {
    const int keys = p.kv_len - key_tile * MASK_TILE;
    const int queries = p.q_len - tile * MASK_TILE;
    u64 rows[2];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = min(tile * MASK_TILE + 32 * half + lane_index(), p.bit_row_count - 1);
      rows[half] = p.bit_rows[((i64)mask * p.bit_row_count + row) * key_tiles() + key_tile];
    }
    const u64 existing = keys < MASK_TILE ? ~(~0ull << keys) : ~0ull;
    if (__all_sync(ALL_LANES, (rows[0] & rows[1]) == existing)) {
      if (lane_index() == 0) mark_full(key_tile);
      return;
    }
    const u64 seen = of_any_lane(rows[0] | rows[1]);
    if (!seen) return;
    u32 words[4];
    to_accumulator_order(words, rows);
    UNROLL
    for (int warp = 0; warp < 4; ++warp) words[warp] &= existing_word(warp, queries, keys);
    // Where all queries have the same bits, all their whole tiles share a slot.
    const int shared_slot = SHARED_SLOTS + 2 * (mask * key_tiles() + key_tile) + (queries < MASK_TILE);
    mark_partial(key_tile, p.bit_row_count == 1 ? shared_slot : take_slot(), words, seen);
  }

 private:
  DEVICE int take_slot() const {
    const int slot = SHARED_SLOTS + uniform(lane_index() == 0 ? atomicAdd(p.slots_taken, 1) : 0);
    if (slot >= p.slots) fail("the lists of block_mask changed in a way that their version counter does not show");
    return slot;
  }

  DEVICE void mark_partial(int key_tile, int slot, const u32 (&words)[4], u64 seen) const {
    const int keys = p.kv_len - key_tile * MASK_TILE;
    UNROLL
    for (int warp = 0; warp < 4; ++warp) p.mask.bits[(i64)slot * SLOT_WORDS + 32 * warp + lane_index()] = words[warp];
    if (lane_index() == 0) {
      cell(key_tile) = slot;
      atomicOr(p.mask.seen_in(mask, key_tile), keys < MASK_TILE ? seen | ~0ull << keys : seen);  // TMA zeroes the rest
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) fusedops_mask_cells(const __grid_constant__ Params p) {
  admit_next_kernel();
  if (p.gate.is_closed()) return;
  if (blockIdx.x == 0 && threadIdx.x < SLOT_WORDS) write_shared_slots(p);
  const u32 query_tiles = ceil_div(p.q_len, MASK_TILE);
  const u32 all_rows = blockIdx.x / p.splits;
  const int mask = all_rows / query_tiles;
  const Row row{p, mask, mask / p.heads, mask % p.heads, (int)(all_rows % query_tiles)};
  const int thread = blockIdx.x % p.splits * 32 * WARPS + threadIdx.x;

  if constexpr (HAS_BITS) {
    NO_UNROLL
    for (int key_tile = thread / 32; key_tile < row.key_tiles(); key_tile += p.splits * WARPS) row.read_bits(key_tile);
  } else if constexpr (HAS_FUNCTION) {
    const int count = p.partial.counts ? row.listed_tiles(p.partial) : row.key_tiles();
    NO_UNROLL
    for (int n = thread / 32; n < count; n += p.splits * WARPS) {
      const int key_tile = p.partial.counts ? row.listed_tile(p.partial, n) : n;
      if (key_tile >= 0) row.evaluate(key_tile);
    }
  } else {
    row.mark_all_full(p.partial, thread, p.splits * 32 * WARPS);
  }
  row.mark_all_full(p.full, thread, p.splits * 32 * WARPS);
}
