// Which tiles of keys a block of 64 queries visits, and which of their scores it hides.
#pragma once
#include "fmha/forward/config.cuh"
#include "fmha/products.cuh"

// Tiles are numbered in the order of the visit.
DEVICE TileRange visible_tiles(const Band& band, const Extent& e, int block) {
  const int first = max(e.diagonal + block * 64 - band.left, 0);
  const int end = min(e.diagonal + min(block * 64 + 64, e.rows) + band.right, e.keys);
  if constexpr (REVERSED_KEYS) {
    return first < end ? TileRange{e.key_tiles - ceil_div(end, KEYS), e.key_tiles - first / KEYS} : TileRange{0, 0};
  }
  return first < end ? TileRange{(int)((u32)first / KEYS), (int)((u32)(end + KEYS - 1) / KEYS)} : TileRange{0, 0};
}

// The band as one block of 64 rows meets it. Only the tiles on its edges pay for masking.
struct Edges {
  int diagonal, keys, tiles;

  // The tiles of which it hides nothing.
  DEVICE TileRange whole_tiles(const Band& band) const {
    return tiles_within<KEYS>(diagonal + 63 - band.left, min(diagonal + band.right + 1, keys));
  }

  DEVICE void apply(Scores& s, const Band& band, int tile) const {
    const int own = diagonal - tile * KEYS;
    const int last = keys - tile * KEYS;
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

// Groups take turns only over the tiles that all of them visit. In between, the turn rests with group 0.
DEVICE TileRange tiles_in_turn(const Band& band, const Extent& e) {
  const TileRange last = visible_tiles(band, e, REVERSED_KEYS ? 0 : GROUPS - 1);
  if (!PING_PONG || e.rows <= JOB_ROWS - 64 || last.end == 0) return {0, 0};
  return {last.begin + 1, visible_tiles(band, e, REVERSED_KEYS ? GROUPS - 1 : 0).end};
}

// The same two ranges under a tile mask.
struct ListedTiles {
  const volatile TileJob& job;

  DEVICE explicit ListedTiles(u32 address)
      : job(*(const volatile TileJob*)__cvta_shared_to_generic(address + TILE_JOB_OFFSET)) {}
  DEVICE TileRange visible(int block) const {
    return {uniform(job.of_block[block].begin), uniform(job.of_block[block].end)};
  }
  DEVICE TileRange in_turn() const { return {uniform(job.in_turn.begin), uniform(job.in_turn.end)}; }
};
