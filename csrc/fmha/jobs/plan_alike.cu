// Lists the jobs of sequences that each have one token and about as many keys, and that fill the card unsplit. Top-k
// attention has thousands of those, for which plan.cu would take long. A thread takes one, and the last go first.
#include "common/sm80.cuh"
#include "fmha/check_sequences.cuh"
#include "fmha/jobs/table.cuh"

struct Params {
  Schedule schedule;
  SequenceCheck batch;
};
#include "generated/params.cuh"

constexpr int THREADS = 128;

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_fmha_plan_alike(const __grid_constant__ Params p) {
  admit_next_kernel();
  await_previous_kernel();
  const Schedule& s = p.schedule;
  const int n = blockIdx.x * THREADS + threadIdx.x;
  if (n >= p.batch.sequences) return;
  const int row_tiles = ceil_div(s.group.value, JOB_ROWS);
  const int first_unit = (p.batch.sequences - 1 - n) * row_tiles;
  s.table.entries()[n] = {.q_start = n,
                          .q_len = 1,
                          .kv_len = p.batch.kv_len[n],
                          .first_unit = first_unit,
                          .row_tiles = row_tiles,
                          .parts = 1,
                          .section_heads = 1,
                          .first_partial = UNSPLIT};
  for (int tile = 0; tile < row_tiles; ++tile) s.table.sequence_of_unit()[first_unit + tile] = n;
  const u32 units = p.batch.sequences * row_tiles;
  if (n == 0) s.table.header() = {.ends = {units, units, units}};
}
