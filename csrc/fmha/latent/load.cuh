// The producer's scheduler and its two loaders.
#pragma once
#include "fmha/latent/config.cuh"

// A row that does not exist takes the last one's query, and is never written out.
DEVICE const u16* query_of(const Params& p, QueuedJob job, int row) {
  const Target target = job.target();
  const Row place(p.schedule, target, min(row, job.extent().rows - 1));
  return p.q.at(place.batch, target.q_start + place.token, place.head);
}

DEVICE void prefetch_row(const u16* row, int columns) {
  UNROLL
  for (int column = 0; column < columns; column += 64) prefetch_line(row + column);
}

// The scoring warps read their own queries, which this brings to L2.
DEVICE void schedule_jobs(const Params& p, const Shared& shared) {
  await_previous_kernel();  // everything else follows from a job, and so from this wait
  admit_next_kernel();
  auto count_tiles = [](const Position&, KeyRange keys) { return keys.tiles(); };
  deal_jobs(p.schedule, shared.jobs, shared.next_job_wanted, count_tiles, [&](QueuedJob job) {
    NO_UNROLL
    for (int row = lane_index(); row < job.extent().rows; row += 32) {
      prefetch_row(query_of(p, job, row), VALUE_DIM + ROTARY_DIM);
    }
  });
}

// Calls copy(gather, rows, whole, left) for each tile, once its stage is free. `left` counts it and the later ones.
template <class RingType, class Copy>
DEVICE void load_job(const Params& p, RowRing& found, RingType& ring, int stage_bytes, QueuedJob job, Copy copy) {
  const Gather gather(p.schedule, job);
  NO_UNROLL
  for (int left = uniform(job.extent().key_tiles); left > 0; --left) {
    found.await_full();
    const u32 whole = uniform(read_word<TileFacts>(found.buffer() + TILE_FACTS_OFFSET).whole_runs);
    ring.await_empty();
    gather.begin(ring.full(), whole, stage_bytes);
    copy(gather, found.buffer(), whole, left);
    gather.end(ring.full());
    ring.advance();
    found.release();
  }
}

DEVICE void load_front(const Params& p, Shared shared) {
  FrontRing& ring = shared.front;
  auto copy = [&](const Gather& gather, u32 rows, u32 whole, int) {
    gather.copy<FrontTile, FRONT_DIM / 8>(ring.buffer(), ring.full(), rows, whole, p.value_runs, p.values);
  };
  each_job(shared.jobs, [&](QueuedJob job) { load_job(p, shared.rows, ring, FrontTile::BYTES, job, copy); });
}

// The front has little time to arrive, so it comes to L2 with the rest of its row.
DEVICE void load_rest(const Params& p, Shared shared) {
  RestRing& ring = shared.rest;
  auto copy = [&](const Gather& gather, u32 rows, u32 whole, int left) {
    if (left == CLAIM_AHEAD) barrier_arrive_warp(shared.next_job_wanted);
    gather.copy<BackTile, BACK_DIM / 8>(ring.buffer(), ring.full(), rows, whole, p.value_runs, p.values, FRONT_DIM);
    gather.copy<SquareTile, ROTARY_DIM / 8>(shared.last_channels(), ring.full(), rows, whole, p.rotary_runs, p.rotary);
    UNROLL
    for (int i = 0; i < KEYS / 32; ++i) {
      const int row = load_shared_int(rows + 4 * (32 * i + lane_index()));
      if (row != NO_KEY) prefetch_row(p.values.at(gather.batch, row, gather.head), FRONT_DIM);
    }
  };
  each_job(shared.jobs, [&](QueuedJob job) {
    if (uniform(job.extent().key_tiles) < CLAIM_AHEAD) barrier_arrive_warp(shared.next_job_wanted);
    load_job(p, shared.rows, ring, RestRing::BYTES / STAGES, job, copy);
  });
}
