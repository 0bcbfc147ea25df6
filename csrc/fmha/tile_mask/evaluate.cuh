// One warp evaluates the mask function on a tile. With OVER_KEYS the keys run along its rows.
#pragma once
#include "common/fail.cuh"
#include "fmha/tile_mask/layout.cuh"
#include "generated/function.cuh"

struct Window {
  int batch, head;
  int query, key;          // the first
  int query_end, key_end;  // what lies from here on counts as a copy of the last
};

// The place of bit `i` in the word of this lane of warp `warp`.
DEVICE int row_of_bit(int warp, int i) { return 16 * warp + lane_index() / 4 + 8 * half_of(i); }
DEVICE int column_of_bit(int i) { return 2 * (lane_index() % 4) + column_of(i); }

DEVICE u32 evaluate_word(const Captured& captured, const Window& w, int warp) {
  u32 word = 0;
  bool in_range = true;
  UNROLL
  for (int i = 0; i < 32; ++i) {
    const int query = min(w.query + (OVER_KEYS ? column_of_bit(i) : row_of_bit(warp, i)), w.query_end - 1);
    const int key = min(w.key + (OVER_KEYS ? row_of_bit(warp, i) : column_of_bit(i)), w.key_end - 1);
    if (is_visible(captured, w.batch, w.head, query, key, in_range)) word |= 1u << i;
  }
  if (!in_range) fail("mask_mod indexes a captured tensor out of range");
  return word;
}
