// A warpgroup walks the key tiles that its own 64 rows can see. docs/kernels.md has a timeline.
//
// The forward and the ragged kernel share this. Each first declares its `Params` and `Shared`, and passes
// its own `Edges`, `Modifiers` and `Functions`.
#pragma once
#include "common/ping_pong.cuh"
#include "fmha/products.cuh"
#include "fmha/softmax.cuh"

using MathPingPong = PingPong<GROUPS, PING_PONG>;

// A bias, a score function, or ALiBi on the way to the diagonal, moves the largest score from tile to tile, so there
// the maximum is always taken.
constexpr bool LAZY = !BASE_E && (!ALIBI || REVERSED_KEYS);

// Rounding the weights between the exponentials keeps them and all the scores in registers at once.
constexpr bool ROUNDS_EARLY =
    KEYS * 3 / 4 + VALUE_DIM / 2 + (TILED || LISTED || DROPOUT || ALIBI ? 40 : 32) <= MATH_REGISTERS;

// One block of queries on its way over `tiles`, which is not empty. A step counts tiles in the order of the visit.
template <class Edges, class Modifiers, class Functions>
struct Mainloop {
  const Params& p;
  Shared& shared;
  const MathPingPong ping_pong;
  const TileRange tiles;
  const TileRange in_turn;
  const Edges edges;
  Modifiers modifiers;
  Output& o;
  Softmax& softmax;
  Functions functions;

  const Queries queries{shared.q.buffer()};
  const TileRange whole_tiles = TILED ? TileRange{} : uniform(edges.whole_tiles(p.schedule.band));

  DEVICE void run() {
    Weights weights;  // of the step before, for the product with V
    first_step(weights);
    UNROLL
    for (int i = 0; i < VALUE_DIM / 2; ++i) o[i] = 0;

    NO_UNROLL
    for (int step = tiles.begin + 1; step < tiles.end; ++step) {
      Scores s;
      if constexpr (OVERLAP) {
        multiply_overlapped(s, weights, step);
      } else {
        multiply_in_series(s, weights, step);
      }
      if constexpr (!HAS_SHORTCUT) modify_and_mask(s, step);
      if (LAZY && softmax.method == Softmax::LAZY) {
        lazy_step(weights, s, step);
      } else {
        exact_step(weights, s, step);
      }
      if constexpr (!ROUNDS_EARLY) round_weights(weights, s, step);
    }

    if constexpr (!STAGE_OUTPUT) barrier_arrive_warp(shared.q.empty());
    shared.v.await_full();
    issue_values(o, weights, shared.v.buffer());
    if constexpr (INT8) modifiers.remove_offset(softmax);
    await_values();
  }

  DEVICE void first_step(Weights& weights) {
    Scores s;
    shared.k.await_full();
    Integers x;
    queries.issue_scores(s, x, shared.k.buffer());
    functions.fetch(p, shared, tile_at(tiles.begin, edges.tiles));
    wgmma_wait<0>();
    pin(s);
    if constexpr (!BIAS) shared.k.release();
    if constexpr (FP8 || INT8) modifiers.combine_scales(p, queries, s);
    if constexpr (INT8) modifiers.to_floats(s, x);
    modify_and_mask(s, tiles.begin);
    if constexpr (BIAS) {  // it lies in the stage of K
      __syncwarp();
      shared.k.release();
    }
    float factor[2];
    exponentiate_exactly(s, factor);
    round_weights(weights, s, tiles.begin);
  }

  // Returns with this step's scores, while the product of the last step's weights and V still runs.
  DEVICE void multiply_overlapped(Scores& s, const Weights& weights, int step) {
    const bool takes_turn = PING_PONG && in_turn.has(step);
    shared.k.await_full();
    if (takes_turn) ping_pong.await_turn();
    Integers x;
    queries.issue_scores(s, x, shared.k.buffer());
    functions.fetch(p, shared, tile_at(step, edges.tiles));
    shared.v.await_full();
    issue_values(o, weights, shared.v.buffer());
    if (takes_turn) ping_pong.pass_turn();
    choose_method(step);
    wgmma_wait<1>();
    if constexpr (INT8) modifiers.to_floats(s, x);
    pin(s);
  }

  // This serves when the registers cannot hold the weights beside the next scores.
  DEVICE void multiply_in_series(Scores& s, const Weights& weights, int step) {
    shared.v.await_full();
    issue_values(o, weights, shared.v.buffer());
    choose_method(step);
    shared.k.await_full();
    wgmma_wait<0>();
    pin(o);
    Integers x;
    queries.issue_scores(s, x, shared.k.buffer());
    functions.fetch(p, shared, tile_at(step, edges.tiles));
    shared.v.release();
    wgmma_wait<0>();
    if constexpr (INT8) modifiers.to_floats(s, x);
    pin(s);
  }

  DEVICE void choose_method(int step) {
    if (LAZY && softmax.method_is_open()) {
      softmax.choose_method(functions.keys_met(p, step - tiles.begin, tiles.end - tiles.begin));
      if constexpr (HAS_SHORTCUT) modifiers.update_shortcut_range(p, softmax);
    }
  }

  // Takes the shortcut where it applies, and says whether it did.
  DEVICE bool weigh_with_modifiers(Scores& s, int step) {
    const int tile = tile_at(step, edges.tiles);
    const bool shortcut = modifiers.allows_shortcut(softmax, tile);
    if (shortcut) {
      mask(s, tile);
      modifiers.take_shortcut(s, p, softmax, tile);
    } else {
      modify_and_mask(s, step);
      softmax.lazy(s, modifiers.scale);
    }
    return shortcut;
  }

  // Up to which sums the weights of a lazy tile are right.
  DEVICE float valid_sums(bool shortcut) const {
    if constexpr (HAS_SHORTCUT && SOFTCAP) {
      if (shortcut) return modifiers.valid_sums(p, softmax);
    }
    return Softmax::FLOAT32_LIMIT;
  }

  // Keeps the row maxima if the sums allow it. K is held until then, since the scores may be needed again. The branches
  // also keep ptxas from hoisting the wait for the values above the exponentials.
  DEVICE void lazy_step(Weights& weights, Scores& s, int step) {
    bool shortcut = false;
    if constexpr (HAS_SHORTCUT) {
      shortcut = weigh_with_modifiers(s, step);
    } else {
      softmax.lazy(s, modifiers.scale);
    }

    if (softmax.within_bounds()) {
      softmax.accept();
      if constexpr (OVERLAP) await_values();
    } else {
      if constexpr (OVERLAP) await_values();
      float factor[2];
      if (softmax.within(valid_sums(shortcut))) {
        softmax.catch_up(s, factor);
      } else {
        recompute_weights(s, step, factor);
      }
      rescale_output(factor);
    }
    shared.k.release();
    if constexpr (ROUNDS_EARLY) round_weights(weights, s, step);
  }

  DEVICE void recompute_weights(Scores& s, int step, float (&factor)[2]) {
    softmax.forget_method();
    Integers x;
    queries.recompute_scores(s, x, shared.k.buffer());
    if constexpr (INT8) modifiers.to_floats(s, x);
    functions.fetch(p, shared, tile_at(step, edges.tiles));
    modify_and_mask(s, step);
    exponentiate_exactly(s, factor);
  }

  // Takes the maximum, by which time the product with V has ended. No branch follows, so the rescaling and the rounding
  // fill the gaps between the exponentials. The method is chosen anew after 2, 4, 8, ... tiles, and under lists more often.
  DEVICE void exact_step(Weights& weights, Scores& s, int step) {
    if constexpr (!LAZY) __syncwarp();
    shared.k.release();
    if constexpr (HAS_SHORTCUT) modify_and_mask(s, step);
    float factor[2];
    if constexpr (BASE_E) {
      if constexpr (OVERLAP) await_values();
      softmax.natural(s, factor);
    } else {
      const Softmax::Raised raised = softmax.begin_exact(s, modifiers.scale);
      if constexpr (OVERLAP) await_values();
      softmax.finish_exact(s, raised, factor);
    }
    rescale_output(factor);
    if constexpr (ROUNDS_EARLY) round_weights(weights, s, step);
    const int visited = step - tiles.begin + 1;
    if (LAZY && ((visited & (visited - 1)) == 0 || (LISTED && visited % 4 == 0))) softmax.reopen_method();
  }

  DEVICE void modify_and_mask(Scores& s, int step) const {
    const int tile = tile_at(step, edges.tiles);
    modifiers.to_scores(s, p, tile, shared.k.buffer());
    functions.to_scores(s, p, shared.jobs.buffer(), tile);
    mask(s, tile);
  }

  DEVICE void mask(Scores& s, int tile) const {
    if (!TILED && !whole_tiles.has(tile)) edges.apply(s, p.schedule.band, tile);
    functions.hide(s, tile);
  }

  DEVICE void exponentiate_exactly(Scores& s, float (&factor)[2]) {
    if constexpr (BASE_E) {
      softmax.natural(s, factor);
    } else {
      softmax.exact(s, modifiers.scale, factor);
    }
  }

  DEVICE void round_weights(Weights& weights, Scores& s, int step) const {
    if constexpr (DROPOUT) modifiers.to_weights(s, p, tile_at(step, edges.tiles));
    pack(weights, s);
  }

  DEVICE void await_values() {
    wgmma_wait<0>();
    pin(o);
    shared.v.release();
  }

  DEVICE void rescale_output(const float (&factor)[2]) {
    UNROLL
    for (int i = 0; i < VALUE_DIM / 2; ++i) multiply_unless_one(o[i], factor[half_of(i)]);
  }
};

DEVICE void skip_tiles(Shared& shared, int count) {
  NO_UNROLL
  for (int t = 0; t < count; ++t) {
    shared.k.skip();
    shared.v.skip();
  }
}
