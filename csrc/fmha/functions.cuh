// What the code that is generated from a score or mask function builds on (see hopper/function_source.py).
// Each operation means what PyTorch's does.
#pragma once
#include "common/base.cuh"

// libdevice's accurate functions, which --use_fast_math leaves alone.
extern "C" {
__device__ float __nv_expf(float), __nv_exp2f(float), __nv_logf(float), __nv_log2f(float), __nv_log10f(float);
__device__ float __nv_sinf(float), __nv_cosf(float), __nv_tanhf(float), __nv_powf(float, float);
}

template <class T>
DEVICE T load_captured(u64 address) {
  return __ldg((const T*)address);
}
DEVICE float widen_bfloat16(u16 bits) { return __uint_as_float((u32)bits << 16); }
DEVICE float widen_float16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
DEVICE float to_bfloat16(float x) {
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return widen_bfloat16(bits);
}
DEVICE float to_float16(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return widen_float16(bits);
}

// A function also runs where its result is hidden, so a divisor may be 0.
template <class T>
DEVICE T modulo(T x, T y) {
  const T rest = y == 0 || y == (T)-1 && y < 0 ? 0 : x % y;
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}
template <class T>
DEVICE T floor_divide(T x, T y) {
  return y == 0 ? x : x / y - (x % y != 0 && (x < 0) != (y < 0));
}
template <class T>
DEVICE T real_modulo(T x, T y) {
  const T rest = fmod(x, y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}
template <class T>
DEVICE T real_floor_divide(T x, T y) {
  return y == 0 ? x / y : rint((x - real_modulo(x, y)) / y);
}

// By a positive number, for which the host has put a multiplier and a shift in `magic`.
DEVICE int floor_divide_by(int x, u64 magic) {
  const int sign = x >> 31;
  return (int)((u64)(u32)(x ^ sign) * (u32)magic >> (u32)(magic >> 32)) ^ sign;
}

DEVICE i64 shift_left(i64 x, i64 places) { return (u64)places < 64 ? (u64)x << places : 0; }
DEVICE i64 shift_right(i64 x, i64 places) { return x >> ((u64)places < 64 ? places : 63); }

DEVICE i64 integer_power(i64 x, i64 exponent) {
  if (exponent < 0) return x == 1 || x == -1 ? (exponent % 2 ? x : 1) : 0;
  u64 product = 1;
  for (u64 square = x; exponent; exponent /= 2) {
    if (exponent % 2) product *= square;
    square *= square;
  }
  return product;
}

// A NaN wins.
template <class T>
DEVICE T real_minimum(T x, T y) {
  return x < y || x != x ? x : y;
}
template <class T>
DEVICE T real_maximum(T x, T y) {
  return x > y || x != x ? x : y;
}

// The hardware's sine and cosine are accurate only near zero.
DEVICE float reduced_angle(float x) {
  constexpr float TURN = 6.2831854820251465f;
  constexpr float TURN_ERROR = 1.7484555314695172e-7f;
  const float turns = rintf(x * (1 / TURN));
  return fmaf(turns, TURN_ERROR, fmaf(turns, -TURN, x));
}

// Sets s[i] = change(i, s[i]) for all of an accumulator, with `ByRows` one row after the other. A long function stays
// a loop over local memory: unrolled, it takes minutes to compile, and overflows the instruction cache.
template <bool IsLong, bool ByRows, int N, class Change>
DEVICE void change_each(float (&s)[N], Change change) {
  auto place = [](int n) { return ByRows ? n % (N / 2) / 2 * 4 + n / (N / 2) * 2 + n % 2 : n; };
  if constexpr (IsLong) {
    float copy[N];
    UNROLL
    for (int i = 0; i < N; ++i) copy[i] = s[i];
    NO_UNROLL
    for (int n = 0; n < N; ++n) copy[place(n)] = change(place(n), copy[place(n)]);
    UNROLL
    for (int i = 0; i < N; ++i) s[i] = copy[i];
  } else {
    UNROLL
    for (int n = 0; n < N; ++n) s[place(n)] = change(place(n), s[place(n)]);
  }
}

// Gradients for one element of a captured tensor, summed until the next score belongs to another. Most neighbouring
// scores share theirs, in a clamped table or a parameter of the head, and so need no atomic of their own.
template <class Offset>
struct Run {
  Offset element = 0;
  float sum = 0;

  DEVICE void flush(u64 gradient) {
    if (sum != 0) atomicAdd((float*)gradient + element, sum);
    sum = 0;
  }
  DEVICE void add(u64 gradient, Offset to, float value) {
    if (to != element) flush(gradient);
    element = to;
    sum += value;
  }
};
