// dS in global memory. The pass that makes dV stores it, and dK and dQ are then one product each.
//
// Above head size 256, K and V do not fit in shared memory together. So the pass with WEIGHTS_STORED stores P instead.
// The one with WEIGHTS_REPLACED gets V for K, dO for Q, Q for dO and the deltas for the LSE. Its first product is then
// dP, with which it turns P into dS in place, and its second is dK.
//
// A head's dS lies as [keys / 64, queries / 8, keys % 64, 8 queries]. So a register of a warp is 128 bytes in a row,
// which `ldmatrix` reads either way round, and any run of queries on 64 keys is one copy.
//
// The blocks of 64 keys overlap where the band leaves them unused (hopper/backward/workspace.py). They lie `pitch`
// queries apart, which under a window is little more than its width. Under a causal mask, each block after the first
// `whole_blocks` starts 64 queries later than the one before it. A load may so bring another block's scores, as hidden
// ones.
#pragma once
#include "common/cluster.cuh"
#include "common/product.cuh"
#include "fmha/backward/epilogue.cuh"
#include "fmha/backward/visible.cuh"
#include "fmha/tile_mask/unseen.cuh"

constexpr int MATRIX_BYTES = 128;                      // of 8 keys and 8 queries
constexpr int EIGHT_QUERIES_BYTES = 8 * MATRIX_BYTES;  // of 64 keys
constexpr int QUERY_BYTES = EIGHT_QUERIES_BYTES / 8;

// Packed sequences are spread out, so that each starts on a multiple of a job's rows.
DEVICE int stored_start(const volatile Task& task, u32 start) {
  return (start / FIXED_ROWS + task.sequence) * FIXED_ROWS;
}

// `key` is a multiple of 64, and `query` of 8.
DEVICE char* stored_at(const Params& p, int batch, int head, int key, int query) {
  const int block = key / 64u;
  const u32 shortened = max(block - p.ds_layout.whole_blocks, 0);
  const u32 in_head = block * p.ds_layout.pitch - 64 / 2 * shortened * (shortened + 1) + query;
  return p.ds_buffer + ((u64)(u32)(batch * p.q_heads + head) * (u32)p.ds_layout.per_head + in_head) * QUERY_BYTES;
}

// Says where one group's keys keep their dS during a task.
struct StoredKeys {
  char* first;  // of the task's first head, and the sequence's first query
  int queries;

  DEVICE StoredKeys(const Params& p, const volatile Task& task, int group) {
    if constexpr (SCORES == STORED || STORES_WEIGHTS) {
      const int key = uniform(stored_start(task, task.row)) + 64 * group;
      first = stored_at(p, uniform(task.batch), uniform(task.stream_head), key,
                        uniform(stored_start(task, task.stream_start)));
      queries = uniform(task.stream_len);
    }
  }

  DEVICE void store(const Params& p, int tile, int head, const Packed& d_scores) const {
    each_word(p, tile, head, [&](int i, u32* word) { *word = d_scores[i]; });
  }

  // It also brings the weights of the next tile, which is the one before, to L2.
  DEVICE void load(const Params& p, int tile, int head, Packed& weights) const {
    UNROLL
    for (u32& pair : weights) pair = 0;
    each_word(p, tile, head, [&](int i, u32* word) { weights[i] = __ldcg(word); });
    const u32 line = thread_here() % WARPGROUP_THREADS;
    if (line < STREAM_ROWS) prefetch_line(of_query(p, max(tile - 1, 0) * STREAM_ROWS + line, head));
  }

 private:
  DEVICE char* of_query(const Params& p, int query, int head) const {
    return first + (u64)(u32)(head * p.ds_layout.per_head + query) * QUERY_BYTES;
  }

  template <class Use>
  DEVICE void each_word(const Params& p, int tile, int head, Use use) const {
    const u32 thread = thread_here();
    const int query = tile * STREAM_ROWS;
    char* own = of_query(p, query, head) + (warp_row(thread) / 8 * MATRIX_BYTES + thread % 32 * 4);
    UNROLL
    for (int i = 0; i < STREAM_ROWS / 4; ++i) {
      const bool has_room = query + i / 4 * 16 < queries;
      if (has_room) use(i, (u32*)(own + i / 2 * EIGHT_QUERIES_BYTES + i % 2 * MATRIX_BYTES));
    }
  }
};

// The loader's part of a step: Q or K, and a square of dS for each group.
DEVICE void load_stored(const Params& p, StreamRing& ring, Landing& landing, const volatile Task& task, int tile,
                        int head) {
  const u64 seen = LISTED ? *p.mask.seen_in(task.mask, tile) : ~0ull;
  auto copy = [&](u32 barrier) {
    const int streamed = stored_start(task, task.stream_start) + tile * STREAM_ROWS;
    UNROLL
    for (int group = 0; group < GROUPS; ++group) {
      const int fixed = stored_start(task, task.row) + 64 * group;
      const char* from = OVER_KEYS ? stored_at(p, task.batch, task.stream_head + head, fixed, streamed)
                                   : stored_at(p, task.batch, task.head, streamed, fixed);
      bulk_load(ring.buffer() + Stream1::BYTES + group * SQUARE_BYTES, from, SQUARE_BYTES, barrier);
    }
    const int row = task.stream.row + tile * STREAM_ROWS;
    Stream1::load(ring.buffer(), p.stream1, barrier, row, task.stream_head + head, task.stream.outer);
  };
  auto zero = [&] { zero_unseen_rows<Stream1>(ring.buffer(), 0, seen); };
  ring.await_empty();
  landing.fill(ring.full(), StreamRing::BYTES / STREAM_STAGES, LISTED && uniform(seen != ~0ull), copy, zero);
  ring.advance();
}

// The result's rows are the fixed rows.
DEVICE void read_square(Packed& d_scores, u32 square) {
  const u32 thread = thread_here();
  const u32 eight_rows = warp_row(thread) / 8 + thread / 8 % 2;
  UNROLL
  for (int i = 0; i < STREAM_ROWS / 16; ++i) {
    const u32 eight_columns = 2 * i + thread / 16 % 2;
    const u32 line = square + thread % 8 * 16;
    if constexpr (OVER_KEYS) {
      load_matrices(d_scores + 4 * i, line + eight_columns * EIGHT_QUERIES_BYTES + eight_rows * MATRIX_BYTES);
    } else {
      load_matrices_transposed(d_scores + 4 * i,
                               line + eight_rows * EIGHT_QUERIES_BYTES + eight_columns * MATRIX_BYTES);
    }
  }
}

// What the band hides, or lies past the end, may never have been stored.
DEVICE void zero_hidden(Packed& d_scores, const Band& band, int diagonal, int columns) {
  const int end = diagonal + window_after(band) + 1;
  const int begin = diagonal - window_before(band);
  if (min(end, columns) >= STREAM_ROWS && begin + 63 <= 0) return;
  Scores x;
  UNROLL
  for (int i = 0; i < STREAM_ROWS / 2; ++i) x[i] = i % 2 ? unpack(d_scores[i / 2]).y : unpack(d_scores[i / 2]).x;
  const int row = upper_row();
  hide_from(x, min(end + row, columns), min(end + row + 8, columns), 0.f);
  hide_before(x, begin + row, begin + row + 8, 0.f);
  pack(d_scores, x);
}

DEVICE void multiply_stored(const Params& p, Shared& shared, const volatile Task& task, int group) {
  float gradient[(STORES_WEIGHTS ? SLAB : HEAD_DIM) / 2] = {};  // such a pass never gets here
  const int diagonal = uniform(task.diagonal) + group * 64;
  const int stream_len = uniform(task.stream_len);
  each_step(p, task, [&](int tile, int) {
    Packed d_scores;
    shared.stream.await_full();
    read_square(d_scores, shared.stream.buffer() + Stream1::BYTES + group * SQUARE_BYTES);
    zero_hidden(d_scores, p.schedule.band, diagonal - tile * STREAM_ROWS, stream_len - tile * STREAM_ROWS);
    issue_accumulate<Stream1>(gradient, d_scores, shared.stream.buffer());
    wgmma_wait<0>();
    pin(gradient);
    shared.stream.release();
  });
  const float unused[VALUE_DIM / 2] = {};
  write_gradients(p, shared, task, group, gradient, unused);
}
