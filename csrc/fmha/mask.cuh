// Hides the scores of a tile that lie outside the band or past the end of a sequence.
#pragma once
#include "common/fragment.cuh"

// Both select and never add, since a hidden score may be NaN. Bounds count columns of the tile, for
// the thread's two rows.
template <int N>
DEVICE void hide_from(float (&s)[N], int upper, int lower, float hidden) {
  const int own = 2 * (thread_here() % 4);
  const int bound[2] = {upper - own, lower - own};
  UNROLL
  for (int i = 0; i < N; ++i) s[i] = column_of(i) < bound[half_of(i)] ? s[i] : hidden;
}

template <int N>
DEVICE void hide_before(float (&s)[N], int upper, int lower, float hidden) {
  const int own = 2 * (thread_here() % 4);
  const int bound[2] = {upper - own, lower - own};
  UNROLL
  for (int i = 0; i < N; ++i) s[i] = column_of(i) >= bound[half_of(i)] ? s[i] : hidden;
}
