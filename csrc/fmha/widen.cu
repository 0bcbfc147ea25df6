// Turns FP8 values into contiguous bfloat16, times their scales.
#include "common/fp8.cuh"
#include "common/sm90.cuh"
#include "fmha/backward/operand.cuh"

struct Params {
  Strided from;  // as pairs of FP8
  uint4* to;
  const float* scales;  // or null
  i64 scale_strides[3];
  i64 count;            // of [batch, rows, heads]
  int rows, heads;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr int THREADS = 256, CHUNKS = VALUE_DIM / 8, AT_ONCE = 4;

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_fmha_widen(const __grid_constant__ Params p) {
  admit_next_kernel();
  constexpr int ROWS = THREADS / CHUNKS;
  const u32 first = blockIdx.x * ROWS * AT_ONCE + threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
  uint2 x[AT_ONCE];
  float scale[AT_ONCE];
  UNROLL for (int i = 0; i < AT_ONCE; ++i) {
    const u32 index = min(first + i * ROWS, (u32)p.count - 1), head = index % p.heads, rest = index / p.heads;
    const u32 row = rest % p.rows, batch = rest / p.rows;
    x[i] = __ldcs((const uint2*)p.from.at(batch, row, head) + chunk);
    scale[i] = p.scales ? p.scales[batch * p.scale_strides[0] + row * p.scale_strides[1] + head * p.scale_strides[2]] : 1;
  }
  UNROLL for (int i = 0; i < AT_ONCE; ++i)
    if (first + i * ROWS < p.count)
      p.to[(i64)(first + i * ROWS) * CHUNKS + chunk] = widen(x[i].x, x[i].y, scale[i]);
}
