// Finds the pieces of sequences that fall into a block's share. Every warp does so for itself.
#pragma once
#include "fmha/decode/config.cuh"

// Lengths are clipped to the tensors.
struct Sequence {
  int batch, q_start, q_len, kv_start, kv_len;
  int low, high;  // the keys that some query sees
  int origin;     // where the first tile starts: on 16 positions, so that a warp's rows lie in one page
  int tiles;      // at least 1 if there are queries, which must be written

  DEVICE Sequence(const Params& p, int n) : batch(n), q_start(0), q_len(p.q_rows), kv_start(0), kv_len(p.kv_rows) {
    if (p.q_start) {
      batch = 0, q_start = clamp(p.q_start[n], 0, p.q_rows), q_len = clamp(p.q_start[n + 1], q_start, p.q_rows) - q_start;
      if (p.kv_start) kv_start = clamp(p.kv_start[n], 0, p.positions);
      kv_len = clamp((p.kv_len ? p.kv_len[n] : p.kv_start[n + 1]) - (p.ends_given ? kv_start : 0), 0, p.positions - kv_start);
    }
    high = p.band.seen_keys(q_len, kv_len), low = clamp(p.band.shift(q_len, kv_len) - p.band.left, 0, high);
    origin = PAGED ? low - (kv_start + low) % 16 : low;
    tiles = q_len ? max(ceil_div(high - origin, KEYS), 1) : 0;
  }
};

struct Piece {
  int sequence, begin, end;  // in tiles
  int pieces;                // of the whole sequence
  bool followed;             // by another in the share
};

template <class Visit> DEVICE void each_piece(const Params& p, u32 share, Visit visit) {
  const int lane = lane_index();
  auto cost = [&](int n) { return n < p.sequences ? Sequence(p, n).tiles : 0; };
  u32 total = 0;
  NO_UNROLL for (int n = lane; n < p.sequences; n += 32) total += cost(n);
  const u32 size = max((__reduce_add_sync(ALL_LANES, total) + p.shares - 1) / p.shares, (u32)p.least_share), from = share * size;

  u32 passed = 0;
  NO_UNROLL for (int first = 0; first < p.sequences && passed < from + size; first += 32) {
    const u32 own = cost(first + lane);
    u32 after = own;
    UNROLL for (int gap = 1; gap < 32; gap *= 2) {
      const u32 earlier = __shfl_up_sync(ALL_LANES, after, gap);
      if (lane >= gap) after += earlier;
    }
    const u32 begin = passed + after - own, end = begin + own;
    passed += __shfl_sync(ALL_LANES, after, 31);
    NO_UNROLL for (u32 mine = __ballot_sync(ALL_LANES, own && begin < from + size && end > from); mine; mine &= mine - 1) {
      const int source = __ffs(mine) - 1;
      const u32 a = __shfl_sync(ALL_LANES, begin, source), b = __shfl_sync(ALL_LANES, end, source);
      visit(Piece{first + source, (int)(max(a, from) - a), (int)(min(b, from + size) - a), (int)((b - 1) / size - a / size + 1),
                  b < from + size && first + source + 1 < p.sequences});
    }
  }
}
