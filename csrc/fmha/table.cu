// Lists the tiles of a packed batch, longest sequences first, from the lengths on the device. The first block
// does that, and all blocks check the lengths.
#include "fmha/check_sequences.cuh"
#include "fmha/schedule.cuh"

constexpr int THREADS = 1024;
constexpr int BUCKETS = 128;
constexpr int MOST_TILES_FOR_A_LANE = 64;

struct Params {
  TableRow* table;
  const int *q_start, *kv_start;
  const int* kv_len;  // null if each sequence's keys end where the next one's start
  int sequences, q_rows, kv_rows;
  int most_keys;  // of one sequence
  int capacity;   // rows of the table after its header
  int tile_rows;  // 0 makes each sequence one tile
  int over_keys, lists_hidden_keys;
  int tiny_rows, padding;  // a tiny job walks about so many, or fewer
  Band band;
  SequenceCheck check;
};
#include "generated/params.cuh"

// Two extra sequences, with nothing to attend to, cover the query rows and the packed key rows after
// the last real one, so that they too are written. Lengths are clipped to the tensors.
DEVICE TableRow clipped_lengths(const Params& p, int b) {
  const int n = p.sequences;
  const int q_start = clamp(p.q_start[min(b, n)], 0, p.q_rows);
  int q_end = q_start;
  int kv_start = 0;
  int kv_len = 0;
  if (b < n) {
    q_end = p.q_start[b + 1];
    kv_start = clamp(p.kv_start[b], 0, p.kv_rows);
    kv_len = p.kv_len ? p.kv_len[b] : p.kv_start[b + 1] - kv_start;
  } else if (b == n) {
    q_end = p.q_rows;
  } else if (!p.kv_len) {
    kv_start = clamp(p.kv_start[n], 0, p.kv_rows);
    kv_len = p.kv_rows;
  }
  return {.q_start = q_start,
          .q_len = clamp(q_end, q_start, p.q_rows) - q_start,
          .kv_start = kv_start,
          .kv_len = clamp(kv_len, 0, min(p.kv_rows - kv_start, p.most_keys)),
          .sequence = b};
}

// Keys that no query sees are cut off. They lie at the end away from the band's anchor, so it stays put. With
// `lists_hidden_keys`, each sequence's come again as an extra sequence.
DEVICE int count_sequences(const Params& p) { return p.sequences + 2 + p.lists_hidden_keys * p.sequences; }

DEVICE TableRow describe(const Params& p, int b) {
  const bool is_hidden = b >= p.sequences + 2;
  TableRow row = clipped_lengths(p, is_hidden ? b - p.sequences - 2 : b);
  if (row.sequence < p.sequences) {
    const int end = p.band.seen_keys(row.q_len, row.kv_len);
    const int first = clamp(p.band.shift(row.q_len, row.kv_len) - p.band.left, 0, end);
    if (is_hidden) {
      row.kv_start += first ? 0 : end;
      row.kv_len -= end - first;
      row.q_len = 0;
    } else {
      row.keys_after = row.kv_len - end;
      row.kv_start += first;
      row.kv_len = end - first;
    }
  }
  row.tiles = p.tile_rows ? ceil_div(p.over_keys ? row.kv_len : row.q_len, p.tile_rows) : row.q_len + row.kv_len > 0;
  return row;
}

// Four buckets for each doubling of the length that a job walks; the longest has the lowest.
DEVICE int bucket_of_length(int rows) {
  const float length = rows + 1;
  constexpr int DROPPED_BITS = 23 - 2;  // of the mantissa
  return BUCKETS - 1 - ((__float_as_int(length) - __float_as_int(1.f)) >> DROPPED_BITS);
}

DEVICE int bucket(const Params& p, const TableRow& row) {
  return bucket_of_length(p.over_keys ? row.q_len : row.kv_len);
}

DEVICE TableRow row_of_lane(const TableRow& own, int lane) {
  auto take = [=](int field) { return __shfl_sync(ALL_LANES, field, lane); };
  return {take(own.q_start),    take(own.q_len), take(own.kv_start), take(own.kv_len),
          take(own.first_tile), take(own.tiles), take(own.sequence), take(own.keys_after)};
}

// A lane writes the rows of a short sequence alone, and the whole warp those of a long one.
DEVICE void write_rows(const Params& p, const TableRow& own) {
  auto write = [&](const TableRow& row, int skipped, int step) {
    NO_UNROLL
    for (int t = row.first_tile + skipped; t < min(row.first_tile + row.tiles, p.capacity); t += step) {
      p.table[1 + t] = row;
    }
  };
  const bool is_long = own.tiles > MOST_TILES_FOR_A_LANE;
  if (!is_long) write(own, 0, 1);
  NO_UNROLL
  for (u32 lanes = __ballot_sync(ALL_LANES, is_long); lanes; lanes &= lanes - 1) {
    write(row_of_lane(own, __ffs(lanes) - 1), lane_index(), 32);
  }
}

DEVICE void write_table(const Params& p) {
  __shared__ int cursor[BUCKETS];
  if (threadIdx.x < BUCKETS) cursor[threadIdx.x] = 0;
  __syncthreads();

  // Count each bucket's tiles.
  for (int b = threadIdx.x; b < count_sequences(p); b += THREADS) {
    const TableRow row = describe(p, b);
    atomicAdd(&cursor[bucket(p, row)], row.tiles);
  }
  __syncthreads();

  // One warp turns the counts into starts.
  if (threadIdx.x < 32) {
    int total = 0;
    UNROLL
    for (int i = threadIdx.x; i < BUCKETS; i += 32) {
      const int own = cursor[i];
      const int sum = warp_prefix_sum(own);
      cursor[i] = total + sum - own;
      total += __shfl_sync(ALL_LANES, sum, 31);
    }
    __syncwarp();
    const int first_tiny = cursor[bucket_of_length(p.tiny_rows)];
    if (threadIdx.x == 0) *p.table = {.first_tile = first_tiny, .tiles = min(total, p.capacity)};
  }
  __syncthreads();

  // Each sequence claims its rows of the table.
  for (int first = threadIdx.x / 32 * 32; first < count_sequences(p); first += THREADS) {
    const int b = first + lane_index();
    TableRow row = b < count_sequences(p) ? describe(p, b) : TableRow{};
    if (row.tiles) row.first_tile = atomicAdd(&cursor[bucket(p, row)], row.tiles);
    write_rows(p, row);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_fmha_table(const __grid_constant__ Params p) {
  admit_next_kernel();
  if (blockIdx.x == 0) write_table(p);
  p.check.run(blockIdx.x, gridDim.x, THREADS);
  await_previous_kernel();  // whatever follows this kernel also follows that one
}
