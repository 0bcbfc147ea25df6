// The producer side: one warp turns jobs into coordinates, one thread issues the copies.
#pragma once
#include "fmha/forward/config.cuh"

DEVICE void publish_job(const Params& p, const Job& job, u32 address) {
  const Schedule& s = p.schedule;
  const int row = job.tile * JOB_ROWS;
  const int rows = min(JOB_ROWS, job.q_len - row);
  const int diagonal = row + s.band.shift(job.q_len, job.kv_len);
  const int seen = s.band.seen_keys(job.q_len, job.kv_len);
  const int first_real = clamp(diagonal - s.band.left, 0, seen);
  const int end = clamp(diagonal + rows + s.band.right, first_real, seen);
  const int first = FP8_WEIGHTS && first_real < end ? (u32)first_real / KEYS * KEYS : first_real;
  const int key_tiles = ceil_div(end - first, KEYS);
  write_word(address, Extent{.rows = rows, .key_tiles = key_tiles, .diagonal = diagonal - first, .keys = seen - first});
  const int kv_head = (u32)job.head / p.heads_per_kv;
  const Target target{.batch = job.batch, .head = job.head, .row = job.q_start + row, .kv_head = kv_head};
  write_word(address + TARGET_OFFSET, target);
  Source source{origin(s, job.batch, job.q_start, job.q_len), origin(s, job.batch, job.kv_start, seen)};
  source.q.row += row;
  source.kv.row += first;
  write_word(address + SOURCE_OFFSET, source);
  if constexpr (HAS_PLACE) {
    const int alibi_diagonal = row + job.kv_len + job.keys_after - job.q_len - first;
    const Place place{.sequence = job.sequence, .first_key = first, .diagonal = alibi_diagonal};
    write_word(address + PLACE_OFFSET, place);
  }
}

// For FP8_WEIGHTS, where `first` is a multiple of KEYS. The map of K orders its rows: see hopper/forward/int8.py.
DEVICE void load_scaled_keys(const Params& p, Shared& shared, const Target& target, int first) {
  const int* strides = p.tile_scale_strides;
  const i64 index = (i64)target.batch * strides[0] + (i64)(first / KEYS) * strides[1] + target.kv_head * strides[2];
  const TileScale scale{__ldg(p.k_scales + index), __ldg(p.v_tile_scales + index)};
  const int head = target.batch * ((u32)p.schedule.heads / p.heads_per_kv) + target.kv_head;
  KRing& ring = shared.k;
  ring.await_empty();
  write_word(shared.tile_scale(), scale);
  barrier_expect(ring.full(), KTile::BYTES);
  UNROLL
  for (int s = 0; s < KTile::SLABS; ++s) {
    tma_load(ring.buffer() + s * KTile::SLAB_BYTES, p.k, ring.full(), s * SLAB, 0, 0, 0,
             head * (p.key_rows / 16) + first / 16);
  }
  ring.advance();
}

DEVICE void load_transposed_values(const Params& p, VRing& ring, const Target& target, int first) {
  ring.await_empty();
  barrier_expect(ring.full(), TransposedVTile::BYTES);
  tma_load(ring.buffer(), p.v, ring.full(), first, 0, target.kv_head, target.batch, 0);
  ring.advance();
}

// This is so rare that one thread does it. `seen` has a bit for each of the tile's keys.
DEVICE void load_values_with_zeros(const Params& p, Shared& shared, const Target& target, int first, const u64* seen,
                                   u32& phase) {
  VRing& ring = shared.v;
  ring.await_empty();
  barrier_expect(shared.landing, VTile::BYTES);
  VTile::load(ring.buffer(), p.v, shared.landing, first, target.kv_head, target.batch);
  barrier_wait(shared.landing, phase);
  phase ^= 1;
  NO_UNROLL
  for (u32 row = 0; row < KEYS; ++row) {
    NO_UNROLL
    for (int chunk = 0; !(seen[row / MASK_TILE] >> row % MASK_TILE & 1) && chunk < VALUE_DIM / 8; ++chunk) {
      store_shared(ring.buffer() + VTile::offset(row, chunk), int4{});
    }
  }
  fence_async();
  barrier_arrive(ring.full());
  ring.advance();
}

DEVICE void load_jobs(const Params& p, Shared shared) {
  u32 landing_phase = 0;
  NO_UNROLL
  while (true) {
    shared.jobs.await_full();
    const Extent extent = read_word<Extent>(shared.jobs.buffer());
    if (extent.rows < 0) return;
    if constexpr (FP8) {
      fence_async_global();  // for V, which ordinary stores wrote
    }
    const Target target = read_word<Target>(shared.jobs.buffer() + TARGET_OFFSET);
    const Source source = read_word<Source>(shared.jobs.buffer() + SOURCE_OFFSET);
    const int tiles = extent.key_tiles;
    const int blocks = ceil_div(extent.rows, 64);
    auto load_k = [&](int step) {
      const int t = tile_at(step, tiles);
      KRing& ring = shared.k;
      if constexpr (FP8_WEIGHTS) return load_scaled_keys(p, shared, target, source.kv.row + t * KEYS);
      ring.await_empty();
      barrier_expect(ring.full(), KTile::BYTES + bias_loaded_bytes(JOB_ROWS, KEYS));
      KTile::load(ring.buffer(), p.k, ring.full(), source.kv.row + t * KEYS, target.kv_head, source.kv.outer);
      if constexpr (BIAS) {
        BiasTile::load(ring.buffer() + KTile::BYTES, p.bias, ring.full(), target.row, target.head, target.batch,
                       t * KEYS);
      }
      ring.advance();
    };
    auto load_v = [&](int step) {
      const int t = tile_at(step, tiles);
      if constexpr (BIAS || LISTED) {
        static_assert(!(BIAS || LISTED) || KEYS % MASK_TILE == 0 && KEYS <= 2 * MASK_TILE);
        const u64* seen = p.mask.seen_in(p.mask.index(target.batch, target.kv_head), t * STEP_TILES);
        if (~(__ldg(seen) & __ldg(seen + STEP_TILES - 1))) {
          return load_values_with_zeros(p, shared, target, t * KEYS, seen, landing_phase);
        }
      }
      if constexpr (FP8_WEIGHTS) {
        load_transposed_values(p, shared.v, target, source.kv.row + t * KEYS);
      } else {
        shared.v.load<VTile>(p.v, source.kv.row + t * KEYS, target.kv_head, source.kv.outer);
      }
    };
    auto claim_next = [&] {
      if (p.schedule.counter) barrier_arrive(shared.next_job_wanted);
    };

    if (tiles < p.schedule.claim_ahead) claim_next();
    // Whichever buffer frees first is filled first: a spare Q buffer is free long before the next K buffer.
    if (!STAGE_OUTPUT && tiles) load_k(0);
    NO_UNROLL
    for (int slot = 0; slot < blocks; ++slot) {
      shared.q.load<QTile>(p.q, source.q.row + 64 * block_of_slot(slot, blocks, shared.jobs), target.head,
                           source.q.outer);
    }
    if (STAGE_OUTPUT && tiles) load_k(0);
    NO_UNROLL
    for (int t = 0; t < tiles; ++t) {
      if (t == tiles - p.schedule.claim_ahead) claim_next();
      if (!OVERLAP) load_v(t);
      if (t + 1 < tiles) load_k(t + 1);
      if (OVERLAP) load_v(t);
    }
    barrier_arrive(shared.jobs.empty());
    shared.jobs.advance();
  }
}
