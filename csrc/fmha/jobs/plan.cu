// Lists the jobs of a batch, in one block. It estimates the time of 32 ways to split the keys, and takes the best.
//
// With INVARIANT, a sequence's own lengths fix its parts. The batch decides only whether they are separate jobs, or one
// job folds them in order. Both give the same bits: see results.cuh.
//
// The host also defines WARPS, since more of them shorten the plan of a large batch and lengthen that of a small one.
#include "common/sm80.cuh"
#include "fmha/jobs/keys.cuh"

// Clocks of one multiprocessor.
struct Costs {
  float block_tile;   // of 64 rows on a tile of keys
  float least_tile;   // of a tile, however few its rows, unless the job is narrow
  float narrow_tile;  // if it is
  float memory_tile;  // of a tile that comes from memory, when all multiprocessors share the bandwidth
  float job;          // to start and end one
  float partial_row;  // to write and merge one
  float merge;        // that the merge adds to the call, if it has any work
};

struct Params {
  Schedule schedule;
  Costs costs;
  int blocks;  // of the attention kernel
  int most_units, most_partials;
  int section_tiles;     // of keys, which stay in L2 together
  int least_part_tiles;  // with INVARIANT, for each 64 rows
};
#include "generated/params.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int RANKS = 32;  // of jobs in a queue, by their length

// Each multiprocessor gets up to this many of the split jobs.
constexpr int MOST_WAVES = 4;
// Blocks run out of work at different times, more so on a busy card. This share of a job counts as lost to that.
constexpr float TAIL = 0.1f;
// Jobs that compute get more than their share of the blocks, since those that stream can then use all of them.
constexpr float HEAD_START = 1.25f;

// The work of one sequence, unsplit.
struct Work {
  int rows;          // of all heads
  int jobs;          // likewise
  int most_tiles;    // of keys, in a job
  int middle_tiles;  // the same for the job in the middle
  int fixed_parts;   // with INVARIANT
  float tile_cost;
  int streams;  // memory takes longer than arithmetic

  DEVICE Work of_lane(int lane) const {
    return {__shfl_sync(ALL_LANES, rows, lane),        __shfl_sync(ALL_LANES, jobs, lane),
            __shfl_sync(ALL_LANES, most_tiles, lane),  __shfl_sync(ALL_LANES, middle_tiles, lane),
            __shfl_sync(ALL_LANES, fixed_parts, lane), __shfl_sync(ALL_LANES, tile_cost, lane),
            __shfl_sync(ALL_LANES, streams, lane)};
  }
};

// The fewest parts with which the sequence, were it alone, would nearly fill whole waves.
DEVICE int parts_when_alone(const Params& p, int jobs, int tiles, int blocks_of_rows) {
  int parts = 1;
  NO_UNROLL
  for (int waves = 1; waves <= MOST_WAVES; ++waves) {
    parts = max(waves * p.blocks / jobs, 1);
    if (8 * (i64)parts * jobs >= 7 * waves * p.blocks && jobs <= waves * p.blocks) break;
  }
  // Failing that, a power of two fills waves in the most batches.
  const int most = max(tiles / (p.least_part_tiles * blocks_of_rows), 1);
  return parts <= most ? parts : 1 << (31 - __clz(most));
}

struct Sequence {
  Entry entry;
  Work work = {};
  float memory_time = 0;

  DEVICE Sequence(const Params& p, int n) : entry(p.schedule.batch.clipped(n)) {
    if (entry.q_len == 0) return;
    const Schedule& s = p.schedule;
    const u32 rows = entry.q_len * s.group.value;
    const int blocks_of_rows = min((rows + 63) / 64, (u32)JOB_ROWS / 64);
    entry.row_tiles = (rows + JOB_ROWS - 1) / JOB_ROWS;
    const KeyRange first = keys_of_tile(s, entry.q_len, entry.kv_len, 0);
    const KeyRange middle = keys_of_tile(s, entry.q_len, entry.kv_len, entry.row_tiles / 2);
    const KeyRange last = keys_of_tile(s, entry.q_len, entry.kv_len, entry.row_tiles - 1);
    work.rows = entry.q_len * s.heads;
    work.jobs = entry.row_tiles * s.kv_heads.value;
    work.middle_tiles = middle.tiles();
    work.most_tiles = max(max(first.tiles(), last.tiles()), work.middle_tiles);
    work.tile_cost = fmaxf(blocks_of_rows * p.costs.block_tile, p.costs.least_tile);
    if (rows <= NARROW_ROWS) work.tile_cost = p.costs.narrow_tile;
    if constexpr (INVARIANT) work.fixed_parts = parts_when_alone(p, work.jobs, work.most_tiles, blocks_of_rows);
    memory_time = p.costs.memory_tile * s.kv_heads.value * KeyRange{first.first, last.end}.tiles();
    work.streams = memory_time > (float)work.jobs * work.middle_tiles * work.tile_cost;
  }
};

// Sums the block's values in a fixed order, so that the same lengths always give the same plan. Lane l of every warp
// gets the result for lane l. The value at `largest`, if any, is a maximum and no sum.
template <int N>
DEVICE void combine_warps(float (&values)[N], float (&scratch)[WARPS][N][32], int largest = -1) {
  UNROLL
  for (int i = 0; i < N; ++i) scratch[threadIdx.x / 32][i][lane_index()] = values[i];
  __syncthreads();
  UNROLL
  for (int i = 0; i < N; ++i) {
    values[i] = scratch[0][i][lane_index()];
    UNROLL
    for (int warp = 1; warp < WARPS; ++warp) {
      const float other = scratch[warp][i][lane_index()];
      values[i] = i != largest ? values[i] + other : fmaxf(values[i], other);
    }
  }
}

DEVICE float warp_sum(float x) {
  UNROLL
  for (int gap = 16; gap; gap /= 2) x += __shfl_xor_sync(ALL_LANES, x, gap);
  return x;
}

// Neighbouring sequences go to different warps.
DEVICE int own_first_number() { return lane_index() * WARPS + threadIdx.x / 32; }

// Calls visit(number, sequence) with whole warps.
template <class Visit>
DEVICE void each_sequence(const Params& p, const Sequence& own_first, Visit visit) {
  int n = own_first_number();
  Sequence sequence = own_first;
  NO_UNROLL
  for (int passed = THREADS;; passed += THREADS) {
    visit(n, sequence);
    if (passed > p.schedule.batch.sequences) return;
    n += THREADS;
    sequence = Sequence(p, n);
  }
}

// The batch as a whole.
struct Load {
  float share;    // the time of each block, if all had the same
  float stretch;  // by which a lack of bandwidth slows the jobs that stream

  DEVICE Load(const Params& p, const Sequence& own_first) {
    __shared__ float scratch[WARPS][3][32];
    enum { COMPUTED, STREAMED, MEMORY };
    float sums[3] = {};
    each_sequence(p, own_first, [&](int, const Sequence& sequence) {
      const Work& work = sequence.work;
      const float time = work.jobs * (work.middle_tiles * work.tile_cost + p.costs.job);
      sums[COMPUTED] += work.streams ? 0 : time;
      sums[STREAMED] += work.streams ? time : 0;
      sums[MEMORY] += sequence.memory_time;
    });
    UNROLL
    for (float& sum : sums) sum = warp_sum(sum);
    combine_warps(sums, scratch);
    const float computing = sums[COMPUTED];
    stretch = sums[STREAMED] > 0 ? fmaxf((sums[MEMORY] - computing) / sums[STREAMED], 1) : 1;
    share = (computing + stretch * sums[STREAMED]) / p.blocks;
  }

  DEVICE float slowdown(const Work& work) const { return work.streams ? stretch : 1; }
};

// A sequence whose jobs are split until none takes longer than `limit`.
struct Split {
  int parts;
  float unhindered;  // the time of its longest job, with bandwidth to spare
  float time;        // and in this batch
  float added;       // to the work of all blocks

  DEVICE Split(const Params& p, const Load& load, const Work& work, float limit) {
    const float whole = work.most_tiles * work.tile_cost * load.slowdown(work);
    parts = clamp(ceilf(fminf(whole / limit, p.blocks)), 1, max(work.most_tiles, 1));
    if (INVARIANT && parts > 1) parts = work.fixed_parts;
    const float partials = parts > 1 ? p.costs.partial_row * work.rows : 0;
    const float overhead = p.costs.job + partials / max(work.jobs, 1);
    unhindered = ceilf((work.most_tiles - 0.5f) / parts) * work.tile_cost + overhead;
    time = (unhindered - overhead) * load.slowdown(work) + overhead;
    added = (parts - 1) * p.costs.job * work.jobs + parts * partials;
  }
};

// Each lane has one of the limits that are tried. They lie just above a block's share, or its half, third or quarter.
DEVICE float limit_of_lane(const Load& load) {
  const int waves = 1 + lane_index() / 8;
  const int step = lane_index() % 8;
  if (waves == 1 && step == 7) return INFINITY;
  return load.share / waves * fast_exp2(step * step * (waves == 1 ? 0.03f : 0.012f));
}

DEVICE float best_limit(const Params& p, const Load& load, const Sequence& own_first) {
  __shared__ float scratch[WARPS][6][32];
  // A job is large if it takes over half the limit. The others are small enough to fill any gap.
  enum { ADDED, PARTIALS, LARGE, LARGE_TIME, LARGE_UNHINDERED, LONGEST };
  float sums[6] = {};
  const float limit = limit_of_lane(load);
  const float least_large = fminf(limit, load.share) / 2;
  each_sequence(p, own_first, [&](int, const Sequence& sequence) {
    const float whole = sequence.work.most_tiles * sequence.work.tile_cost * load.slowdown(sequence.work);
    NO_UNROLL
    for (u32 lanes = __ballot_sync(ALL_LANES, whole > load.share / (2 * MOST_WAVES)); lanes; lanes &= lanes - 1) {
      const Work work = sequence.work.of_lane(__ffs(lanes) - 1);
      const Split split(p, load, work, limit);
      // The lengths of its jobs are taken to be spread evenly around the middle one.
      const float spread = 2 * split.time * (work.most_tiles - work.middle_tiles) / work.most_tiles;
      const float large_share = __saturatef((split.time - least_large) / (spread + 1));
      const float large = large_share * work.jobs * split.parts;
      const float mean = 1 - large_share * spread / (2 * split.time);
      sums[ADDED] += split.added;
      sums[PARTIALS] += split.parts > 1 ? (float)split.parts * work.rows : 0;
      sums[LARGE] += large;
      sums[LARGE_TIME] += large * mean * split.time;
      sums[LARGE_UNHINDERED] += large * mean * split.unhindered;
      sums[LONGEST] = fmaxf(sums[LONGEST], split.unhindered);
    }
  });
  combine_warps(sums, scratch, LONGEST);

  // The large jobs run in waves. The last wave leaves bandwidth to spare, if it is not full.
  const float large = fmaxf(sums[LARGE], 1);
  const float job = sums[LARGE_TIME] / large;
  const float waves = floorf((large - 0.5f) / p.blocks);
  const float last_wave = fmaxf(job * (large / p.blocks - waves), sums[LARGE_UNHINDERED] / large);
  float time = fmaxf(fmaxf(load.share + sums[ADDED] / p.blocks, waves * job + last_wave), sums[LONGEST]);
  time += TAIL * sums[LONGEST] + (sums[PARTIALS] > 0 ? p.costs.merge : 0);
  if (sums[PARTIALS] > p.most_partials) time = INFINITY;
  const int least = __reduce_min_sync(ALL_LANES, __float_as_int(time));
  return __shfl_sync(ALL_LANES, limit, __ffs(__ballot_sync(ALL_LANES, __float_as_int(time) == least)) - 1);
}

// A queue has four ranks for each halving of a job's time.
DEVICE int rank_of(const Load& load, const Work& work, float time) {
  const bool is_long = time > load.share / MOST_WAVES;
  const Queue queue = is_long ? LONG : work.streams ? STREAMING : COMPUTING;
  const float top = is_long ? 4 * load.share : load.share / MOST_WAVES;
  return queue * RANKS + clamp(4 * __log2f(top / time), 0, RANKS - 1);
}

DEVICE void write_table(const Params& p, const Load& load, const Sequence& own_first, float limit) {
  __shared__ int cursors[QUEUES * RANKS];
  __shared__ int partials, merged_rows;
  __shared__ float queued[QUEUES];
  const Table& table = p.schedule.table;
  if (threadIdx.x < QUEUES * RANKS) cursors[threadIdx.x] = 0;
  if (threadIdx.x < QUEUES) queued[threadIdx.x] = 0;
  if (threadIdx.x == 0) partials = merged_rows = 0;
  __syncthreads();

  // Each sequence takes its units within its rank, and its room for partial results.
  Entry own_entry;
  each_sequence(p, own_first, [&](int n, const Sequence& sequence) {
    const Work& work = sequence.work;
    const Split split(p, load, work, limit);
    Entry entry = sequence.entry;
    entry.rank = rank_of(load, work, split.time);
    entry.units = entry.row_tiles * split.parts;
    entry.parts = INVARIANT ? work.fixed_parts : split.parts;
    entry.section_heads = clamp((float)p.section_tiles * split.parts / max(work.most_tiles, 1), 1, 1 << 20);
    entry.first_partial = UNSPLIT;
    if (entry.units) entry.first_unit = atomicAdd(&cursors[entry.rank], entry.units);
    if (split.parts > 1) {
      entry.first_partial = atomicAdd(&partials, split.parts * work.rows);
      entry.first_merged = atomicAdd(&merged_rows, work.rows);
    }
    if (n < THREADS) {
      own_entry = entry;
    } else if (n <= p.schedule.batch.sequences) {
      table.entries()[n] = entry;
    }

    const float time = work.jobs * (work.middle_tiles * work.tile_cost * load.slowdown(work) + p.costs.job);
    const float computing = warp_sum(entry.rank / RANKS == COMPUTING ? time : 0);
    const float streaming = warp_sum(entry.rank / RANKS == STREAMING ? time : 0);
    if (lane_index() == 0 && computing > 0) atomicAdd(&queued[COMPUTING], computing);
    if (lane_index() == 0 && streaming > 0) atomicAdd(&queued[STREAMING], streaming);
  });
  __syncthreads();

  // One warp turns the counts into starts.
  if (threadIdx.x < 32) {
    Header header = {.merged_rows = (u32)merged_rows};
    int total = 0;
    UNROLL
    for (int queue = 0; queue < QUEUES; ++queue) {
      int& cursor = cursors[queue * RANKS + threadIdx.x];
      const int sum = warp_prefix_sum(cursor);
      cursor = total + sum - cursor;
      total += __shfl_sync(ALL_LANES, sum, 31);
      header.ends[queue] = min(total, p.most_units);
    }
    header.streaming_blocks = p.blocks * queued[STREAMING] / (queued[STREAMING] + HEAD_START * queued[COMPUTING] + 1);
    if (threadIdx.x == 0) table.header() = header;
  }
  __syncthreads();

  NO_UNROLL
  for (int n = own_first_number(); n <= p.schedule.batch.sequences; n += THREADS) {
    Entry entry = n < THREADS ? own_entry : table.entries()[n];
    const int first = entry.first_unit + cursors[entry.rank];
    const int end = min(first + entry.units, p.most_units);
    entry.first_unit = first;
    table.entries()[n] = entry;
    for (int unit = first; unit < end; ++unit) table.sequence_of_unit()[unit] = n;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_fmha_plan(const __grid_constant__ Params p) {
  admit_next_kernel();
  await_previous_kernel();
  const Sequence own_first(p, own_first_number());
  const Load load(p, own_first);
  write_table(p, load, own_first, best_limit(p, load, own_first));
}
