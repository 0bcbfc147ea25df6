// Arguments and shared-memory layout of the backward kernel.
//
// A task holds some rows of two tensors fixed, 64 for each math warpgroup, and streams two others past
// them. OVER_KEYS fixes K and V and streams Q and dO; otherwise it is the reverse. Either way:
//
//   X = fixed1 * stream1^T    P  = exp2(X * scale - lse)    dv       += P * stream2
//   Y = fixed2 * stream2^T    dS = P * (Y - delta)          dk_or_dq += dS * stream1
//
// Up to head size 128, one launch over keys keeps both gradients and also makes dQ = dS^T * K for
// each streamed tile. Above that the registers hold one gradient, and there is a launch for each: see also stored.cuh.
//
// The host defines (see hopper/backward/tiles.py):
//
//   HEAD_DIM, VALUE_DIM      the head sizes, stored in slabs of SLAB columns
//   GROUPS                   math warpgroups, of 64 fixed rows each
//   STREAM_ROWS              rows of a streamed tile
//   DK_OR_DQ, DV             which gradients are kept in registers
//   FIXED_IN_REGISTERS       how many of the two fixed operands are too
//   REGISTER_STEPS           or else, how many steps of 16 columns of the first
//   PING_PONG                groups take turns at issuing products
//   STATISTICS_IN_PRODUCT    the products subtract the LSE and delta: see statistics_in_product.cuh
//   SELECTORS_IN_REGISTERS   how many of the two operands that this takes are in registers
//   PUBLISH_DS_FIRST         a group writes its dS to shared memory before it issues its products, not after
//   FUSED_DQ                 NO_DQ;
//                            DQ_SUMMED, the long form: dQ goes through shared memory into float32 sums;
//                            DQ_IN_PLACE, the short form: a job has all the keys of a head, and writes dQ itself
//   IN_CHUNKS                a launch takes only some of the heads: see hopper/backward/workspace.py
//   SCORES                   RECOMPUTED by each launch; STORED by the one that makes dV; or LOADED, for dk_or_dq.
//                            Above head size 256, also WEIGHTS_STORED and WEIGHTS_REPLACED: see stored.cuh
//   PARTS                    groups that share 64 rows of dQ, by columns
//   CONVERT_DQ_EARLY         the scheduler converts finished sums to 16 bits: see dq_accumulate.cuh
//   SKIPS                    a group leaves out the products of a tile that it does not see
//   ORDERED                  jobs add to the sums of dQ in a fixed order
//   SPLIT_MODE               UNSPLIT, or what jobs on the same fixed rows do:
//                            INTO_SUMS: they add to float32 sums, in no fixed order;
//                            INTO_PARTS: each writes a head of its own, and the host adds them up
//   BIAS_GRADIENT            0, BIAS_STORED in 16 bits, or BIAS_ADDED to float32 sums where the bias is broadcast
//   FIXED_STAGES, STREAM_STAGES, OUT_STAGES, PRODUCER_REGISTERS, MATH_REGISTERS, SHARED_BYTES, and the flags of
//   fmha/modifiers.cuh
//
//   barrier            arrivals                                         who waits
//   tasks.full         1: the scheduler                                 all other warps that have work
//   tasks.empty        MATH_WARPS, the loader and any helpers           the scheduler
//   fixed.full         1: the loader, and its copies' bytes             math warps
//   stream.full        the same; also the loader's 32 lanes, if they    math warps, and the helpers of DQ_IN_PLACE
//                      copy the statistics, as those land
//   fixed.empty        MATH_WARPS                                       the loader
//   stream.empty       MATH_WARPS                                       the loader
//   out.full           1: the loader, and its copy's bytes              the helpers of DQ_IN_PLACE
//   out.empty          2: those                                         the loader
//   statistics_ready   2: those                                         math warps
//   scores.full        MATH_WARPS, as they publish their dS             the groups that make dQ from it
//   scores.empty       4 * DQ_TILES: their warps                        math warps
//   sums.full          4 * PARTS: the warps that made 64 rows of dQ     one helper of DQ_SUMMED
//   sums.empty         1: that helper                                   those warps
//   next_job_wanted    1: the loader                                    the scheduler, if jobs come from a counter
//   landing            1: the loader, and its copies' bytes             the loader, under a tile mask, a bias or lists
//   named 1 + g        groups g - 1 and g                               group g, for its turn
#pragma once
#include "common/strided.cuh"
#include "common/tile.cuh"
#include "fmha/backward/statistics.cuh"
#include "fmha/bias.cuh"
#include "fmha/lists/row_bits.cuh"
#include "fmha/schedule.cuh"
#include "fmha/tile_mask/layout.cuh"
#include "generated/backward_modes.cuh"
#include "generated/function.cuh"

struct DsLayout {
  int per_head, pitch, whole_blocks, most_queries;
};

struct Params {
  TensorMap fixed1, fixed2, stream1, stream2, out, bias;
  Strided dk_or_dq, dv, dq;
  float *dk_sums, *dv_sums, *q_sums;
  const float *lse_log2, *deltas;  // from prepare.cu. For DQ_IN_PLACE, the LSE and its gradient or null
  const int4* statistics_operand;  // from prepare.cu, in their place
  u32* q_partials;                 // for DQ_IN_PLACE: `partial_steps` steps' dQ for each block
  int* row_states;                 // zeroed, for DQ_SUMMED: see dq_accumulate.cuh
  void* finished;                  // likewise, with room for `most_finished` blocks
  Schedule schedule;
  int q_heads, heads_per_kv;
  // Over keys, a gradient's head is shared by head_splits * row_splits jobs of heads_per_job query heads each.
  int gradient_heads, heads_per_job, head_splits, row_splits;
  int most_finished, partial_steps;
  int overlaps, padding;  // such a pass takes each multiprocessor as the pass before it leaves
  float scale, scale_log2;
  ModifierParams modifiers;
  // prepare.cu makes these under a bias. With a score function, `lse_log2` holds row_max and these log_row_sum.
  const float* lse_corrections;
  i64 chunk;
  int job_heads, all_job_heads;  // of a batch entry, and of the call. The schedule has those of a head chunk
  char* ds_buffer;               // see stored.cuh. Like `q_sums`, it is offset so that the chunk's heads fall inside it
  DsLayout ds_layout;
  void* d_bias;
  i64 d_bias_strides[4];
  TileMask mask;
  RowBits listed;
  Captured captured;
};
#include "generated/params.cuh"

constexpr int FIXED_ROWS = 64 * GROUPS;
constexpr int MATH_WARPS = 4 * GROUPS;
constexpr int HELPER_WARPS = 2;
constexpr bool BASE_E = BIAS || SCORE;  // see fmha/modifiers.cuh
// A step's dQ is DQ_BLOCKS blocks of 64 rows, each in PARTS by columns. One warpgroup makes one such tile.
constexpr int DQ_BLOCKS = STREAM_ROWS / 64;
constexpr int DQ_COLUMNS = PARTS > 1 || !FUSED_DQ ? 64 : HEAD_DIM;
constexpr int DQ_TILES = DQ_BLOCKS * PARTS;
static_assert(!FUSED_DQ || (DQ_TILES <= GROUPS && (PARTS == 1 || round_up(HEAD_DIM, SLAB) == 64 * PARTS)));
constexpr bool STORES_WEIGHTS = SCORES == WEIGHTS_STORED || SCORES == WEIGHTS_REPLACED;
constexpr bool MAKES_DS = SCORES == STORED || (DK_OR_DQ && SCORES == RECOMPUTED);
static_assert(SCORES == RECOMPUTED || !(FUSED_DQ || BIAS || TILED || SCORE));
constexpr bool OWN_STATISTICS = FUSED_DQ == DQ_IN_PLACE;

using Fixed1 = Tile<FIXED_ROWS, HEAD_DIM, SLAB>;
using Fixed2 = Tile<FIXED_ROWS, VALUE_DIM, SLAB>;
using Stream1 = Tile<STREAM_ROWS, HEAD_DIM, SLAB>;
using Stream2 = Tile<STREAM_ROWS, VALUE_DIM, SLAB>;
using ScoreTile = Tile<FIXED_ROWS, STREAM_ROWS, 64>;  // dS, keys by queries
constexpr int STEP_QUERIES = OVER_KEYS ? STREAM_ROWS : FIXED_ROWS;
constexpr int STEP_KEYS = OVER_KEYS ? FIXED_ROWS : STREAM_ROWS;
using BiasTile = Tile<bias_tile_rows(STEP_QUERIES), STEP_KEYS, 64>;
// The loader zeroes keys that no query sees. With a bias or lists, the mask has only `seen`, from guard.cu.
constexpr bool ZEROES_KEYS = TILED || BIAS || LISTED;
constexpr bool TESTS_BITS = LISTED && SCORES == STORED;
static_assert(!LISTED || (SCORES != RECOMPUTED && FIXED_ROWS == GROUP_KEYS));
static_assert(!BIAS || STREAM_ROWS == MASK_TILE);
constexpr int BIAS_AT = Stream1::BYTES + Stream2::BYTES;  // in a stage of the stream
static_assert(!BASE_E || !OWN_STATISTICS);
static_assert(!PUBLISH_DS_FIRST || FUSED_DQ);
static_assert(!STATISTICS_IN_PRODUCT || (FUSED_DQ == DQ_SUMMED && !BASE_E && !SOFTCAP && !ALIBI && !DROPOUT));
constexpr bool LANES_COPY_STATISTICS = OVER_KEYS && SCORES != LOADED && !STATISTICS_IN_PRODUCT;
static_assert(!TILED || (STREAM_ROWS == MASK_TILE && !OWN_STATISTICS && !ORDERED && !BIAS && !ALIBI && !DROPOUT));

struct Task {
  int rows;        // fixed rows that exist; -1 ends the queue
  int begin, end;  // streamed tiles. They are visited from the last, each for all the job's heads
                   // Under a tile mask, these are places in the job's list
  int diagonal;    // the streamed row on the diagonal of fixed row 0
  int batch, sequence;
  int row, head;  // of the gradients that are kept in registers
  int fixed_head, stream_head;
  int stream_start, stream_len;
  Origin fixed, stream;
  int tile, earlier_end;  // which tile of its sequence this is, and where the one before it stops streaming
  int last_of_job, alibi_diagonal;
  int job_begin;               // the first streamed tile of the whole job
  int later_begin, later_end;  // the streamed tiles that later key tiles visit
  int mask;                    // which tile mask
};

// Under a tile mask, each stage of the stream has one for each group.
struct StepCell {
  int cell, tile;
  int next_cell;  // with SKIPS, so that the group knows it a step ahead
  int padding;
};

using TaskQueue = Ring<OWN_STATISTICS ? 8 : 4, sizeof(Task)>;
DEVICE const volatile Task& task_at(u32 address) { return *(const volatile Task*)__cvta_shared_to_generic(address); }

constexpr int SQUARE_BYTES = 64 * 64 * 2;  // of stored dS
using FixedRing = Ring<FIXED_STAGES, SCORES == LOADED ? 0 : Fixed1::BYTES + (MAKES_DS ? Fixed2::BYTES : 0)>;
using StreamRing =
    Ring<STREAM_STAGES, SCORES == LOADED ? Stream1::BYTES + GROUPS * SQUARE_BYTES : BIAS_AT + BIAS * BiasTile::BYTES>;
using OutRing = Ring<OUT_STAGES, OWN_STATISTICS ? Stream2::BYTES : 0>;
using ScoreRing = Ring<2, FUSED_DQ ? ScoreTile::BYTES : 0>;
using SumRing = Ring<2, FUSED_DQ == DQ_SUMMED ? 64 * HEAD_DIM * 4 : 0>;

// Each streamed tile has its LSE, its deltas and, with a bias, its LSE corrections, ordered so that one
// load gives a thread its four of every 16. With STATISTICS_IN_PRODUCT they go by rows. With TESTS_BITS, each of
// the four words of the job's keys follows in the same order.
constexpr int OPERAND_ROW_BYTES = sizeof(int4);
constexpr int SELECTOR_BYTES = 8 * OPERAND_ROW_BYTES;
constexpr int STATISTICS_BYTES = (STATISTICS_IN_PRODUCT ? OPERAND_ROW_BYTES
                                  : TESTS_BITS          ? 24
                                  : BASE_E              ? 12
                                                        : 8) *
                                 STREAM_ROWS;
constexpr int DELTAS = 4 * STREAM_ROWS;
constexpr int LSE_CORRECTIONS = 8 * STREAM_ROWS;
DEVICE u32 listed_word_offset(u32 word) { return 4 * (2 + word) * STREAM_ROWS; }
DEVICE u32 statistic_offset(u32 row) { return 4 * (row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2); }

struct Shared {
  ScoreRing scores;
  FixedRing fixed;
  StreamRing stream;
  OutRing out;
  SumRing sums;
  TaskQueue tasks;
  u32 all_statistics, all_ready, next_job_wanted, landing, all_step_cells, selectors;

  static constexpr int SELECTORS_BYTES = (STATISTICS_IN_PRODUCT && SELECTORS_IN_REGISTERS < 2) * 2 * SELECTOR_BYTES;
  static constexpr int STEP_CELL_BYTES = TILED * STREAM_STAGES * GROUPS * sizeof(StepCell);

  static constexpr int TILE_BYTES =
      ScoreRing::BYTES + FixedRing::BYTES + StreamRing::BYTES + OutRing::BYTES + SumRing::BYTES;
  static constexpr int BYTES = TILE_BYTES + STREAM_STAGES * STATISTICS_BYTES + TaskQueue::BYTES +
                               ScoreRing::BARRIER_BYTES + FixedRing::BARRIER_BYTES + StreamRing::BARRIER_BYTES +
                               OutRing::BARRIER_BYTES + SumRing::BARRIER_BYTES + TaskQueue::BARRIER_BYTES +
                               (STREAM_STAGES + 2) * MBARRIER_BYTES + STEP_CELL_BYTES + SELECTORS_BYTES;

  DEVICE explicit Shared(u32 base) {
    all_statistics = base + TILE_BYTES;
    selectors = all_statistics + STREAM_STAGES * STATISTICS_BYTES;
    all_step_cells = selectors + SELECTORS_BYTES;
    const u32 queue = all_step_cells + STEP_CELL_BYTES;
    tasks = {queue, queue + TaskQueue::BYTES};
    scores = {base, tasks.barriers + TaskQueue::BARRIER_BYTES};
    fixed = {scores.buffers + ScoreRing::BYTES, scores.barriers + ScoreRing::BARRIER_BYTES};
    stream = {fixed.buffers + FixedRing::BYTES, fixed.barriers + FixedRing::BARRIER_BYTES};
    out = {stream.buffers + StreamRing::BYTES, stream.barriers + StreamRing::BARRIER_BYTES};
    sums = {out.buffers + OutRing::BYTES, out.barriers + OutRing::BARRIER_BYTES};
    all_ready = sums.barriers + SumRing::BARRIER_BYTES;
    next_job_wanted = all_ready + STREAM_STAGES * MBARRIER_BYTES;
    landing = next_job_wanted + MBARRIER_BYTES;
  }

  DEVICE u32 step_cell(int group) const {
    return all_step_cells + (stream.stage() * GROUPS + group) * sizeof(StepCell);
  }
  DEVICE u32 statistics() const { return all_statistics + stream.stage() * STATISTICS_BYTES; }
  DEVICE u32 statistics_ready() const { return all_ready + stream.stage() * MBARRIER_BYTES; }

  DEVICE void init() const {
    scores.init(4 * larger(DQ_TILES, 1), MATH_WARPS);
    fixed.init(MATH_WARPS);
    out.init(HELPER_WARPS);
    sums.init(1, 4 * PARTS);
    stream.init(MATH_WARPS, LANES_COPY_STATISTICS ? 1 + 32 : 1);
    tasks.init(MATH_WARPS + 1 + (FUSED_DQ ? HELPER_WARPS : 0));
    if (lane_index() < STREAM_STAGES) barrier_init(all_ready + lane_index() * MBARRIER_BYTES, HELPER_WARPS);
    if (lane_index() == 0) barrier_init(next_job_wanted, 1);
    if (ZEROES_KEYS && lane_index() == 0) barrier_init(landing, 1);
  }
};
static_assert(Shared::BYTES <= SHARED_BYTES);

// Fixed row r sees streamed rows diagonal + r - before to diagonal + r + after.
DEVICE int window_before(const Band& band) { return OVER_KEYS ? band.right : band.left; }
DEVICE int window_after(const Band& band) { return OVER_KEYS ? band.left : band.right; }

// Returns where a query's row lies in the [batch, heads, rows] arrays.
DEVICE i64 query_index(const Params& p, int batch, int head, int row) {
  return (i64)(batch * p.q_heads + head) * p.schedule.q_rows + row;
}

// Under a tile mask: the entry at this place of the task's list.
DEVICE int listed_entry(const Params& p, const volatile Task& task, int place) {
  return __ldg(p.mask.list(task.mask, task.tile) + place);
}

// Runs `visit(task)` for each task of the block. Called by a whole warp.
template <class Visit>
DEVICE void each_task(TaskQueue& tasks, Visit visit) {
  NO_UNROLL
  while (true) {
    tasks.await_full();
    const volatile Task& task = task_at(tasks.buffer());
    if (uniform(task.rows) < 0) return;
    visit(task);
    __syncwarp();
    tasks.release();
  }
}

// Runs `visit(tile, head)` in the order that every role follows. `head` counts from the job's first.
template <class Visit>
DEVICE void each_step(const Params& p, const volatile Task& task, Visit visit) {
  const int begin = uniform(task.begin);
  NO_UNROLL
  for (int tile = uniform(task.end) - 1, head = 0; tile >= begin;) {
    visit(tile, head);
    if (!OVER_KEYS || ++head == p.heads_per_job) {
      head = 0;
      --tile;
    }
  }
}
