// The producer's spare warps widen the late heads of V, in the order in which jobs need them. Strips are
// claimed from a counter, so no job waits for a block that is not running.
#pragma once
#include "fmha/forward/config.cuh"

constexpr int STRIP_BYTES = 8192;
constexpr int STRIP_ROWS = STRIP_BYTES / VALUE_DIM;

DEVICE void await_widened(const Widening& w, int batch, int head) {
  const int late = batch * w.heads + head - w.early_heads;
  if (late < 0) return;
  while (read_ticket(w.progress + 1 + late) < ceil_div(w.rows, STRIP_ROWS)) {}
}

DEVICE void widen_strip(const Widening& w, int batch, int head, int first) {
  constexpr int AT_ONCE = VALUE_DIM > 64 ? 8 : 4;
  constexpr int LANES = larger(Widening::CHUNKS / AT_ONCE, 1);
  constexpr int LINES = ceil_div(VALUE_DIM, 128);
  const int lane = lane_index();
  const int end = min(first + STRIP_ROWS, w.rows);
  NO_UNROLL
  for (int row = first + lane / LINES; row < end; row += 32 / LINES) {
    prefetch_line(w.source(batch, row, head) + lane % LINES * 16);
    if (w.v_scales) prefetch_line(w.scale(batch, row, head));
  }
  NO_UNROLL
  for (int row = first + lane / LANES; row < end; row += 32 / LANES) {
    const float scale = w.v_scales ? __ldg(w.scale(batch, row, head)) : 1;
    uint2 x[AT_ONCE];
    UNROLL
    for (int i = 0; i < AT_ONCE; ++i) x[i] = __ldg(w.source(batch, row, head) + lane % LANES + i * LANES);
    UNROLL
    for (int i = 0; i < AT_ONCE; ++i) {
      w.target(batch, row, head)[lane % LANES + i * LANES] = widen(x[i].x, x[i].y, scale);
    }
  }
}

DEVICE void widen_ahead(const Widening& w) {
  const u32 strips = ceil_div(w.rows, STRIP_ROWS);
  if (w.late_heads) await_previous_kernel();
  NO_UNROLL
  while (w.late_heads) {
    const u32 index = uniform(lane_index() ? 0 : atomicAdd(w.progress, 1));
    const u32 late = index / strips;
    const u32 head = w.early_heads + late;
    if (late >= w.late_heads) return;
    widen_strip(w, head / w.heads, head % w.heads, index % strips * STRIP_ROWS);
    fence_async_global();
    __syncwarp();
    if (lane_index() == 0) count_ticket(w.progress + 1 + late);
  }
}
