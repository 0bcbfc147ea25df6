// Rounds each row of a matrix to e4m3, with a scale that takes its largest magnitude to 448. A warp has a row.
#include "common/element.cuh"
#include "common/sm80.cuh"

struct Params {
  const u16* x;
  char* codes;
  float* scales;
  i64 x_pitch;
  int code_pitch, rows;
  int depth;  // a multiple of 8
};
#include "generated/params.cuh"

constexpr int WARPS = 4;
constexpr float LARGEST_CODE = 448;

DEVICE float largest_of(u32 word, float so_far) {
  const float2 pair = unpack(word);
  return max_keeping_nan(max_keeping_nan(fabsf(pair.x), fabsf(pair.y)), so_far);
}

DEVICE u32 two_codes(u32 word, float factor) {
  const float2 pair = unpack(word);
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(codes) : "f"(pair.x * factor), "f"(pair.y * factor));
  return codes;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) fusedops_sparse24_quantize(const Params p) {
  const int row = blockIdx.x * WARPS + threadIdx.x / 32;
  admit_next_kernel();
  if (row >= p.rows) return;
  const uint4* from = (const uint4*)(p.x + row * p.x_pitch);
  float largest = 1e-30f;
  _Pragma("unroll 4") for (int i = lane_index(); i < p.depth / 8; i += 32) {
    const uint4 eight = __ldg(from + i);
    largest = largest_of(eight.x, largest_of(eight.y, largest_of(eight.z, largest_of(eight.w, largest))));
  }
  UNROLL
  for (int flip = 1; flip < 32; flip *= 2)
    largest = max_keeping_nan(largest, __shfl_xor_sync(ALL_LANES, largest, flip));
  if (lane_index() == 0) p.scales[row] = largest / LARGEST_CODE;

  const float factor = LARGEST_CODE / largest;
  uint2* to = (uint2*)(p.codes + (i64)row * p.code_pitch);
  _Pragma("unroll 4") for (int i = lane_index(); i < p.depth / 8; i += 32) {
    const uint4 eight = __ldcs(from + i);
    to[i] = {two_codes(eight.x, factor) | two_codes(eight.y, factor) << 16,
             two_codes(eight.z, factor) | two_codes(eight.w, factor) << 16};
  }
}
