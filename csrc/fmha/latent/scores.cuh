// The warpgroup that turns keys into weights.
#pragma once
#include "common/store.cuh"
#include "fmha/jobs/edges.cuh"
#include "fmha/latent/load.cuh"
#include "fmha/softmax.cuh"
#include "generated/wgmma.cuh"

template <class Share>
DEVICE Edges<Share> edges_of(const Params& p, QueuedJob job) {
  const Extent read = job.extent();
  const Extent extent{uniform(read.rows), uniform(read.key_tiles), uniform(read.diagonal), uniform(read.keys)};
  return Edges<Share>(p.schedule, extent, uniform(job.target().first_row), 0);
}

struct Scorer {
  using Scores = float[KEYS / 2];
  static constexpr int BACK_STEPS = BACK_DIM / 16;
  static constexpr int REST_STEPS = BACK_STEPS + ROTARY_DIM / 16;
  static constexpr int STEPS = REST_STEPS + FRONT_DIM / 16;

  const Params& p;
  Shared& shared;
  const QueuedJob job;
  u32 queries[BACK_DIM / 4];
  Softmax softmax;

  // Shared memory gets the rotary channels, and then the front.
  DEVICE void read_queries() {
    const u32 thread = thread_here();
    const int row = warp_row(thread) + thread % 32 / 2;
    const int4* chunks = (const int4*)query_of(p, job, row) + thread % 2;
    UNROLL
    for (int chunk = 0; chunk < (ROTARY_DIM + FRONT_DIM) / 8; chunk += 2) {
      const int from = chunk < ROTARY_DIM / 8 ? VALUE_DIM / 8 + chunk : chunk - ROTARY_DIM / 8;
      store_shared(shared.queries + QueryTile::offset(row, chunk + thread % 2), __ldg(chunks + from));
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const u32* pairs = (const u32*)(query_of(p, job, upper_row() + 8 * r) + FRONT_DIM) + thread % 4;
      UNROLL
      for (int i = 0; i < BACK_DIM / 8; ++i) queries[2 * i + r] = __ldg(pairs + 4 * i);
    }
    fence_async();
    __syncwarp();
  }

  // `held` is the barrier for the last tile's weights, or 0 if those have been handed over.
  DEVICE void issue_scores(Scores& s, u32 held) const {
    shared.rest.await_full();
    wgmma_fence();
    UNROLL
    for (int step = 0; step < STEPS; ++step) {
      if (step == REST_STEPS) {
        barrier_arrive_warp_if(held, held);
        shared.front.await_full();
        wgmma_fence();
      }
      const u64 keys = step < REST_STEPS ? BackTile::over_columns(shared.rest.buffer(), step)
                                         : FrontTile::over_columns(shared.front.buffer(), step - REST_STEPS);
      if (step < BACK_STEPS) {
        wgmma<0>(s, queries + 4 * step, keys, step > 0);
      } else {
        wgmma<0, 0>(s, QueryTile::over_columns(shared.queries, step - BACK_STEPS), keys, true);
      }
    }
    wgmma_commit();
  }

  DEVICE void share_weights(const Scores& s, const float (&shrink)[2]) const {
    const u32 thread = thread_here();
    u32 weights[KEYS / 4];
    pack(weights, s);
    named_sync(SCORING, WARPGROUP_THREADS);
    stage_rows<SquareTile>(shared.last_channels(), thread / 32 % 4, thread % 32, weights);
    UNROLL
    for (int r = 0; r < 2; ++r) {
      if (thread % 4 == 0) store_shared(shared.factor(upper_row() + 8 * r), shrink[r]);
    }
    fence_async();
    __syncwarp();
  }

  DEVICE void share_totals() const {
    shared.totals.await_empty();
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float2 total{softmax.row_max[r], quad_sum(softmax.sum[r])};
      if (thread_here() % 4 == 0) store_shared(shared.total(upper_row() + 8 * r), total);
    }
    __syncwarp();
    barrier_arrive_warp(shared.totals.full());
    shared.totals.advance();
  }

  // The weights are held back only if the next keys are in. Otherwise the kernel waits for memory, and wants the stage.
  DEVICE void run() {
    const Edges<ByRows> edges = edges_of<ByRows>(p, job);
    read_queries();
    u32 held = 0;
    NO_UNROLL
    for (int tile = 0; tile < edges.tiles; ++tile) {
      Scores s;
      issue_scores(s, held);
      wgmma_wait<0>();
      pin(s);
      edges.apply(s, p.schedule.band, tile);
      float shrink[2];
      softmax.exact(s, {p.scale_log2, p.scale_log2}, shrink);
      share_weights(s, shrink);
      held = shared.weights_ready();
      shared.advance();
      if (tile == edges.tiles - 1 || !uniform(barrier_test(shared.rest.full(), shared.rest.phase()))) {
        barrier_arrive_warp(held);
        held = 0;
      }
    }
    share_totals();
  }
};
