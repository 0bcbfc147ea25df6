// The modifiers as one warpgroup's 64 fixed rows meet them, and the gradient of the bias.
#pragma once
#include "fmha/backward/config.cuh"

using Scores = float[STREAM_ROWS / 2];
using Packed = u32[STREAM_ROWS / 4];

struct Modifiers {
  const Params& p;
  const volatile Task& task;
  int group;
  u32 row_words[2];

  DEVICE Modifiers(const Params& p, const volatile Task& task, int group) : p(p), task(task), group(group) {
    if constexpr (DROPOUT) {
      const DropoutHash rows =
          OVER_KEYS ? DropoutHash::of_keys(p.modifiers).from(task.tile * FIXED_ROWS)
                    : DropoutHash::of_queries(p.modifiers).from(query_index(p, task.batch, task.head, task.row));
      UNROLL
      for (int r = 0; r < 2; ++r) row_words[r] = rows.word(64 * group + upper_row() + 8 * r);
    }
  }

  // Called ahead of the wait for the scores, which hides the load.
  DEVICE float slope(int head) const {
    return ALIBI ? p.modifiers.slope(task.batch + task.sequence, OVER_KEYS ? task.stream_head + head : task.head) : 0;
  }

  // Softcap's derivative, from its tanh. It is 0 for a hidden score.
  static DEVICE void differentiate_softcap(Scores& d_softcap, const Scores& capped) {
    UNROLL
    for (int i = 0; i < STREAM_ROWS / 2; ++i) d_softcap[i] = __saturatef(1 - capped[i] * capped[i]);
  }

  // If a term is added after softcap, this leaves its derivative in `d_softcap`.
  DEVICE void to_scores(Scores& x, Scores& d_softcap, float slope, int tile, u32 bias) const {
    if constexpr (SOFTCAP) {
      apply_softcap(x, p.modifiers);
      if constexpr (ALIBI || BIAS) differentiate_softcap(d_softcap, x);
    }
    if constexpr (ALIBI) {
      apply_alibi(x, slope, task.alibi_diagonal + 64 * group - tile * STREAM_ROWS);
    }
    if constexpr (BIAS) apply_bias<BiasTile, OVER_KEYS, false>(x, p.modifiers.logit_scale, bias, group);
    if constexpr (OVER_KEYS && (ALIBI || BIAS_BY_KEY)) {
      // Under a negative slope or a large bias, a query past the end could get a weight of inf.
      const int last = uniform(task.stream_len) - tile * STREAM_ROWS;
      if (last < STREAM_ROWS) hide_from(x, last, last, -INFINITY);
    }
  }

  // A dropped weight is marked by its sign.
  DEVICE void to_weights(Scores& x, int tile, int head) const {
    const DropoutHash columns = OVER_KEYS
                                    ? DropoutHash::of_queries(p.modifiers)
                                          .from(query_index(p, task.batch, task.stream_head + head, task.stream_start))
                                    : DropoutHash::of_keys(p.modifiers);
    each_draw<STREAM_ROWS / 2>(row_words, columns.from(tile * STREAM_ROWS), p.modifiers.drop_below,
                               [&](int i, bool kept) { x[i] = kept ? x[i] : -x[i]; });
  }

  // Each warp transposes its 16 keys where it read their bias, and writes 32 bytes of each row.
  DEVICE void store_bias_gradient(const Packed& d_scores, int tile, int head, u32 bias) const {
    const u32 lane = thread_here() % 32;
    const u32 first = 64 * group + warp_row(thread_here());
    UNROLL
    for (int step = 0; step < STREAM_ROWS / 16; ++step) {
      store_matrices_transposed(bias + bias_offset<BiasTile, true>(first, lane, step),
                                (const u32(&)[4])d_scores[4 * step]);
    }
    __syncwarp();
    const int key = first + lane % 2 * 8;
    const int rows = task.stream_len - tile * STREAM_ROWS;
    u16* to = (u16*)p.d_bias + bias_index(tile * STREAM_ROWS + lane / 2, head, key);
    UNROLL
    for (int step = 0; step < STREAM_ROWS / 16; ++step) {
      const int4 eight = load_shared(bias + BiasTile::offset(16 * step + lane / 2, key / 8));
      if (key < task.rows && 16 * step + (int)lane / 2 < rows) {
        __stcs((int4*)(to + 16 * step * p.d_bias_strides[2]), eight);
      }
    }
    fence_async();
    __syncwarp();
  }

  DEVICE void add_bias_gradient(const Scores& d_scores, int tile, int head) const {
    const int key = 64 * group + upper_row();
    const int row = tile * STREAM_ROWS + thread_here() % 4 * 2;
    const int keys = task.rows - key;
    const int rows = task.stream_len - row;
    float* to = (float*)p.d_bias + bias_index(row, head, key);
    UNROLL
    for (int i = 0; i < STREAM_ROWS / 2; ++i) {
      if (8 * half_of(i) < keys && column_of(i) < rows) {
        atomicAdd(to + column_of(i) * p.d_bias_strides[2] + 8 * half_of(i) * p.d_bias_strides[3], d_scores[i]);
      }
    }
  }

 private:
  DEVICE i64 bias_index(int row, int head, int key) const {
    const i64* strides = p.d_bias_strides;
    return task.batch * strides[0] + (task.stream_head + head) * strides[1] + row * strides[2] +
           (task.row + key) * strides[3];
  }
};

// Rounds the weights, and zeroes those that are marked as dropped.
DEVICE void pack_kept(Packed& to, const Scores& x) {
  UNROLL
  for (int i = 0; i < STREAM_ROWS / 4; ++i) {
    asm("cvt.rn.relu." ELEMENT "x2.f32 %0, %2, %1;" : "=r"(to[i]) : "f"(x[2 * i]), "f"(x[2 * i + 1]));
  }
}

DEVICE void multiply(Scores& a, const Scores& b) {
  UNROLL
  for (int i = 0; i < STREAM_ROWS / 2; ++i) a[i] *= b[i];
}
