// Decoding: few queries on a long cache.
//
// A head block is one key head with up to ROWS of its (token, query head) pairs, so K and V are read once.
// The key tiles of all sequences are laid end to end and cut into equal splits, from the lengths on
// the device. Each head block has a thread block for each split, and those of a split run side by side, so
// that together they read whole rows of the cache. A segment is the part of a sequence that lies in one split;
// a sequence with several is merged afterwards.
//
// The host defines (see hopper/decode.py):
//
//   HEAD_DIM, VALUE_DIM   the head sizes
//   ROW_TILES             tiles of 16 rows in a head block
//   STAGES                tiles of K and V in flight
//   PAGED                 keys are found through a page table
//   BIAS_ROWS             8 or 16: a bound on the rows that have a bias. See bias.cuh
//   BIAS_IS_BOOLEAN, BIAS_IS_CONTIGUOUS along the keys
//   AT_ONCE               segments that a warp of the merge loads together
//   SHARED_BYTES, and the flags of fmha/modifiers.cuh
//
// There are no barriers in shared memory: each thread waits for its own copies, and then for its warp or block.
#pragma once
#include "common/divisor.cuh"
#include "common/sm90.cuh"
#include "common/strided.cuh"
#include "fmha/band.cuh"
#include "fmha/check_sequences.cuh"
#include "fmha/modifiers.cuh"

struct Params {
  Strided q, k, v;
  u16* out;                                        // contiguous [batch, q_rows, heads, VALUE_DIM]
  float* lse;                                      // contiguous [batch, heads, q_rows], or null
  float* partials;                                 // [split][continued, started][head block][ROWS][PARTIAL_FLOATS]
  const int *q_start, *kv_start, *kv_len, *pages;  // null where the layout has none
  Divisor head_blocks, splits, heads_per_kv, page_size;
  ModifierParams modifiers;
  StridedBias bias;
  Band band;
  int sequences, q_rows, kv_rows;
  int positions;                           // the rows of K, or of a sequence's pages
  int last_page, table_width, ends_given;  // with `ends_given`, kv_len holds where the keys end
  int heads, row_blocks;
  int merge_blocks, least_split;  // the blocks that merge a head block, and the fewest tiles that a split is worth
  float scale_log2;
  int most_keys;     // of one sequence
  int check_blocks;  // the first blocks of the merge, which run `check` instead
  SequenceCheck check;
};
#include "generated/params.cuh"

constexpr int ROWS = 16 * ROW_TILES;
constexpr int KEYS = 64;
constexpr int MOST_ROW_TILES = 8;
constexpr int PARTIAL_FLOATS =
    VALUE_DIM + 8;  // the weighted values, then a sector that starts with row_max and the sum
constexpr float TO_BASE_2 = BIAS ? LOG2_E : 1;  // of a row_max: see fmha/modifiers.cuh

DEVICE float* partial_row(const Params& p, int split, bool started, int head_block, int row) {
  return p.partials + ((((i64)split * 2 + started) * p.head_blocks.value + head_block) * ROWS + row) * PARTIAL_FLOATS;
}

// Only the largest tile of rows can leave a key head more than one head block.
DEVICE u32 key_head(const Params& p, u32 head_block) {
  return ROW_TILES < MOST_ROW_TILES ? head_block : head_block / p.row_blocks;
}
DEVICE u32 row_block(const Params& p, u32 head_block) {
  return ROW_TILES < MOST_ROW_TILES ? 0 : head_block % p.row_blocks;
}

// Row `row` of a head block.
struct Query {
  int token, head;
  DEVICE Query(const Params& p, int head_block, int row) {
    const u32 index = row_block(p, head_block) * ROWS + row;
    token = p.heads_per_kv.quotient(index);
    head = key_head(p, head_block) * p.heads_per_kv.value + p.heads_per_kv.remainder(index);
  }
};

DEVICE float4 add_scaled(float4 sum, float4 x, float weight) {
  return {fmaf(x.x, weight, sum.x), fmaf(x.y, weight, sum.y), fmaf(x.z, weight, sum.z), fmaf(x.w, weight, sum.w)};
}

// Normalises four columns of a finished row, and writes them.
DEVICE void write_result(const Params& p, int batch, int row, int head, int column, float4 x, float row_max,
                         float total) {
  x = add_scaled({}, x, total == 0 ? 0.f : __fdividef(1.f, total));
  const float lse = row_max * (BIAS ? 1 : LN_2) + __log2f(total) * LN_2;
  *(uint2*)(p.out + (((i64)batch * p.q_rows + row) * p.heads + head) * VALUE_DIM + column) = {pack(x.x, x.y),
                                                                                              pack(x.z, x.w)};
  if (p.lse && column == 0) p.lse[((i64)batch * p.heads + head) * p.q_rows + row] = lse;
}

// The replays of a CUDA graph may leave rows after the last sequence. One block for each key head writes those.
DEVICE void clear_leftover_rows(const Params& p, int split, int head_block, int thread, int threads) {
  if (!p.q_start || split != p.splits.value - 1 || row_block(p, head_block)) return;
  constexpr int COLUMNS = VALUE_DIM / 4;
  const int group = p.heads_per_kv.value;
  NO_UNROLL
  for (int row = max(p.q_start[p.sequences], 0); row < p.q_rows; ++row) {
    NO_UNROLL
    for (int i = thread; i < group * COLUMNS; i += threads) {
      write_result(p, 0, row, key_head(p, head_block) * group + i / COLUMNS, i % COLUMNS * 4, {}, -INFINITY, 0);
    }
  }
}
