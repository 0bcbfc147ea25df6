// Float32 gradients that several blocks add to, as [batch, heads, rows, D] with no padding.
//
// Within each group of 16 columns, the four that a thread holds lie together. Rows pass through shared memory in this
// same layout, so where two of them would fall on the same banks, odd rows swap their groups in pairs.
#pragma once
#include "common/element.cuh"
#include "common/sm90.cuh"

// What has happened to a row of the sums of dQ. Any other value means that it holds a sum.
constexpr int ROW_UNTOUCHED = 0;
constexpr int ROW_CONVERTED = -1;

template <int D>
struct Sums {
  static constexpr int ROW_QUADS = D / 4;
  static constexpr int GROUPED_COLUMNS = D / 16 * 16;  // eight more may follow, in their own order

  static DEVICE u32 group_start(u32 group, u32 row) { return (group ^ (D % 32 == 0 ? row % 2 : 0)) * 16; }

  // Calls `put(half, column, further, values)` for all that a thread holds of its two rows, `row` and the eighth after
  // it. The accumulator starts at column `first`, a multiple of 32. The float4 or float2 belongs at
  // first + column + further, of which the last is a constant.
  template <int N, class Put>
  static DEVICE void scatter(const float (&d)[N], u32 first, u32 row, u32 lane, Put put) {
    UNROLL
    for (int g = 0; g < ceil_div(N, 8); ++g) {
      const bool may_end = D % (2 * N) != 0 || N % 8 != 0;
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const float* own = d + 8 * g + 2 * half;
        if (8 * g + 8 <= N && (!may_end || (int)first + 16 * g < GROUPED_COLUMNS)) {
          put(half, group_start(g % 2, row) + lane % 4 * 4, g / 2 * 32, float4{own[0], own[1], own[4], own[5]});
        } else if (D % 16 && first + 16 * g == GROUPED_COLUMNS) {
          put(half, lane % 4 * 2, 16 * g, float2{own[0], own[1]});
        }
      }
    }
  }

  // Adds a warp's 16 rows, of which `rows` exist. `to` points at the first, which is row `row` of its head.
  static DEVICE void add(float* to, int row, int rows, const float (&d)[D / 2]) {
    const u32 lane = thread_here() % 32;
    const int own = lane / 4;
    scatter(d, 0, row + own, lane, [&](int half, u32 column, int further, auto values) {
      if (own + 8 * half < rows) add_global(to + (own * D + column) + (8 * half * D + further), values);
    });
  }

  // Scales and converts the float4 number `quad` of a row into `line`, its row of the gradient. The whole warp calls
  // it, with neighbouring quads, and the lanes that are `wanted` write.
  static DEVICE void convert_into(u16* line, u32 row, u32 quad, float4 sums, float scale, bool wanted) {
    const u32 low = pack(sums.x * scale, sums.y * scale);
    const u32 high = pack(sums.z * scale, sums.w * scale);
    const bool odd = quad % 2;
    const u32 got = __shfl_xor_sync(ALL_LANES, odd ? low : high, 1);
    const bool grouped = D % 16 == 0 || 4 * (int)quad < GROUPED_COLUMNS;
    const u32 column = grouped ? group_start(quad / 4, row) + 8 * odd + quad / 2 % 2 * 4 : 4 * quad;
    if (wanted) *(uint2*)(line + column) = !grouped ? uint2{low, high} : odd ? uint2{got, high} : uint2{low, got};
  }
};
