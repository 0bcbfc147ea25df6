// A block claims its jobs at run time, so one that starts late, or shares the card, delays nothing.
#pragma once
#include "common/job_counters.cuh"
#include "common/ring.cuh"
#include "fmha/jobs/keys.cuh"

// A job as four words in a block's queue.
struct Extent {
  int rows;  // -1 ends the queue
  int key_tiles;
  int diagonal;  // the key on the diagonal of the sequence's first token, counted from `first_key`
  int keys;      // from `first_key`
};
struct Target {
  int sequence, kv_head;
  int first_row;  // among those of the key head
  int q_start;
};
struct Source {
  int first_key, kv_start;
  int surplus;           // of keys over queries
  u32 first_seen : 31;   // keys before this one are never read
  u32 is_read_once : 1;  // no other job has these keys
};
struct Part {
  int number, count;
  int first_partial, first_merged;  // as in `Entry`
};
struct Job {
  Extent extent;
  Target target;
  Source source;
  Part part;
};

// A job in shared memory.
struct QueuedJob {
  u32 address;
  DEVICE Extent extent() const { return read_word<Extent>(address); }
  DEVICE Target target() const { return read_word<Target>(address + 16); }
  DEVICE Source source() const { return read_word<Source>(address + 32); }
  DEVICE Part part() const { return read_word<Part>(address + 48); }
};
using JobQueue = Ring<4, sizeof(Job)>;

// Where a row of a job lies in Q and in the output.
struct Row {
  int batch, token, head;  // the token counts from the sequence's first

  DEVICE Row(const Schedule& s, const Target& target, int row) {
    const u32 index = target.first_row + row;
    batch = s.is_dense ? target.sequence : 0;
    token = s.group.quotient(index);
    head = (target.kv_head - token) * s.group.value + index;
  }
};

// Calls visit(job) for each job of the block. Called by a whole warp.
template <class Visit>
DEVICE void each_job(JobQueue& jobs, Visit visit) {
  NO_UNROLL
  for (;; jobs.release()) {
    jobs.await_full();
    const QueuedJob job{jobs.buffer()};
    if (uniform(job.extent().rows) < 0) return;
    visit(job);
    __syncwarp();
  }
}

DEVICE int row_tiles_of(const Schedule& s, int q_len) { return (q_len * s.group.value + JOB_ROWS - 1) / JOB_ROWS; }

// With FEW, each lane stands for a sequence.
DEVICE int units_of_lane(const Schedule& s) {
  return row_tiles_of(s, s.batch.clipped(lane_index()).q_len) * s.plan.parts;
}

// Each job is followed by one claim, so the last claim wraps the counter back to zero.
DEVICE int claim_without_table(const Schedule& s, bool is_first) {
  const u32 units =
      FEW ? __reduce_add_sync(ALL_LANES, units_of_lane(s)) : s.batch.sequences * s.plan.row_tiles * s.plan.parts;
  const u32 jobs = units * s.kv_heads.value;
  u32 number = is_first ? blockIdx.x : gridDim.x;
  if (!is_first && jobs > gridDim.x) number += uniform(lane_index() == 0 ? atomicInc(s.plan.counter, jobs - 1) : 0);
  return number < jobs ? (int)number : -1;
}

// Returns the number of the next job, or -1. `turn` counts the queues that this block has found empty.
DEVICE int claim(const Schedule& s, int& turn) {
  if constexpr (!HAS_TABLE) return claim_without_table(s, turn++ == 0);
  Header& header = s.table.header();
  const bool prefers_streaming = blockIdx.x < header.streaming_blocks;
  NO_UNROLL
  for (; turn < QUEUES; ++turn) {
    const int queue = turn == 0 ? LONG : (turn == 1) == prefers_streaming ? STREAMING : COMPUTING;
    const u32 begin = queue ? header.ends[queue - 1] * s.kv_heads.value : 0;
    const u32 end = header.ends[queue] * s.kv_heads.value;
    if (begin == end) continue;
    const u32 number = begin + uniform(lane_index() == 0 ? atomicAdd(&header.claimed[queue], 1) : 0);
    if (number < end) return number;
  }
  return -1;
}

struct Owner {
  int sequence, first_unit;
};

// Without a table the sequences go from the last. A later query has the longer list, and engines put prompts last.
DEVICE Owner owner_of_unit(const Schedule& s, u32 unit) {
  if constexpr (EVEN) {
    const u32 each = s.plan.row_tiles * s.plan.parts;
    const int later = unit / each;
    return {s.batch.sequences - 1 - later, (int)(later * each)};
  } else if constexpr (FEW) {
    const int up_to_own = warp_prefix_sum(units_of_lane(s));
    const int first_unit = __shfl_sync(ALL_LANES, up_to_own, 31) - up_to_own;
    const int sequence = __ffs(__ballot_sync(ALL_LANES, first_unit <= (int)unit)) - 1;
    return {sequence, __shfl_sync(ALL_LANES, first_unit, sequence)};
  } else {
    const int sequence = s.table.sequence_of_unit()[unit];
    return {sequence, s.table.entries()[sequence].first_unit};
  }
}

DEVICE decltype(auto) entry_of(const Schedule& s, int sequence) {
  if constexpr (HAS_TABLE) {
    return s.table.entries()[sequence];
  } else {
    Entry entry = FEW ? s.batch.clipped(sequence)
                      : Entry{.q_start = s.is_dense ? 0 : sequence * s.plan.q_len,
                              .q_len = s.plan.q_len,
                              .kv_len = s.batch.kv_len ? s.batch.kv_len[sequence] : s.batch.positions};
    entry.row_tiles = FEW ? row_tiles_of(s, entry.q_len) : s.plan.row_tiles;
    entry.parts = s.plan.parts;
    entry.section_heads = s.plan.section_heads;
    entry.first_merged = (FEW ? entry.q_start : sequence * entry.q_len) * s.heads;
    entry.first_partial = entry.first_merged * entry.parts;
    return entry;
  }
}

// A sequence's jobs go part by part. Within a part, the heads form sections whose keys stay in L2 together. Within a
// section the last tiles come first, since under a causal mask they are the longest. The first section is the one
// that may be small, so that the last has enough short jobs to even out the finish.
struct Position {
  int sequence, part, tile, kv_head;

  DEVICE Position(const Schedule& s, u32 number) {
    const Owner owner = owner_of_unit(s, s.kv_heads.quotient(number));
    sequence = owner.sequence;
    const Entry& entry = entry_of(s, sequence);
    const u32 heads = s.kv_heads.value;
    const u32 tiles = entry.row_tiles;
    number -= owner.first_unit * heads;
    part = number / (tiles * heads);
    const u32 from_end = (part + 1) * tiles * heads - 1 - number;
    const u32 section = min((u32)entry.section_heads, heads);
    const u32 first_head = from_end / (section * tiles) * section;
    const u32 size = min(section, heads - first_head);
    const u32 within = from_end - first_head * tiles;
    tile = within / size;
    kv_head = heads - 1 - first_head - within % size;
  }
};

// Tiles of keys are counted from the origin of the job's keys. Each part has an equal share of them.
DEVICE TileRange tiles_of_part(int tiles, int part, int parts) {
  const u32 each = (u32)tiles / parts;
  const int longer = tiles - each * parts;
  const int begin = part * each + min(part, longer);
  return {begin, (int)(begin + each + (part < longer))};
}

// `count_tiles(position, keys)` says how many tiles the job has in all its parts.
template <class CountTiles>
DEVICE void publish(const Schedule& s, JobQueue& jobs, const Position& at, CountTiles count_tiles) {
  const Entry& entry = entry_of(s, at.sequence);
  const KeyRange keys = keys_of_tile(s, entry.q_len, entry.kv_len, at.tile);
  const TileRange tiles = tiles_of_part(count_tiles(at, keys), at.part, entry.parts);
  const int first = keys.origin() + tiles.begin * KEYS;
  const int count = tiles.end - tiles.begin;
  jobs.await_empty();
  if (lane_index() == 0) {
    const u32 to = jobs.buffer();
    const int first_row = at.tile * JOB_ROWS;
    const bool is_read_once = entry.row_tiles == 1 && !s.shares_keys;
    write_word(to, Extent{.rows = min(entry.q_len * (int)s.group.value - first_row, JOB_ROWS),
                          .key_tiles = count,
                          .diagonal = s.band.shift(entry.q_len, entry.kv_len) - first,
                          .keys = min(keys.end - first, count * KEYS)});
    write_word(to + 16, Target{at.sequence, at.kv_head, first_row, entry.q_start});
    write_word(to + 32, Source{first, entry.kv_start, entry.kv_len - entry.q_len, (u32)keys.first, is_read_once});
    write_word(to + 48, Part{at.part, entry.parts, entry.first_partial, entry.first_merged});
  }
  __syncwarp();
  barrier_arrive_warp(jobs.full());
}

// Run by one warp, which fills the block's queue. It calls `published(job)` with each job, and takes the next only when
// a loader arrives on `next_job_wanted`. So no block sits on work that an idle one could do.
//
// With INVARIANT, an unsplit job enters the queue once for each of its parts.
template <class CountTiles, class Published>
DEVICE void deal_jobs(const Schedule& s, JobQueue jobs, u32 next_job_wanted, CountTiles count_tiles,
                      Published published) {
  if constexpr (FEW) prefetch_to_l1(s.batch.kv_len + min(lane_index(), s.batch.sequences - 1));
  if constexpr (HAS_TABLE) {  // the first job is found through three loads in a row, which this sends to L1 together
    prefetch_to_l1((const char*)s.table.entries() +
                   min(128 * lane_index(), (int)s.table.units_at - (int)sizeof(Header)));
    prefetch_to_l1(s.table.sequence_of_unit() + s.kv_heads.quotient(blockIdx.x));
  }
  int turn = 0;
  int parity = 0;
  NO_UNROLL
  for (int number = claim(s, turn); number >= 0; number = claim(s, turn)) {
    Position at(s, number);
    const Entry& entry = entry_of(s, at.sequence);
    do {
      publish(s, jobs, at, count_tiles);
      published(QueuedJob{jobs.buffer()});
      jobs.advance();
      barrier_wait(next_job_wanted, parity);
      parity ^= 1;
    } while (INVARIANT && entry.first_partial == UNSPLIT && ++at.part < entry.parts);
  }
  jobs.await_empty();
  if (lane_index() == 0) write_word(jobs.buffer(), Extent{.rows = -1});
  __syncwarp();
  barrier_arrive_warp(jobs.full());
}
