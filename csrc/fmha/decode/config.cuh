// Decoding: few queries on a long cache. The host defines the names in capitals that this file does
// not: see hopper/decode.py.
//
// A unit is one key head with up to ROWS of its (token, query head) pairs, so K and V are read once.
// The key tiles of all sequences are laid end to end and cut into equal shares, from the lengths on
// the device. Each unit has a block for each share, and the blocks of a share run side by side, so
// that together they read whole rows of the cache. A sequence that spans shares is merged afterwards.
#pragma once
#include "common/divisor.cuh"
#include "fmha/backward/operand.cuh"
#include "fmha/modifiers.cuh"
#include "fmha/schedule.cuh"

struct Params {
  Strided q, k, v;
  u16* out;         // contiguous [batch, q_rows, heads, VALUE_DIM]
  float* lse;       // contiguous [batch, heads, q_rows], or null
  float* partials;  // [share][continued, started][unit][ROWS][PARTIAL_FLOATS]
  const int *q_start, *kv_start, *kv_len, *pages;  // null where the layout has none
  Divisor head_blocks, shares, heads_per_kv, page_size;
  ModifierParams modifiers;
  Band band;
  int sequences, q_rows, kv_rows;
  int positions;    // the rows of K, or of a sequence's pages
  int last_page, table_width, ends_given;  // with `ends_given`, kv_len holds where the keys end
  int heads, row_blocks;
  int merge_blocks, least_share;  // the blocks that merge a unit, and the fewest tiles that a share is worth
  float scale_log2;
  int most_keys;
};
#include "generated/params.cuh"

constexpr int ROWS = 16 * ROW_TILES, KEYS = 64;
constexpr int PARTIAL_FLOATS = VALUE_DIM + 8;  // the normalised output, then a whole sector of the LSE in base 2

DEVICE float* partial_row(const Params& p, int share, bool started, int unit, int row) {
  return p.partials + ((((i64)share * 2 + started) * p.head_blocks.value + unit) * ROWS + row) * PARTIAL_FLOATS;
}

// Only the largest tile of rows can leave a key head more than one unit.
DEVICE u32 key_head(const Params& p, u32 unit) { return ROW_TILES < 8 ? unit : unit / p.row_blocks; }
DEVICE u32 row_block(const Params& p, u32 unit) { return ROW_TILES < 8 ? 0 : unit % p.row_blocks; }

// Row `row` of a unit.
struct Query {
  int token, head;
  DEVICE Query(const Params& p, int unit, int row) {
    const u32 index = row_block(p, unit) * ROWS + row;
    token = p.heads_per_kv.quotient(index), head = key_head(p, unit) * p.heads_per_kv.value + p.heads_per_kv.remainder(index);
  }
};

// Writes four columns of a finished row.
DEVICE void write_result(const Params& p, int batch, int row, int head, int column, float4 x, float lse) {
  *(uint2*)(p.out + (((i64)batch * p.q_rows + row) * p.heads + head) * VALUE_DIM + column) = {pack(x.x, x.y), pack(x.z, x.w)};
  if (p.lse && column == 0) p.lse[((i64)batch * p.heads + head) * p.q_rows + row] = lse * LN_2;
}

DEVICE float4 add_scaled(float4 sum, float4 x, float weight) {
  return {fmaf(x.x, weight, sum.x), fmaf(x.y, weight, sum.y), fmaf(x.z, weight, sum.z), fmaf(x.w, weight, sum.w)};
}
