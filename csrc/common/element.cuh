// The 16-bit element type. ELEMENT is its PTX name, "f16" or "bf16"; the host defines it.
#pragma once
#include "common/base.cuh"

constexpr bool ELEMENT_IS_BF16 = ELEMENT[0] == 'b';

template <bool Bf16>
DEVICE u32 pack_as(float low, float high) {
  u32 packed;
  if constexpr (Bf16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(low), "f"(high));
  }
  return packed;
}

template <bool Bf16>
DEVICE float2 unpack_as(u32 packed) {
  if constexpr (Bf16) return {__uint_as_float(packed << 16), __uint_as_float(packed & 0xffff0000)};
  float2 pair;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(pair.x), "=f"(pair.y)
      : "r"(packed));
  return pair;
}

DEVICE u32 pack(float low, float high) { return pack_as<ELEMENT_IS_BF16>(low, high); }
DEVICE float2 unpack(u32 packed) { return unpack_as<ELEMENT_IS_BF16>(packed); }

// Rounds an accumulator. The result is also the register layout of a wgmma's A operand, four
// registers for each step of 16 columns.
template <int N>
DEVICE void pack(u32 (&to)[N], const float (&from)[2 * N]) {
  UNROLL
  for (int i = 0; i < N; ++i) to[i] = pack(from[2 * i], from[2 * i + 1]);
}
