// DQ_IN_PLACE has no kernel before it, so two helper warps make the statistics.
#pragma once
#include "fmha/backward/config.cuh"

// The loader brings each streamed tile's LSE and its gradient,
// and they become base-2 LSEs and deltas here, a row to a thread.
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
        store_shared(at, to_lse_log2(lse));
        store_shared(at + DELTAS, isinf(lse) ? 0.f : delta);
      }
      __syncwarp();
      barrier_arrive_warp(shared.statistics_ready());
      shared.out.release();
      shared.stream.advance();
    });
  });
}
