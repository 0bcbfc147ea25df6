// What the last two warps of the producer group do, depending on how dQ is made.
#pragma once
#include "fmha/backward/config.cuh"

// DQ_IN_PLACE has no kernel before it. The loader brings each streamed tile's LSE and its gradient,
// and they become offsets and deltas here, a row to a thread.
DEVICE void make_statistics(const Params& p, Shared shared) {
  each_task(shared.tasks, [&](const volatile Task& task) {
    each_step(p, task, [&](int, int) {
      shared.stream.await_full();
      shared.out.await_full();
      NO_UNROLL
      for (u32 own = threadIdx.x % 64; own < STREAM_ROWS; own += 64) {
        const u32 at = shared.statistics() + statistic_offset(own);
        float delta = -load_shared_float(at + DELTAS);
        UNROLL_TWICE
        for (int chunk = 0; chunk < VALUE_DIM / 8; ++chunk) {
          const u32 offset = Stream2::offset(own, chunk);
          delta += dot(load_shared(shared.out.buffer() + offset),
                       load_shared(shared.stream.buffer() + Stream1::BYTES + offset));
        }
        const float lse = load_shared_float(at);
        store_shared(at, weight_offset(lse));
        store_shared(at + DELTAS, isinf(lse) ? 0.f : delta);
      }
      __syncwarp();
      barrier_arrive_warp(shared.statistics_ready());
      shared.out.release();
      shared.stream.advance();
    });
  });
}

// Adds 64 rows of dQ to the sums. If ORDERED, the key tiles of a head do so one after the other, which makes the
// rounding the same in every run.
DEVICE void add_dq_block(const Params& p, const SumRing& ring, const volatile Task& task, int tile, int head,
                         int block) {
  const int row = tile * STREAM_ROWS + block * 64;
  const int rows = min(task.stream_len - row, 64);
  const int q_head = task.stream_head + head;
  int* ticket = p.q_tickets + (i64)(task.batch * p.q_heads + q_head) * p.tickets_per_head +
                (task.stream_start + row) / 64 + task.sequence;
  if (ORDERED && rows > 0 && tile < task.earlier_end) {
    while (read_ticket(ticket) != task.tile) {}
    fence_async_global();
  }
  ring.await_full();
  if (rows > 0) {
    bulk_add(p.q_sums + query_index(p, task.batch, q_head, task.stream_start + row) * HEAD_DIM, ring.buffer(),
             rows * HEAD_DIM * 4);
  }
  await_bulk_read();
  barrier_arrive(ring.empty());
  if (ORDERED && rows > 0) {
    await_bulk_done();
    fence_async_global();
    call_ticket(ticket, task.tile + 1);
  }
}

// DQ_SUMMED: the two warps take the blocks of dQ in turn.
DEVICE void drain_dq(const Params& p, Shared shared, int helper) {
  SumRing& ring = shared.sums;
  each_task(shared.tasks, [&](const volatile Task& task) {
    each_step(p, task, [&](int tile, int head) {
      NO_UNROLL
      for (int block = 0; block < DQ_BLOCKS; ++block) {
        if (ring.stage() == helper) {
          if (lane_index() == 0) add_dq_block(p, ring, task, tile, head, block);
          __syncwarp();
        }
        ring.advance();
      }
    });
  });
  await_bulk_done();
}
