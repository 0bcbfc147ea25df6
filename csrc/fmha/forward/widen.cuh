// The producer's two spare warps turn each FP8 tile of V, which follows K in its stage, into a stage of V.
#pragma once
#include "common/fp8.cuh"
#include "fmha/forward/config.cuh"

static_assert(!WIDENS || (KEYS % 64 == 0 && VALUE_DIM == 2 * HEAD_DIM && !BIAS && !PAGE_ROWS && !REVERSED_KEYS));

// A thread has whole rows, and so one scale; the swizzle spreads its warp over the banks.
DEVICE void widen_row(u32 to, u32 from, u32 row, float scale) {
  NO_UNROLL for (u32 chunk = 0; chunk < HEAD_DIM / 8; chunk += 2) {
    const int4 narrow[2] = {load_shared(from + KTile::offset(row, chunk)), load_shared(from + KTile::offset(row, chunk + 1))};
    const u32 first = to + VTile::offset(row, 2 * chunk);
    UNROLL for (int i = 0; i < 2; ++i) {
      write_word(first ^ 32 * i, widen(narrow[i].x, narrow[i].y, scale));
      write_word(first ^ 32 * i + 16, widen(narrow[i].z, narrow[i].w, scale));
    }
  }
}

DEVICE void widen_jobs(const Params& p, Shared shared) {
  constexpr int ROWS = larger(KEYS / 64, 1);
  NO_UNROLL for (;; shared.jobs.release()) {
    shared.jobs.await_full();
    const Extent extent = read_word<Extent>(shared.jobs.buffer());
    if (extent.rows < 0) return;
    const Target target = read_word<Target>(shared.jobs.buffer() + TARGET_OFFSET);
    const Origin kv = read_word<Source>(shared.jobs.buffer() + SOURCE_OFFSET).kv;
    const i64 first = p.schedule.table ? kv.row + kv.outer - p.schedule.kv_rows : kv.row;
    const float* scales = p.v_scales + (i64)target.batch * p.v_scale_strides[0] + first * p.v_scale_strides[1] + target.kv_head * p.v_scale_strides[2];
    NO_UNROLL for (int t = 0; t < extent.key_tiles; ++t) {
      float scale[ROWS];
      UNROLL for (int r = 0; r < ROWS; ++r) {
        const int key = t * KEYS + 64 * r + threadIdx.x % 64;
        scale[r] = p.v_scales && key < extent.keys ? scales[(i64)key * p.v_scale_strides[1]] : 1;
      }
      shared.k.await_full(), shared.v.await_empty();
      UNROLL for (int r = 0; r < ROWS; ++r) widen_row(shared.v.buffer(), shared.k.buffer() + KTile::BYTES, 64 * r + threadIdx.x % 64, scale[r]);
      fence_async(), __syncwarp();
      barrier_arrive_warp(shared.v.full()), shared.v.advance(), shared.k.release();
    }
  }
}
