// A tile mask and a score function, as one warpgroup's 64 fixed rows meet them on one step.
#pragma once
#include "fmha/backward/modifiers.cuh"

// What a step learns of the next one, whose word of bits would arrive too late if it were loaded then.
struct Ahead {
  bool is_first = true;
  bool is_skipped = false;  // the first step never is
  u32 word = 0;
};

struct Functions {
  const Params& p;
  const volatile Task& task;
  int group;
  int tile;  // under a tile mask, its place in the task's list until fetch()
  int head;
  Ahead& ahead;
  u32 words[1];

  // Once the step's tiles have arrived.
  DEVICE void fetch(const Shared& shared) {
    if constexpr (TILED) {
      const StepCell own = __builtin_bit_cast(StepCell, load_shared(shared.step_cell(group)));
      tile = own.tile;
      words[0] = SKIPS && !ahead.is_first ? ahead.word : p.mask.own_word(own.cell);
      if constexpr (SKIPS) {
        ahead.is_first = false;
        ahead.is_skipped = __all_sync(ALL_LANES, own.next_cell == EMPTY);
        ahead.word = p.mask.own_word(own.next_cell);
      }
    }
  }

  template <int N>
  DEVICE void hide(float (&x)[N]) const {
    if constexpr (TILED && N == 32) hide_by_bits(x, words);
  }

  // `raw` keeps the scaled scores, which cost no registers unless the derivative reads them.
  DEVICE void to_scores(Scores& x, Scores& raw) const {
    if constexpr (SCORE) {
      change_scores(x, [&](int i, float score, int batch, int head, int query, int key) {
        raw[i] = score * p.scale;
        return modify_score(p.captured, batch, head, query, key, raw[i]);
      });
      // A query past the end could get a weight of inf.
      const int last = uniform(task.stream_len) - tile * STREAM_ROWS;
      if (OVER_KEYS && !TILED && last < STREAM_ROWS) hide_from(x, last, last, -INFINITY);
    }
  }

  // Only the pass that makes dK adds to the captured tensors' gradients.
  DEVICE void differentiate(Scores& y, const Scores& raw, CapturedGradients& gradients) const {
    if constexpr (SCORE) {
      change_scores(y, [&](int i, float gradient, int batch, int head, int query, int key) {
        return differentiate_score<OVER_KEYS>(p.captured, batch, head, query, key, raw[i], gradient, gradients);
      });
    }
  }

 private:
  // One row after the other, so that scores which share a captured element follow each other.
  template <class Change>
  DEVICE void change_scores(Scores& s, Change change) const {
    const int batch = task.batch;
    const int query_head = OVER_KEYS ? task.stream_head + head : task.head;
    const int first_fixed = task.row + 64 * group + upper_row();
    const int first_streamed = tile * STREAM_ROWS + 2 * (thread_here() % 4);
    change_each<LONG_FUNCTION, true>(s, [&](int i, float value) {
      const int fixed = first_fixed + 8 * half_of(i);
      const int streamed = first_streamed + column_of(i);
      return change(i, value, batch, query_head, OVER_KEYS ? streamed : fixed, OVER_KEYS ? fixed : streamed);
    });
  }
};
