// The producer's four warps. The scheduler claims jobs and loads their queries. The finder says in which row of the
// cache each key lies. Two loaders copy those rows of K and of V.
#pragma once
#include "fmha/ragged/config.cuh"

// Copies `Count` rows from the job's row `first` on. Each lane finds one of them. Rows after the last become zeros.
template <int Count>
DEVICE void copy_queries(const Params& p, u32 tile, const Target& target, int first, int rows, int copies) {
  constexpr int AT_ONCE = 32 / QTile::ROW_CHUNKS;
  const u32 lane = thread_here() % 32;
  const int own = lane / QTile::ROW_CHUNKS;
  const int chunk = lane % QTile::ROW_CHUNKS;
  const u64 policy = cache_policy(false);
  const Row place(p.schedule, target, first + lane);
  const u64 found = (u64)p.q.at(place.batch, target.q_start + place.token, place.head);
  UNROLL
  for (int row = 0; row < Count; row += AT_ONCE) {
    const char* from = (const char*)of_lane(found, row + own) + 16 * chunk;
    const u32 to = tile + row / 8 * 8 * QTile::ROW_BYTES + QTile::offset(row % 8 + own, chunk);
    UNROLL
    for (int copy = 0; copy < copies; ++copy) {
      copy_row<QTile, HEAD_DIM / 8>(to + copy * Count * QTile::ROW_BYTES, from, row + own < rows - first, policy);
    }
  }
}

// Each math warp gets a copy of a narrow job's rows.
DEVICE void load_queries(const Params& p, QRing ring, const Target& target, int first, int rows) {
  if constexpr (Q_STAGES == 1) {  // the rows can only be brought as far as L2 for now
    NO_UNROLL
    for (int row = first + lane_index(); row < min(first + 64, rows); row += 32) {
      const Row place(p.schedule, target, row);
      prefetch_row(p.q.at(place.batch, target.q_start + place.token, place.head), HEAD_DIM);
    }
  }
  ring.await_empty();
  if (rows <= NARROW_ROWS) {
    copy_queries<NARROW_ROWS>(p, ring.buffer(), target, 0, rows, 64 / NARROW_ROWS);
  } else {
    NO_UNROLL
    for (int row = 0; row < 64; row += 32) {
      copy_queries<32>(p, ring.buffer() + row * QTile::ROW_BYTES, target, first + row, rows, 1);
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

// Under a mask, the job's tiles are those with a visible key. Its `first_key` only counts the ones of earlier parts.
DEVICE void find_visible_rows(const Params& p, RowRing& ring, QueuedJob job) {
  const int tiles = job.extent().key_tiles;
  const int mask = p.visibility.mask(job.target().sequence, job.target().kv_head);
  SeenTiles seen{p.visibility, mask};
  if (tiles) seen.skip((u32)job.source().first_key / KEYS);
  NO_UNROLL
  for (int step = 0; step < tiles; ++step) {
    const int first_key = seen.next() * KEYS;
    const int own = KEYS_PER_LANE * lane_index() % KEYS;
    const u32 bits = p.visibility.of_keys(mask)[(first_key + own) / 32] >> own % 32;
    int rows[KEYS_PER_LANE];
    UNROLL
    for (int i = 0; i < KEYS_PER_LANE; ++i) rows[i] = bits >> i & 1 ? first_key + own + i : NO_KEY;
    publish_rows(ring, rows, whole_runs(rows), first_key);
  }
}

DEVICE void find_keys(const Params& p, Shared shared) {
  each_job(shared.jobs, [&](QueuedJob job) {
    if constexpr (TILED) {
      find_visible_rows(p, shared.rows, job);
    } else {
      find_rows(p.table, shared.rows, job);
    }
  });
}

template <bool OfKeys, class TileType, int Chunks, class RingType>
DEVICE void load_cache(const Params& p, Shared& shared, RingType& ring) {
  const Strided& cache = OfKeys ? p.k : p.v;
  each_job(shared.jobs, [&](QueuedJob job) {
    const Gather gather(p.schedule, job);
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
      gather.begin(ring.full(), whole, TileType::BYTES);
      gather.copy<TileType, Chunks>(ring.buffer(), ring.full(), rows, whole, OfKeys ? p.k_runs : p.v_runs, cache);
      gather.end(ring.full());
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
