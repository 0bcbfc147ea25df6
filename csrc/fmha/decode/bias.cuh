// A bias or a boolean mask, for a head block of one tile of rows. There a warp multiplies the keys that it loads.
//
// So each thread reads the bias of its own scores a tile ahead of those loads, and the warp leaves out the keys that
// none of its rows sees. The bias then waits in the stage of its keys.
#pragma once
#include "fmha/decode/splits.cuh"

constexpr int BIAS_BYTES = BIAS * WARPGROUP_THREADS * sizeof(int4);  // in a stage
constexpr int OWN_SCORES = 8;                                        // of a thread, in a tile
constexpr int READ_HALVES = BIAS_ROWS > 8 ? 2 : 1;                   // of the thread's two rows
constexpr u32 HIDDEN = ELEMENT_IS_BF16 ? 0xff80 : 0xfc00;            // minus infinity
static_assert(!BIAS || (ROW_TILES == 1 && !PAGED));

class BiasReader {
  static constexpr int ELEMENT_BYTES = BIAS_IS_BOOLEAN ? 1 : 2;
  static constexpr int PREFETCHED_TILES = 4;
  const Params& p;
  const char* rows[2];
  int ends[2];  // of the keys that each row sees
  u32 fetched[OWN_SCORES];

  DEVICE const char* place(int r, int key) const {
    return rows[r] + (i64)key * (BIAS_IS_CONTIGUOUS ? 1 : p.bias.key_stride) * ELEMENT_BYTES;
  }

  DEVICE void prefetch(int key) const {
    UNROLL
    for (int r = 0; r < READ_HALVES; ++r) {
      if (key < ends[r]) prefetch_line(place(r, key));
    }
  }

 public:
  // `first` is the warp's first key, here and below.
  DEVICE BiasReader(const Params& p, const Sequence& s, int head_block, int first) : p(p) {
    if constexpr (!BIAS) return;
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const Query query(p, head_block, lane_index() / 4 + 8 * r);
      const int end = query.token + p.band.shift(s.q_len, s.kv_len) + p.band.right + 1;
      rows[r] = (const char*)p.bias.data + p.bias.offset(s.batch, query.head, query.token) * ELEMENT_BYTES;
      ends[r] = query.token < s.q_len ? min(end, s.high) : 0;
    }
    fetch(first);
    prefetch(first + (1 + lane_index() % 4) * KEYS);
  }

  DEVICE void fetch(int first) {
    const int own = first + 2 * (lane_index() % 4);
    UNROLL
    for (int i = 0; i < OWN_SCORES; ++i) {
      const int key = own + column_of(i);
      const char* from = place(half_of(i), key);
      fetched[i] = BIAS_IS_BOOLEAN ? 0 : HIDDEN;
      if (half_of(i) < READ_HALVES && key < ends[half_of(i)])
        fetched[i] = BIAS_IS_BOOLEAN ? __ldg((const unsigned char*)from) : __ldg((const u16*)from);
    }
    prefetch(own + PREFETCHED_TILES * KEYS);
  }

  // Stores what was fetched, and returns a bit for each of the warp's keys that some row sees.
  DEVICE u32 stage(u32 to) const {
    u32 pairs[OWN_SCORES / 2] = {};
    u32 seen = 0;
    UNROLL
    for (int i = 0; i < OWN_SCORES; ++i) {
      const u32 value = !BIAS_IS_BOOLEAN ? fetched[i] : fetched[i] ? 0 : HIDDEN;
      pairs[i / 2] |= value << 16 * (i % 2);
      seen |= (u32)(value != HIDDEN) << column_of(i);
    }
    store_shared(to + threadIdx.x * sizeof(int4), int4{(int)pairs[0], (int)pairs[1], (int)pairs[2], (int)pairs[3]});
    return __reduce_or_sync(ALL_LANES, seen << 2 * (lane_index() % 4));
  }
};

// The bias of the thread's scores, from their stage.
class StagedBias {
  u32 pairs[OWN_SCORES / 2];

 public:
  DEVICE explicit StagedBias(u32 from) {
    if constexpr (!BIAS) return;
    const int4 words = load_shared(from + threadIdx.x * sizeof(int4));
    pairs[0] = words.x;
    pairs[1] = words.y;
    pairs[2] = words.z;
    pairs[3] = words.w;
  }

  // The warp's keys were then not loaded.
  DEVICE bool hides_all() const {
    constexpr u32 BOTH = HIDDEN << 16 | HIDDEN;
    return BIAS && __all_sync(ALL_LANES, pairs[0] == BOTH & pairs[1] == BOTH & pairs[2] == BOTH & pairs[3] == BOTH);
  }

  // A hidden score may be NaN, so it is replaced.
  template <int N>
  DEVICE void add_to(float (&scores)[N], float logit_scale) const {
    UNROLL
    for (int i = 0; i < OWN_SCORES; ++i) {
      const float bias = i % 2 ? unpack(pairs[i / 2]).y : unpack(pairs[i / 2]).x;
      scores[i] = bias == -INFINITY ? bias : fmaf(scores[i], logit_scale, bias);
    }
  }
};
