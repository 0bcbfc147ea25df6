// Arguments and shared-memory layout of the forward kernel. The host defines (see hopper/forward/tiles.py):
//
//   HEAD_DIM, VALUE_DIM   the head sizes, stored in slabs of SLAB columns
//   GROUPS                math warpgroups, each with one block of 64 queries
//   KEYS                  keys in a tile
//   Q_STAGES              Q buffers for each group; K_STAGES and V_STAGES are for the whole block
//   OVERLAP               a group's softmax runs under its own product with V
//   PING_PONG             groups take turns at issuing products
//   REVERSED_KEYS         tiles are visited from the diagonal backwards
//   HAS_SHORTCUT          softcap or ALiBi can join the exponent: see forward/modifiers.cuh
//   FP8, INT8             Q and K hold pairs of such numbers. With FP8, V is widened: see widen.cuh
//   FP8_WEIGHTS           with INT8: V is transposed FP8, and K and V have a scale for each tile. See fp8_weights.cuh
//   IN_HALVES             VALUE_DIM is half of V and of the output, and a second launch takes the other
//   PRODUCER_REGISTERS, MATH_REGISTERS, SHARED_BYTES, and the flags of fmha/modifiers.cuh
//
//   barrier            arrivals                                 who waits
//   jobs.full          1: the scheduler                         the loader and all math warps
//   jobs.empty         MATH_WARPS + 1: those                    the scheduler
//   q, k, v .full      1: the loader, and its copies' bytes     math warps (for Q, of the group that owns the stage)
//   q.empty            4: the warps of that group               the loader
//   k, v .empty        MATH_WARPS                               the loader
//   next_job_wanted    1: the loader                            the scheduler, if jobs come from a counter
//   landing            1: the loader, and its copies' bytes     the loader, under a tile mask, a bias or lists
//   named 1 + g        groups g - 1 and g                       group g, for its turn
#pragma once
#include "common/element.cuh"
#include "common/tile.cuh"
#include "fmha/bias.cuh"
#include "fmha/lists/row_bits.cuh"
#include "fmha/schedule.cuh"
#include "fmha/tile_mask/layout.cuh"
#include "fmha/widening.cuh"
#include "generated/function.cuh"

// A softcapped score in base 2, as an odd polynomial of the raw one. `accurate_up_to` bounds its result.
struct SoftcapSeries {
  float linear, cubic, quintic, accurate_up_to;
};

struct Params {
  TensorMap q, k, v, bias;
  u16* out;    // contiguous [batch, q_rows, heads, VALUE_DIM], or with functions or in halves by `out_strides`
  float* lse;  // contiguous [batch, heads, q_rows], or null
  Schedule schedule;
  int heads_per_kv;
  float scale_log2;
  ModifierParams modifiers;
  // The scales of 8 bits may be null, and a query's serves `heads_per_scale`.
  const float *q_scales, *k_scales, *v_tile_scales;
  int q_scale_strides[3], k_scale_strides[2], heads_per_scale;
  int last_sequence;  // the table lists leftover rows as a sequence after it
  Widening widening;
  int tile_scale_strides[3], key_rows;  // for FP8_WEIGHTS: K is contiguous [batch, heads, key_rows, dim]
  SoftcapSeries series;
  TileMask mask;  // with a bias or lists it has only `seen`, from guard.cu
  RowBits listed;
  float* softmax_stats;  // with a score function: see `Outputs` in call.py
  i64 out_strides[3];
  Captured captured;
};
#include "generated/params.cuh"

// A job is up to GROUPS blocks of 64 queries, one for each math warpgroup, over shared keys.
constexpr int JOB_ROWS = 64 * GROUPS;
constexpr int MATH_WARPS = 4 * GROUPS;
constexpr bool BASE_E = BIAS || SCORE;  // see fmha/modifiers.cuh

using QTile = Tile<64, HEAD_DIM, SLAB>;
using KTile = Tile<KEYS, HEAD_DIM, SLAB>;
using VTile = Tile<KEYS, VALUE_DIM, SLAB>;
using TransposedVTile = Tile<VALUE_DIM, 64, 64>;  // of pairs of FP8
constexpr int SUM_ROWS = 8;                       // of ones, which follow it
constexpr int V_BYTES = FP8_WEIGHTS ? (VALUE_DIM + SUM_ROWS) * KEYS : VTile::BYTES;
using BiasTile = Tile<bias_tile_rows(JOB_ROWS), KEYS, 64>;  // follows K in its stage
using OutTile = Tile<64, VALUE_DIM, SLAB>;

// With a second Q buffer for the next job, the output is staged in the first.
constexpr bool STAGE_OUTPUT = Q_STAGES > 1;
constexpr int Q_BYTES = STAGE_OUTPUT ? larger(QTile::BYTES, OutTile::BYTES) : QTile::BYTES;

// A job as 16-byte words in the queue. Keys are counted from the first that the job loads.
struct Extent {
  int rows, key_tiles, diagonal, keys;
};  // `diagonal` is the key on row 0's diagonal
struct Target {
  int batch, head, row, kv_head;
};
struct Source {
  Origin q, kv;
};
struct Place {
  int sequence, first_key, diagonal, padding;
};  // `diagonal` is ALiBi's
constexpr bool HAS_PLACE = ALIBI || DROPOUT || FP8 || INT8;

constexpr int TARGET_OFFSET = 16;
constexpr int SOURCE_OFFSET = 32;
constexpr int PLACE_OFFSET = 48;

// Under a tile mask, a TileJob takes the place of the last two words. Each stage of K then tells each block its cells.
constexpr int TILE_JOB_OFFSET = SOURCE_OFFSET;
constexpr int STEP_TILES = larger(KEYS / MASK_TILE, 1);
static_assert(!TILED || (KEYS % MASK_TILE == 0 && STEP_TILES <= 2 && !HAS_PLACE && !BIAS));
struct TileJobStart {
  int number, entries;
  TileRange in_turn;
};
struct StepCells {
  int cells[2], tiles[2];
};
// With FP8_WEIGHTS, each stage of K has one of these there.
struct TileScale {
  float of_keys, of_values, padding[2];
};

using JobQueue = Ring<8, TILED ? TILE_JOB_OFFSET + sizeof(TileJob) : PLACE_OFFSET + HAS_PLACE * sizeof(Place)>;
using KRing = Ring<K_STAGES, KTile::BYTES + BIAS * BiasTile::BYTES>;
using VRing = Ring<V_STAGES, V_BYTES>;
// Blocks of queries are dealt to the warpgroups in rotation, so stage s belongs to group s % GROUPS.
// A short sequence occupies only the groups it needs, and the next job starts on the others.
using QRing = Ring<GROUPS * Q_STAGES, Q_BYTES>;

struct Shared {
  QRing q;
  KRing k;
  VRing v;
  JobQueue jobs;
  u32 next_job_wanted, landing, all_step_cells;

  static constexpr int TILE_BYTES = QRing::BYTES + KRing::BYTES + VRing::BYTES;
  static constexpr int BYTES = TILE_BYTES + JobQueue::BYTES + JobQueue::BARRIER_BYTES + QRing::BARRIER_BYTES +
                               KRing::BARRIER_BYTES + VRing::BARRIER_BYTES + 2 * MBARRIER_BYTES +
                               (TILED || FP8_WEIGHTS) * K_STAGES * GROUPS * sizeof(StepCells);

  DEVICE explicit Shared(u32 base) {
    jobs = {base + TILE_BYTES, base + TILE_BYTES + JobQueue::BYTES};
    q = {base, jobs.barriers + JobQueue::BARRIER_BYTES};
    k = {q.buffers + QRing::BYTES, q.barriers + QRing::BARRIER_BYTES};
    v = {k.buffers + KRing::BYTES, k.barriers + KRing::BARRIER_BYTES};
    next_job_wanted = v.barriers + VRing::BARRIER_BYTES;
    landing = next_job_wanted + MBARRIER_BYTES;
    all_step_cells = landing + MBARRIER_BYTES;
  }

  DEVICE u32 step_cells(int block) const { return all_step_cells + (k.stage() * GROUPS + block) * sizeof(StepCells); }

  DEVICE u32 tile_scale() const { return step_cells(0); }

  // Spread over the producer's four warps: in a small launch, every step before the first load shows.
  DEVICE void init(int warp) const {
    if (warp == 0) {
      q.init(4);
    } else if (warp == 1) {
      jobs.init(MATH_WARPS + 1);
    } else if (warp == 2) {
      k.init(MATH_WARPS);
    } else {
      v.init(MATH_WARPS);
    }
    if (threadIdx.x == 3 * 32) barrier_init(next_job_wanted, 1);
    if ((TILED || BIAS || LISTED) && threadIdx.x == 0) barrier_init(landing, 1);
  }
};
static_assert(Shared::BYTES <= SHARED_BYTES);

// Which of a job's tiles of keys comes at `step`.
DEVICE int tile_at(int step, int tiles) { return REVERSED_KEYS ? tiles - 1 - step : step; }

// Which block of a job's queries goes to its `slot`-th warpgroup. Every other job is reversed, so
// that under a causal mask no group always has the longest rows.
DEVICE int block_of_slot(int slot, int blocks, const JobQueue& jobs) {
  return jobs.count % 2 ? blocks - 1 - slot : slot;
}
