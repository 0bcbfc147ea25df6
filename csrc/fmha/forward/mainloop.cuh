// The math side: each warpgroup walks the key tiles that its own 64 rows can see.
#pragma once
#include "common/turns.cuh"
#include "fmha/forward/epilogue.cuh"
#include "fmha/forward/modifiers.cuh"

// In the order of the visit.
struct TileRange {
  int begin, end;
  DEVICE bool has(int t) const { return t >= begin && t < end; }
};

DEVICE TileRange visible_tiles(const Band& band, const Extent& e, int block) {
  const int first = max(e.diagonal + block * 64 - band.left, 0);
  const int end = min(e.diagonal + min(block * 64 + 64, e.rows) + band.right, e.keys);
  if constexpr (REVERSED_KEYS) return first < end ? TileRange{e.key_tiles - ceil_div(end, KEYS), e.key_tiles - first / KEYS} : TileRange{0, 0};
  return first < end ? TileRange{(int)((u32)first / KEYS), (int)((u32)(end + KEYS - 1) / KEYS)} : TileRange{0, 0};
}

// The band as one block of 64 rows meets it. Only the tiles on its edges pay for masking.
struct Edges {
  int diagonal, keys, tiles;

  DEVICE bool cut(const Band& band, int tile) const {
    const int own = diagonal - tile * KEYS;
    return min(own + band.right + 1, keys - tile * KEYS) < KEYS | own + 63 > band.left;
  }

  DEVICE void apply(Scores& s, const Band& band, int tile) const {
    const int own = diagonal - tile * KEYS, last = keys - tile * KEYS;
    if (min(own + band.right + 1, last) < KEYS) {
      const int end = own + upper_row() + band.right + 1;
      hide_from(s, min(end, last), min(end + 8, last), -INFINITY);
    }
    if (own + 63 > band.left) {
      const int begin = own + upper_row() - band.left;
      hide_before(s, begin, begin + 8, -INFINITY);
    }
  }
};

using MathTurns = Turns<GROUPS, PING_PONG>;

// Groups take turns only over the tiles that all of them visit. In between, the turn rests with group 0.
DEVICE TileRange tiles_in_turn(const Band& band, const Extent& e) {
  const TileRange last = visible_tiles(band, e, REVERSED_KEYS ? 0 : GROUPS - 1);
  if (!PING_PONG || e.rows <= JOB_ROWS - 64 || last.end == 0) return {0, 0};
  return {last.begin + 1, visible_tiles(band, e, REVERSED_KEYS ? GROUPS - 1 : 0).end};
}

// A bias, or ALiBi on the way to the diagonal, moves the largest score from tile to tile, so there the maximum is always taken.
constexpr bool LAZY = !BIAS && (!ALIBI || REVERSED_KEYS);

// Accumulates `tiles`, which is not empty. K is held until its softmax stands, since that may need
// the scores again.
DEVICE void attend(const Params& p, Shared& shared, MathTurns turns, TileRange tiles, TileRange in_turn, Edges edges,
                   Modifiers modifiers, Output& o, Softmax& softmax) {
  const Band& band = p.schedule.band;
  const Queries queries(shared.q.buffer());
  Weights weights;
  float factor[2];
  auto shape = [&](Scores& s, int step) {
    const int tile = tile_at(step, edges.tiles);
    modifiers.to_scores(s, p, tile, shared.k.buffer()), edges.apply(s, band, tile);
  };
  auto exact = [&](Scores& s) {
    if constexpr (BIAS) softmax.natural(s, factor);
    else softmax.exact(s, modifiers.scale, factor);
  };
  auto rescale = [&] { UNROLL for (int i = 0; i < VALUE_DIM / 2; ++i) o[i] *= factor[half_of(i)]; };
  {
    Scores s;
    shared.k.await_full();
    queries.issue_scores(s, shared.k.buffer());
    wgmma_wait<0>(), pin(s);
    if constexpr (!BIAS) shared.k.release();
    modifiers.combine_scales(p), shape(s, tiles.begin);
    if constexpr (BIAS) __syncwarp(), shared.k.release();
    exact(s);
    modifiers.to_weights(s, p, tile_at(tiles.begin, edges.tiles));
    pack(weights, s);
  }
  UNROLL for (int i = 0; i < VALUE_DIM / 2; ++i) o[i] = 0;

  bool moved = false;
  NO_UNROLL for (int t = tiles.begin + 1; t < tiles.end; ++t) {
    Scores s;
    auto choose_method = [&] {
      if (LAZY && softmax.method_is_open()) softmax.choose_method((t - tiles.begin) * KEYS), modifiers.review(p, softmax);
    };
    if constexpr (OVERLAP) {
      const bool turn = PING_PONG && in_turn.has(t);
      shared.k.await_full();
      if (turn) turns.await();
      queries.issue_scores(s, shared.k.buffer());
      if (moved) rescale();
      shared.v.await_full();
      issue_values(o, weights, shared.v.buffer());
      if (turn) turns.pass();
      choose_method();
      wgmma_wait<1>(), pin(s);
    } else {
      shared.v.await_full();
      issue_values(o, weights, shared.v.buffer());
      choose_method();
      shared.k.await_full();
      wgmma_wait<0>(), pin(o);
      queries.issue_scores(s, shared.k.buffer());
      shared.v.release();
      wgmma_wait<0>(), pin(s);
    }
    if constexpr (!HAS_SHORTCUT) shape(s, t);

    if constexpr (LAZY) {
      // The branches also keep ptxas from hoisting the wait below above the exponentials.
      const int visited = t - tiles.begin + 1;
      const bool shortcut = modifiers.allows_shortcut(softmax, tile_at(t, edges.tiles));
      if (softmax.method == Softmax::LAZY) {
        if (shortcut) {
          if (edges.cut(band, tile_at(t, edges.tiles))) edges.apply(s, band, tile_at(t, edges.tiles));
          modifiers.take_shortcut(s, p, softmax, tile_at(t, edges.tiles));
        } else {
          if constexpr (HAS_SHORTCUT) shape(s, t);
          softmax.lazy(s, modifiers.scale);
        }
        if (softmax.within_bounds()) {
          softmax.accept();
          moved = false;
        } else {
          if (softmax.within(modifiers.valid_sums(p, softmax, shortcut))) {
            softmax.catch_up(s, factor);
          } else {
            queries.recompute_scores(s, shared.k.buffer()), shape(s, t);
            softmax.method = Softmax::OPEN;
            exact(s);
          }
          moved = true;
        }
        shared.k.release();
      } else {
        shared.k.release();
        if constexpr (HAS_SHORTCUT) shape(s, t);
        exact(s);
        moved = __any_sync(ALL_LANES, factor[0] != 1 || factor[1] != 1);
        if ((visited & (visited - 1)) == 0) softmax.reopen_method();
      }
      if constexpr (OVERLAP) wgmma_wait<0>(), pin(o), shared.v.release();
      if (!OVERLAP && moved) rescale();
    } else {
      __syncwarp(), shared.k.release();
      if (p.heads_per_kv) exact(s);  // always; the branch is there as above
      if constexpr (OVERLAP) wgmma_wait<0>(), pin(o), shared.v.release();
      if (__any_sync(ALL_LANES, factor[0] != 1 || factor[1] != 1)) rescale();
    }
    modifiers.to_weights(s, p, tile_at(t, edges.tiles));
    pack(weights, s);
  }

  if (OVERLAP && moved) rescale();
  if constexpr (!STAGE_OUTPUT) barrier_arrive_warp(shared.q.empty());
  shared.v.await_full();
  issue_values(o, weights, shared.v.buffer());
  wgmma_wait<0>(), pin(o), shared.v.release();
}

DEVICE void compute_jobs(const Params& p, Shared shared, int group) {
  const Band& band = p.schedule.band;
  const MathTurns turns{group};
  turns.start();
  shared.q.count = group;
  auto skip_tiles = [&](int count) { NO_UNROLL for (int t = 0; t < count; ++t) shared.k.skip(), shared.v.skip(); };

  NO_UNROLL for (int slot = group;; shared.jobs.release()) {
    shared.jobs.await_full();
    const Extent read = read_word<Extent>(shared.jobs.buffer());
    const Extent e{uniform(read.rows), uniform(read.key_tiles), uniform(read.diagonal), uniform(read.keys)};
    if (e.rows < 0) return;
    const int blocks = (u32)(e.rows + 63) / 64;
    int passed = 0;
    if (slot < blocks) {
      const int block = block_of_slot(slot, blocks, shared.jobs);
      const TileRange tiles = visible_tiles(band, e, block);
      Output o;
      Softmax softmax;
      const Modifiers modifiers(p, shared.jobs.buffer(), block);
      skip_tiles(tiles.begin);
      shared.q.await_full();
      if (tiles.end) {
        attend(p, shared, turns, tiles, tiles_in_turn(band, e), Edges{e.diagonal + block * 64, e.keys, e.key_tiles}, modifiers, o, softmax);
      } else {
        UNROLL for (int i = 0; i < VALUE_DIM / 2; ++i) o[i] = 0;
        if constexpr (!STAGE_OUTPUT) barrier_arrive_warp(shared.q.empty());
      }
      write_block(p, shared.jobs.buffer(), block, shared.q.buffer(), o, softmax);
      if constexpr (STAGE_OUTPUT) barrier_arrive_warp(shared.q.empty());
      shared.q.count = (shared.q.count + GROUPS) % (2 * GROUPS * Q_STAGES);
      passed = tiles.end, slot += GROUPS;
    }
    slot -= blocks;
    skip_tiles(e.key_tiles - passed);
  }
}
