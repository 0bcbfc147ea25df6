// A persistent matrix product: packed times dense on `wgmma.sp`, or dense times dense under a mask.
//
// One thread loads, and two warpgroups multiply. The blocks of a cluster each load a share of the
// right operand for all, so a stage is free once the math warps of every block have left it.
#include "sparse24/epilogue.cuh"
#include "sparse24/schedule.cuh"
#include "generated/wgmma.cuh"
#include "generated/wgmma_sparse.cuh"

DEVICE void load_step(const Params& p, u32 to, u32 bar, int row, int column, int step) {
  const int rank = blockIdx.x % CLUSTER;
  const int k = step * STEP;
  if constexpr (RIGHT_K_MAJOR) {
    const int first = rank * COLUMNS / CLUSTER;
    tma_load_matrix<CLUSTER>(to + first * 128, p.right, bar, k, column + first);
  } else {
    const int first = rank * STEP / CLUSTER;
    UNROLL
    for (int s = 0; s < RightByRows::SLABS; ++s) {
      tma_load_matrix<CLUSTER>(to + s * RightByRows::SLAB_BYTES + first * 128, p.right, bar, column + 64 * s,
                               k + first);
    }
  }
  if constexpr (FP8) {
    UNROLL
    for (int s = 0; s < SLABS; ++s) {
      // Beyond the matrix the values arrive as zeros, and the last metadata is read again.
      const i64 square = (i64)(min(row + 128 * s, p.rows - 1) / 128) * p.all_steps + min(step, p.all_steps - 1);
      tma_load_matrix<1>(to + LEFT_AT + s * 2 * SLAB_BYTES, p.left, bar, k / 2, row + 128 * s);
      bulk_load(to + META_AT + s * 2 * SLAB_META_BYTES, p.meta + square * 2 * SLAB_META_BYTES, 2 * SLAB_META_BYTES,
                bar);
    }
  } else if constexpr (SPARSE) {
    UNROLL
    for (int s = 0; s < SLABS; ++s) {
      // Beyond the last panel of rows, that one is read again; the results are dropped.
      const i64 panel = (i64)(min(row + 128 * s, p.rows - 1) / 128) * p.all_steps + min(step, p.all_steps - 1);
      bulk_load(to + LEFT_AT + s * 2 * SLAB_BYTES, p.values + panel * 2 * SLAB_BYTES, 2 * SLAB_BYTES, bar);
      bulk_load(to + META_AT + s * 2 * SLAB_META_BYTES, p.meta + panel * 2 * SLAB_META_BYTES, 2 * SLAB_META_BYTES, bar);
    }
  } else {
    UNROLL
    for (int s = 0; s < 2; ++s) tma_load_matrix<1>(to + LEFT_AT + s * SLAB_BYTES, p.left, bar, row + 64 * s, k);
  }
}

DEVICE u64 right_operand(u32 stage, int k) {
  return RIGHT_K_MAJOR ? RightByColumns::over_columns(stage, k / 16) : RightByRows::over_rows(stage, k / 16);
}

// For 8-bit products a thread has 32 columns of one row, where the packed form gives it 16 of two. `half` of the step
// has a panel of its own.
DEVICE u32 fp8_positions(u32 stage, u32 slab, int half) {
  const u32 thread = threadIdx.x % WARPGROUP_THREADS;
  const u32 at = stage + META_AT + slab / 2 * 2048 + half * 1024 + slab % 2 * 512 + thread / 2 * 8;
  const u32 left = __float_as_uint(load_shared_float(at));
  const u32 right = __float_as_uint(load_shared_float(at + 4));
  return __byte_perm(left, right, thread % 2 ? 0x7632 : 0x5410);
}

DEVICE void multiply_step(float (&sums)[SLABS][COLUMNS / 2], u32 stage, u32 group, bool accumulate) {
  // In a cluster, an address has the block's rank in its top byte, which a descriptor has no room for.
  const u32 right = stage & 0xffffff;
  const u32 left = right + LEFT_AT + group * SLABS * SLAB_BYTES;
  if constexpr (FP8) {
    u32 meta[2][SLABS];
    UNROLL
    for (int i = 0; i < 2 * SLABS; ++i)
      meta[i / SLABS][i % SLABS] = fp8_positions(stage, group * SLABS + i % SLABS, i / SLABS);
    wgmma_fence();
    UNROLL
    for (int half = 0; half < 2; ++half) {
      UNROLL
      for (int s = 0; s < SLABS; ++s) {
        wgmma_sparse_fp8(sums[s], PackedSlab::over_columns(left + s * SLAB_BYTES, half),
                         right_operand(right, 32 * half), meta[half][s], accumulate || half);
      }
    }
  } else if constexpr (SPARSE) {
    u32 meta[SLABS];
    UNROLL
    for (int s = 0; s < SLABS; ++s) {
      meta[s] = __float_as_uint(
          load_shared_float(stage + META_AT + (group * SLABS + s) * SLAB_META_BYTES + threadIdx.x % 128 * 4));
    }
    wgmma_fence();
    UNROLL
    for (int s = 0; s < SLABS; ++s) {
      wgmma_sparse<0, !RIGHT_K_MAJOR>(sums[s], PackedSlab::over_columns(left + s * SLAB_BYTES, 0),
                                      right_operand(right, 0), meta[s], accumulate);
    }
    UNROLL
    for (int s = 0; s < SLABS; ++s) {
      wgmma_sparse<1, !RIGHT_K_MAJOR>(sums[s], PackedSlab::over_columns(left + s * SLAB_BYTES, 1),
                                      right_operand(right, 32), meta[s], true);
    }
  } else {
    wgmma_fence();
    UNROLL
    for (int i = 0; i < STEP / 16; ++i) {
      wgmma<1, 1>(sums[0], DenseSlab::over_rows(left, i), right_operand(right, 16 * i), accumulate || i);
    }
  }
  wgmma_commit();
}

DEVICE void release(u32 empty) {
  if constexpr (CLUSTER == 1) {
    barrier_arrive_warp(empty);
  } else if (lane_index() < CLUSTER) {
    barrier_arrive_at(empty, lane_index());
  }
}

DEVICE void load_tile(const Params& p, Stages& stages, int row, int column) {
  NO_UNROLL
  for (int step = 0; step < p.steps; ++step) {
    stages.await_empty();
    barrier_expect(stages.full(), STAGE_BYTES);
    if constexpr (FUSION == PARTIAL) {
      load_step(p, stages.buffer(), stages.full(), row, 0, column / COLUMNS * p.steps + step);
    } else {
      load_step(p, stages.buffer(), stages.full(), row, column, step);
    }
    stages.advance();
  }
}

DEVICE void multiply_tile(const Params& p, Stages& stages, u32 group, float (&sums)[SLABS][COLUMNS / 2]) {
  // Steps come in pairs, so that the one in flight keeps its metadata registers.
  u32 previous_stage;
  NO_UNROLL
  for (int step = 0; step < p.steps; step += 2) {
    UNROLL
    for (int i = 0; i < 2; ++i) {
      stages.await_full();
      multiply_step(sums, stages.buffer(), group, step + i);
      wgmma_wait<1>();
      if (step + i) release(previous_stage);
      previous_stage = stages.empty();
      stages.advance();
    }
  }
  wgmma_wait<0>();
  release(previous_stage);
  UNROLL
  for (int s = 0; s < SLABS; ++s) pin(sums[s]);
}

DEVICE void write_part(const Params& p, int first_row, int part, const float (&sums)[SLABS][COLUMNS / 2]) {
  UNROLL
  for (int i = 0; i < SLABS * COLUMNS / 2; ++i) {
    const int element = i % (COLUMNS / 2);
    const int row = first_row + i / (COLUMNS / 2) * 64 + upper_row() + 8 * half_of(element);
    const int column = column_of(element) + threadIdx.x % 4 * 2;
    if (row < p.rows && column < p.columns) {
      p.parts[((i64)part * p.columns + column) * p.rows + row] = sums[i / (COLUMNS / 2)][element];
    }
  }
}

// The launch has 168 for each thread of three warpgroups.
constexpr int PRODUCER_REGISTERS = 24;
constexpr int MATH_REGISTERS = 240;

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1)
    fusedops_sparse24_product(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  const u32 shared = shared_address(memory);
  const int group = uniform(threadIdx.x / WARPGROUP_THREADS) - 1;
  Stages stages{shared, shared + BARRIERS_AT};
  const NextTile next{shared + NEXT_TILE_AT, shared + NEXT_TILE_AT + NextTile::BYTES};
  if (threadIdx.x < 32) {
    next.init((MATH_WARPS + 1) * CLUSTER);
    stages.init(MATH_WARPS * CLUSTER);
    fence_async();
  }
  if (threadIdx.x == 32) {
    prefetch_map(p.right);
    if constexpr (RESULTS > 0) prefetch_map(p.out);
  }
  if constexpr (CLUSTER > 1) {
    cluster_sync();
  } else {
    __syncthreads();
  }
  await_previous_kernel();
  admit_next_kernel();

  if (group < 0) {
    shrink_registers<PRODUCER_REGISTERS>();
    const int warp = uniform(threadIdx.x / 32);
    if (warp == 0 && elect_lane()) {
      for_each_tile<false>(p, next, [&](int row, int column) { load_tile(p, stages, row, column); });
    } else if (warp == 1 && p.counter && blockIdx.x % CLUSTER == 0 && elect_lane()) {
      claim_tiles(p, next);
    }
  } else {
    grow_registers<MATH_REGISTERS>();
    for_each_tile<true>(p, next, [&](int row, int column) {
      const Epilogue epilogue(p, shared, group, row, column);
      // The first step overwrites these. Left unset, they make NVRTC 12 serialise the products.
      float sums[SLABS][COLUMNS / 2] = {};
      UNROLL
      for (int s = 0; s < SLABS; ++s) pin(sums[s]);
      multiply_tile(p, stages, group, sums);
      if constexpr (FUSION == PARTIAL) {
        write_part(p, row + group * 64 * SLABS, column / COLUMNS, sums);
      } else {
        epilogue.write(p, sums);
      }
    });
    if (threadIdx.x % WARPGROUP_THREADS == 0) await_bulk_done();
  }
  // No block may leave while another can still arrive on its barriers.
  if constexpr (CLUSTER > 1) cluster_sync();
}
