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

// The producer's warps get few of the issue slots while the math warps are busy, so every instruction here counts.
// A lane takes this many neighbouring keys.
constexpr int KEYS_PER_LANE = 4;
static_assert(KEYS <= 32 * KEYS_PER_LANE);

// A bit for each run of the tile whose keys all exist and are neighbours in the cache.
DEVICE u32 whole_runs(const int (&rows)[KEYS_PER_LANE]) {
  constexpr int LANES = RUN_KEYS / KEYS_PER_LANE;
  const int place = lane_index() % LANES;
  const int first = __shfl_sync(ALL_LANES, rows[0], lane_index() - place);
  bool is_broken = first == NO_KEY;
  UNROLL
  for (int i = 0; i < KEYS_PER_LANE; ++i) is_broken |= rows[i] != first + KEYS_PER_LANE * place + i;
  const u32 broken = __ballot_sync(ALL_LANES, is_broken);
  return __ballot_sync(ALL_LANES, (broken >> LANES * (lane_index() % RUNS) & (1 << LANES) - 1) == 0) & ALL_RUNS;
}

DEVICE void publish_rows(RowRing& ring, const int (&rows)[KEYS_PER_LANE], u32 whole, int first_key) {
  ring.await_empty();
  if (lane_index() < KEYS / KEYS_PER_LANE) {
    store_shared(ring.buffer() + 16 * lane_index(), int4{rows[0], rows[1], rows[2], rows[3]});
  }
  if (lane_index() == 0) write_word(ring.buffer() + TILE_FACTS_OFFSET, TileFacts{whole, first_key});
  __syncwarp();
  barrier_arrive_warp(ring.full());
  ring.advance();
}

// A page is looked up only for a key that some row sees, and is clipped to the pool.
DEVICE void find_rows(const PageTable& table, RowRing& ring, QueuedJob job) {
  const int* pages = table.pages + (i64)job.target().sequence * table.width;
  const Source source = job.source();
  const int begin = source.kv_start + source.first_seen;
  const int end = source.kv_start + source.first_key + job.extent().keys;
  const u32 page_size = table.page_size.value;
  const bool has_whole_runs = !PAGED || (page_size | (source.kv_start + source.first_key)) % RUN_KEYS == 0;
  auto row_of = [&](u32 page, u32 within) -> int { return min(page, (u32)table.last_page) * page_size + within; };
  NO_UNROLL
  for (int first = source.kv_start + source.first_key; first < end; first += KEYS) {
    const int own = first + KEYS_PER_LANE * lane_index() % KEYS;
    u32 entry = PAGED ? table.page_size.quotient(own) : 0;
    u32 within = own - entry * page_size;
    if (PAGED && own + 2 * KEYS < end) prefetch_line(pages + table.page_size.quotient(own + 2 * KEYS));
    if (has_whole_runs && first >= begin && first + KEYS <= end) {
      const int row = row_of(PAGED ? __ldg(pages + entry) : 0, within);
      publish_rows(ring, {row, row + 1, row + 2, row + 3}, ALL_RUNS, 0);
      continue;
    }
    int rows[KEYS_PER_LANE];
    UNROLL
    for (int i = 0; i < KEYS_PER_LANE; ++i) {
      const bool exists = own + i >= begin && own + i < end;
      const u32 page = PAGED && exists ? __ldg(pages + entry) : 0;
      rows[i] = exists ? row_of(page, within) : NO_KEY;
      const bool turns_page = PAGED & ++within == page_size;
      entry += turns_page;
      within = turns_page ? 0 : within;
    }
    publish_rows(ring, rows, whole_runs(rows), 0);
  }
}
