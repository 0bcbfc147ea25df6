// Scalar types and helpers. No toolkit header is available under NVRTC, and none is needed.
#pragma once

using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define UNROLL_TWICE _Pragma("unroll 2")
#define UNROLL_EIGHT_TIMES _Pragma("unroll 8")
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)

// A warpgroup is four warps. Each warp holds 16 of the 64 rows of a product.
constexpr int WARPGROUP_THREADS = 128;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
__host__ __device__ constexpr int larger(int a, int b) { return a > b ? a : b; }
DEVICE int clamp(int x, int low, int high) { return min(max(x, low), high); }

DEVICE int lane_index() { return threadIdx.x % 32; }

// Tells ptxas that a value is the same in every lane, so that it may live in a uniform register. It sees that only if
// the source lane is a literal: `__shfl_sync` may take it from any register that holds 0, a loop's counter included.
DEVICE int uniform(int x) {
  int first;
  asm volatile("shfl.sync.idx.b32 %0, %1, 0, 31, 0xffffffff;" : "=r"(first) : "r"(x));
  return first;
}

DEVICE u64 of_lane(u64 x, int lane) {
  return (u64)__shfl_sync(ALL_LANES, (u32)(x >> 32), lane) << 32 | __shfl_sync(ALL_LANES, (u32)x, lane);
}

// The sum over this lane and those before it.
DEVICE int warp_prefix_sum(int x) {
  UNROLL
  for (int gap = 1; gap < 32; gap *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, x, gap);
    if (lane_index() >= gap) x += earlier;
  }
  return x;
}

// threadIdx.x, read anew, so that what derives from it is computed here and not kept in registers
// across the enclosing loop.
DEVICE u32 thread_here() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Lanes that skip the product save their power, which limits a busy card's clock.
DEVICE void multiply_unless_one(float& x, float factor) {
  asm("{.reg .pred p; setp.neu.f32 p, %1, 0f3F800000; @p mul.f32 %0, %0, %1;}" : "+f"(x) : "f"(factor));
}

DEVICE float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float max_keeping_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}
