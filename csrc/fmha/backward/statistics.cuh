// What the backward pass needs of each row: its offset, which is the LSE in base 2, and its delta, rowsum(dO * O).
#pragma once
#include "common/element.cuh"

DEVICE float dot(int4 a, int4 b) {
  auto pair = [](int x, int y) { return unpack(x).x * unpack(y).x + unpack(x).y * unpack(y).y; };
  return pair(a.x, b.x) + pair(a.y, b.y) + (pair(a.z, b.z) + pair(a.w, b.w));
}

// A row without keys has an LSE of -inf, or of +inf from other libraries. Its weights must be 0.
DEVICE float weight_offset(float lse) { return lse == -INFINITY ? INFINITY : lse * LOG2_E; }
