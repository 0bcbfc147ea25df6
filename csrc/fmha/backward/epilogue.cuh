// Writes the gradients that a warpgroup kept in registers.
#pragma once
#include "common/store.cuh"
#include "fmha/backward/config.cuh"
#include "fmha/backward/sums.cuh"

// To write whole lines, each warp passes its rows through the place where it would publish its next dS, 64 columns at a
// time. A buffer of its own for this gains nothing.
template <int First, int N>
DEVICE void stage_columns(u16* to, i64 row_stride, int rows, u32 staging, const float (&d)[N], float scale) {
  constexpr int COUNT = N - First < 32 ? N - First : 32;
  u32 packed[COUNT / 2];
  UNROLL
  for (int i = 0; i < COUNT / 2; ++i) packed[i] = pack(d[First + 2 * i] * scale, d[First + 2 * i + 1] * scale);
  store_rows_staged<ScoreTile>(to + 2 * First, row_stride, rows, staging, packed);
  if constexpr (First + COUNT < N) stage_columns<First + COUNT>(to, row_stride, rows, staging, d, scale);
}

template <int N>
DEVICE void write_gradient(const Strided& to, const volatile Task& task, int first, u32 staging, const float (&d)[N],
                           float scale) {
  u16* rows = to.at(task.batch, task.row + first, task.head);
  if constexpr (FUSED_DQ) {
    stage_columns<0>(rows, to.row_stride, task.rows - first, staging, d, scale);
  } else {
    u32 packed[N / 2];
    UNROLL
    for (int i = 0; i < N / 2; ++i) packed[i] = pack(d[2 * i] * scale, d[2 * i + 1] * scale);
    store_rows_direct(rows, to.row_stride, task.rows - first, packed);
  }
}

template <int N1, int N2>
DEVICE void write_gradients(const Params& p, const Shared& shared, const volatile Task& task, int group,
                            const float (&first)[N1], const float (&second)[N2]) {
  const int own = group * 64 + warp_row(thread_here());
  if constexpr (SPLIT_MODE == INTO_SUMS) {
    const int rows = uniform(task.rows - own);
    const int row = task.row + own;
    if (rows <= 0) return;
    const i64 head = task.batch * p.gradient_heads + task.head;
    const i64 index = head * (OVER_KEYS ? p.schedule.kv_rows : p.schedule.q_rows) + row;
    if constexpr (DK_OR_DQ) Sums<HEAD_DIM>::add(p.dk_sums + index * HEAD_DIM, row, rows, first);
    if constexpr (DV) Sums<VALUE_DIM>::add(p.dv_sums + index * VALUE_DIM, row, rows, second);
  } else {
    if constexpr (FUSED_DQ) shared.scores.await_empty();
    const u32 staging = shared.scores.buffer() + group * 64 * ScoreTile::ROW_BYTES;
    if constexpr (DV) write_gradient(p.dv, task, own, staging, second, SCORES == WEIGHTS_REPLACED ? p.scale : 1.f);
    if constexpr (DK_OR_DQ) write_gradient(p.dk_or_dq, task, own, staging, first, p.scale);
  }
}
