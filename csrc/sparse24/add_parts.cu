// Adds up the parts of a linear layer whose depth was split over blocks, with its scales and bias.
#include "common/element.cuh"
#include "common/sm80.cuh"

struct Params {
  const float* parts;                       // [count, columns, rows]
  const float *row_scales, *column_scales;  // both or neither
  const u16* bias;
  u16* out;
  int count, rows, columns;
};
#include "generated/params.cuh"

constexpr int THREADS = 256;
constexpr int MOST_PARTS = 8;

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_sparse24_add_parts(const Params p) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  const int size = p.rows * p.columns;
  await_previous_kernel();
  admit_next_kernel();
  if (i >= size) return;
  float parts[MOST_PARTS];
  UNROLL
  for (int part = 0; part < MOST_PARTS; ++part) parts[part] = part < p.count ? p.parts[part * size + i] : 0;
  const float scale = p.row_scales ? p.row_scales[i % p.rows] * p.column_scales[i / p.rows] : 1;
  const float bias = p.bias ? unpack(p.bias[i % p.rows]).x : 0;
  float sum = 0;
  UNROLL
  for (int part = 0; part < MOST_PARTS; ++part) sum += parts[part];
  p.out[i] = pack(fmaf(sum, scale, bias), 0);
}
