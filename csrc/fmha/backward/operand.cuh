// What the kernels of the backward pass share.
#pragma once
#include "common/element.cuh"

// A 16-bit [batch, rows, heads, dim] tensor, with strides in elements.
struct Strided {
  u16* data;
  i64 batch_stride, row_stride, head_stride;
  DEVICE u16* at(int batch, int row, int head) const { return data + batch * batch_stride + row * row_stride + head * head_stride; }
};

DEVICE float dot(int4 a, int4 b) {
  auto pair = [](int x, int y) { return unpack(x).x * unpack(y).x + unpack(x).y * unpack(y).y; };
  return pair(a.x, b.x) + pair(a.y, b.y) + (pair(a.z, b.z) + pair(a.w, b.w));
}

// A row without keys has an LSE of -inf, or of +inf from other libraries. Its weights must be 0.
DEVICE float weight_offset(float lse) { return lse == -INFINITY ? INFINITY : lse * LOG2_E; }
