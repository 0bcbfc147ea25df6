// After the backward pass: scales float32 sums, and converts them into a gradient.
#include "common/strided.cuh"
#include "fmha/backward/sums.cuh"
#include "fmha/gate.cuh"

struct Params {
  Strided gradient;
  const float4* sums;
  const int* row_states;  // null if every row holds a sum
  i64 first_head;         // of a head chunk, counted over the batch
  int heads, all_heads, rows;
  float scale;
  Gate gate;
};
#include "generated/params.cuh"

constexpr int BLOCK_ROWS = 64;
constexpr int THREADS = 256;
constexpr int QUADS = Sums<DIM>::ROW_QUADS;
constexpr int EACH = ceil_div(BLOCK_ROWS * QUADS, THREADS);

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_fmha_finish(const __grid_constant__ Params p) {
  __shared__ int states[BLOCK_ROWS];
  // The last sums to be written come first, while they are still in L2.
  const u32 block = gridDim.x - 1 - blockIdx.x;
  const u32 tiles = ceil_div(p.rows, BLOCK_ROWS);
  const u32 number = (u32)p.first_head + block / tiles;
  const int first = block % tiles * BLOCK_ROWS;
  const i64 first_index = (i64)number * p.rows + first;
  await_previous_kernel();
  if (number >= p.all_heads || p.gate.is_closed()) return;

  int state = ROW_CONVERTED;
  if (threadIdx.x < BLOCK_ROWS) {
    if (first + (int)threadIdx.x < p.rows) state = p.row_states ? p.row_states[first_index + threadIdx.x] : 1;
    states[threadIdx.x] = state;
  }
  if (!__syncthreads_or(state != ROW_CONVERTED)) return;
  auto state_of = [&](u32 i) { return i < BLOCK_ROWS * QUADS ? states[i / QUADS] : ROW_CONVERTED; };

  float4 loaded[EACH] = {};
  UNROLL
  for (int n = 0; n < EACH; ++n) {
    const u32 i = n * THREADS + threadIdx.x;
    if (state_of(i) != ROW_CONVERTED && state_of(i) != ROW_UNTOUCHED) loaded[n] = p.sums[first_index * QUADS + i];
  }
  u16* const head = p.gradient.at(number / p.heads, 0, number % p.heads);
  UNROLL
  for (int n = 0; n < EACH; ++n) {
    const u32 i = n * THREADS + threadIdx.x;
    const int row = first + i / QUADS;
    const bool wanted = state_of(i) != ROW_CONVERTED;
    Sums<DIM>::convert_into(head + row * p.gradient.row_stride, row, i % QUADS, loaded[n], p.scale, wanted);
  }
}
