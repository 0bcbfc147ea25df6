// Attention forward: persistent blocks, each with one producer warpgroup and GROUPS math warpgroups.
#include "fmha/forward/compute.cuh"
#include "fmha/forward/load.cuh"
#include "fmha/forward/load_tiled.cuh"
#include "fmha/forward/widen.cuh"

// The producer's first two warps. The others widen V for FP8.
constexpr int LOADER = 0;
constexpr int SCHEDULER = 1;

DEVICE void schedule_jobs(const Params& p, const Shared& shared) {
  await_previous_kernel();  // everything else follows from a job, and so from this wait
  deal_jobs<32>(p.schedule, shared.jobs, shared.next_job_wanted, [&](const Job& job, JobQueue& queue) {
    if constexpr (FP8) await_widened(p.widening, job.batch, (u32)job.head / p.heads_per_kv);
    queue.push([&](u32 to) { (TILED ? publish_tiled_job : publish_job)(p, job, to); });
  });
}

extern "C" __global__ void __launch_bounds__(WARPGROUP_THREADS*(GROUPS + 1), 1)
    fusedops_fmha_forward(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared(shared_address(memory));
  const int warp = uniform(threadIdx.x / 32);
  const bool is_producer = warp < 4;
  if (is_producer) {
    shared.init(warp);
    if constexpr (FP8_WEIGHTS) write_ones(shared);
    fence_async();
  } else if (threadIdx.x == WARPGROUP_THREADS) {
    prefetch_map(p.q);
    prefetch_map(p.k);
    prefetch_map(p.v);
  }
  __syncthreads();

  if (is_producer) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == LOADER) {
      if constexpr (TILED) {
        TiledLoader{p, shared}.run();
      } else if (elect_lane()) {
        load_jobs(p, shared);
      }
    } else if (warp == SCHEDULER) {
      schedule_jobs(p, shared);
    } else if constexpr (FP8) {
      widen_ahead(p.widening);
    }
  } else {
    grow_registers<MATH_REGISTERS>();
    compute_jobs(p, shared, warp / 4 - 1);
  }
}
