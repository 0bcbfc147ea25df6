// The producer's scheduler and its three loaders.
#pragma once
#include "fmha/latent/config.cuh"

// A row that does not exist takes the last one's query, and is never written out.
DEVICE const u16* query_of(const Params& p, QueuedJob job, int row) {
  const Target target = job.target();
  const Row place(p.schedule, target, min(row, job.extent().rows - 1));
  return p.q.at(place.batch, target.q_start + place.token, place.head);
}

// The scoring warps read their own queries, which this brings to L2.
DEVICE void schedule_jobs(const Params& p, Shared shared) {
  await_previous_kernel();  // everything else follows from a job, and so from this wait
  admit_next_kernel();
  auto count_tiles = [](const Position&, KeyRange keys) { return keys.tiles(); };
  deal_jobs(p.schedule, shared.jobs, shared.next_job_wanted, count_tiles, [&](QueuedJob job) {
    NO_UNROLL
    for (int row = lane_index(); row < job.extent().rows; row += 32) {
      prefetch_row(query_of(p, job, row), VALUE_DIM + ROTARY_DIM);
    }
    __syncwarp();
    find_rows(p.table, shared.rows, job);
    barrier_arrive_warp(shared.next_job_wanted);
  });
}

// Calls copy(gather, rows, whole) for each tile, once its stage is free.
template <class RingType, class Copy>
DEVICE void load_job(const Params& p, RowRing& found, RingType& ring, int stage_bytes, QueuedJob job, Copy copy) {
  const Gather gather(p.schedule, job);
  NO_UNROLL
  for (int left = uniform(job.extent().key_tiles); left > 0; --left) {
    found.await_full();
    const u32 whole = uniform(read_word<TileFacts>(found.buffer() + TILE_FACTS_OFFSET).whole_runs);
    ring.await_empty();
    gather.begin(ring.full(), whole, stage_bytes);
    copy(gather, found.buffer(), whole);
    gather.end(ring.full());
    ring.advance();
    found.release();
  }
}

DEVICE void load_front(const Params& p, Shared shared) {
  FrontRing& ring = shared.front;
  auto copy = [&](const Gather& gather, u32 rows, u32 whole) {
    gather.copy<FrontTile, FRONT_DIM / 8>(ring.buffer(), ring.full(), rows, whole, p.value_runs, p.values);
  };
  each_job(shared.jobs, [&](QueuedJob job) { load_job(p, shared.rows, ring, FrontTile::BYTES, job, copy); });
}

constexpr int MIDDLE_DIM = 256;
using MiddleTile = Tile<KEYS, MIDDLE_DIM, 64>;
using EndTile = Tile<KEYS, BACK_DIM - MIDDLE_DIM, 64>;

DEVICE void load_middle(const Params& p, Shared shared) {
  RestRing& ring = shared.rest;
  auto copy = [&](const Gather& gather, u32 rows, u32 whole) {
    gather.copy<MiddleTile, MIDDLE_DIM / 8>(ring.buffer(), ring.full(), rows, whole, p.value_runs, p.values, FRONT_DIM);
  };
  each_job(shared.jobs, [&](QueuedJob job) { load_job(p, shared.rows, ring, MiddleTile::BYTES, job, copy); });
}

DEVICE void load_end(const Params& p, Shared shared) {
  RestRing& ring = shared.rest;
  auto copy = [&](const Gather& gather, u32 rows, u32 whole) {
    gather.copy<EndTile, (BACK_DIM - MIDDLE_DIM) / 8>(ring.buffer() + MiddleTile::BYTES, ring.full(), rows, whole,
                                                      p.value_runs, p.values, FRONT_DIM + MIDDLE_DIM);
    gather.copy<SquareTile, ROTARY_DIM / 8>(shared.last_channels(), ring.full(), rows, whole, p.rotary_runs, p.rotary);
  };
  constexpr int BYTES = EndTile::BYTES + SquareTile::BYTES;
  each_job(shared.jobs, [&](QueuedJob job) { load_job(p, shared.rows, ring, BYTES, job, copy); });
}
