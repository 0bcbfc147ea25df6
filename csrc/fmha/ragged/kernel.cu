// The ragged kernel: persistent blocks, each with a producer warpgroup, GROUPS math warpgroups, and for an FP8 cache
// one more that widens it.
#include "fmha/ragged/compute.cuh"
#include "fmha/ragged/load.cuh"

// The producer's warps.
constexpr int SCHEDULER = 0;
constexpr int FINDER = 1;
constexpr int KEY_LOADER = 2;

constexpr int HELPER_GROUPS = 1 + FP8_CACHE;
constexpr int FIRST_MATH_THREAD = HELPER_GROUPS * WARPGROUP_THREADS;

extern "C" __global__ void __launch_bounds__(WARPGROUP_THREADS*(GROUPS + HELPER_GROUPS), RESIDENT_BLOCKS)
    fusedops_fmha_ragged(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared(shared_address(memory));
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shared.init(warp);
    fence_async();
  } else if (threadIdx.x == WARPGROUP_THREADS) {
    prefetch_map(p.k_runs);
    prefetch_map(p.v_runs);
  }
  __syncthreads();

  if (warp < 4 * HELPER_GROUPS) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == SCHEDULER) {
      schedule_jobs(p, shared);
    } else if (warp == FINDER) {
      find_keys(p, shared);
    } else if (warp == KEY_LOADER) {
      load_keys(p, shared);
    } else if (warp < 4) {
      load_values(p, shared);
    } else if constexpr (FP8_CACHE) {
      widen_cache(shared);
    }
    await_all_copies();
  } else {
    grow_registers<MATH_REGISTERS>();
    if constexpr (PAGED)
      prefetch_table(p.table.pages, (i64)(p.last_sequence + 1) * p.table.width, threadIdx.x - FIRST_MATH_THREAD);
    compute_jobs(p, shared, warp / 4 - HELPER_GROUPS);
  }
}
