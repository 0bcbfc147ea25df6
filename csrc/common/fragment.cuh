// How a product's accumulator lies in a warp's registers.
#pragma once
#include "common/base.cuh"

// Element i of a thread's accumulator lies in row lane / 4 + 8 * half_of(i) of its warp's 16 rows,
// and in column column_of(i) + 2 * (lane % 4).
__host__ __device__ constexpr int half_of(int i) { return i / 2 % 2; }
__host__ __device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// The first of the warp's 16 rows, among its warpgroup's 64.
DEVICE u32 warp_row(u32 thread) { return thread / 32 % 4 * 16; }

// The thread's upper row among those 64; the other is 8 further.
DEVICE int upper_row() {
  const u32 thread = thread_here();
  return warp_row(thread) + thread % 32 / 4;
}

// A quad is the four lanes that hold one row of an accumulator.
DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}
DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// Stops the compiler from moving uses of an accumulator across a wgmma_wait.
template <int N>
DEVICE void pin(float (&d)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}
template <class Integer, int N>
DEVICE void pin(Integer (&d)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(d[i])::"memory");
}
