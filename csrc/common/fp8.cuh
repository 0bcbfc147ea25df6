// Turns e4m3 numbers into the element type, times a scale.
#pragma once
#include "common/element.cuh"

DEVICE u32 widen(u16 pair, float scale) {
  float low, high;
  asm("{.reg .b32 both; .reg .b16 a, b; cvt.rn.f16x2.e4m3x2 both, %2; mov.b32 {a, b}, both; cvt.f32.f16 %0, a; "
      "cvt.f32.f16 %1, b;}"
      : "=f"(low), "=f"(high)
      : "h"(pair));
  return pack(low * scale, high * scale);
}

DEVICE uint4 widen(u32 first, u32 second, float scale) {
  return {widen(first, scale), widen(first >> 16, scale), widen(second, scale), widen(second >> 16, scale)};
}

// Eight codes as float16, which holds them exactly.
DEVICE int4 widen_to_float16(u32 first, u32 second) {
  int4 wide;
  auto four = [](u32 codes, int& low, int& high) {
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
        : "=r"(low), "=r"(high)
        : "r"(codes));
  };
  four(first, wide.x, wide.y);
  four(second, wide.z, wide.w);
  return wide;
}
