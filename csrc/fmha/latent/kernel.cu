// Latent decoding: a block for each split of each head block, with a producer and three math warpgroups.
#include "fmha/latent/load.cuh"
#include "fmha/latent/scores.cuh"
#include "fmha/latent/values.cuh"

// The producer's warps.
constexpr int SCHEDULER = 0;
constexpr int LOADER = 1;
constexpr int CLEANER = 2;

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
  } else if (threadIdx.x == 32 * LOADER) {
    prefetch_map(p.values);
    prefetch_map(p.rotary);
  }
  __syncthreads();
  await_previous_kernel();
  admit_next_kernel();

  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == SCHEDULER) {
      publish_segments(p, shared.segments);
    } else if (warp == LOADER) {
      load_segments(p, shared);
    } else if (warp == CLEANER) {
      clear_leftover_rows(p, own_split(p), own_head_block(p), lane_index(), 32);
    }
  } else if (warp < 8) {
    grow_registers<MATH_REGISTERS>();
    each_work(shared.segments, [&](const volatile Work& work) { Scorer{p, shared, work}.run(); });
  } else {
    grow_registers<MATH_REGISTERS>();
    each_work(shared.segments, [&](const volatile Work& work) { sum_values(p, shared, work, warp / 4 - 2); });
  }
}
