// What the products of a fused MLP do to their sums. The result's rows are hidden units, and its columns tokens.
//
// The values before the activation are kept for the backward pass as the registers hold them: 512 bytes for each strip
// of 16 rows and 16 columns, 16 for each lane. They so need no shared memory in either direction.
#pragma once
#include "common/element.cuh"
#include "sparse24/activation.cuh"
#include "sparse24/product_config.cuh"

constexpr bool READS_KEPT = FUSION == DIFFERENTIATE;
constexpr bool READS_UP = GATED && FUSION != KEEP;
constexpr int RESULTS = FUSION == KEEP ? 0 : FUSION == DIFFERENTIATE && GATED ? 2 : 1;

// A thread's share of one strip.
struct Strip {
  uint4 kept, up;

  // Beyond the result it is -1.
  static DEVICE i64 index(const Params& p, int row, int column) {
    const bool inside = row < p.rows && column < p.columns;
    return inside ? ((i64)(row / 16) * ceil_div(p.columns, 16) + column / 16) * 32 + thread_here() % 32 : -1;
  }

  // Brings a warp's strips of one slab into L2.
  static DEVICE void prefetch(const Params& p, int row, int column) {
    if (row >= p.rows) return;
    const int lane = thread_here() % 32;
    const i64 first = index(p, row, column) - lane;
    const int lines = ceil_div(min(COLUMNS, p.columns - column), 16) * 4;
    UNROLL
    for (int line = lane; line < lane + COLUMNS / 4; line += 32) {
      if (READS_KEPT && line < lines) prefetch_line(p.kept + first + 8 * line);
      if (READS_UP && line < lines) prefetch_line(p.kept_up + first + 8 * line);
    }
  }

  DEVICE void load(const Params& p, i64 at, int result) {
    at = max(at, 0ll);
    if constexpr (READS_KEPT) kept = __ldcg(p.kept + at);
    if (READS_UP && result == 0) up = __ldcs(p.kept_up + at);
  }

  // `sums` become those of result 0 or 1.
  DEVICE void apply(const Params& p, i64 at, int result, float (&sums)[8]) const {
    if constexpr (FUSION == KEEP || FUSION == ACTIVATE) {
      u32 words[4];
      pack(words, sums);
      if (at >= 0 && p.kept) __stcs(p.kept + at, uint4{words[0], words[1], words[2], words[3]});
    }
    UNROLL
    for (int i = 0; i < 8; ++i) {
      if constexpr (FUSION == ACTIVATE) sums[i] = Activation(sums[i]).value;
      if constexpr (FUSION == DIFFERENTIATE) {
        const Activation activation(element(kept, i));
        sums[i] *= result == 0 ? activation.derivative : activation.value;
      }
      if (READS_UP && result == 0) sums[i] *= element(up, i);
    }
  }

 private:
  static DEVICE float element(uint4 words, int i) {
    const float2 pair = unpack(i < 2 ? words.x : i < 4 ? words.y : i < 6 ? words.z : words.w);
    return i % 2 ? pair.y : pair.x;
  }
};
