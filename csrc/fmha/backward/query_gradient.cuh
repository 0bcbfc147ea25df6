// dQ = dS^T * K within the pass over keys.
//
// It sums over the keys of all warpgroups, so each shares its dS. A step's dQ is then made during the
// next step: nobody waits for the slowest group, and writing it out runs under that step's products.
// It is cut into units of 64 rows by DQ_COLUMNS, which are dealt to the groups in rotation.
#pragma once
#include "common/product.cuh"
#include "common/store.cuh"
#include "fmha/backward/config.cuh"
#include "fmha/backward/partial.cuh"
#include "fmha/backward/sums.cuh"

DEVICE void share_scores(const ScoreRing& ring, const u32 (&d_scores)[STREAM_ROWS / 4]) {
  const u32 thread = thread_here();
  ring.await_empty();
  stage_rows<ScoreTile>(ring.buffer(), thread / 32 - 4, thread % 32, d_scores);
  fence_async(), __syncwarp();
  barrier_arrive_warp(ring.full());
}

// The step whose dS was shared last, and what this group owes for it.
struct Debt {
  int unit = UNITS;  // UNITS or more: nothing
  int tile, head;

  // A unit goes to the same group in every task of a job.
  static DEVICE Debt after(const Params& p, int group, int tile, int head) {
    const int first = UNITS == GROUPS ? 0 : (u32)(tile * p.heads_per_job + p.heads_per_job - 1 - head) * UNITS % GROUPS;
    return {group >= first ? group - first : group - first + GROUPS, tile, head};
  }
  DEVICE bool owed() const { return unit < UNITS; }
  DEVICE int piece() const { return PIECES > 1 ? unit / PARTS : 0; }
  DEVICE int column() const { return PARTS > 1 ? unit % PARTS * DQ_COLUMNS : 0; }
};

struct QueryGradient {
  float dq[DQ_COLUMNS / 2];

  using Waiting = Partial<DQ_COLUMNS / 2>;
  Waiting earlier;

  // A block reuses its space for every job, which keeps it in L2.
  static DEVICE u32* partial(const Params& p, const volatile Task& task, Debt debt) {
    const i64 step = (i64)blockIdx.x * p.partial_steps + ((debt.tile - task.job_begin) * p.heads_per_job + debt.head);
    return p.q_partials + (step * UNITS + debt.unit) * Waiting::WORDS;
  }

  // The first of the warp's 16 rows.
  static DEVICE int first_row(Debt debt) { return debt.tile * STREAM_ROWS + debt.piece() * 64 + thread_here() / 32 % 4 * 16; }

  DEVICE void load_earlier(const Params& p, const volatile Task& task, Debt debt) {
    earlier = {};
    if (uniform(task.tile > 0 && first_row(debt) < task.stream_len)) earlier.load(partial(p, task, debt), thread_here() % 128);
  }

  DEVICE void issue(const Params& p, const Shared& shared, const volatile Task& task, Debt debt) {
    if constexpr (FUSED_DQ == DQ_IN_PLACE) load_earlier(p, task, debt);
    const ScoreRing scores = shared.scores.back(1);
    const u32 left = scores.buffer() + debt.piece() * ScoreTile::SLAB_BYTES;
    const u32 right = shared.fixed.buffer() + debt.column() / SLAB * Fixed1::SLAB_BYTES;
    scores.await_full();
    wgmma_fence();
    UNROLL for (int i = 0; i < FIXED_ROWS / 16; ++i) wgmma<1, 1>(dq, ScoreTile::over_rows(left, i), Fixed1::over_rows(right, i), i > 0);
    wgmma_commit();
  }

  // After the product has been waited for.
  DEVICE void write(const Params& p, const Shared& shared, const volatile Task& task, Debt debt) {
    pin(dq);
    barrier_arrive_warp(shared.scores.back(1).empty());
    const u32 thread = thread_here();
    if constexpr (FUSED_DQ == DQ_SUMMED) {
      const SumRing sums = shared.sums.back(PIECES - debt.piece());
      const u32 own = thread / 32 % 4 * 16 + thread % 32 / 4, line = sums.buffer() + (own * HEAD_DIM + debt.column()) * 4;
      sums.await_empty();
      Sums<HEAD_DIM>::scatter(dq, task.stream_start + own, thread, [&](int half, u32 column, int further, float2 pair) {
        if (HEAD_DIM % DQ_COLUMNS == 0 || debt.column() + column + further < HEAD_DIM) store_shared(line + column * 4 + (half * 8 * HEAD_DIM + further) * 4, pair);
      });
      fence_async(), __syncwarp();
      barrier_arrive_warp(sums.full());
    } else {
      const int row = first_row(debt);
      if (uniform(row >= task.stream_len)) return;
      if (uniform(task.tile) > 0) earlier.add_to(dq);
      if (uniform(debt.tile >= task.later_begin && debt.tile < task.later_end)) {
        Waiting::store(partial(p, task, debt), thread % 128, dq);
        return;
      }
      u32 packed[DQ_COLUMNS / 4];
      UNROLL for (int i = 0; i < DQ_COLUMNS / 4; ++i) packed[i] = pack(dq[2 * i] * p.scale, dq[2 * i + 1] * p.scale);
      u16* to = p.dq.at(task.batch, task.stream_start + row, task.stream_head + debt.head) + debt.column();
      const int rows = task.stream_len - row, columns = HEAD_DIM % DQ_COLUMNS ? HEAD_DIM - debt.column() : DQ_COLUMNS;
      store_rows_direct(to, p.dq.row_stride, rows, packed, columns);
    }
  }
};
