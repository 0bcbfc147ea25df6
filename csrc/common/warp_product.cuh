// One warp's `d += a * b` for 16 rows and 8 columns, over 32 bytes.
#pragma once
#include "common/base.cuh"

template <bool Fp8 = false>
DEVICE void warp_product(float* d, const u32* a, const u32* b) {
#define MULTIPLY(SHAPE, TYPE)                                               \
  asm volatile("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE      \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (Fp8) {
    MULTIPLY("m16n8k32", "e4m3");
  } else {
    MULTIPLY("m16n8k16", ELEMENT);
  }
#undef MULTIPLY
}

DEVICE void warp_product_int8(int* d, const u32* a, const u32* b) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
