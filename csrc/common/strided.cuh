// A 16-bit [batch, rows, heads, dim] tensor in global memory, with strides in elements.
#pragma once
#include "common/base.cuh"

struct Strided {
  u16* data;
  i64 batch_stride, row_stride, head_stride;
  DEVICE u16* at(int batch, int row, int head) const {
    return data + batch * batch_stride + row * row_stride + head * head_stride;
  }
};

// A bias, whose elements are booleans or have 16 bits. A stride of 0 broadcasts.
struct StridedBias {
  const void* data;
  i64 batch_stride, head_stride, row_stride, key_stride;

  DEVICE i64 offset(int batch, int head, int row) const {
    return batch * batch_stride + head * head_stride + row * row_stride;
  }
};
