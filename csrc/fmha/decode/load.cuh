// Streams a piece's tiles of K and V to shared memory. Each warp copies its own keys.
#pragma once
#include "common/tile.cuh"
#include "fmha/decode/shares.cuh"

constexpr int WARPS = larger(ROW_TILES, 4), THREADS = 32 * WARPS, LOADED_KEYS = KEYS / WARPS;

DEVICE void copy_chunk(u32 to, const u16* from, int bytes, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from), "r"(bytes), "l"(policy) : "memory");
}

template <int Dim> struct Half : Tile<KEYS, Dim, 64> {
  static constexpr int STEPS = ceil_div(Dim, 16), CHUNKS = 2 * STEPS;

  // Copies the warp's keys. Those outside `low` to `high`, counted from its first, become zeros unread.
  static DEVICE void load(u32 to, const u16* from, i64 stride, int low, int high, u64 policy) {
    if constexpr (BY_SLAB) return load_by_slab(to, from, stride, low, high, policy);
    UNROLL for (int i = 0; i < ceil_div(LOADED_KEYS * CHUNKS, 32); ++i) {
      const u32 lane = lane_index(), index = 32 * i + lane;
      const int row = 32 % CHUNKS ? index / CHUNKS : 32 / CHUNKS * i + lane / CHUNKS, chunk = (32 % CHUNKS ? index : lane) % CHUNKS;
      if (LOADED_KEYS * CHUNKS % 32 && row >= LOADED_KEYS) break;
      const bool present = row >= low && row < high && chunk < Dim / 8;
      copy_chunk(to + Half::offset(threadIdx.x / 32 * LOADED_KEYS + row, chunk), from + row * stride + 8 * chunk, present ? 16 : 0, policy);
    }
  }

  static DEVICE void load_by_slab(u32 to, const u16* from, i64 stride, int low, int high, u64 policy) {
    const u32 thread = thread_here(), chunk = thread % 8;
    from += thread % 32 / 8 * stride + 8 * chunk;
    UNROLL for (int i = 0; i < LOADED_KEYS; i += 4, from += 4 * stride) {
      const int row = i + thread % 32 / 8;
      const u32 first = to + Half::offset(thread / 32 * LOADED_KEYS + row, chunk);
      UNROLL for (int slab = 0; slab < Half::SLABS; ++slab)
        copy_chunk(first + slab * Half::SLAB_BYTES, from + 64 * slab, row >= low && row < high && 8 * slab + chunk < Dim / 8 ? 16 : 0, policy);
    }
  }

  static DEVICE void prefetch(const u16* from, i64 stride, int low, int high) {
    NO_UNROLL for (int i = lane_index(); i < LOADED_KEYS * Half::SLABS; i += 32)
      if (const int row = i / Half::SLABS; row >= low && row < high) prefetch_line(from + row * stride + i % Half::SLABS * 64);
  }
};
using K = Half<HEAD_DIM>;
using V = Half<VALUE_DIM>;
constexpr int STAGE_BYTES = K::BYTES + V::BYTES;

class Loader {
  const Params& p;
  const Sequence& s;
  const int* pages;
  int kv_head, tile, end, page;
  u32 shared, stage = 0;
  u64 policy;

  DEVICE int page_size() const { return PAGE_SIZE ? PAGE_SIZE : p.page_size; }
  DEVICE int first_key() const { return s.origin + tile * KEYS + threadIdx.x / 32 * LOADED_KEYS; }
  // An entry past the sequence's end may hold anything.
  DEVICE void look_up() { if constexpr (PAGED) page = first_key() < s.high ? pages[(u32)(s.kv_start + first_key()) / page_size()] : 0; }
  DEVICE int row_of(int key) const {
    const int row = s.kv_start + key;
    return PAGED ? clamp(page, 0, (u32)p.kv_rows / page_size() - 1) * page_size() + (u32)row % page_size() : row;
  }

 public:
  DEVICE Loader(const Params& p, const Sequence& s, const Piece& piece, int kv_head, u32 shared)
      : p(p), s(s), pages(p.pages + (i64)piece.sequence * p.table_width), kv_head(kv_head), tile(piece.begin), end(piece.end), shared(shared) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    look_up();
  }

  // Commits a group even past the end, so that the groups count tiles.
  DEVICE void next() {
    if (tile < end) {
      const int first = first_key(), row = row_of(first);
      const u32 to = shared + stage * STAGE_BYTES;
      ++tile, look_up();
      K::load(to, p.k.at(s.batch, row, kv_head), p.k.row_stride, s.low - first, s.high - first, policy);
      V::load(to + K::BYTES, p.v.at(s.batch, row, kv_head), p.v.row_stride, s.low - first, s.high - first, policy);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    stage = stage == STAGES - 1 ? 0 : stage + 1;
  }

  DEVICE void prefetch() {
    NO_UNROLL for (; tile < end; ++tile, look_up()) {
      const int first = first_key(), row = row_of(first);
      K::prefetch(p.k.at(s.batch, row, kv_head), p.k.row_stride, s.low - first, s.high - first);
      V::prefetch(p.v.at(s.batch, row, kv_head), p.v.row_stride, s.low - first, s.high - first);
    }
  }
};

// Keeps memory busy while a block finishes one piece and sets up the next.
DEVICE void prefetch_start(const Params& p, int sequence, int unit) {
  const Sequence s(p, sequence);
  Loader(p, s, Piece{sequence, 0, min(s.tiles, 2)}, (u32)unit / p.row_blocks, 0).prefetch();
  NO_UNROLL for (int i = threadIdx.x; i < ROWS * K::SLABS; i += THREADS)
    if (const Query query(p, unit, i / K::SLABS); query.token < s.q_len)
      prefetch_line(p.q.at(s.batch, s.q_start + query.token, query.head) + i % K::SLABS * 64);
}

// A page is looked up only one tile ahead, which is less than a miss takes. Each thread asks for a sector.
DEVICE void prefetch_table(const Params& p) {
  const i64 entry = ((i64)threadIdx.x * gridDim.x + blockIdx.x) * 8;
  if (entry < (i64)p.sequences * p.table_width) prefetch_line(p.pages + entry);
}
