// Float32 gradients that several blocks add to, as [batch, heads, rows, D] with no padding.
//
// Rows pass through shared memory in this same layout, so where four of them would fall on the same
// banks, their chunks of 8 columns are shuffled.
#pragma once
#include "common/sm80.cuh"

template <int D>
struct Sums {
  static DEVICE u32 chunk_start(u32 chunk, u32 row) {
    return (chunk ^ (D % 32 == 0 ? row % 4 : D % 16 == 0 ? row / 2 % 2 : 0)) * 8;
  }

  // Calls `put(half, column, further, pair)` for all that a thread holds of its two rows, `row` and the
  // eighth after it. The pair belongs at column + further, of which the second is a constant.
  template <int N, class Put>
  static DEVICE void scatter(const float (&d)[N], u32 row, u32 lane, Put put) {
    UNROLL
    for (int c = 0; c < N / 4; ++c) {
      const u32 column = chunk_start(c % 4, row) + lane % 4 * 2;
      UNROLL
      for (int half = 0; half < 2; ++half) {
        put(half, column, c / 4 * 32, float2{d[4 * c + 2 * half], d[4 * c + 2 * half + 1]});
      }
    }
  }

  // Adds a warp's 16 rows, of which `rows` exist. `to` points at the first, which is row `first` of its head.
  static DEVICE void add(float* to, int first, int rows, const float (&d)[D / 2]) {
    const u32 lane = thread_here() % 32;
    const int own = lane / 4;
    scatter(d, first + own, lane, [&](int half, u32 column, int further, float2 pair) {
      if (own + 8 * half < rows) {
        asm volatile("red.global.add.v2.f32 [%0], {%1,%2};" ::"l"(to + (own * D + column) + (8 * half * D + further)),
                     "f"(pair.x), "f"(pair.y)
                     : "memory");
      }
    });
  }
};
