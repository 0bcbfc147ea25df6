// A narrow job would leave three of a group's four warps without rows. So each group takes one step of a tile instead:
//
//   scoring    the keys take the place of the rows in the product, which gives each warp a slice of them
//   weighing   each warp turns one slice's scores into weights, once all have agreed on the row maxima
//   summing    each warp sums a quarter of the output's columns, on `mma.sync`
//
// All that they hand on lies in the place of the tile's rotary channels. Each word is read back before the stage returns
// to TMA, so none needs a proxy fence.
#pragma once
#include "fmha/latent/scores.cuh"
#include "fmha/latent/values.cuh"
#include "fmha/warp_products.cuh"

constexpr int SLICES = KEYS / ByKeys::OWN_KEYS;
constexpr int QUARTER = VALUE_DIM / 4;
static_assert(SLICES == 4 && FRONT_DIM == 4 * RUN_COLUMNS);

constexpr int SLICE_SCORES = ByKeys::OWN_KEYS / 2;
using SliceScores = float[SLICE_SCORES];
using NarrowQueryTile = Tile<NARROW_ROWS, VALUE_DIM + ROTARY_DIM, 64>;
static_assert(NarrowQueryTile::BYTES <= QueryTile::BYTES);

DEVICE bool is_narrow(QueuedJob job) { return uniform(job.extent().rows) <= NARROW_ROWS; }
DEVICE u32 own_slice() { return thread_here() / 32 % SLICES; }

// A slice's scores overwrite its own keys. The weights then overwrite the first slice's scores.
struct Handover {
  static constexpr int SLICE_BYTES = ByKeys::OWN_KEYS * SquareTile::ROW_BYTES;
  static constexpr int PITCH = ByKeys::OWN_KEYS + 4;  // this avoids bank conflicts
  static constexpr int SCORE_BYTES = NARROW_ROWS * PITCH * sizeof(float);
  static_assert(SCORE_BYTES + NARROW_ROWS * SLICES * sizeof(float) <= SLICE_BYTES);
  u32 start;

  DEVICE explicit Handover(const Shared& shared) : start(shared.last_channels()) {}
  DEVICE u32 score(u32 row, u32 key) const {
    return start + own_slice() * SLICE_BYTES + (row * PITCH + key) * sizeof(float);
  }
  DEVICE u32 weights(u32 slice) const {
    const u32 lane = thread_here() % 32;
    return start + SquareTile::offset(lane % 16, 2 * slice + lane / 16);
  }
  // These have a float from each slice for the thread's row `r`. Only the last tile has sums.
  DEVICE u32 maxima(int r) const { return start + SLICE_BYTES + SCORE_BYTES + ByKeys::row(r) * sizeof(float4); }
  DEVICE u32 sums(int r) const { return maxima(r) + SLICE_BYTES; }

  DEVICE float agreed_maximum(int r) const {
    const float4 of_slices = read_word<float4>(maxima(r));
    return fmaxf(fmaxf(of_slices.x, of_slices.y), fmaxf(of_slices.z, of_slices.w));
  }
};

DEVICE int own_column(int i) { return column_of(i) + 2 * (thread_here() % 4); }

DEVICE void read_narrow_queries(const Params& p, const Shared& shared, QueuedJob job) {
  const u32 thread = thread_here() % WARPGROUP_THREADS;
  const int4* from = (const int4*)query_of(p, job, thread / 8) + thread % 8;
  int4 chunks[NarrowQueryTile::SLABS];
  UNROLL
  for (int slab = 0; slab < NarrowQueryTile::SLABS; ++slab) chunks[slab] = __ldg(from + 8 * slab);
  named_sync(SCORING, WARPGROUP_THREADS);  // a warp may still be storing the queries of a job without keys
  UNROLL
  for (int slab = 0; slab < NarrowQueryTile::SLABS; ++slab) {
    store_shared(shared.queries + NarrowQueryTile::offset(thread / 8, 8 * slab + thread % 8), chunks[slab]);
  }
  fence_async();
  named_sync(SCORING, WARPGROUP_THREADS);
}

DEVICE void issue_transposed_scores(SliceScores& s, const Shared& shared) {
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
}

DEVICE void score_narrow_job(const Params& p, Shared& shared, QueuedJob job) {
  read_narrow_queries(p, shared, job);
  NO_UNROLL
  for (int left = uniform(job.extent().key_tiles); left > 0; --left) {
    SliceScores s;
    issue_transposed_scores(s, shared);
    wgmma_wait<0>();
    pin(s);
    named_sync(SCORING, WARPGROUP_THREADS);
    const Handover handover(shared);
    UNROLL
    for (int i = 0; i < SLICE_SCORES; ++i) store_shared(handover.score(own_column(i), ByKeys::row(half_of(i))), s[i]);
    named_arrive(SCORED + shared.rest.stage(), 2 * WARPGROUP_THREADS);
    shared.advance();
  }
}

DEVICE void weigh_narrow_job(const Params& p, Shared& shared, QueuedJob job) {
  const Edges<ByKeys> edges = edges_of<ByKeys>(p, job);
  const bool leads_quad = thread_here() % 4 == 0;
  Softmax softmax;
  NO_UNROLL
  for (int tile = 0; tile < edges.tiles; ++tile) {
    const Handover handover(shared);
    named_sync(SCORED + shared.rest.stage(), 2 * WARPGROUP_THREADS);
    SliceScores s;
    UNROLL
    for (int i = 0; i < SLICE_SCORES; ++i) {
      s[i] = __fmul_rn(load_shared_float(handover.score(ByKeys::row(half_of(i)), own_column(i))), p.scale_log2);
    }
    edges.apply(s, p.schedule.band, tile);

    Softmax::Raised raised = softmax.begin_exact(s, {1, 1});
    UNROLL
    for (int r = 0; r < 2; ++r) {
      if (leads_quad) store_shared(handover.maxima(r) + own_slice() * sizeof(float), raised.row_max[r]);
    }
    named_sync(WEIGHING, WARPGROUP_THREADS);
    UNROLL
    for (int r = 0; r < 2; ++r) raised.row_max[r] = handover.agreed_maximum(r);
    float shrink[2];
    softmax.finish_exact(s, raised, shrink);

    u32 weights[4];
    pack(weights, s);
    store_matrices(handover.weights(own_slice()), weights[0], weights[1], weights[2], weights[3]);
    if (tile == edges.tiles - 1) {
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const float sum = quad_sum(softmax.sum[r]);
        if (leads_quad) store_shared(handover.sums(r) + own_slice() * sizeof(float), sum);
      }
    }
    __syncwarp();
    barrier_arrive_warp(shared.weights_ready());
    barrier_arrive_warp(shared.rest.empty());
    shared.advance();
  }
}

// Each warp has a run of the front's columns, so that its stage is soon free, and one of each further 128.
DEVICE void sum_narrow_values(const Params& p, Shared& shared, QueuedJob job) {
  const u32 first_column = uniform(own_slice()) * RUN_COLUMNS;
  float o[QUARTER / 2] = {};
  Total totals[2] = {{-INFINITY, 0}, {-INFINITY, 0}};
  NO_UNROLL
  for (int left = uniform(job.extent().key_tiles); left > 0; --left) {
    const Handover handover(shared);
    barrier_wait(shared.weights_ready(), shared.rest.phase());
    u32 weights[KEYS / 4];
    UNROLL
    for (int slice = 0; slice < SLICES; ++slice) load_matrices(weights + 4 * slice, handover.weights(slice));
    float shrink[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float4 sums = left == 1 ? read_word<float4>(handover.sums(r)) : float4{};
      shrink[r] = totals[r].fold({handover.agreed_maximum(r), (sums.x + sums.y) + (sums.z + sums.w)}).earlier;
    }
    if (any_moved(shrink)) {
      UNROLL
      for (int i = 0; i < QUARTER / 2; ++i) o[i] *= shrink[half_of(i)];
    }
    UNROLL
    for (int run = 0; run < QUARTER / RUN_COLUMNS; ++run) {
      const u32 values = run ? shared.rest.buffer() + (run - 1) * FrontTile::BYTES : shared.front.buffer();
      auto& own = (float (&)[RUN_COLUMNS / 2]) o[run * RUN_COLUMNS / 2];
      add_values<FrontTile>(own, weights, values, thread_here() % 32, first_column / 8);
      if (run == 0) barrier_arrive_warp(shared.front.empty());
    }
    barrier_arrive_warp(shared.rest.empty());
    shared.advance();
  }
  write_columns<FRONT_DIM>(p, job, 0, 0, first_column, o, totals);
}
