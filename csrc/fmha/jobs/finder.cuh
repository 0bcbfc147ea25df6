// One warp says in which row of the cache each key of a job lies, a tile at a time. So pages may have any size, and a
// key that no row sees is never read. gather.cuh copies the rows.
//
// The host defines PAGED, if keys are found through a page table.
#pragma once
#include "fmha/jobs/claim.cuh"

struct PageTable {
  const int* pages;
  Divisor page_size;
  int width, last_page;
};

// A run is this many keys of a tile. TMA copies one whose rows follow each other, which costs the block much less.
constexpr int RUN_KEYS = 16;
constexpr int RUNS = KEYS / RUN_KEYS;
constexpr u32 ALL_RUNS = (1 << RUNS) - 1;

// The finder gives the row of the cache for each key of a tile, or NO_KEY, and then these facts.
constexpr int NO_KEY = -1;
struct TileFacts {
  u32 whole_runs;
  int first_key, padding[2];
};
constexpr int TILE_FACTS_OFFSET = 4 * KEYS;
using RowRing = Ring<4, TILE_FACTS_OFFSET + sizeof(TileFacts)>;

constexpr int KEYS_PER_LANE = ceil_div(KEYS, 32);

// A bit for each run of the tile whose keys all exist and are neighbours in the cache.
DEVICE u32 whole_runs(const int (&rows)[KEYS_PER_LANE]) {
  static_assert(RUN_KEYS == 16);
  const int place = lane_index() % RUN_KEYS;
  u32 whole = 0;
  UNROLL
  for (int i = 0; i < KEYS_PER_LANE; ++i) {
    const int first = __shfl_sync(ALL_LANES, rows[i], lane_index() - place);
    const u32 broken = __ballot_sync(ALL_LANES, rows[i] == NO_KEY || rows[i] != first + place);
    whole |= ((broken & 0xffff) == 0) << 2 * i | (broken >> 16 == 0) << (2 * i + 1);
  }
  return whole & ALL_RUNS;
}

DEVICE void publish_rows(RowRing& ring, const int (&rows)[KEYS_PER_LANE], int first_key) {
  const u32 whole = whole_runs(rows);
  ring.await_empty();
  UNROLL
  for (int i = 0; i < KEYS_PER_LANE; ++i) {
    const int key = 32 * i + lane_index();
    if (KEYS % 32 == 0 || key < KEYS) store_shared(ring.buffer() + 4 * key, rows[i]);
  }
  if (lane_index() == 0) write_word(ring.buffer() + TILE_FACTS_OFFSET, TileFacts{whole, first_key});
  __syncwarp();
  barrier_arrive_warp(ring.full());
  ring.advance();
}

// A page is looked up only for a key that some row sees, and is clipped to the pool.
DEVICE void find_rows(const PageTable& table, RowRing& ring, QueuedJob job) {
  constexpr int PREFETCHED_KEYS = 4 * KEYS;
  const int* pages = table.pages + (i64)job.target().sequence * table.width;
  const Source source = job.source();
  const int end = source.kv_start + source.first_key + job.extent().keys;
  const int begin = source.kv_start + source.first_seen;
  NO_UNROLL
  for (int first = source.kv_start + source.first_key; first < end; first += KEYS) {
    int rows[KEYS_PER_LANE];
    if constexpr (PAGED) {
      UNROLL
      for (int i = 0; i < KEYS_PER_LANE; ++i) {
        rows[i] = __ldg(pages + table.page_size.quotient(clamp(first + 32 * i + lane_index(), begin, end - 1)));
      }
      prefetch_line(pages + table.page_size.quotient(min(first + KEYS + lane_index() * (PREFETCHED_KEYS / 32), end - 1)));
    }
    UNROLL
    for (int i = 0; i < KEYS_PER_LANE; ++i) {
      const int position = first + 32 * i + lane_index();
      rows[i] = PAGED ? min((u32)rows[i], (u32)table.last_page) * table.page_size.value + table.page_size.remainder(position)
                      : position;
      if (position < begin || position >= end) rows[i] = NO_KEY;
    }
    publish_rows(ring, rows, 0);
  }
}
