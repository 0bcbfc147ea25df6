// The two products of attention by one warp, for 16 rows and its own slice of a tile's keys. The small tiles of
// `mma.sync` waste little on few rows. `keys` and `values` are the addresses of the slice's first row.
#pragma once
#include "common/element.cuh"
#include "common/sm80.cuh"
#include "common/warp_product.cuh"

// `queries` has four registers for each step of 16 columns.
template <class KeyTile, int N, int Registers>
DEVICE void add_scores(float (&scores)[N], const u32 (&queries)[Registers], u32 keys, u32 lane) {
  UNROLL
  for (int step = 0; step < Registers / 4; ++step) {
    const u32 own = keys + KeyTile::offset(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
    UNROLL
    for (int n = 0; n < N / 8; ++n) {
      u32 b[4];
      load_matrices(b, own + 16 * n * KeyTile::ROW_BYTES);
      warp_product(scores + 8 * n, queries + 4 * step, b);
      warp_product(scores + 8 * n + 4, queries + 4 * step, b + 2);
    }
  }
}

// `weights` has four registers for each step of 16 keys. The output's columns start with the tile's `first_chunk`.
template <class ValueTile, int M, int Registers>
DEVICE void add_values(float (&o)[M], const u32 (&weights)[Registers], u32 values, u32 lane, u32 first_chunk = 0) {
  UNROLL
  for (int n = 0; n < Registers / 4; ++n) {
    UNROLL
    for (int step = 0; step < ceil_div(M, 8); ++step) {
      u32 b[4];
      const u32 own = values + ValueTile::offset(lane % 16, first_chunk + 2 * step + lane / 16);
      load_matrices_transposed(b, own + 16 * n * ValueTile::ROW_BYTES);
      warp_product(o + 8 * step, weights + 4 * n, b);
      if (8 * step + 4 < M) warp_product(o + 8 * step + 4, weights + 4 * n, b + 2);
    }
  }
}

template <class ValueTile, int M, int N>
DEVICE void add_values(float (&o)[M], const float (&scores)[N], u32 values, u32 lane) {
  u32 weights[N / 2];
  pack(weights, scores);
  add_values<ValueTile>(o, weights, values, lane);
}
