// What a math warp does with its sums when a job has only a part of the keys.
#pragma once
#include "common/fragment.cuh"
#include "fmha/jobs/claim.cuh"
#include "fmha/jobs/results.cuh"

// The thread's two of the 16 rows from the job's `first_row`, with `2 * N` columns of the output from `first_column`.
// Those come in runs of 32, which start `Pitch` apart.
template <int N, int Pitch = 32>
struct PartialRows {
  const Schedule& s;
  QueuedJob job;
  int first_row, first_column;
  float (&o)[N];
  Total (&totals)[2];

  // Leaves the sums for the merge, or folds them with those of the job's earlier parts. `first_scratch` is a partial
  // row from which this warpgroup has 64 of its own. Returns whether the rows are complete.
  DEVICE bool pass_on(int q_rows, int first_scratch) const {
    const Part part = job.part();
    if (uniform(part.count) == 1) return true;
    const bool folds = INVARIANT && uniform(part.first_partial) == UNSPLIT;
    const bool completes = folds && uniform(part.number) == part.count - 1;
    const Target target = job.target();
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const int own = first_row + thread_here() % 32 / 4 + 8 * r;
      const bool exists = own < job.extent().rows;
      const Row row(s, target, own);
      const int index = row.token * s.heads + row.head;
      const int first_partial = part.first_partial + index * part.count;
      float* partial = partial_row(s.table, folds ? first_scratch + upper_row() + 8 * r : first_partial + part.number);
      if (folds && part.number > 0 && exists) fold(partial, r);
      __syncwarp();
      if (completes || !exists) continue;
      store(partial, r);
      if (HAS_TABLE && !folds && part.number == 0 && first_column == 0 && thread_here() % 4 == 0) {
        const int token = row.batch * q_rows + target.q_start + row.token;
        s.table.merged()[part.first_merged + index] = {first_partial, part.count, token, row.head};
      }
    }
    __syncwarp();  // without this, the compiler takes the main loop for divergent
    return completes;
  }

 private:
  static constexpr DEVICE int pair(int i) { return i / 4 * (Pitch / 2) + i % 4 * 4; }
  DEVICE float2* own_pairs(float* partial) const { return (float2*)(partial + first_column) + thread_here() % 4; }

  DEVICE void fold(float* partial, int r) const {
    Total total = total_of(partial);
    const Shares shares = total.fold(totals[r]);
    totals[r] = total;
    const float2* from = own_pairs(partial);
    UNROLL
    for (int i = 0; i < N / 4; ++i) {
      const float2 earlier = __ldcg(from + pair(i));
      o[4 * i + 2 * r] = shares.mix(earlier.x, o[4 * i + 2 * r]);
      o[4 * i + 2 * r + 1] = shares.mix(earlier.y, o[4 * i + 2 * r + 1]);
    }
  }

  // Warpgroups that share a row have the same total, and each writes it.
  DEVICE void store(float* partial, int r) const {
    float2* to = own_pairs(partial);
    UNROLL
    for (int i = 0; i < N / 4; ++i) __stcg(to + pair(i), float2{o[4 * i + 2 * r], o[4 * i + 2 * r + 1]});
    __stcg((float2*)(partial + VALUE_DIM) + thread_here() % 4, float2{totals[r].row_max, totals[r].sum});
  }
};
