// Finds the segments of sequences that fall into a block's split. Every warp does so for itself. Memory idles
// until the first segment is known, so the way there is kept short.
#pragma once
#include "fmha/decode/config.cuh"

// Lengths are clipped to the tensors.
struct Sequence {
  int batch, q_start, q_len, kv_start, kv_len;
  int low, high;  // the keys that some query sees
  int origin;     // where the first tile starts: on 16 positions, so that a warp's rows lie in one page
  int tiles;      // at least 1 if there are queries, which must be written; 0 past the last sequence

  DEVICE Sequence(const Params& p, int n) : batch(n), q_start(0), q_len(p.q_rows), kv_start(0), kv_len(p.kv_rows) {
    if (p.q_start) {
      const int i = min(n, p.sequences - 1);
      const int first = p.q_start[i];
      const int next = p.q_start[i + 1];
      const int length = p.kv_len[i];
      if (p.kv_start) kv_start = clamp(p.kv_start[i], 0, p.positions);
      batch = 0;
      q_start = clamp(first, 0, p.q_rows);
      q_len = clamp(next, q_start, p.q_rows) - q_start;
      kv_len = clamp(length - (p.ends_given ? kv_start : 0), 0, min(p.positions - kv_start, p.most_keys));
    }
    high = p.band.seen_keys(q_len, kv_len);
    low = clamp(p.band.shift(q_len, kv_len) - p.band.left, 0, high);
    origin = PAGED ? low - (u32)(kv_start + low) % 16 : low;
    tiles = q_len && n < p.sequences ? max((u32)(high - origin + KEYS - 1) / KEYS, 1u) : 0;
  }

  DEVICE Sequence of_lane(int lane) const {
    Sequence s = *this;
    s.batch = __shfl_sync(ALL_LANES, batch, lane);
    s.q_start = __shfl_sync(ALL_LANES, q_start, lane);
    s.q_len = __shfl_sync(ALL_LANES, q_len, lane);
    s.kv_start = __shfl_sync(ALL_LANES, kv_start, lane);
    s.kv_len = __shfl_sync(ALL_LANES, kv_len, lane);
    s.low = __shfl_sync(ALL_LANES, low, lane);
    s.high = __shfl_sync(ALL_LANES, high, lane);
    s.origin = __shfl_sync(ALL_LANES, origin, lane);
    s.tiles = __shfl_sync(ALL_LANES, tiles, lane);
    return s;
  }
};

struct Segment {
  int sequence, begin, end;  // in tiles
  u32 split_size;
};

template <class Visit>
DEVICE void each_segment(const Params& p, u32 split, Visit visit) {
  const int lane = lane_index();
  const int n = 32 * threadIdx.x;  // a line holds 32 lengths
  if (p.q_start && n < p.sequences) {
    prefetch_line(p.q_start + n);
    prefetch_line(p.kv_len + n);
    if (p.kv_start) prefetch_line(p.kv_start + n);
  }
  Sequence own(p, lane);
  u32 total = own.tiles;
  NO_UNROLL
  for (int first = 32; first < p.sequences; first += 32) total += Sequence(p, first + lane).tiles;
  const u32 size = max(p.splits.quotient(__reduce_add_sync(ALL_LANES, total) + p.splits.value - 1), (u32)p.least_split);
  const u32 from = split * size;
  const u32 to = from + size;

  NO_UNROLL
  for (u32 first = 0, passed = 0;; own = Sequence(p, first + lane)) {
    u32 after = own.tiles;
    UNROLL
    for (int gap = 1; gap < 32; gap *= 2) {
      const u32 earlier = __shfl_up_sync(ALL_LANES, after, gap);
      if (lane >= gap) after += earlier;
    }
    const u32 end = passed + after;
    const u32 begin = end - own.tiles;
    passed = __shfl_sync(ALL_LANES, end, 31);
    NO_UNROLL
    for (u32 mine = __ballot_sync(ALL_LANES, own.tiles && begin < to && end > from); mine; mine &= mine - 1) {
      const int source = __ffs(mine) - 1;
      const Sequence s = own.of_lane(source);
      const u32 start = __shfl_sync(ALL_LANES, begin, source);
      visit(s, Segment{.sequence = (int)first + source,
                       .begin = (int)(max(start, from) - start),
                       .end = (int)min((u32)s.tiles, to - start),
                       .split_size = size});
    }
    first += 32;
    if (first >= p.sequences || passed >= to) return;
  }
}
