// Attention backward: persistent blocks, each with one producer warpgroup and GROUPS math warpgroups.
#include "fmha/backward/dq_accumulate.cuh"
#include "fmha/backward/load.cuh"
#include "fmha/backward/mainloop.cuh"
#include "fmha/backward/own_statistics.cuh"

// The producer's warps.
constexpr int LOADER = 0;
constexpr int SCHEDULER = 1;
constexpr int FIRST_HELPER = 2;
constexpr bool IN_RUNS = FUSED_DQ == DQ_SUMMED && !ORDERED && !TILED;

DEVICE void schedule(const Params& p, Shared shared) {
  if (!p.overlaps) await_previous_kernel();  // everything else follows from a task, and so from this wait
  admit_next_kernel();
  auto publish = [&](const Job& job, TaskQueue& queue) { publish_job(p, job, queue); };
  if constexpr (CONVERT_DQ_EARLY) {
    EarlyConversion conversion;
    auto wait = [&](u32 barrier, int parity) { conversion.until(p, barrier, parity); };
    deal_jobs<1, IN_RUNS>(p.schedule, shared.tasks, shared.next_job_wanted, publish, wait);
    const TaskQueue last_task = shared.tasks.back(2);  // before the end mark
    wait(last_task.empty(), last_task.phase());
  } else {
    deal_jobs<1, IN_RUNS>(p.schedule, shared.tasks, shared.next_job_wanted, publish);
  }
  await_previous_kernel();  // whatever follows this pass also follows that one
}

extern "C" __global__ void __launch_bounds__(WARPGROUP_THREADS*(GROUPS + 1), 1)
    fusedops_fmha_backward(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Shared shared(shared_address(memory));
  const int warp = uniform(threadIdx.x / 32);
  if (warp == LOADER) {
    shared.init();
    write_selectors(shared);
    fence_async();
  }
  if (threadIdx.x == 32 * SCHEDULER) {
    prefetch_map(p.fixed1);
    prefetch_map(p.fixed2);
    prefetch_map(p.stream1);
    prefetch_map(p.stream2);
  }
  __syncthreads();

  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == LOADER) {
      load_tasks(p, shared);
    } else if (warp == SCHEDULER) {
      schedule(p, shared);
    } else if constexpr (FUSED_DQ == DQ_IN_PLACE) {
      make_statistics(p, shared);
    } else if constexpr (FUSED_DQ == DQ_SUMMED) {
      accumulate_dq(p, shared, warp - FIRST_HELPER);
    }
  } else {
    grow_registers<MATH_REGISTERS>();
    MathPingPong{warp / 4 - 1}.start();
    each_task(shared.tasks, [&](const volatile Task& task) {
      (SCORES == LOADED ? multiply_stored : compute_task)(p, shared, task, warp / 4 - 1);
    });
  }
}
