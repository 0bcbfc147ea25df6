// The jobs of a batch whose sequences have any numbers of queries and keys. plan.cu lists them from the lengths on the
// device, the blocks of an attention kernel claim them (claim.cuh), and merge.cu joins the results of split keys.
//
// A row is a (token, query head) pair, and the rows of a key head go token by token. So a group's heads share a tile,
// and read K and V once. A job is one tile of rows of one key head, over all of its keys or over one part of them.
// A unit is the same job for all key heads.
//
// Where the host knows that all sequences are alike, it plans their jobs itself, and there is no table: see `Even`.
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

// What all sequences of a dense batch, or all queries of top-k attention, have in common.
struct Even {
  const int* kv_len;  // of each sequence, or null if all have `most_keys`
  u32* counter;       // zero between launches. It deals the jobs after each block's first
  int sequences, q_len, most_keys;
  int row_tiles, parts, section_heads;
};

struct Schedule {
  Table table;
  Even even;
  Divisor group, kv_heads;  // a group is the query heads of a key head
  int heads;
  int is_dense;     // each sequence is an entry of the batch
  int shares_keys;  // the sequences have keys in common, which should stay in L2
  Band band;
};
