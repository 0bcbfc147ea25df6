// The jobs of a batch whose sequences have any numbers of queries and keys. plan.cu lists them from the lengths on the
// device, the blocks of an attention kernel claim them (claim.cuh), and merge.cu joins the results of split keys.
//
// A row is a (token, query head) pair, and the rows of a key head go token by token. So a group's heads share a tile,
// and read K and V once. A job is one tile of rows of one key head, over all of its keys or over one part of them.
// A unit is the same job for all key heads.
//
// Two kinds of batch need no table, since the host chooses one number of parts for all their sequences: see `HostPlan`.
#pragma once
#include "common/divisor.cuh"
#include "fmha/band.cuh"

// A job with at most this many rows is narrow. A kernel may have a cheaper way for those.
constexpr int NARROW_ROWS = 16;

// Long jobs must start first. The others are bound by arithmetic or by memory, and run side by side.
enum Queue { LONG, COMPUTING, STREAMING, QUEUES };

struct alignas(16) Header {
  u32 claimed[QUEUES];  // jobs
  u32 merged_rows;
  u32 ends[QUEUES];  // in units
  u32 streaming_blocks;
};

// One sequence. Its lengths are clipped to the tensors.
struct alignas(16) Entry {
  int q_start, q_len, kv_start, kv_len;
  int first_unit, row_tiles;
  int parts;          // of each tile's keys
  int section_heads;  // whose keys stay in L2 together
  int first_partial;  // or UNSPLIT
  int first_merged;
  int rank, units;  // for plan.cu
};
// One job takes all parts of its keys.
constexpr int UNSPLIT = -1;

// A row of the output whose parts wait for the merge.
struct alignas(16) MergedRow {
  int first_partial, parts;
  int token;  // over the whole batch
  int head;
};

// The call's workspace, with the offsets of its arrays.
struct Table {
  char* workspace;
  i64 units_at, merged_at, partials_at;

  DEVICE Header& header() const { return *(Header*)workspace; }
  DEVICE Entry* entries() const { return (Entry*)(workspace + sizeof(Header)); }
  DEVICE int* sequence_of_unit() const { return (int*)(workspace + units_at); }
  DEVICE MergedRow* merged() const { return (MergedRow*)(workspace + merged_at); }
  DEVICE float* partials() const { return (float*)(workspace + partials_at); }
};

// The lengths on the device. A dense batch has none, and top-k attention reads only `kv_len`.
struct Batch {
  const int *q_start, *kv_start, *kv_len;
  int sequences, q_rows;
  int positions, max_kv_len;  // of a sequence's keys
  int ends_given, padding;    // kv_len holds where the keys end

  // The sequence after the last has no keys. It covers the rows that are left over, so that they too are written.
  DEVICE Entry clipped(int n) const {
    if (!q_start) return {.q_len = n < sequences ? q_rows : 0, .kv_len = positions};
    if (n > sequences) return {};
    const int first_query = clamp(q_start[n], 0, q_rows);
    if (n == sequences) return {.q_start = first_query, .q_len = q_rows - first_query};
    const int first_key = kv_start ? clamp(kv_start[n], 0, positions) : 0;
    const int length = kv_len[n] - (ends_given ? first_key : 0);
    return {.q_start = first_query,
            .q_len = clamp(q_start[n + 1], first_query, q_rows) - first_query,
            .kv_start = first_key,
            .kv_len = clamp(length, 0, min(positions - first_key, max_kv_len))};
  }
};

// With EVEN, all sequences have the same number of queries, as in a dense batch or in top-k attention. With FEW they
// differ, but a warp has a lane for each, and counts their jobs sooner than plan.cu could.
struct HostPlan {
  u32* counter;          // zero between launches. It deals the jobs after each block's first
  int q_len, row_tiles;  // with EVEN
  int parts, section_heads;
};

struct Schedule {
  Table table;
  Batch batch;
  HostPlan plan;
  Divisor group, kv_heads;  // a group is the query heads of a key head
  int heads;
  int is_dense;     // each sequence is an entry of the batch
  int shares_keys;  // the sequences have keys in common, which should stay in L2
  Band band;
};
