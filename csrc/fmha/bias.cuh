// A tile of a tensor bias in shared memory. The host defines BIAS, and BIAS_BY_KEY if all queries have the same.
#pragma once
#include "fmha/modifiers.cuh"

// With BIAS_BY_KEY, a tile has room for one group of eight rows, of which only the first is loaded.
DEVICE constexpr int bias_tile_rows(int queries) { return BIAS_BY_KEY ? 8 : queries; }
DEVICE constexpr int bias_loaded_bytes(int queries, int keys) { return BIAS * (BIAS_BY_KEY ? 1 : queries) * keys * 2; }

// A bias tile is queries by keys. `first` is the warp's first query, or key if `Transposed`.
// This is the row of an 8 x 8 matrix that a lane names for the 16 columns of scores from 16 * `step`.
template <class BiasTile, bool Transposed>
DEVICE u32 bias_offset(u32 first, u32 lane, int step) {
  if constexpr (BIAS_BY_KEY) return BiasTile::offset(0, Transposed ? first / 8 + lane / 8 % 2 : 2 * step + lane / 16);
  return Transposed ? BiasTile::offset(16 * step + lane / 16 * 8 + lane % 8, first / 8 + lane / 8 % 2)
                    : BiasTile::offset(first + lane % 16, 2 * step + lane / 16);
}

// With `Select`, a bias of -inf hides even a score that is NaN.
template <class BiasTile, bool Transposed, bool Select, int N>
DEVICE void apply_bias(float (&s)[N], float logit_scale, u32 tile, u32 block) {
  const u32 thread = thread_here();
  const u32 first = 64 * block + warp_row(thread);
  UNROLL
  for (int step = 0; step < N / 8; ++step) {
    u32 words[4];
    const u32 address = tile + bias_offset<BiasTile, Transposed>(first, thread % 32, step);
    if constexpr (Transposed) {
      load_matrices_transposed(words, address);
    } else {
      load_matrices(words, address);
    }
    UNROLL
    for (int i = 0; i < 8; ++i) {
      const float bias = i % 2 ? unpack(words[i / 2]).y : unpack(words[i / 2]).x;
      s[8 * step + i] = Select && bias == -INFINITY ? bias : fmaf(s[8 * step + i], logit_scale, bias);
    }
  }
}
