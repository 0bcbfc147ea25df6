// A warpgroup that sums half of the output's columns.
#pragma once
#include "fmha/latent/config.cuh"
#include "fmha/softmax.cuh"
#include "generated/wgmma.cuh"

using Columns = float[HALF / 2];

DEVICE void write_columns(const Params& p, const volatile Work& work, int half, const Columns& o,
                          const float (&inverse)[2]) {
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const int row = upper_row() + 8 * r;
    const int column = half * HALF + 2 * (thread_here() % 4);
    const Query query(p, own_head_block(p), row);
    if (query.token >= work.q_len) continue;
    if (work.is_whole) {
      const i64 line = ((i64)work.batch * p.q_rows + work.q_start + query.token) * p.heads + query.head;
      u32* to = (u32*)(p.out + line * VALUE_DIM + column);
      UNROLL
      for (int i = 0; i < HALF / 8; ++i)
        to[4 * i] = pack(o[4 * i + 2 * r] * inverse[r], o[4 * i + 2 * r + 1] * inverse[r]);
    } else {
      float2* to = (float2*)(partial_row(p, own_split(p), work.is_start, own_head_block(p), row) + column);
      UNROLL
      for (int i = 0; i < HALF / 8; ++i) to[4 * i] = {o[4 * i + 2 * r] * inverse[r], o[4 * i + 2 * r + 1] * inverse[r]};
    }
  }
}

DEVICE void sum_values(const Params& p, Shared& shared, const volatile Work& work, int half) {
  Columns o = {};
  float inverse[2];
  NO_UNROLL
  for (int left = uniform(work.tiles); left > 0; --left) {
    barrier_wait(shared.weights_ready(half), shared.high.phase());
    float shrink[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      shrink[r] = load_shared_float(shared.factors(upper_row() + 8 * r));
      inverse[r] = load_shared_float(shared.factors(upper_row() + 8 * r) + sizeof(float));
    }
    if (any_moved(shrink)) {
      UNROLL
      for (int i = 0; i < HALF / 2; ++i) o[i] *= shrink[half_of(i)];
    }
    const u32 values = half ? shared.high.buffer() : shared.low.buffer();
    wgmma_fence();
    UNROLL
    for (int i = 0; i < KEYS / 16; ++i) {
      // One product of all 256 columns would need more registers than the kernel is launched with.
      UNROLL
      for (int part = 0; part < 2; ++part) {
        wgmma<0, 1>((float (&)[HALF / 4]) o[part * HALF / 4], SquareTile::over_columns(shared.last_channels(), i),
                    HalfTile::over_rows(values + part * HalfTile::BYTES / 2, i), true);
      }
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(o);
    if (half == 0) barrier_arrive_warp(shared.low.empty());
    barrier_arrive_warp(shared.high.empty());
    shared.advance();
  }
  write_columns(p, work, half, o, inverse);
}
