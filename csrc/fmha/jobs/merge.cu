// Folds the parts of each split row, in order. A warp loads AT_ONCE parts together, and STRIPS strips of 128 columns
// of each. With TEAMS, idle warps share the parts of a long row, which changes its rounding. The kernel also checks
// the lengths and pages, while the last jobs still run.
#include "common/sm90.cuh"
#include "fmha/check_sequences.cuh"
#include "fmha/jobs/results.cuh"

struct Params {
  Table table;
  Results results;
  SequenceCheck check;
  int host_parts, padding;  // if the host has planned the jobs, which then split every row or none
};
#include "generated/params.cuh"

constexpr int WARPS = 8;
constexpr int PIECES = ceil_div(VALUE_DIM, 128 * STRIPS);  // of a row, each for one warp

constexpr int LEAST_PARTS_FOR_A_TEAM = 12;
static_assert(!TEAMS || STRIPS == 1);

// The thread's columns of a row, over the parts so far.
struct Folded {
  Total total{-INFINITY, 0};
  float4 sums[STRIPS] = {};

  DEVICE void add(Total part, const float4 (&values)[STRIPS]) {
    const Shares shares = total.fold(part);
    UNROLL
    for (int strip = 0; strip < STRIPS; ++strip) {
      const float4 x = sums[strip];
      const float4 y = values[strip];
      sums[strip] = {shares.mix(x.x, y.x), shares.mix(x.y, y.y), shares.mix(x.z, y.z), shares.mix(x.w, y.w)};
    }
  }

  DEVICE void add_partial_rows(const Table& table, int begin, int end, int column) {
    NO_UNROLL
    for (int first = begin; first < end; first += AT_ONCE) {
      Total totals[AT_ONCE];
      float4 values[AT_ONCE][STRIPS];
      UNROLL
      for (int i = 0; i < AT_ONCE; ++i) {
        // No load is conditional, so that all are in flight at once.
        const float* from = partial_row(table, min(first + i, end - 1));
        totals[i] = total_of(from);
        UNROLL
        for (int strip = 0; strip < STRIPS; ++strip) {
          values[i][strip] = __ldcg((const float4*)(from + min(column + 128 * strip, VALUE_DIM - 4)));
        }
      }
      __syncwarp();
      UNROLL
      for (int i = 0; i < AT_ONCE; ++i) {
        if (first + i >= end) break;
        add(totals[i], values[i]);
      }
    }
  }

  // The first of `team` neighbouring warps takes in the others' sums. A warp does this at most once.
  DEVICE void add_team(int team) {
    __shared__ Total totals[WARPS];
    __shared__ float4 values[WARPS][32][STRIPS];
    const int warp = threadIdx.x / 32;
    if (lane_index() == 0) totals[warp] = total;
    values[warp][lane_index()][0] = sums[0];
    named_sync(1 + warp / team, 32 * team);
    if (warp % team) return;
    NO_UNROLL
    for (int other = warp + 1; other < warp + team; ++other) add(totals[other], values[other][lane_index()]);
  }
};

// The warp is one of `team`, which is a power of two.
DEVICE void merge_piece(const Params& p, const MergedRow& row, int column, int team) {
  const int member = threadIdx.x / 32 & (team - 1);
  if (row.parts < LEAST_PARTS_FOR_A_TEAM) team = 1;
  if (member >= team) return;
  auto start_of = [&](int n) { return row.first_partial + (n * row.parts >> (__ffs(team) - 1)); };
  Folded folded;
  folded.add_partial_rows(p.table, start_of(member), start_of(member + 1), column);
  if (team > 1) folded.add_team(team);
  if (member) return;

  const int entry = (u32)row.token / p.results.q_rows;
  const int token = row.token - entry * p.results.q_rows;
  const float factor = p.results.finish(entry, token, row.head, folded.total, column == 0);
  u16* line = p.results.out.at(entry, token, row.head);
  UNROLL
  for (int strip = 0; strip < STRIPS; ++strip) {
    const float4 x = folded.sums[strip];
    const int own = column + 128 * strip;
    if (own < VALUE_DIM) *(uint2*)(line + own) = {pack_result(x.x, x.y, factor), pack_result(x.z, x.w, factor)};
  }
}

// Returns how many warps each piece can have, if all are merged at once.
DEVICE int team_size(u32 pieces) {
  int team = TEAMS ? WARPS : 1;
  while (team > 1 && pieces * team > WARPS * gridDim.x) team /= 2;
  return team;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) fusedops_fmha_merge(const __grid_constant__ Params p) {
  // The attention kernel admits this one after its own wait, so the lengths and the header can be read at once.
  const Results& results = p.results;
  const u32 all_rows = results.batch * results.q_rows * results.heads;
  const u32 pieces = PIECES * (p.host_parts == 0 ? p.table.header().merged_rows : p.host_parts > 1 ? all_rows : 0);
  if (p.check.q_start) p.check.run(blockIdx.x, gridDim.x, 32 * WARPS);
  // Whatever the other blocks do, this kernel must not end before that one.
  if (blockIdx.x >= pieces && blockIdx.x > 0) return;
  const int team = team_size(pieces);
  u32 piece = threadIdx.x / 32 / team * gridDim.x + blockIdx.x;
  await_previous_kernel();
  auto record_of = [&](u32 piece) {
    const int row = piece / PIECES;
    if (p.host_parts) return int4{row * p.host_parts, p.host_parts, row / results.heads, row % results.heads};
    return piece < pieces ? __ldcg((const int4*)p.table.merged() + row) : int4{};
  };
  NO_UNROLL
  for (int4 next = record_of(piece); piece < pieces; piece += WARPS * gridDim.x) {
    const MergedRow row = __builtin_bit_cast(MergedRow, next);
    if constexpr (!TEAMS) next = record_of(piece + WARPS * gridDim.x);
    merge_piece(p, row, piece % PIECES * 128 * STRIPS + 4 * lane_index(), team);
    if constexpr (TEAMS) next = record_of(piece + WARPS * gridDim.x);  // any sooner, it would not fit the registers
  }
}
