// A bias or a boolean mask, for a head block of one tile of rows. There a warp multiplies the keys that it loads.
//
// So each thread reads the bias of its own scores some tiles ahead of those loads, and the warp leaves out the keys that
// none of its rows sees. The bias then waits in a ring in shared memory.
#pragma once
#include "fmha/decode/splits.cuh"

// Its loads queue behind those of the keys, and so take longer than one tile.
constexpr int BIAS_TILES = larger(HEAD_DIM, VALUE_DIM) > 128 ? 1 : 4;  // that are read at once
constexpr int BIAS_SLOTS = 8;
constexpr int SLOT_BYTES = WARPGROUP_THREADS * sizeof(int4);
constexpr int BIAS_BYTES = BIAS * BIAS_SLOTS * SLOT_BYTES;
static_assert(BIAS_TILES + STAGES <= BIAS_SLOTS);
constexpr int OWN_SCORES = 8;                                        // of a thread, in a tile
constexpr u32 HIDDEN = ELEMENT_IS_BF16 ? 0xff80 : 0xfc00;            // minus infinity
static_assert(!BIAS || (ROW_TILES == 1 && !PAGED));

DEVICE u32 own_slot(u32 ring, u32 tile) { return ring + tile % BIAS_SLOTS * SLOT_BYTES + threadIdx.x * sizeof(int4); }

class BiasReader {
  static constexpr int ELEMENT_BYTES = BIAS_IS_BOOLEAN ? 1 : 2;
  const Params& p;
  const char* rows[2];
  int ends[2];  // of the keys that each row sees in this segment
  u32 fetched[BIAS_TILES][OWN_SCORES];
  u64 seen_keys;  // 16 bits for each tile that is in the ring, and whose keys are still to be loaded
  int tiles_in_ring = 0;

  DEVICE void fetch(int first) {
    const int own = first + 2 * (lane_index() % 4);
    UNROLL
    for (int t = 0; t < BIAS_TILES; ++t) {
      UNROLL
      for (int i = 0; i < OWN_SCORES; ++i) {
        const int key = own + t * KEYS + column_of(i);
        const char* from = rows[half_of(i)] + (i64)key * (BIAS_IS_CONTIGUOUS ? 1 : p.bias.key_stride) * ELEMENT_BYTES;
        u32& value = fetched[t][i];
        value = BIAS_IS_BOOLEAN ? 0 : HIDDEN;
        if (key < ends[half_of(i)]) value = BIAS_IS_BOOLEAN ? __ldg((const unsigned char*)from) : __ldg((const u16*)from);
      }
    }
  }

  // Returns a bit for each of the warp's keys that some row sees.
  static DEVICE u32 store(u32 to, const u32 (&values)[OWN_SCORES]) {
    int pairs[OWN_SCORES / 2] = {};
    u32 seen = 0;
    UNROLL
    for (int i = 0; i < OWN_SCORES; ++i) {
      const u32 value = !BIAS_IS_BOOLEAN ? values[i] : values[i] ? 0 : HIDDEN;
      pairs[i / 2] |= value << 16 * (i % 2);
      seen |= (u32)(value != HIDDEN) << column_of(i);
    }
    store_shared(to, int4{pairs[0], pairs[1], pairs[2], pairs[3]});
    return __reduce_or_sync(ALL_LANES, seen << 2 * (lane_index() % 4));
  }

 public:
  // `first` is the warp's first key, here and below.
  DEVICE BiasReader(const Params& p, const Sequence& s, const Segment& segment, int head_block, int first) : p(p) {
    if constexpr (!BIAS) return;
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const Query query(p, head_block, lane_index() / 4 + 8 * r);
      const int end = query.token + p.band.shift(s.q_len, s.kv_len) + p.band.right + 1;
      rows[r] = (const char*)p.bias.data + p.bias.offset(s.batch, query.head, query.token) * ELEMENT_BYTES;
      ends[r] = query.token < s.q_len ? min(min(end, s.high), s.origin + segment.end * KEYS) : 0;
    }
    fetch(first);
  }

  // Called for one tile after the other. Returns a bit for each of the warp's keys that some row sees.
  DEVICE u32 next(u32 ring, int tile, int first) {
    if (tiles_in_ring == 0) {
      seen_keys = 0;
      UNROLL
      for (int t = 0; t < BIAS_TILES; ++t) seen_keys |= (u64)store(own_slot(ring, tile + t), fetched[t]) << 16 * t;
      tiles_in_ring = BIAS_TILES;
      fetch(first + BIAS_TILES * KEYS);
    }
    const u32 seen = seen_keys & 0xffff;
    seen_keys >>= 16;
    --tiles_in_ring;
    return seen;
  }
};

// The bias of the thread's scores, from the ring.
class StagedBias {
  u32 pairs[OWN_SCORES / 2];

 public:
  DEVICE StagedBias(u32 ring, int tile) {
    if constexpr (!BIAS) return;
    const int4 words = load_shared(own_slot(ring, tile));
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
