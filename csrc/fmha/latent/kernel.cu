// Latent attention: persistent blocks, each with a producer and three math warpgroups.
#include "fmha/latent/narrow.cuh"

// The producer's warps.
constexpr int SCHEDULER = 0;
constexpr int FRONT_LOADER = 1;
constexpr int MIDDLE_LOADER = 2;

constexpr int PRODUCER_REGISTERS = 32;
constexpr int MATH_REGISTERS = 160;

extern "C" __global__ void __launch_bounds__(4 * WARPGROUP_THREADS, 1)
    fusedops_fmha_latent(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Shared shared(shared_address(memory));
  const int warp = uniform(threadIdx.x / 32);
  if (warp == SCHEDULER) {
    shared.init();
    fence_async();
  } else if (threadIdx.x == 32 * FRONT_LOADER) {
    prefetch_map(p.value_runs);
    prefetch_map(p.rotary_runs);
  }
  __syncthreads();

  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == SCHEDULER) {
      schedule_jobs(p, shared);
    } else if (warp == FRONT_LOADER) {
      load_front(p, shared);
    } else if (warp == MIDDLE_LOADER) {
      load_middle(p, shared);
    } else {
      load_end(p, shared);
    }
    await_all_copies();
  } else if (warp < 8) {
    grow_registers<MATH_REGISTERS>();
    each_job(shared.jobs, [&](QueuedJob job) {
      if (is_narrow(job)) {
        score_narrow_job(p, shared, job);
      } else {
        Scorer{p, shared, job}.run();
      }
    });
  } else {
    grow_registers<MATH_REGISTERS>();
    const u32 thread = threadIdx.x - 2 * WARPGROUP_THREADS;
    if constexpr (PAGED) prefetch_table(p.table.pages, (i64)p.sequences * p.table.width, thread);
    const int half = warp / 4 - 2;
    each_job(shared.jobs, [&](QueuedJob job) {
      if (!is_narrow(job)) {
        sum_values(p, shared, job, half);
      } else if (half == 0) {
        sum_narrow_values(p, shared, job);
      } else {
        weigh_narrow_job(p, shared, job);
      }
    });
  }
}
