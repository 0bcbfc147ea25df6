// Any mask as data, in tiles of 64 x 64 scores. cells.cu, lists.cu and order.cu write it before each attention kernel.
//
// That kernel holds some rows fixed, queries or keys, and streams the others past them. A tile's cell names a slot of
// bits, one for each score, ordered as a warpgroup's accumulators hold them: thread t tests constant bits of word t.
#pragma once
#include "common/divisor.cuh"
#include "common/sm80.cuh"
#include "fmha/band.cuh"

constexpr int MASK_TILE = 64;
constexpr int SLOT_WORDS = WARPGROUP_THREADS;

// The slots that all tiles share. A full tile that reaches past the last key, or query, adds those numbers to FULL.
constexpr int EMPTY = 0;
constexpr int FULL = 1;
constexpr int PAST_KEYS = 1;
constexpr int PAST_QUERIES = 2;
constexpr int SHARED_SLOTS = 5;

// A flag on an entry of a list: the tile has keys that no query sees, which may hold NaN.
constexpr int HAS_UNSEEN_KEYS = 1 << 30;

// One tile of fixed rows for each math warpgroup, and the streamed tiles that any of them sees.
struct alignas(16) TileJob {
  int number;   // its place among the jobs of its mask
  int entries;  // of its list
  // Only for the forward kernel, whose lists are sorted so that these are tight.
  TileRange in_turn;  // the steps that all groups visit, but for each one's first
  TileRange of_block[4];
};

struct TileMask {
  int* cells;         // [masks, jobs * GROUPS, pitch]; zeroed, so that the padding is EMPTY
  u32* bits;          // [slots, SLOT_WORDS]
  u64* seen;          // [masks, key_pitch]: a bit for each key that some query sees; zeroed
  int* lists;         // [masks, jobs, pitch]: streamed tiles, and then one past the last of them
  int* visits;        // [masks, pitch]: in how many lists a tile is; zeroed
  TileJob* unsorted;  // [masks, jobs]
  TileJob* by_work;   // the same, with the longest last
  Divisor heads_per_mask;
  int batch_step;
  int jobs, pitch, key_pitch;

  DEVICE int index(int batch, int head) const { return batch * batch_step + heads_per_mask.quotient(head); }
  DEVICE i64 job_index(int mask, int job) const { return (i64)mask * jobs + job; }
  DEVICE int* list(int mask, int job) const { return lists + job_index(mask, job) * pitch; }
  DEVICE int* cells_of(int mask, int fixed_tile, int groups) const {
    return cells + ((i64)mask * jobs * groups + fixed_tile) * pitch;
  }
  DEVICE u64* seen_in(int mask, int key_tile) const { return seen + (i64)mask * key_pitch + key_tile; }

  DEVICE u32 own_word(int cell) const {
    return load_early(bits + (i64)cell * SLOT_WORDS + thread_here() % WARPGROUP_THREADS);
  }
};

// Selects and never adds, since a hidden score may be NaN.
template <int N>
DEVICE void hide_by_bits(float (&s)[32 * N], const u32 (&words)[N]) {
  if (__all_sync(ALL_LANES, (words[0] & words[N - 1]) == ~0u)) return;
  UNROLL
  for (int i = 0; i < 32 * N; ++i) s[i] = words[i / 32] >> i % 32 & 1 ? s[i] : -INFINITY;
}
