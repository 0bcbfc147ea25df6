// Writes the gradients that a warpgroup kept in registers.
#pragma once
#include "common/store.cuh"
#include "fmha/backward/config.cuh"
#include "fmha/backward/sums.cuh"

// With a second buffer for the next task's fixed rows, each warp stages in its own rows of fixed2,
// which no other warp reads.
constexpr bool STAGE_GRADIENTS = FIXED_STAGES > 1 && GRADIENT1&& Fixed1::BYTES <= Fixed2::BYTES&& SHARING != INTO_SUMS;

template <int N>
DEVICE void write_gradient(const Strided& to, const volatile Task& task, int first, u32 staging, const float (&d)[N],
                           float scale) {
  u32 packed[N / 2];
  UNROLL
  for (int i = 0; i < N / 2; ++i) packed[i] = pack(d[2 * i] * scale, d[2 * i + 1] * scale);
  u16* rows = to.at(task.batch, task.row + first, task.head);
  if constexpr (STAGE_GRADIENTS) {
    store_rows_staged<Fixed2>(rows, to.row_stride, task.rows - first, staging, packed);
  } else {
    store_rows_direct(rows, to.row_stride, task.rows - first, packed);
  }
}

template <int N1, int N2>
DEVICE void write_gradients(const Params& p, const volatile Task& task, int group, u32 staging,
                            const float (&first)[N1], const float (&second)[N2]) {
  const int own = group * 64 + warp_row(thread_here());
  if constexpr (SHARING == INTO_SUMS) {
    const int rows = uniform(task.rows - own);
    const int row = task.row + own;
    if (rows <= 0) return;
    const i64 head = task.batch * p.gradient_heads + task.head;
    const i64 index = head * p.schedule.kv_rows + row;
    if constexpr (GRADIENT1) Sums<HEAD_DIM>::add(p.sums1 + index * HEAD_DIM, row, rows, first);
    if constexpr (GRADIENT2) Sums<VALUE_DIM>::add(p.sums2 + index * VALUE_DIM, row, rows, second);
  } else {
    if constexpr (GRADIENT2) write_gradient(p.gradient2, task, own, staging, second, 1.f);
    if constexpr (GRADIENT1) write_gradient(p.gradient1, task, own, staging, first, p.scale);
  }
}
