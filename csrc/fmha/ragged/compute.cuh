// The math side: each warpgroup takes one block of 64 rows of a job, and writes it or passes it on.
#pragma once
#include "common/store.cuh"
#include "fmha/jobs/epilogue.cuh"
#include "fmha/ragged/narrow.cuh"
// The main loop needs the types above.
#include "fmha/mainloop.cuh"

DEVICE Total row_total(const Softmax& softmax, int r) { return {softmax.row_max[r], quad_sum(softmax.sum[r])}; }

DEVICE void write_block(const Params& p, QueuedJob job, int block, u32 staging, Output& o, Total (&totals)[2]) {
  const Target target = job.target();
  if constexpr (FP8_CACHE) {
    const float of_values = p.v_scales.at(min(target.sequence, p.last_sequence), 0, target.kv_head);
    UNROLL
    for (int i = 0; i < VALUE_DIM / 2; ++i) o[i] = __fmul_rn(o[i], of_values);
  }
  const int first_scratch = p.first_scratch + blockIdx.x * JOB_ROWS + 64 * (threadIdx.x / WARPGROUP_THREADS % GROUPS);
  const u32 thread = thread_here();
  const int first = 64 * block + warp_row(thread);
  const PartialRows<VALUE_DIM / 2> partial{p.schedule, job, first, 0, o, totals};
  if (!partial.pass_on(p.results.q_rows, first_scratch)) return;

  // Each lane finds one of the warp's rows.
  const int rows = job.extent().rows - first;
  const Row found(p.schedule, target, first + thread % 16);
  const u64 found_line = (u64)p.results.out.at(found.batch, target.q_start + found.token, found.head);
  float factors[2];
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const int own = thread % 32 / 4 + 8 * r;
    const int token = target.q_start + __shfl_sync(ALL_LANES, found.token, own);
    const int head = __shfl_sync(ALL_LANES, found.head, own);
    factors[r] = p.results.finish(found.batch, token, head, totals[r], own < rows && thread % 4 == 0);
  }
  u32 packed[VALUE_DIM / 4];
  UNROLL
  for (int i = 0; i < VALUE_DIM / 4; ++i) packed[i] = pack_result(o[2 * i], o[2 * i + 1], factors[i % 2]);
  auto line_of = [&](int own) { return (u16*)of_lane(found_line, own); };
  if constexpr (STAGE_OUTPUT) {
    scatter_rows_staged<OutTile>(line_of, rows, staging, packed);
  } else {
    scatter_rows_direct(line_of, rows, packed);
  }
}

// Groups take turns only over the tiles that all of them visit. In between, the turn rests with group 0.
DEVICE TileRange tiles_in_turn(const Schedule& s, const Extent& extent, int first_row) {
  if (!PING_PONG || extent.rows <= JOB_ROWS - 64) return {0, 0};
  const TileRange last = Edges<ByRows>(s, extent, first_row, GROUPS - 1).visible_tiles(s.band);
  if (last.end == 0) return {0, 0};
  return {last.begin + 1, Edges<ByRows>(s, extent, first_row, 0).visible_tiles(s.band).end};
}

using BlockLoop = Mainloop<Edges<ByRows>, Modifiers<ByRows>, Functions<ByRows>>;

// Computes and writes one block of the job at the head of the queue. Returns how many of its tiles it has passed.
DEVICE int compute_block(const Params& p, Shared& shared, MathPingPong ping_pong, const Extent& extent, int block) {
  const QueuedJob job{shared.jobs.buffer()};
  const int first_row = uniform(job.target().first_row);
  const Edges<ByRows> edges(p.schedule, extent, first_row, block);
  const TileRange tiles = edges.visible_tiles(p.schedule.band);
  Output o;
  Softmax softmax;
  skip_tiles(shared, tiles.begin);
  shared.q.await_full();
  if (tiles.end) {
    const TileRange in_turn = tiles_in_turn(p.schedule, extent, first_row);
    const Modifiers<ByRows> modifiers(p, job, block, shared.q.buffer());
    BlockLoop{p, shared, ping_pong, tiles, in_turn, edges, modifiers, o, softmax, {p, job, block}}.run();
  } else {
    UNROLL
    for (int i = 0; i < VALUE_DIM / 2; ++i) o[i] = 0;
    if constexpr (!STAGE_OUTPUT) barrier_arrive_warp(shared.q.empty());
  }
  Total totals[2] = {row_total(softmax, 0), row_total(softmax, 1)};
  write_block(p, job, block, shared.q.buffer(), o, totals);
  if constexpr (STAGE_OUTPUT) barrier_arrive_warp(shared.q.empty());
  shared.q.advance();
  return tiles.end;
}

// The same for a narrow job, which passes all of its tiles.
DEVICE void compute_narrow(const Params& p, Shared& shared, int group, const Extent& extent) {
  const QueuedJob job{shared.jobs.buffer()};
  const int slice = uniform(thread_here() / 32 % 4);
  Output o = {};
  Softmax softmax;
  shared.q.await_full();
  if (slice < SLICES) {
    const Edges<ByKeys> edges(p.schedule, extent, uniform(job.target().first_row), 0);
    if constexpr (FP8_CACHE) {
      sum_slice<CodedOperands>(p, shared, edges, o, softmax);
    } else {
      sum_slice<PlainOperands>(p, shared, edges, o, softmax);
    }
  } else {
    skip_tiles(shared, extent.key_tiles);
  }
  Total totals[2] = {row_total(softmax, 0), row_total(softmax, 1)};
  fold_slices(shared.q.buffer(), group, o, totals);
  if (slice == 0) write_block(p, job, 0, shared.q.buffer(), o, totals);
  shared.q.release();
}

DEVICE void compute_jobs(const Params& p, Shared shared, int group) {
  const MathPingPong ping_pong{group};
  ping_pong.start();
  shared.q = shared.queries_of(group);
  Rotation rotation;
  each_job(shared.jobs, [&](QueuedJob job) {
    const Extent read = job.extent();
    const Extent extent{uniform(read.rows), uniform(read.key_tiles), uniform(read.diagonal), uniform(read.keys)};
    const int block = (u32)(group + GROUPS - rotation.first_group) % GROUPS;
    if (64 * block >= extent.rows) {
      skip_tiles(shared, extent.key_tiles);
    } else if (ALL_NARROW || extent.rows <= NARROW_ROWS) {
      compute_narrow(p, shared, group, extent);
    } else {
      skip_tiles(shared, extent.key_tiles - compute_block(p, shared, ping_pong, extent, block));
    }
    rotation.pass(extent.rows, job.part());
    rotation.first_group = uniform(rotation.first_group);
  });
}
