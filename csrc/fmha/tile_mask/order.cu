// Sorts the jobs of each mask by their work. One warp counts the jobs that come before its own.
#include "common/sm80.cuh"
#include "fmha/tile_mask/layout.cuh"

struct Params {
  TileMask mask;
  int all_jobs, stream_tiles;
};
#include "generated/params.cuh"

constexpr int WARPS = 4;

extern "C" __global__ void __launch_bounds__(32 * WARPS) fusedops_mask_order(const __grid_constant__ Params p) {
  admit_next_kernel();
  await_previous_kernel();
  const int index = blockIdx.x * WARPS + threadIdx.x / 32;
  if (index >= p.all_jobs) return;
  const TileJob own = p.mask.unsorted[index];
  const int first = index - index % p.mask.jobs;
  int before = 0;
  for (int other = lane_index(); other < p.mask.jobs; other += 32) {
    const int entries = p.mask.unsorted[first + other].entries;
    before += entries < own.entries || entries == own.entries && other < own.number;
  }
  before = __reduce_add_sync(ALL_LANES, before);
  if (lane_index() == 0) p.mask.by_work[first + before] = own;
}
