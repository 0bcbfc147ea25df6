// After the backward pass: scales float32 sums, and converts them into gradients.
#include "common/strided.cuh"
#include "fmha/backward/sums.cuh"
#include "fmha/gate.cuh"

struct Params {
  Strided dq, dk, dv;
  const float4 *q_sums, *k_sums, *v_sums;
  const int* row_states;  // of dQ; null if every row holds a sum
  i64 first_head;         // of dQ's head chunk, counted over the batch
  int batch, q_heads, kv_heads, q_rows, kv_rows;
  int kv_blocks;  // for each of dK and dV. The other blocks take dQ
  float scale;
  int padding;
  Gate gate;
};
#include "generated/params.cuh"

constexpr int BLOCK_ROWS = 64;
constexpr int THREADS = 256;

struct Gradient {
  const Strided& to;
  const float4* sums;
  const int* row_states;
  u32 first_head;
  int heads, rows;
  float scale;
};

template <int Dim>
DEVICE void convert_block(const Params& p, const Gradient& gradient, u32 block) {
  constexpr int QUADS = Sums<Dim>::ROW_QUADS;
  constexpr int EACH = ceil_div(BLOCK_ROWS * QUADS, THREADS);
  __shared__ int states[BLOCK_ROWS];
  const u32 tiles = ceil_div(gradient.rows, BLOCK_ROWS);
  const u32 number = gradient.first_head + block / tiles;
  const int first = block % tiles * BLOCK_ROWS;
  const i64 first_index = (i64)number * gradient.rows + first;
  await_previous_kernel();
  if (number >= p.batch * gradient.heads || p.gate.is_closed()) return;

  int state = ROW_CONVERTED;
  if (threadIdx.x < BLOCK_ROWS) {
    if (first + (int)threadIdx.x < gradient.rows) {
      state = gradient.row_states ? gradient.row_states[first_index + threadIdx.x] : 1;
    }
    states[threadIdx.x] = state;
  }
  if (!__syncthreads_or(state != ROW_CONVERTED)) return;
  auto state_of = [&](u32 i) { return i < BLOCK_ROWS * QUADS ? states[i / QUADS] : ROW_CONVERTED; };

  float4 loaded[EACH] = {};
  UNROLL
  for (int n = 0; n < EACH; ++n) {
    const u32 i = n * THREADS + threadIdx.x;
    const bool has_sum = state_of(i) != ROW_CONVERTED && state_of(i) != ROW_UNTOUCHED;
    if (has_sum) loaded[n] = gradient.sums[first_index * QUADS + i];
  }
  u16* const head = gradient.to.at(number / gradient.heads, 0, number % gradient.heads);
  UNROLL
  for (int n = 0; n < EACH; ++n) {
    const u32 i = n * THREADS + threadIdx.x;
    const int row = first + i / QUADS;
    const bool wanted = state_of(i) != ROW_CONVERTED;
    Sums<Dim>::convert_into(head + row * gradient.to.row_stride, row, i % QUADS, loaded[n], gradient.scale, wanted);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_fmha_finish(const __grid_constant__ Params p) {
  // The last sums to be written come first, while they are still in L2.
  const int block = gridDim.x - 1 - blockIdx.x;
  if (block >= 2 * p.kv_blocks) {
    const Gradient dq{p.dq, p.q_sums, p.row_states, (u32)p.first_head, p.q_heads, p.q_rows, p.scale};
    convert_block<HEAD_DIM>(p, dq, block - 2 * p.kv_blocks);
  } else if (block % 2) {
    convert_block<HEAD_DIM>(p, {p.dk, p.k_sums, nullptr, 0, p.kv_heads, p.kv_rows, p.scale}, block / 2);
  } else {
    convert_block<VALUE_DIM>(p, {p.dv, p.v_sums, nullptr, 0, p.kv_heads, p.kv_rows, 1}, block / 2);
  }
}
