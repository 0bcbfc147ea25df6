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
