// The backward pass needs two statistics of each row: the LSE in base 2, and delta, which is rowsum(dO * O).
#pragma once
#include "common/element.cuh"

DEVICE float dot(int4 a, int4 b) {
  auto pair = [](int x, int y) { return unpack(x).x * unpack(y).x + unpack(x).y * unpack(y).y; };
  return pair(a.x, b.x) + pair(a.y, b.y) + (pair(a.z, b.z) + pair(a.w, b.w));
}

// A row without keys has an LSE of -inf, or of +inf from other libraries. Its weights must be 0.
DEVICE float to_lse_log2(float lse) { return lse == -INFINITY ? INFINITY : lse * LOG2_E; }

// The first 8 bits of `x`, the next 8 and the last 8, as bfloat16, and a zero.
DEVICE uint2 in_three_parts(float x) {
  const u32 first = __float_as_uint(x) & 0xffff0000;
  const float rest = x - __uint_as_float(first);
  const u32 second = __float_as_uint(rest) & 0xffff0000;
  const u32 third = __float_as_uint(rest - __uint_as_float(second));
  return {first >> 16 | second, third >> 16};
}

// What statistics_in_product.cuh adds to a row's scores and to its dP. Each is also multiplied by 0, so the first is
// kept finite.
DEVICE int4 statistics_operand(float lse, float delta, float scale) {
  constexpr float LOWEST = -3e38f;
  const uint2 minus_lse = in_three_parts(isinf(lse) ? LOWEST : max_keeping_nan(-lse / scale, LOWEST));
  const uint2 minus_delta = in_three_parts(isinf(lse) ? 0.f : -delta);
  return {(int)minus_lse.x, (int)minus_lse.y, (int)minus_delta.x, (int)minus_delta.y};
}
