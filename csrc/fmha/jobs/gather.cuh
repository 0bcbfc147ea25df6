// A warp copies the rows that the finder has listed into a tile. It arrives 33 times on the tile's barrier: once with
// the bytes of its TMA copies, and once for each lane's own copies.
#pragma once
#include "common/strided.cuh"
#include "common/tile.cuh"
#include "fmha/jobs/finder.cuh"

constexpr int LOADER_ARRIVALS = 33;

DEVICE void prefetch_row(const u16* row, int columns) {
  UNROLL
  for (int column = 0; column < columns; column += 64) prefetch_line(row + column);
}

// Copies a lane's chunk of each slab of a row. A product sums over 16 columns at a time, so zeros fill an odd chunk.
template <class TileType, int Chunks>
DEVICE void copy_row(u32 to, const char* from, bool exists, u64 policy) {
  const int chunk = lane_index() % TileType::ROW_CHUNKS;
  UNROLL
  for (int slab = 0; slab < TileType::SLABS; ++slab) {
    const int first = slab * TileType::ROW_CHUNKS;
    const bool is_whole = first + TileType::ROW_CHUNKS <= Chunks;
    if (is_whole || first + chunk < round_up(Chunks, 2)) {
      const bool is_read = exists && (is_whole || Chunks % 2 == 0 || first + chunk < Chunks);
      gather_chunk(to + slab * TileType::SLAB_BYTES, from + slab * TileType::ROW_BYTES, is_read, policy);
    }
  }
}

// Copies the runs that are not `whole` row by row. A lane takes the same chunk of a few neighbouring rows of a run.
template <class TileType, int Chunks>
DEVICE void gather_runs(u32 tile, u32 rows, u32 whole, const char* start, u32 row_bytes, u64 policy) {
  constexpr int ROWS = RUN_KEYS * TileType::ROW_CHUNKS / 32;
  const u32 lane = thread_here() % 32;
  const u32 own = lane / TileType::ROW_CHUNKS * ROWS;
  u32 to[ROWS];
  UNROLL
  for (int i = 0; i < ROWS; ++i) to[i] = tile + TileType::offset(own + i, lane % TileType::ROW_CHUNKS);
  rows += own / 4 * 16;
  int4 next = load_shared(rows);
  UNROLL
  for (int run = 0; run < RUNS; ++run) {
    const bool is_later_half = ROWS == 2 && own % 4;
    const int row[4] = {is_later_half ? next.z : next.x, is_later_half ? next.w : next.y, next.z, next.w};
    if (run + 1 < RUNS) next = load_shared(rows + 4 * RUN_KEYS * (run + 1));
    if (whole >> run & 1) continue;
    UNROLL
    for (int i = 0; i < ROWS; ++i) {
      copy_row<TileType, Chunks>(to[i] + run * RUN_KEYS * TileType::ROW_BYTES, start + (u64)(u32)row[i] * row_bytes,
                                 row[i] != NO_KEY, policy);
    }
  }
}

// Has TMA copy the `whole` runs. `at` is the column, head and batch entry in the map, with any row.
template <class TileType>
DEVICE void copy_runs(u32 tile, u32 rows, u32 whole, const TensorMap& map, u32 full, int4 at, u64 policy) {
  int firsts[RUNS];
  UNROLL
  for (int run = 0; run < RUNS; ++run) firsts[run] = load_shared_int(rows + 4 * RUN_KEYS * run);
  if (elect_lane()) {
    UNROLL
    for (int run = 0; run < RUNS; ++run) {
      at.y = firsts[run];
      if (whole >> run & 1) TileType::load(tile + run * RUN_KEYS * TileType::ROW_BYTES, map, full, at, policy);
    }
  }
  __syncwarp();
}

// The loader's copies for one job.
struct Gather {
  int batch, head;
  u64 policy;

  DEVICE Gather(const Schedule& s, QueuedJob job)
      : batch(uniform(s.is_dense ? job.target().sequence : 0)),
        head(uniform(job.target().kv_head)),
        policy(cache_policy(uniform(job.source().is_read_once))) {}

  // Copies `Chunks` chunks of each row, from `column` on, in between `begin` and `end`.
  template <class TileType, int Chunks>
  DEVICE void copy(u32 tile, u32 full, u32 rows, u32 whole, const TensorMap& map, const Strided& cache,
                   int column = 0) const {
    if (whole) copy_runs<TileType>(tile, rows, whole, map, full, {column, 0, head, batch}, policy);
    if (whole == ALL_RUNS) return;
    const u16* start = cache.at(batch, 0, head) + column + 8 * (lane_index() % TileType::ROW_CHUNKS);
    gather_runs<TileType, Chunks>(tile, rows, whole, (const char*)start, 2 * cache.row_stride, policy);
  }

  static DEVICE void begin(u32 full, u32 whole, int stage_bytes) {
    if (lane_index() == 0) barrier_expect(full, __popc(whole) * (stage_bytes / RUNS));
  }
  static DEVICE void end(u32 full) { barrier_arrive_after_copies(full); }
};

// A loader asks for the next job this many tiles before the end of its loads.
constexpr int CLAIM_AHEAD = 2;
