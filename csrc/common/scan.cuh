// Prefix sums over a block.
#pragma once
#include "common/base.cuh"

struct BlockSums {
  int before, total;  // of the earlier threads, and of all
};

// All threads call this. It holds a barrier before and after it writes its own shared memory.
template <int Threads>
DEVICE BlockSums block_sums(int x) {
  __shared__ int of_warps[32];
  const int in_warp = warp_prefix_sum(x);
  __syncthreads();
  if (lane_index() == 31) of_warps[threadIdx.x / 32] = in_warp;
  __syncthreads();
  const int of_warp = lane_index() < Threads / 32 ? of_warps[lane_index()] : 0;
  const int earlier = __reduce_add_sync(ALL_LANES, lane_index() < threadIdx.x / 32 ? of_warp : 0);
  return {earlier + in_warp - x, (int)__reduce_add_sync(ALL_LANES, of_warp)};
}
