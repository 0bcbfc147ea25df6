// Where a warp's scores lie in a job, and which of them the band hides.
#pragma once
#include "fmha/jobs/claim.cuh"
#include "fmha/mask.cuh"

// These say which of a tile's scores a warp has: its own 16 rows with all keys, or in a narrow job the same rows as
// the other warps, with a slice of the keys.
struct ByRows {
  static constexpr int OWN_KEYS = KEYS;
  static DEVICE int first_key() { return 0; }
  static DEVICE int first_row() { return warp_row(thread_here()); }
  static DEVICE int row(int r) { return upper_row() + 8 * r; }
};
struct ByKeys {
  static constexpr int OWN_KEYS = KEYS > 64 ? 32 : 16;
  static DEVICE int first_key() { return thread_here() / 32 % 4 * OWN_KEYS; }
  static DEVICE int first_row() { return 0; }
  static DEVICE int row(int r) { return thread_here() % 32 / 4 + 8 * r; }
};

// The band as a block meets it. Only the tiles on its edges pay for masking.
template <class Share>
struct Edges {
  const Divisor& group;
  int first_row;    // among those of the key head
  int diagonal;     // that of the sequence's first token
  int first, last;  // the diagonals of the block's first and last rows
  int keys, tiles;

  DEVICE Edges(const Schedule& s, const Extent& extent, int job_row, int block)
      : group(s.group),
        first_row(job_row + 64 * block),
        diagonal(extent.diagonal),
        first(diagonal + group.quotient(first_row)),
        last(diagonal + group.quotient(job_row + min(64 * block + 64, extent.rows) - 1)),
        keys(extent.keys),
        tiles(extent.key_tiles) {}

  DEVICE TileRange visible_tiles(const Band& band) const {
    if constexpr (TILED) return {0, tiles};
    const int begin = max(first - band.left, 0);
    const int end = min(last + band.right + 1, keys);
    return begin < end ? TileRange{(int)((u32)begin / KEYS), (int)((u32)(end + KEYS - 1) / KEYS)} : TileRange{0, 0};
  }

  // The tiles of which it hides nothing.
  DEVICE TileRange whole_tiles(const Band& band) const {
    return tiles_within<KEYS>(last - band.left, min(first + band.right + 1, keys));
  }

  DEVICE void apply(float (&s)[Share::OWN_KEYS / 2], const Band& band, int tile) const {
    const int passed = tile * KEYS + Share::first_key();
    auto own = [&](int r) { return diagonal - passed + (int)group.quotient(first_row + Share::row(r)); };
    if (min(first + band.right + 1, keys) - passed < Share::OWN_KEYS) {
      const int end = keys - passed;
      hide_from(s, min(own(0) + band.right + 1, end), min(own(1) + band.right + 1, end), -INFINITY);
    }
    if (last - passed > band.left) hide_before(s, own(0) - band.left, own(1) - band.left, -INFINITY);
  }
};
