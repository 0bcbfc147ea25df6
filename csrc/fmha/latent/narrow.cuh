// A narrow job would leave three of a group's four warps without rows. So the keys take the place of the rows in the
// first product, which gives each scoring warp a slice of them. Each of the other eight warps sums a slab of the
// output's columns, on `mma.sync`.
//
// The scoring warps agree on the row maxima through the place of the factors, where the others read them too.
#pragma once
#include "fmha/latent/scores.cuh"
#include "fmha/latent/values.cuh"
#include "fmha/warp_products.cuh"

constexpr int SLICES = KEYS / ByKeys::OWN_KEYS;
constexpr int SLAB_COLUMNS = 64;
constexpr int FRONT_SLABS = FrontTile::SLABS;
static_assert(SLICES == 4 && VALUE_DIM == 8 * SLAB_COLUMNS);

using SliceScores = float[ByKeys::OWN_KEYS / 2];
using NarrowQueryTile = Tile<NARROW_ROWS, VALUE_DIM + ROTARY_DIM, 64>;

// After the queries, each scoring warp has room to transpose its scores. The pitch avoids bank conflicts.
constexpr int TRANSPOSING_PITCH = ByKeys::OWN_KEYS + 4;
constexpr int TRANSPOSING_BYTES = NARROW_ROWS * TRANSPOSING_PITCH * sizeof(float);
static_assert(NarrowQueryTile::BYTES + SLICES * TRANSPOSING_BYTES <= QueryTile::BYTES);

DEVICE bool is_narrow(QueuedJob job) { return uniform(job.extent().rows) <= NARROW_ROWS; }

DEVICE float agreed_maximum(const Shared& shared, int r) {
  const float4 of_slices = read_word<float4>(shared.factor(SLICES * ByKeys::row(r)));
  return fmaxf(fmaxf(of_slices.x, of_slices.y), fmaxf(of_slices.z, of_slices.w));
}

DEVICE void read_narrow_queries(const Params& p, const Shared& shared, QueuedJob job) {
  const u32 thread = thread_here() % WARPGROUP_THREADS;
  const int4* from = (const int4*)query_of(p, job, thread / 8) + thread % 8;
  int4 chunks[NarrowQueryTile::SLABS];
  UNROLL
  for (int slab = 0; slab < NarrowQueryTile::SLABS; ++slab) chunks[slab] = __ldg(from + 8 * slab);
  named_sync(1, WARPGROUP_THREADS);  // a warp may still be storing the queries of a job without keys
  UNROLL
  for (int slab = 0; slab < NarrowQueryTile::SLABS; ++slab) {
    store_shared(shared.queries + NarrowQueryTile::offset(thread / 8, 8 * slab + thread % 8), chunks[slab]);
  }
  fence_async();
  named_sync(1, WARPGROUP_THREADS);
}

DEVICE void transpose_slice(SliceScores& s, const Shared& shared) {
  const u32 thread = thread_here();
  const u32 room = shared.queries + NarrowQueryTile::BYTES + thread / 32 % SLICES * TRANSPOSING_BYTES;
  auto place = [&](u32 row, u32 key) { return room + (row * TRANSPOSING_PITCH + key) * sizeof(float); };
  auto own_column = [&](int i) { return column_of(i) + 2 * (thread % 4); };
  UNROLL
  for (int i = 0; i < ByKeys::OWN_KEYS / 2; ++i) store_shared(place(own_column(i), ByKeys::row(half_of(i))), s[i]);
  __syncwarp();
  UNROLL
  for (int i = 0; i < ByKeys::OWN_KEYS / 2; ++i)
    s[i] = load_shared_float(place(ByKeys::row(half_of(i)), own_column(i)));
}

DEVICE void score_slice(SliceScores& s, const Shared& shared) {
  shared.rest.await_full();
  wgmma_fence();
  UNROLL
  for (int step = 0; step < Scorer::REST_STEPS; ++step) {
    const u64 queries = NarrowQueryTile::over_columns(shared.queries, FRONT_DIM / 16 + step);
    wgmma<0, 0>(s, BackTile::over_columns(shared.rest.buffer(), step), queries, step > 0);
  }
  shared.front.await_full();
  wgmma_fence();
  UNROLL
  for (int step = 0; step < FRONT_DIM / 16; ++step) {
    const u64 queries = NarrowQueryTile::over_columns(shared.queries, step);
    wgmma<0, 0>(s, FrontTile::over_columns(shared.front.buffer(), step), queries, true);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(s);
  transpose_slice(s, shared);
}

DEVICE void score_narrow_job(const Params& p, Shared& shared, QueuedJob job) {
  const Edges<ByKeys> edges = edges_of<ByKeys>(p, job);
  const u32 slice = thread_here() / 32 % SLICES;
  const u32 lane = thread_here() % 32;
  read_narrow_queries(p, shared, job);
  Softmax softmax;
  NO_UNROLL
  for (int tile = 0; tile < edges.tiles; ++tile) {
    SliceScores s;
    score_slice(s, shared);
    edges.apply(s, p.schedule.band, tile);
    UNROLL
    for (float& score : s) score = __fmul_rn(score, p.scale_log2);
    Softmax::Raised raised = softmax.begin_exact(s, {1, 1});
    UNROLL
    for (int r = 0; r < 2; ++r) {
      if (lane % 4 == 0) store_shared(shared.factor(SLICES * ByKeys::row(r) + slice), raised.row_max[r]);
    }
    named_sync(1, WARPGROUP_THREADS);
    UNROLL
    for (int r = 0; r < 2; ++r) raised.row_max[r] = agreed_maximum(shared, r);
    float shrink[2];
    softmax.finish_exact(s, raised, shrink);

    u32 weights[4];
    pack(weights, s);
    const u32 place = shared.last_channels() + SquareTile::offset(lane % 16, 2 * slice + lane / 16);
    store_matrices(place, weights[0], weights[1], weights[2], weights[3]);
    __syncwarp();  // the weights are read back before the stage returns to TMA, so they need no proxy fence
    barrier_arrive_warp(shared.weights_ready());
    shared.advance();
  }
  share_totals(shared, softmax);
}

DEVICE void sum_narrow_values(const Params& p, Shared& shared, QueuedJob job, int half) {
  const int slab = uniform(4 * half + thread_here() / 32 % 4);
  const u32 lane = thread_here() % 32;
  float o[SLAB_COLUMNS / 2] = {};
  Total totals[2] = {{-INFINITY, 0}, {-INFINITY, 0}};
  NO_UNROLL
  for (int left = uniform(job.extent().key_tiles); left > 0; --left) {
    barrier_wait(shared.weights_ready(), shared.rest.phase());
    u32 weights[KEYS / 4];
    UNROLL
    for (int step = 0; step < SLICES; ++step) {
      load_matrices(weights + 4 * step, shared.last_channels() + SquareTile::offset(lane % 16, 2 * step + lane / 16));
    }
    float shrink[2];
    UNROLL
    for (int r = 0; r < 2; ++r) shrink[r] = totals[r].fold({agreed_maximum(shared, r), 0}).earlier;
    if (any_moved(shrink)) {
      UNROLL
      for (int i = 0; i < SLAB_COLUMNS / 2; ++i) o[i] *= shrink[half_of(i)];
    }
    const u32 stage = slab < FRONT_SLABS ? shared.front.buffer() : shared.rest.buffer() - FrontTile::BYTES;
    add_values<SquareTile>(o, weights, stage + slab * SquareTile::BYTES, lane);
    __syncwarp();
    barrier_arrive_warp_if(half == 0, shared.front.empty());
    barrier_arrive_warp(shared.rest.empty());
    shared.advance();
  }

  shared.totals.await_full();
  UNROLL
  for (int r = 0; r < 2; ++r) {
    UNROLL
    for (int slice = 0; slice < SLICES; ++slice) {
      totals[r].sum += load_shared_float(shared.total(NARROW_ROWS * slice + ByKeys::row(r)) + sizeof(float));
    }
  }
  __syncwarp();
  shared.totals.release();
  write_columns(p, job, half, 0, slab * SLAB_COLUMNS, o, totals);
}
