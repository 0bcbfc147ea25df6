// Normalises a warpgroup's 64 rows and writes them with their log-sum-exp.
#pragma once
#include "common/store.cuh"
#include "fmha/forward/config.cuh"
#include "fmha/products.cuh"
#include "fmha/softmax.cuh"

DEVICE void write_block(const Params& p, u32 job, int block, u32 staging, const Output& o, const Softmax& softmax) {
  const Schedule& s = p.schedule;
  const Target target = read_word<Target>(job + TARGET_OFFSET);
  const u32 thread = thread_here();
  const u32 lane = thread % 32;
  const int first = block * 64 + warp_row(thread);
  const int rows = read_word<Extent>(job).rows - first;
  const int row = target.row + first;

  float sum[2], inverse[2];
  UNROLL
  for (int r = 0; r < 2; ++r) {
    sum[r] = quad_sum(softmax.sum[r]);
    inverse[r] = sum[r] == 0 ? 0.f : __fdividef(DROPOUT ? p.modifiers.keep_scale : 1.f, sum[r]);
  }
  auto log_sum = [](float row_max, float sum) {
    return BASE_E ? row_max + __logf(sum) : (row_max + __log2f(sum)) * LN_2;
  };
  float with_sink[2];
  if constexpr (SINKS) {
    const float sink = p.modifiers.sinks[target.head];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float lse = log_sum(softmax.row_max[r], sum[r]);
      const float top = lse < sink ? sink : lse;
      with_sink[r] = sum[r] == 0 ? sink : top + __logf(1 + __expf(-fabsf(lse - sink)));
      inverse[r] = sum[r] == 0 ? 0.f : __fdividef(inverse[r], 1 + __expf(sink - lse));
    }
  }

  // Two lanes of each quad write the LSE of its two rows.
  const int half = lane % 2;
  const int own = lane / 4 + 8 * half;
  if (p.lse && lane % 4 < 2 && own < rows) {
    const float lse = SINKS ? (half ? with_sink[1] : with_sink[0])
                            : log_sum(half ? softmax.row_max[1] : softmax.row_max[0], half ? sum[1] : sum[0]);
    const i64 index = (i64)(target.batch * s.heads + target.head) * s.q_rows + row + own;
    p.lse[index] = lse;
    if constexpr (SCORE) {
      const float own_sum = half ? sum[1] : sum[0];
      p.softmax_stats[index] = own_sum == 0 ? 0.f : half ? softmax.row_max[1] : softmax.row_max[0];
      p.softmax_stats[(i64)s.batch * s.heads * s.q_rows + index] = own_sum == 0 ? 0.f : __log2f(own_sum);
    }
  }

  u32 packed[VALUE_DIM / 4];
  UNROLL
  for (int i = 0; i < VALUE_DIM / 4; ++i) packed[i] = pack(o[2 * i] * inverse[i % 2], o[2 * i + 1] * inverse[i % 2]);
  i64 stride = (i64)s.heads * VALUE_DIM;
  u16* to = p.out + ((i64)target.batch * s.q_rows + row) * stride + (i64)target.head * VALUE_DIM;
  if constexpr (TILED || SCORE || IN_HALVES) {
    stride = p.out_strides[1];
    to = p.out + target.batch * p.out_strides[0] + row * stride + target.head * p.out_strides[2];
  }
  if constexpr (STAGE_OUTPUT) {
    store_rows_staged<OutTile>(to, stride, rows, staging, packed);
  } else {
    store_rows_direct(to, stride, rows, packed);
  }
}
