// A warpgroup that sums half of the output's columns.
#pragma once
#include "common/store.cuh"
#include "fmha/jobs/epilogue.cuh"
#include "fmha/latent/config.cuh"
#include "fmha/softmax.cuh"
#include "generated/wgmma.cuh"

using Columns = float[HALF / 2];

constexpr int RUN_COLUMNS = 32;

// The warp has 16 rows from the job's `first_row`, and runs of columns from `first_column`, which start `Pitch` apart.
template <int Pitch, int N>
DEVICE void write_columns(const Params& p, QueuedJob job, int half, int first_row, int first_column, float (&o)[N],
                          Total (&totals)[2]) {
  const int first_scratch = p.first_scratch + (2 * blockIdx.x + half) * JOB_ROWS;
  const PartialRows<N, Pitch> partial{p.schedule, job, first_row, first_column, o, totals};
  if (!partial.pass_on(p.results.q_rows, first_scratch)) return;

  const u32 lane = thread_here() % 32;
  const Target target = job.target();
  const int rows = job.extent().rows - first_row;
  float factors[2];
  u16* lines[2];
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const int own = lane / 4 + 8 * r;
    const Row row(p.schedule, target, first_row + own);
    const bool writes = own < rows && lane % 4 == 0 && first_column == 0;
    factors[r] = p.results.finish(row.batch, target.q_start + row.token, row.head, totals[r], writes);
    lines[r] = p.results.out.at(row.batch, target.q_start + row.token, row.head) + first_column;
  }
  UNROLL
  for (int run = 0; run < 2 * N / RUN_COLUMNS; ++run) {
    u32 packed[RUN_COLUMNS / 4];
    const float* x = o + run * RUN_COLUMNS / 2;
    UNROLL
    for (int i = 0; i < RUN_COLUMNS / 4; ++i) packed[i] = pack_result(x[2 * i], x[2 * i + 1], factors[i % 2]);
    scatter_rows_direct([&](int row) { return (row < 8 ? lines[0] : lines[1]) + run * Pitch; }, rows, packed);
  }
}

// One product of all 256 columns would need more registers than the kernel is launched with.
DEVICE void issue_part(Columns& o, int part, u32 weights, u32 values) {
  UNROLL
  for (int i = 0; i < KEYS / 16; ++i) {
    wgmma<0, 1>((float (&)[HALF / 4]) o[part * HALF / 4], SquareTile::over_columns(weights, i),
                FrontTile::over_rows(values, i), true);
  }
  wgmma_commit();
}

DEVICE void sum_values(const Params& p, Shared& shared, QueuedJob job, int half) {
  static_assert(HALF == 2 * FRONT_DIM);
  Columns o = {};
  NO_UNROLL
  for (int left = uniform(job.extent().key_tiles); left > 0; --left) {
    barrier_wait(shared.weights_ready(), shared.rest.phase());
    const float shrink[2] = {load_shared_float(shared.factor(upper_row())),
                             load_shared_float(shared.factor(upper_row() + 8))};
    if (any_moved(shrink)) {
      UNROLL
      for (int i = 0; i < HALF / 2; ++i) o[i] *= shrink[half_of(i)];
    }
    const u32 second = shared.rest.buffer() + 2 * half * FrontTile::BYTES;
    wgmma_fence();
    issue_part(o, 0, shared.last_channels(), half ? second - FrontTile::BYTES : shared.front.buffer());
    issue_part(o, 1, shared.last_channels(), second);
    wgmma_wait<1>();
    barrier_arrive_warp_if(half == 0, shared.front.empty());
    wgmma_wait<0>();
    pin(o);
    barrier_arrive_warp(shared.rest.empty());
    shared.advance();
  }

  Total totals[2];
  shared.totals.await_full();
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const u32 address = shared.total(upper_row() + 8 * r);
    totals[r] = {load_shared_float(address), load_shared_float(address + sizeof(float))};
  }
  __syncwarp();
  shared.totals.release();
  write_columns<RUN_COLUMNS>(p, job, half, warp_row(thread_here()), half * HALF, o, totals);
}
