// dQ = dS^T * K within the pass over keys.
//
// It sums over the keys of all warpgroups, so each publishes its dS. A step's dQ is then made during the
// next step: nobody waits for the slowest group, and writing it out runs under that step's products.
// It is cut into tiles of 64 rows by DQ_COLUMNS, which are dealt to the groups in rotation.
#pragma once
#include "common/product.cuh"
#include "common/store.cuh"
#include "fmha/backward/config.cuh"
#include "fmha/backward/partial.cuh"
#include "fmha/backward/sums.cuh"

// Into a stage that is known to be empty. The fence between these stores and the product is left to the group that
// issues it.
DEVICE void publish_ds(const ScoreRing& ring, const u32 (&d_scores)[STREAM_ROWS / 4]) {
  const u32 thread = thread_here();
  stage_rows<ScoreTile>(ring.buffer(), thread / 32 - 4, thread % 32, d_scores);
  __syncwarp();
  barrier_arrive_warp(ring.full());
}

// The step whose dS was shared last, and which tile of its dQ this group has yet to make.
struct PendingDQ {
  int dq_tile = DQ_TILES;  // DQ_TILES or more: none
  int tile = 0;
  int head = 0;
  int stream_start = 0;  // the task's, which would take a trip to shared memory at every step

  // A tile of dQ goes to the same group in every task of a job.
  DEVICE void move_to(const Params& p, int group, int new_tile, int new_head) {
    tile = new_tile;
    head = new_head;
    const int first =
        DQ_TILES == GROUPS ? 0 : (u32)(tile * p.heads_per_job + p.heads_per_job - 1 - head) * DQ_TILES % GROUPS;
    dq_tile = group >= first ? group - first : group - first + GROUPS;
  }
  DEVICE bool exists() const { return dq_tile < DQ_TILES; }
  DEVICE int row_block() const { return DQ_BLOCKS > 1 ? dq_tile / PARTS : 0; }
  DEVICE int column() const { return PARTS > 1 ? dq_tile % PARTS * DQ_COLUMNS : 0; }
};

struct QueryGradient {
  float dq[DQ_COLUMNS / 2];

  using Waiting = Partial<DQ_COLUMNS / 2>;
  Waiting earlier;

  // A block reuses its space for every job, which keeps it in L2.
  static DEVICE u32* partial(const Params& p, const volatile Task& task, PendingDQ pending) {
    const i64 step =
        (i64)blockIdx.x * p.partial_steps + ((pending.tile - task.job_begin) * p.heads_per_job + pending.head);
    return p.q_partials + (step * DQ_TILES + pending.dq_tile) * Waiting::WORDS;
  }

  // The first of the warp's 16 rows.
  static DEVICE int first_row(PendingDQ pending) {
    return pending.tile * STREAM_ROWS + pending.row_block() * 64 + warp_row(thread_here());
  }

  DEVICE void load_earlier(const Params& p, const volatile Task& task, PendingDQ pending) {
    earlier = {};
    if (uniform(task.tile > 0 && first_row(pending) < task.stream_len)) {
      earlier.load(partial(p, task, pending), thread_here() % WARPGROUP_THREADS);
    }
  }

  DEVICE void issue(const Params& p, const Shared& shared, const volatile Task& task, PendingDQ pending) {
    if constexpr (FUSED_DQ == DQ_IN_PLACE) load_earlier(p, task, pending);
    const ScoreRing scores = shared.scores.back(1);
    const u32 left = scores.buffer() + pending.row_block() * ScoreTile::SLAB_BYTES;
    const u32 right = shared.fixed.buffer() + pending.column() / SLAB * Fixed1::SLAB_BYTES;
    scores.await_full();
    fence_async();
    wgmma_fence();
    UNROLL
    for (int i = 0; i < FIXED_ROWS / 16; ++i) {
      wgmma<1, 1>(dq, ScoreTile::over_rows(left, i), Fixed1::over_rows(right, i), i > 0);
    }
    wgmma_commit();
  }

  // After the product has been waited for.
  DEVICE void write(const Params& p, const Shared& shared, const volatile Task& task, PendingDQ pending) {
    pin(dq);
    barrier_arrive_warp(shared.scores.back(1).empty());
    if constexpr (FUSED_DQ == DQ_SUMMED) {
      stage_for_sums(shared, pending);
    } else {
      write_in_place(p, task, pending);
    }
  }

  DEVICE void stage_for_sums(const Shared& shared, PendingDQ pending) {
    const u32 thread = thread_here();
    const SumRing sums = shared.sums.back(DQ_BLOCKS - pending.row_block());
    const u32 own = warp_row(thread) + thread % 32 / 4;
    const u32 line = sums.buffer() + (own * HEAD_DIM + pending.column()) * 4;
    sums.await_empty();
    auto put = [&](int half, u32 column, int further, auto values) {
      store_shared(line + column * 4 + (half * 8 * HEAD_DIM + further) * 4, values);
    };
    Sums<HEAD_DIM>::scatter(dq, pending.column(), pending.stream_start + own, thread, put);
    __syncwarp();
    barrier_arrive_warp(sums.full());
  }

  // The last key tile to add to these rows rounds them. An earlier one leaves them for the next.
  DEVICE void write_in_place(const Params& p, const volatile Task& task, PendingDQ pending) {
    const u32 thread = thread_here();
    const int row = first_row(pending);
    if (uniform(row >= task.stream_len)) return;
    if (uniform(task.tile) > 0) earlier.add_to(dq);
    if (uniform(pending.tile >= task.later_begin && pending.tile < task.later_end)) {
      Waiting::store(partial(p, task, pending), thread % WARPGROUP_THREADS, dq);
      return;
    }
    u32 packed[DQ_COLUMNS / 4];
    UNROLL
    for (int i = 0; i < DQ_COLUMNS / 4; ++i) packed[i] = pack(dq[2 * i] * p.scale, dq[2 * i + 1] * p.scale);
    u16* to = p.dq.at(task.batch, task.stream_start + row, task.stream_head + pending.head) + pending.column();
    const int rows = task.stream_len - row;
    const int columns = HEAD_DIM % DQ_COLUMNS ? HEAD_DIM - pending.column() : DQ_COLUMNS;
    store_rows_direct(to, p.dq.row_stride, rows, packed, columns);
  }
};
