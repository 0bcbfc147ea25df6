// Which scores of a step a warpgroup hides.
#pragma once
#include "fmha/backward/modifiers.cuh"

// The band as one warpgroup's 64 fixed rows meet it. A key past the end must be hidden too: it
// scores 0, whose weight may overflow. A query past the end adds nothing as it is.
struct Edges {
  int diagonal;
  int keys;  // over keys, how many of the 64 exist; else the length of the stream

  DEVICE bool hides_all(const Band& band, int tile) const {
    const int own = diagonal - tile * STREAM_ROWS;
    return keys <= 0 || own + 63 + window_after(band) < 0 || own - window_before(band) >= STREAM_ROWS;
  }

  DEVICE void apply(Scores& x, const Band& band, int tile) const {
    const int own = diagonal - tile * STREAM_ROWS;
    const int end = own + window_after(band) + 1;
    // Most steps hide nothing, and then take a single branch.
    if (OVER_KEYS && (end >= STREAM_ROWS & keys >= 64 & own + 63 <= window_before(band))) return;
    if constexpr (OVER_KEYS) {
      if (end < STREAM_ROWS || keys < 64) {
        const int row = upper_row();
        hide_from(x, row < keys ? end + row : 0, row + 8 < keys ? end + row + 8 : 0, -INFINITY);
      }
    } else if (min(end, keys - tile * STREAM_ROWS) < STREAM_ROWS) {
      const int last = keys - tile * STREAM_ROWS;
      const int row = upper_row();
      hide_from(x, min(end + row, last), min(end + row + 8, last), -INFINITY);
    }
    if (own + 63 > window_before(band)) {
      const int begin = own + upper_row() - window_before(band);
      hide_before(x, begin, begin + 8, -INFINITY);
    }
  }
};
