// A narrow job would leave three of a group's four warps without rows. So each warp takes all of its rows and a slice
// of each tile's keys. At the end, the first warp folds the others' sums into its own.
#pragma once
#include "fmha/ragged/operands.cuh"

constexpr int SLICES = KEYS / ByKeys::OWN_KEYS;
static_assert(SLICES <= 4 && KEYS % ByKeys::OWN_KEYS == 0 && (!FP8_CACHE || SLICES == 4));

template <class Operands>
DEVICE void sum_slice(const Params& p, Shared& shared, const Edges<ByKeys>& edges, Output& o, Softmax& softmax) {
  const QueuedJob job{shared.jobs.buffer()};
  const Modifiers<ByKeys> modifiers(p, job, 0, shared.q.buffer());
  Functions<ByKeys> functions(p, job, 0);
  const Operands operands(shared.q.buffer());
  NO_UNROLL
  for (int tile = 0; tile < edges.tiles; ++tile) {
    SliceScores s = {};
    shared.k.await_full();
    functions.fetch(p, shared, tile);
    operands.add_scores_of(s, shared);
    shared.k.release();

    modifiers.to_scores(s, p, tile, 0);
    functions.to_scores(s, p, job.address, tile);
    if constexpr (TILED) {
      functions.hide(s, tile);
    } else {
      edges.apply(s, p.schedule.band, tile);
    }
    float factor[2];
    if constexpr (BASE_E) {
      softmax.natural(s, factor);
    } else {
      softmax.exact(s, modifiers.scale, factor);
    }
    if (any_moved(factor)) {
      UNROLL
      for (int i = 0; i < VALUE_DIM / 2; ++i) o[i] *= factor[half_of(i)];
    }

    shared.v.await_full();
    operands.add_values_of(o, s, shared);
    shared.v.release();
  }
  Operands::put_in_order(o);
}

// The sums pass through `scratch`, a buffer of Q, in as many rounds as that takes. A thread's first word has its
// totals, and each further one 8 columns.
DEVICE void fold_slices(u32 scratch, int group, Output& o, Total (&totals)[2]) {
  constexpr int WORDS = 1 + VALUE_DIM / 8;
  constexpr int WARP_BYTES = 32 * sizeof(float4);
  constexpr int AT_ONCE = Q_BYTES / (WARP_BYTES * (SLICES - 1));
  const int slice = uniform(thread_here() / 32 % 4);
  scratch += thread_here() % 32 * sizeof(float4);
  auto place = [&](int of_slice, int word) {
    return scratch + ((of_slice - 1) * AT_ONCE + word % AT_ONCE) * WARP_BYTES;
  };
  Shares shares[SLICES][2];

  auto give = [&](int word) {
    const float* x = o + 4 * max(word - 1, 0);
    const float4 both_totals{totals[0].row_max, totals[0].sum, totals[1].row_max, totals[1].sum};
    store_shared(place(slice, word), word == 0 ? both_totals : float4{x[0], x[1], x[2], x[3]});
  };
  auto take = [&](int other, int word) {
    const float4 given = read_word<float4>(place(other, word));
    const float y[4] = {given.x, given.y, given.z, given.w};
    UNROLL
    for (int i = 0; i < 4; ++i) {
      if (word > 0) {
        o[4 * word - 4 + i] = shares[other][i / 2].mix(o[4 * word - 4 + i], y[i]);
      } else if (i % 2 == 0) {
        shares[other][i / 2] = totals[i / 2].fold({y[i], y[i + 1]});
      }
    }
  };

  UNROLL
  for (int first = 0; first < WORDS; first += AT_ONCE) {
    const int end = min(first + AT_ONCE, WORDS);
    named_sync(1 + GROUPS + group, WARPGROUP_THREADS);
    if (slice > 0 && slice < SLICES) {
      UNROLL
      for (int word = first; word < end; ++word) give(word);
    }
    named_sync(1 + GROUPS + group, WARPGROUP_THREADS);
    if (slice > 0) continue;
    UNROLL
    for (int word = first; word < end; ++word) {
      UNROLL
      for (int other = 1; other < SLICES; ++other) take(other, word);
    }
  }
  __syncwarp();
}
