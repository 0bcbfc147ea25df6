// Streams a segment's tiles of K and V to shared memory. Each warp copies its own keys.
#pragma once
#include "common/tile.cuh"
#include "fmha/decode/bias.cuh"

constexpr int WARPS = larger(ROW_TILES, 4);
constexpr int THREADS = 32 * WARPS;
constexpr int LOADED_KEYS = KEYS / WARPS;

template <int Dim>
struct KVTile : Tile<KEYS, Dim, 64> {
  static constexpr int STEPS = ceil_div(Dim, 16);

  // Copies the warp's keys, 128 bytes of four at a time. Those without a bit in `seen` become zeros unread.
  static DEVICE void load(u32 to, const u16* from, i64 stride, u32 seen, u64 policy) {
    const u32 thread = thread_here();
    const u32 chunk = thread % 8;
    from += thread % 32 / 8 * stride + 8 * chunk;
    UNROLL
    for (int i = 0; i < LOADED_KEYS; i += 4) {
      const int row = i + thread % 32 / 8;
      const u32 first = to + KVTile::offset(thread / 32 * LOADED_KEYS + row, chunk);
      UNROLL
      for (int slab = 0; slab < KVTile::SLABS; ++slab) {
        copy_chunk(first + slab * KVTile::SLAB_BYTES, from + 64 * slab,
                   seen >> row & 1 && 8 * slab + chunk < Dim / 8 ? 16 : 0, policy);
      }
      from += 4 * stride;
    }
  }
};
using K = KVTile<HEAD_DIM>;
using V = KVTile<VALUE_DIM>;
constexpr int BIAS_AT = K::BYTES + V::BYTES;
constexpr int STAGE_BYTES = BIAS_AT + BIAS_BYTES;

class Loader {
  const Params& p;
  const Sequence& s;
  const int* pages;
  int kv_head, tile, end;
  int page;
  int within;
  int turn = 0;  // a lane looks up the tile that comes when `turn` is its number
  u32 shared;
  u32 stage = 0;
  u64 policy;
  BiasReader bias;

  static DEVICE u32 bits_below(int key) { return (1u << clamp(key, 0, LOADED_KEYS)) - 1; }
  DEVICE int first_key() const { return s.origin + tile * KEYS + threadIdx.x / 32 * LOADED_KEYS; }

  // An entry past the sequence's end may hold anything.
  DEVICE void look_up() {
    const int key = first_key() + lane_index() * KEYS;
    page = key < s.high ? pages[p.page_size.quotient(s.kv_start + key)] : 0;
    within = p.page_size.remainder(s.kv_start + key);
  }

  DEVICE int row() {
    if constexpr (!PAGED) return s.kv_start + first_key();
    return __shfl_sync(ALL_LANES, clamp(page, 0, p.last_page) * p.page_size.value + within, turn++);
  }

 public:
  DEVICE Loader(const Params& p, const Sequence& s, const Segment& segment, int head_block, u32 shared)
      : p(p),
        s(s),
        pages(p.pages + (i64)segment.sequence * p.table_width),
        kv_head(key_head(p, head_block)),
        tile(segment.begin),
        end(segment.end),
        shared(shared),
        bias(p, s, head_block, first_key()) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    if constexpr (PAGED) look_up();
  }

  // Commits a group even past the end, so that the groups count tiles.
  DEVICE void next() {
    if (tile < end) {
      const int first = first_key();
      const int row = this->row();
      const u32 to = shared + stage * STAGE_BYTES;
      ++tile;
      if (PAGED && turn == 32) {
        turn = 0;
        look_up();
      }
      u32 seen = bits_below(s.high - first) & ~bits_below(s.low - first);
      if constexpr (BIAS) {
        seen = bias.stage(to + BIAS_AT);
        if (tile < end) bias.fetch(first_key());
      }
      if (!BIAS || seen) {
        K::load(to, p.k.at(s.batch, row, kv_head), p.k.row_stride, seen, policy);
        V::load(to + K::BYTES, p.v.at(s.batch, row, kv_head), p.v.row_stride, seen, policy);
      }
    }
    commit_copies();
    stage = stage == STAGES - 1 ? 0 : stage + 1;
  }
};
