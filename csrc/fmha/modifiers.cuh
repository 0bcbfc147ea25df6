// Softcap, ALiBi and dropout on a tile of scores, and what bias.cuh needs. The host defines SOFTCAP, ALIBI,
// SINKS, BIAS, DROPOUT, TILED for a tile mask, LISTED for lists, and SCORE for a score function: see
// hopper/modifiers.py.
//
// A score times `logit_scale` is its logit. A bias is added to logits, which then stay in base e until their
// maximum is subtracted, because the lowest finite bias would overflow in base 2. So do a score function's results.
#pragma once
#include "common/element.cuh"
#include "common/sm80.cuh"
#include "fmha/mask.cuh"

struct ModifierParams {
  const float *slopes, *sinks;
  const uint4* seed;
  int slope_stride;
  int keys_before, keys_after;  // that the host cut off
  float logit_scale, tanh_scale;
  u32 drop_below;
  float keep_scale;

  DEVICE float slope(int sequence, int head) const {
    return -slopes[(i64)sequence * slope_stride + head] / logit_scale;
  }
};

template <int N>
DEVICE void apply_softcap(float (&s)[N], const ModifierParams& m) {
  UNROLL
  for (int i = 0; i < N; ++i) asm("tanh.approx.f32 %0, %1;" : "=f"(s[i]) : "f"(s[i] * m.tanh_scale));
}

// `diagonal` is the tile's column at which row 0 of the warpgroup has a distance of zero.
template <int N>
DEVICE void apply_alibi(float (&s)[N], float slope, int diagonal) {
  const float own = diagonal + upper_row() - 2 * (int)(thread_here() % 4);
  UNROLL
  for (int i = 0; i < N; ++i) s[i] = fmaf(fabsf(own + (8 * half_of(i) - column_of(i))), slope, s[i]);
}

// Each query and each key has a random odd word, and a weight is kept if their product is large
// enough. That is one multiplication a weight, the same whichever of the two runs along the columns.
struct DropoutHash {
  u32 start, salt;

  // Multiplications by odd constants and shifts, as in any integer hash. The Triton kernels use the same.
  DEVICE u32 word(u32 index) const {
    u32 x = (start + index) * 0x9e3779b1;
    x = (x ^ x >> 16 ^ salt) * 0x2c1b3c6d;
    x = (x ^ x >> 15) * 0x297a2d39;
    return (x ^ x >> 16) | 1;
  }
  DEVICE DropoutHash from(u32 index) const { return {start + index, salt}; }
  static DEVICE DropoutHash of_queries(const ModifierParams& m) { return {m.seed->x, m.seed->y}; }
  static DEVICE DropoutHash of_keys(const ModifierParams& m) { return {m.seed->z + m.keys_before, m.seed->w}; }
};

// Calls use(i, kept) for each element. The lanes share the work of making the columns' words.
template <int N, class Use>
DEVICE void each_draw(const u32 (&rows)[2], DropoutHash columns, u32 drop_below, Use use) {
  UNROLL
  for (int first = 0; first < 2 * N; first += 64) {
    UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const u32 made = columns.word(first + 2 * (thread_here() % 32) + odd);
      UNROLL
      for (int quad = 0; quad < 8 && first + 8 * quad < 2 * N; ++quad) {
        u32 word;  // from the lane in the same place of that quad
        asm volatile("shfl.sync.idx.b32 %0, %1, %2, 0x31f, 0xffffffff;" : "=r"(word) : "r"(made), "r"(4 * quad));
        UNROLL
        for (int half = 0; half < 2; ++half) {
          use(first / 2 + 4 * quad + 2 * half + odd, rows[half] * word >= drop_below);
        }
      }
    }
  }
}
