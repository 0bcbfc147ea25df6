// After the backward pass: scales float32 sums, and rounds them into a gradient.
#include "fmha/backward/operand.cuh"
#include "fmha/backward/sums.cuh"

struct Params {
  Strided gradient;
  const float* sums;
  int heads, rows;
  float scale;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr int BLOCK_ROWS = 64, THREADS = 256, CHUNKS = DIM / 8;

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_fmha_finish(const __grid_constant__ Params p) {
  // The last sums to be written come first, while they are still in L2.
  const u32 block = gridDim.x - 1 - blockIdx.x, tiles = ceil_div(p.rows, BLOCK_ROWS), all_heads = block / tiles;
  const int first = block % tiles * BLOCK_ROWS, batch = all_heads / p.heads, head = all_heads % p.heads;
  await_previous_kernel();

  float2 pairs[ceil_div(BLOCK_ROWS * CHUNKS, THREADS)][4];
  auto each_chunk = [&](auto visit) {
    UNROLL for (int n = 0; n < ceil_div(BLOCK_ROWS * CHUNKS, THREADS); ++n) {
      const u32 i = n * THREADS + threadIdx.x;
      if (i < BLOCK_ROWS * CHUNKS && first + (int)(i / CHUNKS) < p.rows) visit(pairs[n], first + i / CHUNKS, i % CHUNKS);
    }
  };
  each_chunk([&](float2 (&pair)[4], int row, int chunk) {
    const bool tail = Sums<DIM>::HAS_TAIL && chunk == CHUNKS - 1;
    const float* from = p.sums + ((i64)all_heads * p.rows + row) * DIM + (tail ? DIM - 8 : Sums<DIM>::group_start(chunk / 2, row) + chunk % 2 * 2);
    UNROLL for (int j = 0; j < 4; ++j) pair[j] = *(const float2*)(from + j * (tail ? 2 : 4));
  });
  each_chunk([&](float2 (&pair)[4], int row, int chunk) {
    auto round = [&](int j) { return pack(pair[j].x * p.scale, pair[j].y * p.scale); };
    ((uint4*)p.gradient.at(batch, row, head))[chunk] = {round(0), round(1), round(2), round(3)};
  });
}
