// The warpgroup that turns keys into weights.
#pragma once
#include "common/store.cuh"
#include "fmha/latent/config.cuh"
#include "fmha/softmax.cuh"
#include "generated/wgmma.cuh"

struct Scorer {
  using Scores = float[KEYS / 2];

  const Params& p;
  Shared& shared;
  const volatile Work& work;
  u32 queries[REGISTER_DIM / 4];
  Softmax softmax;

  // A row that does not exist takes the last token's query, and is never written out.
  DEVICE const u16* query_of(int row) const {
    const Query query(p, own_head_block(p), row);
    return p.q.at(work.batch, work.q_start + min(query.token, work.q_len - 1), query.head);
  }

  DEVICE void read_queries() {
    const u32 thread = thread_here();
    const int row = warp_row(thread) + thread % 32 / 2;
    const int4* rest = (const int4*)(query_of(row) + REGISTER_DIM);
    UNROLL
    for (int i = 0; i < (VALUE_DIM + ROTARY_DIM - REGISTER_DIM) / 16; ++i) {
      const int chunk = 2 * i + thread % 2;
      store_shared(shared.queries + QueryTile::offset(row, chunk), __ldg(rest + chunk));
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const u32* pairs = (const u32*)query_of(upper_row() + 8 * r) + thread % 4;
      UNROLL
      for (int i = 0; i < REGISTER_DIM / 8; ++i) queries[2 * i + r] = __ldg(pairs + 4 * i);
    }
    fence_async();
    __syncwarp();
  }

  // Over the channels from 16 * `step`, which lie at `keys`.
  DEVICE void multiply(Scores& s, int step, u64 keys, bool accumulate) const {
    if (step < REGISTER_DIM / 16) {
      wgmma<0>(s, queries + 4 * step, keys, accumulate);
    } else {
      wgmma<0, 0>(s, QueryTile::over_columns(shared.queries, step - REGISTER_DIM / 16), keys, accumulate);
    }
  }

  // The steps follow the order in which the channels arrive. The rotary ones follow the high half in its stage.
  DEVICE void issue_scores(Scores& s) const {
    constexpr int LOW_STEPS = HALF / 16;
    shared.high.await_full();
    wgmma_fence();
    UNROLL
    for (int i = 0; i < (HALF + ROTARY_DIM) / 16; ++i)
      multiply(s, LOW_STEPS + i, HalfTile::over_columns(shared.high.buffer(), i), i > 0);
    shared.low.await_full();
    wgmma_fence();
    UNROLL
    for (int i = 0; i < LOW_STEPS; ++i) multiply(s, i, HalfTile::over_columns(shared.low.buffer(), i), true);
    wgmma_commit();
  }

  DEVICE void hide(Scores& s, int first_key) const {
    const int last = work.high - first_key;
    const int ahead = work.diagonal + p.band.right + 1 - first_key;
    if (uniform(min(last, ahead)) >= KEYS) return;
    const int upper = Query(p, own_head_block(p), upper_row()).token;
    const int lower = Query(p, own_head_block(p), upper_row() + 8).token;
    hide_from(s, min(ahead + upper, last), min(ahead + lower, last), -INFINITY);
  }

  // Writes the LSE of the thread's row `r`, and returns the inverse of its sum.
  DEVICE float finish_row(int r) const {
    const float sum = quad_sum(softmax.sum[r]);
    const float lse = softmax.row_max[r] + __log2f(sum);
    const int row = upper_row() + 8 * r;
    const Query query(p, own_head_block(p), row);
    if (thread_here() % 4 == 0 && query.token < work.q_len) {
      if (!work.is_whole) {
        partial_row(p, own_split(p), work.is_start, own_head_block(p), row)[VALUE_DIM] = lse;
      } else if (p.lse) {
        p.lse[((i64)work.batch * p.heads + query.head) * p.q_rows + work.q_start + query.token] = lse * LN_2;
      }
    }
    return sum == 0 ? 0.f : __fdividef(1.f, sum);
  }

  DEVICE void share_weights(const Scores& s, const float (&shrink)[2], bool is_last) const {
    const u32 thread = thread_here();
    u32 weights[KEYS / 4];
    pack(weights, s);
    named_sync(1, WARPGROUP_THREADS);
    stage_rows<SquareTile>(shared.last_channels(), thread / 32 % 4, thread % 32, weights);
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float inverse = is_last ? finish_row(r) : 0;
      if (thread % 4 == 0) store_shared(shared.factors(upper_row() + 8 * r), float2{shrink[r], inverse});
    }
    fence_async();
    __syncwarp();
  }

  // If the next keys are in, the high columns get their weights only once those keys' product is under way. Their own
  // then runs under the next softmax, which would otherwise leave the tensor cores idle.
  DEVICE void run() {
    read_queries();
    u32 deferred = 0;
    const int tiles = uniform(work.tiles);
    NO_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      Scores s;
      issue_scores(s);
      if (deferred) barrier_arrive_warp(deferred);
      wgmma_wait<0>();
      pin(s);
      hide(s, work.first_key + tile * KEYS);
      float shrink[2];
      softmax.exact(s, {p.scale_log2, p.scale_log2}, shrink);
      share_weights(s, shrink, tile == tiles - 1);
      barrier_arrive_warp(shared.weights_ready(0));
      deferred = shared.weights_ready(1);
      shared.advance();
      if (tile == tiles - 1 || !uniform(barrier_test(shared.low.full(), shared.low.phase()))) {
        barrier_arrive_warp(deferred);
        deferred = 0;
      }
    }
  }
};
