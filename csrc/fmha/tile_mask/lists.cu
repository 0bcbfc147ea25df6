// Turns cells into the list of each job. One warp takes a job.
//
// The host defines GROUPS and OVER_KEYS as for the attention kernel, and STEP_TILES, the entries of one of its steps.
// If SORTED, the tiles that only the first groups see come first and those of the last groups last. Each group then
// has one run of steps, as under a band.
#include "common/sm80.cuh"
#include "fmha/tile_mask/layout.cuh"

struct Params {
  TileMask mask;
  int all_jobs, stream_tiles;
};
#include "generated/params.cuh"

constexpr int WARPS = 4;
constexpr int BUCKETS = SORTED ? 2 * GROUPS - 1 : 1;
constexpr int AT_ONCE = 4;  // loads in flight for each group
constexpr int NOWHERE = 1 << 30;

// The sum of the first and the last group that see a tile, or -1.
DEVICE int bucket_of(u32 groups) { return !groups ? -1 : SORTED ? __ffs(groups) - 1 + 31 - __clz(groups) : 0; }

// Calls `visit(tile, groups)` in all lanes, with a bit for each group that sees the lane's tile.
template <class Visit>
DEVICE void each_tile(const Params& p, const int* cells, Visit visit) {
  NO_UNROLL
  for (int first = 0; first < p.stream_tiles; first += 32 * AT_ONCE) {
    u32 groups[AT_ONCE] = {};
    UNROLL
    for (int n = 0; n < AT_ONCE; ++n) {
      const int tile = min(first + 32 * n + lane_index(), p.stream_tiles);
      UNROLL
      for (int g = 0; g < GROUPS; ++g) groups[n] |= (cells[(i64)g * p.mask.pitch + tile] != EMPTY) << g;
    }
    UNROLL
    for (int n = 0; n < AT_ONCE; ++n) visit(first + 32 * n + lane_index(), groups[n]);
  }
}

// From the places in the list that this lane has seen for each group.
DEVICE void set_ranges(TileJob& job, const TileRange (&places)[GROUPS]) {
  job.in_turn = {0, NOWHERE};
  UNROLL
  for (int g = 0; g < GROUPS; ++g) {
    const int begin = __reduce_min_sync(ALL_LANES, places[g].begin);
    const int end = __reduce_max_sync(ALL_LANES, places[g].end);
    job.of_block[g] = end ? TileRange{begin / STEP_TILES, ceil_div(end, STEP_TILES)} : TileRange{0, 0};
    job.in_turn = {max(job.in_turn.begin, job.of_block[g].begin + 1), min(job.in_turn.end, job.of_block[g].end)};
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) fusedops_mask_lists(const __grid_constant__ Params p) {
  admit_next_kernel();
  await_previous_kernel();
  const int index = blockIdx.x * WARPS + threadIdx.x / 32;
  if (index >= p.all_jobs) return;
  const int mask = index / p.mask.jobs;
  TileJob job{.number = index % p.mask.jobs};
  const int* cells = p.mask.cells_of(mask, job.number * GROUPS, GROUPS);
  int* list = p.mask.list(mask, job.number);

  int next[BUCKETS] = {};
  if constexpr (BUCKETS > 1) {
    each_tile(p, cells, [&](int, u32 groups) {
      UNROLL
      for (int b = 1; b < BUCKETS; ++b) next[b] += groups && bucket_of(groups) < b;
    });
    UNROLL
    for (int b = 1; b < BUCKETS; ++b) next[b] = __reduce_add_sync(ALL_LANES, next[b]);
  }

  TileRange places[GROUPS];
  UNROLL
  for (TileRange& each : places) each = {NOWHERE, 0};
  each_tile(p, cells, [&](int tile, u32 groups) {
    int place = 0;
    UNROLL
    for (int b = 0; b < BUCKETS; ++b) {
      const u32 lanes = __ballot_sync(ALL_LANES, bucket_of(groups) == b);
      if (bucket_of(groups) == b) place = next[b] + __popc(lanes & (1u << lane_index()) - 1);
      next[b] += __popc(lanes);
    }
    if (!groups) return;
    if constexpr (OVER_KEYS) {
      list[place] = tile;
      atomicAdd(p.mask.visits + (i64)mask * p.mask.pitch + tile, 1);
    } else {
      list[place] = *p.mask.seen_in(mask, tile) == ~0ull ? tile : tile | HAS_UNSEEN_KEYS;
    }
    UNROLL
    for (int g = 0; g < GROUPS; ++g) {
      if (groups >> g & 1) places[g] = {min(places[g].begin, place), max(places[g].end, place + 1)};
    }
  });

  job.entries = next[BUCKETS - 1];
  if constexpr (SORTED) set_ranges(job, places);
  if (lane_index() == 0) {
    list[job.entries] = p.stream_tiles;
    p.mask.unsorted[index] = job;
  }
}
