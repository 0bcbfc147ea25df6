// Before the backward pass over long sequences: each row's statistics, and zeros where the main kernel needs them.
#include "common/sm80.cuh"
#include "common/strided.cuh"
#include "fmha/backward/lse_correction.cuh"
#include "fmha/backward/statistics.cuh"
#include "fmha/gate.cuh"

struct Params {
  Strided out, d_out;
  const float *lse, *d_lse;  // [batch, heads, rows]; d_lse may be null
  float *lse_log2, *deltas;  // likewise: the LSE in base 2, and rowsum(dO * O) - d_lse
  int4* statistics_operand;  // both, for statistics_in_product.cuh; may be null
  float4* zeroed;
  i64 zeroed_quads;
  int heads, rows, head_dim;
  float scale;
  BiasedScores scores;  // with a bias, `lse_log2` stays in base e
  float* lse_corrections;
  Gate gate;
};
#include "generated/params.cuh"

constexpr int BLOCK_ROWS = 64;
constexpr int THREADS = 4 * BLOCK_ROWS;
constexpr int CHUNKS = VALUE_DIM / 8;

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_fmha_prepare(const __grid_constant__ Params p) {
  admit_next_kernel();
  if (p.gate.is_closed()) return;
  const u32 tiles = ceil_div(p.rows, BLOCK_ROWS);
  const u32 head = blockIdx.x % p.heads;
  const u32 rest = blockIdx.x / p.heads;
  const int batch = rest / tiles;
  const int first = rest % tiles * BLOCK_ROWS;
  const int row = first + threadIdx.x / 4;
  const int part = threadIdx.x % 4;
  const i64 head_start = ((i64)batch * p.heads + head) * p.rows;

  int4 a[ceil_div(CHUNKS, 4)] = {};
  int4 b[ceil_div(CHUNKS, 4)] = {};
  float lse = 0;
  float delta = 0;
  if (row < p.rows) {
    const int4* out = (const int4*)p.out.at(batch, row, head);
    const int4* d_out = (const int4*)p.d_out.at(batch, row, head);
    UNROLL
    for (int c = 0; c < CHUNKS; c += 4) {
      if (c + part < CHUNKS) {
        a[c / 4] = __ldcs(out + c + part);
        b[c / 4] = __ldg(d_out + c + part);
      }
    }
    lse = p.lse[head_start + row];
    if (p.d_lse && part == 0) delta = -p.d_lse[head_start + row];
  }
  for (i64 i = (i64)blockIdx.x * THREADS + threadIdx.x; i < p.zeroed_quads; i += (i64)gridDim.x * THREADS) {
    p.zeroed[i] = {0, 0, 0, 0};
  }
  UNROLL
  for (int c = 0; c < ceil_div(CHUNKS, 4); ++c) delta += dot(a[c], b[c]);
  delta = quad_sum(delta);
  const bool biased = p.scores.bias.data;
  float sum = 0;
  if (biased) {
    float gradient_size = fabsf(delta);
    UNROLL
    for (int c = 0; c < ceil_div(CHUNKS, 4); ++c) gradient_size += (b[c].x | b[c].y | b[c].z | b[c].w) != 0;
    // The rows that a bias hides are mostly padding, which has no gradient.
    const bool matters = quad_sum(gradient_size) != 0 && lse_is_rounded(lse);
    sum = quad_sum(matters ? p.scores.part_of_sum(batch, head, row, p.head_dim, lse) : 0);
  }
  if (row >= p.rows || part) return;
  p.lse_log2[head_start + row] = biased && !isinf(lse) ? lse : to_lse_log2(lse);
  p.deltas[head_start + row] = isinf(lse) ? 0.f : delta;
  if (p.statistics_operand) p.statistics_operand[head_start + row] = statistics_operand(lse, delta, p.scale);
  if (biased) p.lse_corrections[head_start + row] = lse_correction(sum, lse);
}
