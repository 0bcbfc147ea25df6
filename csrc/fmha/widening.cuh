// How FP8 values become contiguous bfloat16, times their scales. Heads are counted over the whole batch.
// widen.cu does the early ones, and the forward kernel's spare warps the late ones, a strip of rows at a time.
#pragma once
#include "common/fp8.cuh"
#include "common/strided.cuh"

struct Widening {
  Strided codes;  // as pairs of FP8
  uint4* wide;
  const float* v_scales;  // or null
  int* progress;          // how many strips are claimed, and then how many of each late head are finished
  i64 scale_strides[3];
  int rows, heads;
  int early_heads, late_heads;  // the first is less than `heads`, or a multiple of it

  static constexpr int CHUNKS = VALUE_DIM / 8;

  DEVICE const uint2* source(int batch, int row, int head) const { return (const uint2*)codes.at(batch, row, head); }
  DEVICE uint4* target(int batch, int row, int head) const {
    return wide + (((i64)batch * rows + row) * heads + head) * CHUNKS;
  }
  DEVICE const float* scale(int batch, int row, int head) const {
    return v_scales + batch * scale_strides[0] + row * scale_strides[1] + head * scale_strides[2];
  }
};
