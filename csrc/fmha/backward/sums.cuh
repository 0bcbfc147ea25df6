// Float32 gradients that several blocks add to, as [batch, heads, rows, D] with no padding.
//
// Within a row, each 16 columns are ordered so that the four which one thread holds are adjacent.
// Where rows would fall on the same banks, odd rows also swap neighbouring groups of 16.
#pragma once
#include "common/sm90.cuh"

template <int D> struct Sums {
  static constexpr int GROUPS_OF_16 = D / 16;
  static constexpr bool HAS_TAIL = D % 16;  // 8 more columns, in their own order

  static DEVICE u32 group_start(u32 group, u32 row) { return (D % 32 ? group : group ^ row % 2) * 16; }

  // Calls `put(half, column, values)` with a float4 or float2 for each part of a thread's two rows.
  template <class Put> static DEVICE void scatter(const float (&d)[D / 2], u32 row, u32 lane, Put put) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float* own = d + 2 * half;
      UNROLL for (int g = 0; g < GROUPS_OF_16; ++g)
        put(half, group_start(g % 2, row) + g / 2 * 32 + lane % 4 * 4, float4{own[8 * g], own[8 * g + 1], own[8 * g + 4], own[8 * g + 5]});
      if constexpr (HAS_TAIL) put(half, D - 8 + lane % 4 * 2, float2{own[D / 2 - 4], own[D / 2 - 3]});
    }
  }

  // Adds a warp's 16 rows, of which `rows` exist. `to` points at the first, which is row `first` of its head.
  static DEVICE void add(float* to, int first, int rows, const float (&d)[D / 2]) {
    const u32 lane = (u32)opaque(threadIdx.x) % 32;
    const int own = lane / 4;
    scatter(d, first + own, lane, [&](int half, u32 column, auto values) {
      if (own + 8 * half < rows) reduce(to + (own + 8 * half) * D + column, values);
    });
  }

 private:
  static DEVICE void reduce(float* to, float4 v) {
    asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w) : "memory");
  }
  static DEVICE void reduce(float* to, float2 v) {
    asm volatile("red.global.add.v2.f32 [%0], {%1,%2};" ::"l"(to), "f"(v.x), "f"(v.y) : "memory");
  }
};
