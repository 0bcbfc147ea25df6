// Latent attention: a key of 512 + 64 channels, of which the first 512 are also the value, and so are read once.
// It takes the jobs of fmha/jobs/, with 64 rows each. narrow.cuh has another way for a job with few.
//
// One warpgroup holds most of the queries in its registers and makes the weights. Two more each hold half of the
// output's columns. They multiply a tile's weights only once the next tile's scores are under way, so that the tensor
// cores have their work during the next softmax. That takes three tiles of keys, which do not quite fit. So the first
// channels, the front, have only two stages: they are summed first, and scored last. The weights take the place of the
// rotary channels, which end a stage of the rest.
//
// The host defines (see hopper/latent.py) the constants of jobs/keys.cuh, finder.cuh and results.cuh, and SHARED_BYTES.
//
//   barrier              arrivals                                  who waits
//   jobs.full            1: the scheduler                          all other warps
//   jobs.empty           15: those                                 the scheduler
//   rows.full            1: the scheduler, which is also the finder  the three loaders
//   rows.empty           3: those                                  the scheduler
//   front.full           33: a loader and its copies               the scoring warps
//   rest.full            66: two loaders and their copies          the scoring warps
//   front.empty          4: the warps of the first half            its loader
//   rest.empty           8: those of both halves                   its loader
//   weights              4: the scoring warps                      the warps of both halves
//   totals.full          4: the scoring warps, after each job      the warps of both halves
//   totals.empty         8: those                                  the scoring warps
//   next_job_wanted      1: the scheduler, as it ends a job's rows  itself
//   SCORING              the scoring warps                         each other, before they overwrite keys or queries
//   WEIGHING             in a narrow job, the second half's warps  each other, for the row maxima
//   SCORED + stage       those and the scoring warps               the second half
//
// In a narrow job the second half makes the weights, and no totals are passed.
#pragma once
#include "fmha/jobs/gather.cuh"
#include "fmha/jobs/results.cuh"

struct Params {
  TensorMap value_runs, rotary_runs;
  Strided q, values, rotary;
  Results results;
  Schedule schedule;
  PageTable table;
  int sequences;
  int first_scratch;  // the partial row from which the blocks fold unsplit jobs
  float scale_log2;
};
#include "generated/params.cuh"

constexpr int HALF = VALUE_DIM / 2;
constexpr int ROTARY_DIM = 64;
constexpr int FRONT_DIM = 128;
constexpr int BACK_DIM = VALUE_DIM - FRONT_DIM;  // these channels of the queries are in registers
constexpr int STAGES = 3;
constexpr int MATH_WARPS = 12;
static_assert(JOB_ROWS == 64 && KEYS == 64);

enum NamedBarrier { SCORING = 1, WEIGHING, SCORED };

using FrontTile = Tile<KEYS, FRONT_DIM, 64>;
using BackTile = Tile<KEYS, BACK_DIM, 64>;
using SquareTile = Tile<64, 64, 64>;  // the rotary channels of the keys, or the weights
using QueryTile = Tile<64, FRONT_DIM + ROTARY_DIM, 64>;

using FrontRing = Ring<2, FrontTile::BYTES>;
using RestRing = Ring<STAGES, BackTile::BYTES + SquareTile::BYTES>;
using TotalRing = Ring<1, JOB_ROWS * sizeof(Total)>;

struct Shared {
  FrontRing front;
  RestRing rest;
  RowRing rows;
  JobQueue jobs;
  TotalRing totals;
  u32 queries, all_factors, all_weights, next_job_wanted;

  static constexpr int TILE_BYTES = FrontRing::BYTES + RestRing::BYTES + QueryTile::BYTES;
  static constexpr int FACTOR_BYTES = STAGES * JOB_ROWS * sizeof(float);
  static constexpr int RECORD_BYTES = FACTOR_BYTES + RowRing::BYTES + JobQueue::BYTES + TotalRing::BYTES;
  static constexpr int BYTES = TILE_BYTES + RECORD_BYTES + FrontRing::BARRIER_BYTES + RestRing::BARRIER_BYTES +
                               RowRing::BARRIER_BYTES + JobQueue::BARRIER_BYTES + TotalRing::BARRIER_BYTES +
                               (STAGES + 1) * MBARRIER_BYTES;

  DEVICE explicit Shared(u32 base) {
    queries = base + FrontRing::BYTES + RestRing::BYTES;
    all_factors = base + TILE_BYTES;
    front = {base, all_factors + RECORD_BYTES};
    rest = {base + FrontRing::BYTES, front.barriers + FrontRing::BARRIER_BYTES};
    rows = {all_factors + FACTOR_BYTES, rest.barriers + RestRing::BARRIER_BYTES};
    jobs = {rows.buffers + RowRing::BYTES, rows.barriers + RowRing::BARRIER_BYTES};
    totals = {jobs.buffers + JobQueue::BYTES, jobs.barriers + JobQueue::BARRIER_BYTES};
    next_job_wanted = totals.barriers + TotalRing::BARRIER_BYTES;
    all_weights = next_job_wanted + MBARRIER_BYTES;
  }

  DEVICE void advance() {
    front.advance();
    rest.advance();
  }
  DEVICE u32 last_channels() const { return rest.buffer() + BackTile::BYTES; }
  // By this, the tile shrinks a row's output so far.
  DEVICE u32 factor(int row) const { return all_factors + (rest.stage() * JOB_ROWS + row) * sizeof(float); }
  DEVICE u32 total(int row) const { return totals.buffer() + row * sizeof(Total); }
  DEVICE u32 weights_ready() const { return all_weights + rest.stage() * MBARRIER_BYTES; }

  DEVICE void init() const {
    front.init(4, LOADER_ARRIVALS);
    rest.init(8, 2 * LOADER_ARRIVALS);
    rows.init(3);
    jobs.init(MATH_WARPS + 3);
    totals.init(8, 4);
    if (lane_index() < STAGES) barrier_init(all_weights + lane_index() * MBARRIER_BYTES, 4);
    if (lane_index() == 0) barrier_init(next_job_wanted, 1);
  }
};
static_assert(Shared::BYTES <= SHARED_BYTES);
