// Cuts attention into jobs, one for each (sequence, head, tile), and deals them to persistent blocks.
#pragma once
#include "common/job_counters.cuh"
#include "common/ring.cuh"
#include "fmha/band.cuh"
#include "fmha/gate.cuh"

// One for each tile of a packed batch, written by table.cu. Row 0 is a header: its `tiles` counts the others, its
// `first_tile` is the first whose jobs are tiny, and its first word is a zeroed job counter.
struct alignas(16) TableRow {
  int q_start, q_len, kv_start, kv_len;
  int first_tile, tiles, sequence;
  int keys_after;  // that no query sees, and kv_len leaves out
};

struct Schedule {
  const TableRow* table;  // null for a dense batch
  u32* counter;           // zero between launches; null deals the jobs round-robin
  Gate gate;
  int batch, heads;
  int q_rows, kv_rows;                    // of the tensors: one sequence if dense, all of them if packed
  int tiles;                              // of one dense sequence
  int section_tiles, last_section_tiles;  // see locate()
  int run_tiles;                          // likewise
  int jobs_per_claim;                     // of tiny ones, which are shorter than the trip to the counter
  int claim_ahead;   // the loader asks for the next job this many tiles before the end of its loads
  int claims_first;  // whether a block's first jobs come from the counter too, or from its number
  Band band;
};

struct Job {
  int batch, sequence, head, tile, tiles;
  int q_start, q_len, kv_start, kv_len, keys_after;
};

// Says where a sequence's row 0 lies in a tensor map (see hopper/operands.py). A packed sequence ends
// where the map's row dimension does, so TMA clips at its end as it does for a dense one.
struct Origin {
  int row, outer;
};
DEVICE Origin origin(const Schedule& s, int batch, int start, int length) {
  return s.table ? Origin{FAR - length, start + length} : Origin{0, batch};
}

DEVICE u32 count_jobs(const Schedule& s) {
  return s.gate.is_closed() ? 0 : (s.table ? s.table->tiles : s.tiles * s.batch) * s.heads;
}

// Heads form sections of about `section_tiles` jobs, whose keys stay in L2 together. Within a
// section the last tiles come first, across all its heads: under a causal mask they are the longest.
// The last section is larger, so that it has enough short jobs to even out the finish.
// `InRuns`, a head has `run_tiles` tiles in a row, which stream the same rows at the same time. The shortest tiles
// still come one by one.
template <bool InRuns>
DEVICE Job locate(const Schedule& s, u32 index) {
  Job job{.tiles = s.tiles, .q_len = s.q_rows, .kv_len = s.kv_rows};
  u32 heads = s.heads * s.batch;
  if (s.table) {
    const TableRow row = s.table[1 + index / s.heads];
    job = {.sequence = row.sequence,
           .tiles = row.tiles,
           .q_start = row.q_start,
           .q_len = row.q_len,
           .kv_start = row.kv_start,
           .kv_len = row.kv_len,
           .keys_after = row.keys_after};
    index -= row.first_tile * s.heads;
    heads = s.heads;
  }
  const u32 tiles = job.tiles;
  const u32 from_end = heads * tiles - 1 - index;
  const u32 last = min(s.last_section_tiles / tiles, heads);
  u32 section = last;
  u32 first_head = 0;
  if (from_end >= last * tiles) {
    section = min(max(s.section_tiles / tiles, 1u), heads);
    first_head = last + (from_end - last * tiles) / (section * tiles) * section;
  }
  const u32 within = from_end - first_head * tiles;
  const u32 size = min(section, heads - first_head);
  u32 head = heads - 1 - first_head - within % size;
  job.tile = within / size;
  if (InRuns && job.tile >= 2 * s.run_tiles) {
    const u32 first_tile = (u32)job.tile / s.run_tiles * s.run_tiles;
    const u32 length = min((u32)s.run_tiles, tiles - first_tile);
    const u32 place = within - first_tile * size;
    head = heads - 1 - first_head - place / length;
    job.tile = first_tile + place % length;
  }
  job.batch = head / s.heads;
  job.head = head % s.heads;
  return job;
}

struct Claim {
  u32 first_job, length;
};

// Returns the next run of jobs. With `Several`, those that are tiny come more than one at a time. Each block stops at
// the first run that is not whole, so the number of a launch's claims is known, and the last wraps the counter to zero.
template <bool Several>
DEVICE Claim claim(const Schedule& s, u32 jobs, bool is_first) {
  const u32 singles = Several && s.table ? min((u32)s.table->first_tile * s.heads, jobs) : 0;
  const u32 length = Several ? s.jobs_per_claim : 1;
  u32 number = blockIdx.x;
  if (!is_first || s.claims_first) {
    const u32 claims = singles + (jobs - singles) / length + (s.claims_first ? gridDim.x : 0);
    const u32 count = lane_index() == 0 ? atomicInc(s.counter, claims - 1) : 0;
    number = uniform(count) + (s.claims_first ? 0 : gridDim.x);
  }
  return (int)number < (int)singles ? Claim{number, 1} : Claim{singles + (number - singles) * length, length};
}

// Run by one warp: fills `queue` with this block's jobs, and then an end mark, whose first word is -1.
// `publish(job, queue)` pushes a job in the form that the kernel wants.
//
// With a counter, a block takes a job only when its loader arrives on `next_job_wanted`. So no block sits on work
// which an idle one could do, and one that starts late, because another kernel holds its multiprocessor, delays
// nothing. The lanes look up at most `Lookahead` jobs at a time. `wait(barrier, parity)` may do other work meanwhile.
template <int Lookahead, bool InRuns, class Queue, class Publish, class Wait>
DEVICE void deal_jobs(const Schedule& s, Queue& queue, u32 next_job_wanted, Publish publish, Wait wait) {
  const u32 lane = lane_index();
  NO_UNROLL
  for (u32 dealt = 0;;) {
    const u32 jobs = count_jobs(s);  // read anew, since a scheduler has few registers
    u32 index = blockIdx.x + (dealt + lane) * gridDim.x;
    u32 at_once = Lookahead;
    if (s.counter) {
      const Claim run = claim<(Lookahead > 1)>(s, jobs, dealt == 0);
      index = run.first_job + lane;
      at_once = run.length;
    }
    const bool real = lane < at_once && index < jobs;
    Job job{};
    if (real) job = locate<InRuns>(s, index);
    const u32 found = __popc(__ballot_sync(ALL_LANES, real));
    NO_UNROLL
    for (u32 i = 0; i < at_once; ++i, ++dealt) {
      if (lane == i) {
        if (real) {
          publish(job, queue);
        } else {
          queue.push([](u32 to) { store_shared(to, int4{-1, 0, 0, 0}); });
        }
      }
      queue.count = __shfl_sync(ALL_LANES, queue.count, i);
      if (i == found) return;
      if (s.counter) wait(next_job_wanted, dealt % 2);
      __syncwarp();
    }
  }
}

template <int Lookahead, bool InRuns = false, class Queue, class Publish>
DEVICE void deal_jobs(const Schedule& s, Queue queue, u32 next_job_wanted, Publish publish) {
  deal_jobs<Lookahead, InRuns>(s, queue, next_job_wanted, publish,
                               [](u32 barrier, int parity) { barrier_wait(barrier, parity); });
}
