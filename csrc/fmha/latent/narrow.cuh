// A narrow job would leave three of a group's four warps without rows. So all warps have its rows, on `mma.sync`. Each
// scoring warp takes a slice of a tile's keys, and each of the other eight takes a slab of the output's columns.
//
// The scoring warps agree on the row maxima through the place of the factors, where the others read them too.
#pragma once
#include "common/product.cuh"
#include "fmha/latent/scores.cuh"
#include "fmha/latent/values.cuh"
#include "fmha/warp_products.cuh"

constexpr int SLICES = KEYS / ByKeys::OWN_KEYS;
constexpr int SLAB_COLUMNS = 64;
constexpr int SLAB_STEPS = SLAB_COLUMNS / 16;
constexpr int FRONT_SLABS = FrontTile::SLABS;
static_assert(SLICES == 4 && VALUE_DIM == 8 * SLAB_COLUMNS);

using SliceScores = float[ByKeys::OWN_KEYS / 2];
using SlabOperand = u32[4 * SLAB_STEPS];

DEVICE bool is_narrow(QueuedJob job) { return uniform(job.extent().rows) <= NARROW_ROWS; }

DEVICE float agreed_maximum(const Shared& shared, int r) {
  const float4 of_slices = read_word<float4>(shared.factor(SLICES * ByKeys::row(r)));
  return fmaxf(fmaxf(of_slices.x, of_slices.y), fmaxf(of_slices.z, of_slices.w));
}

// The slabs go to two sums in turn, so that a product does not wait for the one before it.
DEVICE void score_slice(SliceScores& s, const Shared& shared, const BackQueries& queries) {
  const u32 thread = thread_here();
  const u32 slice = ByKeys::first_key() * SquareTile::ROW_BYTES;
  const Rows<QueryTile, FRONT_DIM + ROTARY_DIM, false> staged(shared.queries);
  SliceScores sums[2] = {};
  shared.rest.await_full();
  UNROLL
  for (int slab = 0; slab < BackTile::SLABS; ++slab) {
    const u32 keys = shared.rest.buffer() + slab * SquareTile::BYTES;
    add_scores<SquareTile>(sums[slab % 2], (const SlabOperand&)queries[4 * SLAB_STEPS * slab], keys + slice,
                           thread % 32);
  }
  UNROLL
  for (int slab = 0; slab < QueryTile::SLABS; ++slab) {
    SlabOperand own;
    UNROLL
    for (int step = 0; step < SLAB_STEPS; ++step) staged.read(own + 4 * step, thread, SLAB_STEPS * slab + step);
    if (slab == 1) shared.front.await_full();
    const u32 keys = slab ? shared.front.buffer() + (slab - 1) * SquareTile::BYTES : shared.last_channels();
    add_scores<SquareTile>(sums[slab % 2], own, keys + slice, thread % 32);
  }
  UNROLL
  for (int i = 0; i < ByKeys::OWN_KEYS / 2; ++i) s[i] = sums[0][i] + sums[1][i];
}

DEVICE void score_narrow_job(const Params& p, Shared& shared, QueuedJob job) {
  const Edges<ByKeys> edges = edges_of<ByKeys>(p, job);
  const u32 slice = thread_here() / 32 % SLICES;
  const u32 lane = thread_here() % 32;
  BackQueries queries;
  read_queries<ByKeys>(p, shared, job, queries);
  Softmax softmax;
  NO_UNROLL
  for (int tile = 0; tile < edges.tiles; ++tile) {
    SliceScores s;
    score_slice(s, shared, queries);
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
    fence_async();
    __syncwarp();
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
    SlabOperand weights;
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
