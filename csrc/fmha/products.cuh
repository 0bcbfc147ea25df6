// The two matrix products of the forward pass, over the `QTile`, `KTile` and `VTile` of the kernel that includes this.
#pragma once
#include "common/product.cuh"
#include "common/warp_product.cuh"
#include "generated/wgmma_fp8.cuh"

using Scores = float[KEYS / 2];
using Integers = int[KEYS / 2];  // with INT8, the scores come as these
using Weights = u32[KEYS / 4];
using Output = float[VALUE_DIM / 2];

// The widest heads leave room only for narrow tiles of keys, whose products would wait for Q from shared memory.
constexpr int QUERY_REGISTER_STEPS = HEAD_DIM > 384 ? 12 : HEAD_DIM > 256 ? 8 : 0;

struct Queries : Rows<QTile, HEAD_DIM, false, QUERY_REGISTER_STEPS> {
  using Rows::Rows;

  DEVICE void issue_scores(Scores& s, Integers& x, u32 keys) const {
    if constexpr (INT8) {
      wgmma_fence();
      UNROLL
      for (int i = 0; i < STEPS; ++i) {
        wgmma_int8(x, QTile::over_columns(tile, i), KTile::over_columns(keys, i), i > 0);
      }
      wgmma_commit();
    } else if constexpr (FP8) {
      wgmma_fence();
      UNROLL
      for (int i = 0; i < STEPS; ++i) wgmma_fp8(s, QTile::over_columns(tile, i), KTile::over_columns(keys, i), i > 0);
      wgmma_commit();
    } else {
      issue_times_transposed<KTile>(s, keys);
    }
  }

  // Each quad does so in shared memory, for those of its two rows that are `chosen`.
  DEVICE void negate_fp8_rows(const bool (&chosen)[2]) const {
    constexpr int SIGNS = 0x80808080;
    UNROLL
    for (int r = 0; r < 2; ++r) {
      NO_UNROLL
      for (int chunk = thread_here() % 4; chosen[r] && chunk < HEAD_DIM / 8; chunk += 4) {
        const u32 address = tile + QTile::offset(upper_row() + 8 * r, chunk);
        const int4 codes = load_shared(address);
        store_shared(address, int4{codes.x ^ SIGNS, codes.y ^ SIGNS, codes.z ^ SIGNS, codes.w ^ SIGNS});
      }
    }
    fence_async();
    __syncwarp();
  }

  // The same scores by one warp alone, for when its softmax must start a tile again. A wgmma would
  // need all four warps to agree, and so a barrier in every iteration.
  DEVICE void recompute_scores(Scores& s, Integers& x, u32 keys) const {
    const u32 thread = thread_here();
    UNROLL
    for (int i = 0; i < KEYS / 2; ++i) s[i] = x[i] = 0;
    NO_UNROLL
    for (int step = 0; step < STEPS; ++step) {
      u32 a[4], b[4];
      read(a, thread, step);
      const u32 first = keys + KTile::offset(thread % 8 + thread / 16 % 2 * 8, 2 * step + thread / 8 % 2);
      UNROLL
      for (int n = 0; n < KEYS / 16; ++n) {
        load_matrices(b, first + n * 16 * KTile::ROW_BYTES);
        if constexpr (INT8) {
          warp_product_int8(x + 8 * n, a, b);
          warp_product_int8(x + 8 * n + 4, a, b + 2);
        } else {
          warp_product<FP8>(s + 8 * n, a, b);
          warp_product<FP8>(s + 8 * n + 4, a, b + 2);
        }
      }
    }
  }
};

DEVICE void issue_values(Output& o, const Weights& weights, u32 values) { issue_accumulate<VTile>(o, weights, values); }
