// Widens the early heads, and clears the counters of the late ones.
#include "common/sm80.cuh"
#include "fmha/widening.cuh"

using Params = Widening;
#include "generated/params.cuh"

constexpr int THREADS = 256;
constexpr int AT_ONCE = 4;
constexpr int ROWS = THREADS / Widening::CHUNKS;

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_fmha_widen(const __grid_constant__ Params p) {
  admit_next_kernel();
  const u32 first = blockIdx.x * ROWS * AT_ONCE + threadIdx.x / p.CHUNKS;
  const u32 chunk = threadIdx.x % p.CHUNKS;
  const u32 heads = min(p.early_heads, p.heads);
  const u32 count = (u32)p.early_heads * p.rows;
  uint2 x[AT_ONCE];
  uint4* to[AT_ONCE];
  float scale[AT_ONCE];
  UNROLL
  for (int i = 0; i < AT_ONCE; ++i) {
    const u32 index = min(first + i * ROWS, count - 1);
    const u32 head = index % heads;
    const u32 row = index / heads % p.rows;
    const u32 batch = index / heads / p.rows;
    x[i] = __ldcs(p.source(batch, row, head) + chunk);
    to[i] = p.target(batch, row, head) + chunk;
    scale[i] = p.v_scales ? *p.scale(batch, row, head) : 1;
  }
  UNROLL
  for (int i = 0; i < AT_ONCE; ++i) {
    if (first + i * ROWS < count) *to[i] = widen(x[i].x, x[i].y, scale[i]);
  }
  if (p.late_heads && blockIdx.x == 0) {
    NO_UNROLL
    for (int i = threadIdx.x; i <= p.late_heads; i += THREADS) p.progress[i] = 0;
  }
}
