// The producer's four warps. The scheduler claims jobs and loads their queries. The finder says in which row of the
// cache each key lies. Two loaders copy those rows of K and of V.
#pragma once
#include "fmha/ragged/config.cuh"

// Copies a lane's chunk of each slab of a row. A product sums over 16 columns at a time, so zeros fill an odd chunk.
template <class TileType, int Chunks>
DEVICE void copy_row(u32 to, const char* from, bool exists, u64 policy) {
  const int chunk = lane_index() % TileType::ROW_CHUNKS;
  UNROLL
  for (int slab = 0; slab < TileType::SLABS; ++slab) {
    const int first = slab * TileType::ROW_CHUNKS;
    const bool is_whole = first + TileType::ROW_CHUNKS <= Chunks;
    if (is_whole || first + chunk < round_up(Chunks, 2)) {
      const bool is_read = exists && (is_whole || Chunks % 2 == 0 || first + chunk < Chunks);
      gather_chunk(to + slab * TileType::SLAB_BYTES, from + slab * TileType::ROW_BYTES, is_read, policy);
    }
  }
}

// Rows after the job's last become zeros. Each math warp gets a copy of a narrow job's rows.
DEVICE void load_queries(const Params& p, QRing ring, const Target& target, int first, int rows) {
  const int lane = lane_index();
  const int chunk = lane % QTile::ROW_CHUNKS;
  const int distinct = rows <= NARROW_ROWS ? NARROW_ROWS : 64;
  const u64 policy = cache_policy(false);
  ring.await_empty();
  UNROLL_TWICE
  for (int row = lane / QTile::ROW_CHUNKS; row < distinct; row += 32 / QTile::ROW_CHUNKS) {
    const Row place(p.schedule, target, first + row);
    const char* from = (const char*)(p.q.at(place.batch, target.q_start + place.token, place.head) + 8 * chunk);
    const u32 to = ring.buffer() + QTile::offset(row, chunk);
    UNROLL
    for (int copy = 0; copy < 64; copy += NARROW_ROWS) {
      if (copy > 0 && distinct == 64) break;
      copy_row<QTile, HEAD_DIM / 8>(to + copy * QTile::ROW_BYTES, from, first + row < rows, policy);
    }
  }
  barrier_arrive_after_copies(ring.full());
}

DEVICE void schedule_jobs(const Params& p, const Shared& shared) {
  await_previous_kernel();  // everything else follows from a job, and so from this wait
  admit_next_kernel();
  Rotation rotation;
  u32 loaded = 0;  // four bits for each group count its blocks, as a ring does
  auto count_tiles = [&](const Position& at, KeyRange keys) {
    return TILED ? p.visibility.count_seen_tiles(p.visibility.mask(at.sequence, at.kv_head)) : keys.tiles();
  };
  deal_jobs(p.schedule, shared.jobs, shared.next_job_wanted, count_tiles, [&](QueuedJob job) {
    const int rows = job.extent().rows;
    NO_UNROLL
    for (int block = 0; 64 * block < rows; ++block) {
      const int group = (u32)(rotation.first_group + block) % GROUPS;
      QRing ring = shared.queries_of(group);
      ring.count = loaded >> 4 * group & 3;
      load_queries(p, ring, job.target(), 64 * block, rows);
      loaded = (loaded + (1 << 4 * group)) & 0x3333;
    }
    rotation.pass(rows, job.part());
  });
}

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

// Under a mask, the job's tiles are those with a visible key. Its `first_key` only counts the ones of earlier parts.
DEVICE void find_visible_rows(const Params& p, RowRing& ring, QueuedJob job) {
  const int tiles = job.extent().key_tiles;
  const int mask = p.visibility.mask(job.target().sequence, job.target().kv_head);
  SeenTiles seen{p.visibility, mask};
  if (tiles) seen.skip((u32)job.source().first_key / KEYS);
  NO_UNROLL
  for (int step = 0; step < tiles; ++step) {
    const int first_key = seen.next() * KEYS;
    const u32* words = p.visibility.of_keys(mask) + first_key / 32;
    int rows[KEYS_PER_LANE];
    UNROLL
    for (int i = 0; i < KEYS_PER_LANE; ++i) {
      rows[i] = words[i] >> lane_index() & 1 ? first_key + 32 * i + lane_index() : NO_KEY;
    }
    publish_rows(ring, rows, first_key);
  }
}

// A page is looked up only for a key that some row sees, and is clipped to the pool.
DEVICE void find_rows(const Params& p, RowRing& ring, QueuedJob job) {
  constexpr int PREFETCHED_KEYS = 4 * KEYS;
  const int* pages = p.pages + (i64)job.target().sequence * p.table_width;
  const Source source = job.source();
  const int end = source.kv_start + source.first_key + job.extent().keys;
  const int begin = source.kv_start + source.first_seen;
  NO_UNROLL
  for (int first = source.kv_start + source.first_key; first < end; first += KEYS) {
    int rows[KEYS_PER_LANE];
    if constexpr (PAGED) {
      UNROLL
      for (int i = 0; i < KEYS_PER_LANE; ++i) {
        rows[i] = __ldg(pages + p.page_size.quotient(clamp(first + 32 * i + lane_index(), begin, end - 1)));
      }
      prefetch_line(pages + p.page_size.quotient(min(first + KEYS + lane_index() * (PREFETCHED_KEYS / 32), end - 1)));
    }
    UNROLL
    for (int i = 0; i < KEYS_PER_LANE; ++i) {
      const int position = first + 32 * i + lane_index();
      rows[i] = PAGED ? min((u32)rows[i], (u32)p.last_page) * p.page_size.value + p.page_size.remainder(position)
                      : position;
      if (position < begin || position >= end) rows[i] = NO_KEY;
    }
    publish_rows(ring, rows, 0);
  }
}

DEVICE void find_keys(const Params& p, Shared shared) {
  each_job(shared.jobs, [&](QueuedJob job) { (TILED ? find_visible_rows : find_rows)(p, shared.rows, job); });
}

// Copies the runs that are not `whole` row by row. A lane takes the same chunk of a few neighbouring rows of a run.
template <class TileType, int Chunks>
DEVICE void gather_runs(u32 tile, u32 rows, u32 whole, const char* start, u32 row_bytes, u64 policy) {
  constexpr int ROWS = RUN_KEYS * TileType::ROW_CHUNKS / 32;
  const u32 lane = thread_here() % 32;
  const u32 own = lane / TileType::ROW_CHUNKS * ROWS;
  u32 to[ROWS];
  UNROLL
  for (int i = 0; i < ROWS; ++i) to[i] = tile + TileType::offset(own + i, lane % TileType::ROW_CHUNKS);
  rows += own / 4 * 16;
  int4 next = load_shared(rows);
  UNROLL
  for (int run = 0; run < RUNS; ++run) {
    const bool is_later_half = ROWS == 2 && own % 4;
    const int row[4] = {is_later_half ? next.z : next.x, is_later_half ? next.w : next.y, next.z, next.w};
    if (run + 1 < RUNS) next = load_shared(rows + 4 * RUN_KEYS * (run + 1));
    if (whole >> run & 1) continue;
    UNROLL
    for (int i = 0; i < ROWS; ++i) {
      copy_row<TileType, Chunks>(to[i] + run * RUN_KEYS * TileType::ROW_BYTES, start + (u64)(u32)row[i] * row_bytes,
                                 row[i] != NO_KEY, policy);
    }
  }
}

// Has TMA copy the `whole` runs. The warp arrives on `full` with their bytes.
template <class TileType>
DEVICE void copy_runs(u32 tile, u32 rows, u32 whole, const TensorMap& map, u32 full, int head, int batch, u64 policy) {
  const int run = lane_index();
  const int row = load_shared_int(rows + 4 * RUN_KEYS * min(run, RUNS - 1));
  if (run == 0) barrier_expect(full, __popc(whole) * (TileType::BYTES / RUNS));
  NO_UNROLL
  for (u32 left = whole; left; left &= left - 1) {
    const int next = __ffs(left) - 1;
    const int first = __shfl_sync(ALL_LANES, row, next);
    if (elect_lane()) TileType::load_with_policy(tile + next * RUN_KEYS * TileType::ROW_BYTES, map, full, first, head, batch, policy);
  }
}

// The loader of K asks for the next job this many tiles before the end of its loads.
constexpr int CLAIM_AHEAD = 2;

template <bool OfKeys, class TileType, int Chunks, class RingType>
DEVICE void load_cache(const Params& p, Shared& shared, RingType& ring) {
  const Strided& cache = OfKeys ? p.k : p.v;
  each_job(shared.jobs, [&](QueuedJob job) {
    const Target target = job.target();
    const int chunk = lane_index() % TileType::ROW_CHUNKS;
    const int batch = uniform(p.schedule.is_dense ? target.sequence : 0);
    const int head = uniform(target.kv_head);
    const u16* start = cache.at(batch, 0, head) + 8 * chunk;
    const u64 policy = cache_policy(uniform(job.source().is_read_once));
    int left = uniform(job.extent().key_tiles);
    if (OfKeys && left < CLAIM_AHEAD) barrier_arrive_warp(shared.next_job_wanted);
    NO_UNROLL
    for (; left > 0; --left) {
      shared.rows.await_full();
      const u32 rows = shared.rows.buffer();
      const TileFacts facts = read_word<TileFacts>(rows + TILE_FACTS_OFFSET);
      const u32 whole = uniform(facts.whole_runs);
      ring.await_empty();
      if (OfKeys && left == CLAIM_AHEAD) barrier_arrive_warp(shared.next_job_wanted);
      if (OfKeys && TILED && lane_index() == 0) {
        store_shared(FP8_CACHE ? shared.first_key_of_codes() : shared.first_key(), facts.first_key);
      }
      copy_runs<TileType>(ring.buffer(), rows, whole, OfKeys ? p.k_runs : p.v_runs, ring.full(), head, batch, policy);
      if (whole != ALL_RUNS) {
        gather_runs<TileType, Chunks>(ring.buffer(), rows, whole, (const char*)start, 2 * cache.row_stride, policy);
      }
      barrier_arrive_after_copies(ring.full());
      ring.advance();
      shared.rows.release();
    }
  });
}

DEVICE void load_keys(const Params& p, Shared shared) {
  if constexpr (FP8_CACHE) {
    load_cache<true, CodeTile<HEAD_DIM>, HEAD_DIM / 16>(p, shared, shared.k_codes);
  } else {
    load_cache<true, KTile, HEAD_DIM / 8>(p, shared, shared.k);
  }
}

DEVICE void load_values(const Params& p, Shared shared) {
  if constexpr (FP8_CACHE) {
    load_cache<false, CodeTile<VALUE_DIM>, VALUE_DIM / 16>(p, shared, shared.v_codes);
  } else {
    load_cache<false, VTile, VALUE_DIM / 8>(p, shared, shared.v);
  }
}
