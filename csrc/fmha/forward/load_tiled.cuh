// The producer side under a tile mask. A step's keys are any STEP_TILES tiles of 64, so the whole loader warp works.
#pragma once
#include "fmha/forward/config.cuh"
#include "fmha/tile_mask/unseen.cuh"

DEVICE void publish_tiled_job(const Params& p, const Job& job, u32 address) {
  const int4* words = (const int4*)(p.mask.by_work + p.mask.job_index(p.mask.index(job.batch, job.head), job.tile));
  const int4 first_word = __ldg(words);
  store_shared(address + TILE_JOB_OFFSET, first_word);
  store_shared(address + TILE_JOB_OFFSET + 16, __ldg(words + 1));
  if constexpr (GROUPS > 2) store_shared(address + TILE_JOB_OFFSET + 32, __ldg(words + 2));
  const TileJobStart start = __builtin_bit_cast(TileJobStart, first_word);
  const int row = start.number * JOB_ROWS;
  const int kv_head = (u32)job.head / p.heads_per_kv;
  write_word(address, Extent{.rows = min(JOB_ROWS, job.q_len - row), .key_tiles = ceil_div(start.entries, STEP_TILES)});
  write_word(address + TARGET_OFFSET, Target{.batch = job.batch, .head = job.head, .row = row, .kv_head = kv_head});
}

struct TiledLoader {
  const Params& p;
  Shared shared;
  Landing landing{shared.landing};

  // The job is read again where it is needed, since the producer has few registers.
  DEVICE Target target() const { return read_word<Target>(shared.jobs.buffer() + TARGET_OFFSET); }
  DEVICE int mask() const { return p.mask.index(target().batch, target().head); }
  DEVICE int number() const { return read_word<TileJobStart>(shared.jobs.buffer() + TILE_JOB_OFFSET).number; }

  struct Entries {
    int flagged[STEP_TILES];
    DEVICE int tile(int n) const { return flagged[n] & ~HAS_UNSEEN_KEYS; }
    DEVICE bool have_unseen_keys() const { return (flagged[0] | flagged[STEP_TILES - 1]) & HAS_UNSEEN_KEYS; }
  };

  DEVICE Entries entries(int step) const {
    const int* list = p.mask.list(mask(), number()) + step * STEP_TILES;
    Entries found;
    UNROLL
    for (int n = 0; n < STEP_TILES; ++n) found.flagged[n] = __ldg(list + n);
    return found;
  }

  template <class TileType>
  DEVICE void copy(u32 to, const TensorMap& map, u32 barrier, const Entries& entries) const {
    const Target own = target();
    UNROLL
    for (int n = 0; n < STEP_TILES; ++n) {
      const u32 part = to + n * MASK_TILE * TileType::ROW_BYTES;
      TileType::load(part, map, barrier, entries.tile(n) * MASK_TILE, own.kv_head, own.batch);
    }
  }

  // Lane b also tells block b its cells.
  DEVICE void load_k(int step) {
    const Entries own = entries(step);
    const int block = thread_here() % 32;
    StepCells cells{};
    if (block < GROUPS) {
      const int* row = p.mask.cells_of(mask(), number() * GROUPS + block, GROUPS);
      UNROLL
      for (int n = 0; n < STEP_TILES; ++n) {
        cells.cells[n] = __ldg(row + own.tile(n));
        cells.tiles[n] = own.tile(n);
      }
    }
    shared.k.await_empty();
    if (block < GROUPS) write_word(shared.step_cells(block), cells);
    __syncwarp();
    if (elect_lane()) {
      barrier_expect(shared.k.full(), KTile::BYTES);
      copy<KTile>(shared.k.buffer(), p.k, shared.k.full(), own);
    }
    shared.k.advance();
  }

  DEVICE void load_v(int step) {
    const Entries own = entries(step);
    const u32 to = shared.v.buffer();
    auto zero = [&] {
      UNROLL
      for (int n = 0; n < STEP_TILES; ++n)
        zero_unseen_rows<VTile>(to, n * MASK_TILE, *p.mask.seen_in(mask(), own.tile(n)));
    };
    shared.v.await_empty();
    landing.fill(
        shared.v.full(), VTile::BYTES, uniform(own.have_unseen_keys()),
        [&](u32 barrier) { copy<VTile>(to, p.v, barrier, own); }, zero);
    shared.v.advance();
  }

  DEVICE void load_q(int blocks) {
    NO_UNROLL
    for (int slot = 0; slot < blocks; ++slot) {
      shared.q.await_empty();
      if (elect_lane()) {
        const Target own = target();
        const int row = own.row + 64 * block_of_slot(slot, blocks, shared.jobs);
        barrier_expect(shared.q.full(), QTile::BYTES);
        QTile::load(shared.q.buffer(), p.q, shared.q.full(), row, own.head, own.batch);
      }
      shared.q.advance();
    }
  }

  // This follows the order of load_jobs().
  DEVICE void run() {
    NO_UNROLL
    for (;; shared.jobs.release()) {
      shared.jobs.await_full();
      const Extent extent = read_word<Extent>(shared.jobs.buffer());
      const int rows = uniform(extent.rows);
      const int steps = uniform(extent.key_tiles);
      if (rows < 0) return;
      if (steps < p.schedule.claim_ahead) barrier_arrive_warp(shared.next_job_wanted);
      if (STAGE_OUTPUT) load_q(ceil_div(rows, 64));
      if (steps) load_k(0);
      if (!STAGE_OUTPUT) load_q(ceil_div(rows, 64));
      NO_UNROLL
      for (int step = 0; step < steps; ++step) {
        if (step == steps - p.schedule.claim_ahead) barrier_arrive_warp(shared.next_job_wanted);
        if (!OVERLAP) load_v(step);
        if (step + 1 < steps) load_k(step + 1);
        if (OVERLAP) load_v(step);
      }
      __syncwarp();
    }
  }
};
