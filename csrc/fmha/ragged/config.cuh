// The ragged kernel: attention forward for any mix of prompts and decoding steps, on the jobs of fmha/jobs/.
//
// The host defines (see hopper/ragged/tiles.py) the constants of jobs/keys.cuh, finder.cuh and results.cuh, and:
//
//   HEAD_DIM              the size of a key, which like that of a value is stored in slabs of SLAB columns
//   GROUPS                math warpgroups, each with one block of 64 rows
//   RESIDENT_BLOCKS       blocks that share a multiprocessor
//   Q_STAGES              Q buffers for each group; K_STAGES and V_STAGES are for the whole block
//   CODE_STAGES           K and V are FP8 if this is not 0. They arrive in that many stages each: see widen.cuh
//   OVERLAP, PING_PONG    as in forward/config.cuh
//   TILED                 a bit says of each score whether it is visible: see visible.cuh
//   PRODUCER_REGISTERS, MATH_REGISTERS, SHARED_BYTES, and the flags of fmha/modifiers.cuh
//
//   barrier              arrivals                                    who waits
//   jobs.full            1: the scheduler                            all other warps
//   jobs.empty           those                                       the scheduler
//   rows.full            1: the finder                               the two loaders
//   rows.empty           2: those                                    the finder
//   q.full               32: the scheduler's copies                  the math group that owns the ring
//   q.empty              4: its warps                                the scheduler
//   k, v .full           33: a loader and its copies; 4 widening     math warps
//   k, v .empty          MATH_WARPS                                  a loader, or the widening warps
//   codes .full          33: a loader and its copies                 the widening warps
//   codes .empty         4: those, or a narrow job's math warps      that loader
//   next_job_wanted      1: the loader of K                          the scheduler
//   named 1 + g          groups g - 1 and g                          group g, for its turn
//   named 1 + GROUPS + g group g                                     itself, to fold the slices of a narrow job
#pragma once
#include "fmha/jobs/gather.cuh"
#include "fmha/jobs/results.cuh"
#include "fmha/modifiers.cuh"
#include "fmha/ragged/visible.cuh"
#include "generated/function.cuh"

// A float32 for each sequence, row and head. A stride of 0 broadcasts.
struct Scales {
  const float* data;  // or null
  int sequence_stride, row_stride, head_stride;
  int heads_per_scale;

  DEVICE float at(int sequence, int row, int head) const {
    if (!data) return 1;
    return data[(i64)sequence * sequence_stride + (i64)row * row_stride + (u32)head / heads_per_scale * head_stride];
  }
};

struct Params {
  TensorMap k_runs, v_runs;
  Strided q, k, v;  // the strides of FP8 count pairs
  Results results;
  Schedule schedule;
  PageTable table;
  int last_sequence;  // the table lists leftover rows as a sequence after it
  int kv_rows;
  int first_scratch;  // the partial row from which the blocks fold unsplit jobs
  float scale_log2;
  ModifierParams modifiers;
  Scales q_scales, k_scales, v_scales;
  Visibility visibility;
  StridedBias bias;  // an additive one has the dtype of the results, in aligned pairs along the keys
  Captured captured;
};
#include "generated/params.cuh"

constexpr bool ALL_NARROW = JOB_ROWS == NARROW_ROWS;
static_assert(ALL_NARROW ? GROUPS == 1 && CODE_STAGES > 0 : JOB_ROWS == 64 * GROUPS);
static_assert(!TILED || (GROUPS == 1 && KEYS % 32 == 0));
constexpr int MATH_WARPS = 4 * GROUPS;
constexpr bool FP8_CACHE = CODE_STAGES > 0;

// These features of fmha/mainloop.cuh belong to the forward kernel.
constexpr bool FP8 = false;
constexpr bool INT8 = false;
constexpr bool HAS_SHORTCUT = false;
constexpr bool REVERSED_KEYS = false;
DEVICE int tile_at(int step, int) { return step; }

using QTile = Tile<64, HEAD_DIM, SLAB>;
using KTile = Tile<KEYS, HEAD_DIM, SLAB>;
using VTile = Tile<KEYS, VALUE_DIM, SLAB>;
using OutTile = Tile<64, VALUE_DIM, SLAB>;
template <int Dim>
using CodeTile = Tile<KEYS, Dim / 2, (Dim > 64 ? 64 : 32)>;  // of pairs

// With a second Q buffer for the next job, the output is staged in the first.
constexpr bool STAGE_OUTPUT = Q_STAGES > 1;
constexpr int Q_BYTES = STAGE_OUTPUT ? larger(QTile::BYTES, OutTile::BYTES) : QTile::BYTES;

using QRing = Ring<Q_STAGES, Q_BYTES>;
constexpr int NAMING_BYTES = 512;  // of a stage that only names one of the codes: see operands.cuh
using KRing = Ring<K_STAGES, ALL_NARROW ? NAMING_BYTES : KTile::BYTES>;
using VRing = Ring<V_STAGES, ALL_NARROW ? NAMING_BYTES : VTile::BYTES>;
using KCodeRing = Ring<larger(CODE_STAGES, 1), FP8_CACHE * CodeTile<HEAD_DIM>::BYTES>;
using VCodeRing = Ring<larger(CODE_STAGES, 1), FP8_CACHE * CodeTile<VALUE_DIM>::BYTES>;

struct Shared {
  QRing q;  // of the first group, until a math group takes its own
  KRing k;
  VRing v;
  KCodeRing k_codes;
  VCodeRing v_codes;
  RowRing rows;
  JobQueue jobs;
  u32 next_job_wanted, all_first_keys;

  static constexpr int TILE_BYTES =
      GROUPS * QRing::BYTES + KRing::BYTES + VRing::BYTES + KCodeRing::BYTES + VCodeRing::BYTES;
  static constexpr int FIRST_KEY_BYTES = round_up(4 * (K_STAGES + CODE_STAGES), 16);
  static constexpr int BYTES = TILE_BYTES + RowRing::BYTES + JobQueue::BYTES + FIRST_KEY_BYTES +
                               GROUPS * QRing::BARRIER_BYTES + KRing::BARRIER_BYTES + VRing::BARRIER_BYTES +
                               2 * KCodeRing::BARRIER_BYTES + RowRing::BARRIER_BYTES + JobQueue::BARRIER_BYTES +
                               MBARRIER_BYTES;

  DEVICE explicit Shared(u32 base) {
    all_first_keys = base + TILE_BYTES + RowRing::BYTES + JobQueue::BYTES;
    q = {base, all_first_keys + FIRST_KEY_BYTES};
    k = {q.buffers + GROUPS * QRing::BYTES, q.barriers + GROUPS * QRing::BARRIER_BYTES};
    v = {k.buffers + KRing::BYTES, k.barriers + KRing::BARRIER_BYTES};
    k_codes = {v.buffers + VRing::BYTES, v.barriers + VRing::BARRIER_BYTES};
    v_codes = {k_codes.buffers + KCodeRing::BYTES, k_codes.barriers + KCodeRing::BARRIER_BYTES};
    rows = {v_codes.buffers + VCodeRing::BYTES, v_codes.barriers + VCodeRing::BARRIER_BYTES};
    jobs = {rows.buffers + RowRing::BYTES, rows.barriers + RowRing::BARRIER_BYTES};
    next_job_wanted = jobs.barriers + JobQueue::BARRIER_BYTES;
  }

  DEVICE QRing queries_of(int group) const {
    return {q.buffers + group * QRing::BYTES, q.barriers + group * QRing::BARRIER_BYTES};
  }

  // With TILED, tiles are skipped. So each stage of K, and of its codes, comes with the position of its first key.
  DEVICE u32 first_key() const { return all_first_keys + 4 * k.stage(); }
  DEVICE u32 first_key_of_codes() const { return all_first_keys + 4 * (K_STAGES + k_codes.stage()); }

  // Spread over the producer's four warps: in a small launch, every step before the first load shows.
  DEVICE void init(int warp) const {
    if (warp == 0) {
      UNROLL
      for (int group = 0; group < GROUPS; ++group) queries_of(group).init(4, 32);
    } else if (warp == 1) {
      jobs.init(MATH_WARPS + 3 + 4 * FP8_CACHE);
      rows.init(2);
      if (lane_index() == 0) barrier_init(next_job_wanted, 1);
    } else if (warp == 2) {
      k.init(MATH_WARPS, FP8_CACHE ? 4 : LOADER_ARRIVALS);
      if constexpr (FP8_CACHE) k_codes.init(4, LOADER_ARRIVALS);
    } else {
      v.init(MATH_WARPS, FP8_CACHE ? 4 : LOADER_ARRIVALS);
      if constexpr (FP8_CACHE) v_codes.init(4, LOADER_ARRIVALS);
    }
  }
};
static_assert(Shared::BYTES <= SHARED_BYTES);

// Says which math group takes a job's first block. The next job starts on the groups that a short one leaves free,
// but the parts of an unsplit job all stay with the same groups.
struct Rotation {
  int first_group = 0;

  DEVICE void pass(int rows, const Part& part) {
    if (INVARIANT && part.first_partial == UNSPLIT && part.number + 1 < part.count) return;
    first_group = (first_group + (u32)(rows + 63) / 64) % GROUPS;
  }
};
