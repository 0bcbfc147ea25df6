// The producer's spare warps widen the late units of V, in the order in which jobs need them. Pieces are
// claimed from a counter, so no job waits for a block that is not running.
#pragma once
#include "fmha/forward/config.cuh"

constexpr int PIECE_ROWS = 8192 / VALUE_DIM;

DEVICE void await_widened(const Widening& w, int batch, int head) {
  const int late = batch * w.heads + head - w.early_heads;
  if (late >= 0) while (read_ticket(w.progress + 1 + late) < ceil_div(w.rows, PIECE_ROWS)) {}
}

DEVICE void widen_piece(const Widening& w, int batch, int head, int first) {
  constexpr int AT_ONCE = VALUE_DIM > 64 ? 8 : 4, LANES = larger(Widening::CHUNKS / AT_ONCE, 1), LINES = ceil_div(VALUE_DIM, 128);
  const int lane = lane_index(), end = min(first + PIECE_ROWS, w.rows);
  NO_UNROLL for (int row = first + lane / LINES; row < end; row += 32 / LINES) {
    prefetch_line(w.source(batch, row, head) + lane % LINES * 16);
    if (w.v_scales) prefetch_line(w.scale(batch, row, head));
  }
  NO_UNROLL for (int row = first + lane / LANES; row < end; row += 32 / LANES) {
    const float scale = w.v_scales ? __ldg(w.scale(batch, row, head)) : 1;
    uint2 x[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) x[i] = __ldg(w.source(batch, row, head) + lane % LANES + i * LANES);
    UNROLL for (int i = 0; i < AT_ONCE; ++i) w.target(batch, row, head)[lane % LANES + i * LANES] = widen(x[i].x, x[i].y, scale);
  }
}

DEVICE void widen_ahead(const Widening& w) {
  const u32 pieces = ceil_div(w.rows, PIECE_ROWS);
  if (w.late_heads) await_previous_kernel();
  NO_UNROLL while (w.late_heads) {
    const u32 index = uniform(lane_index() ? 0 : atomicAdd(w.progress, 1)), late = index / pieces, unit = w.early_heads + late;
    if (late >= w.late_heads) return;
    widen_piece(w, unit / w.heads, unit % w.heads, index % pieces * PIECE_ROWS);
    fence_async_global(), __syncwarp();
    if (lane_index() == 0) count_ticket(w.progress + 1 + late);
  }
}
