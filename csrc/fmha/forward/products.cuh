// The two matrix products of the forward pass.
#pragma once
#include "common/product.cuh"
#include "fmha/forward/config.cuh"

using Scores = float[KEYS / 2];
using Weights = u32[KEYS / 4];
using Output = float[VALUE_DIM / 2];

struct Queries : Rows<QTile, HEAD_DIM, Q_IN_REGISTERS> {
  using Rows::Rows;

  DEVICE void issue_scores(Scores& s, u32 keys) const { issue_times_transposed<KTile>(s, keys); }

  // The same scores by one warp alone, for when its softmax must start a tile again. A wgmma would
  // need all four warps to agree, and so a barrier in every iteration.
  DEVICE void recompute_scores(Scores& s, u32 keys) const {
    const u32 thread = thread_here();
    UNROLL for (int i = 0; i < KEYS / 2; ++i) s[i] = 0;
    NO_UNROLL for (int step = 0; step < STEPS; ++step) {
      u32 a[4], b[4];
      read(a, thread, step);
      const u32 first = keys + KTile::offset(thread % 8 + thread / 16 % 2 * 8, 2 * step + thread / 8 % 2);
      UNROLL for (int n = 0; n < KEYS / 16; ++n) {
        load_matrices(b, first + n * 16 * KTile::ROW_BYTES);
        warp_product(s + 8 * n, a, b), warp_product(s + 8 * n + 4, a, b + 2);
      }
    }
  }

 private:
  static DEVICE void warp_product(float* d, const u32* a, const u32* b) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
};

DEVICE void issue_values(Output& o, const Weights& weights, u32 values) { issue_accumulate<VTile>(o, weights, values); }
