// After the backward pass: scales float32 sums, and rounds them into a gradient.
#include "common/strided.cuh"
#include "fmha/backward/statistics.cuh"
#include "fmha/backward/sums.cuh"

struct Params {
  Strided gradient;
  const float* sums;
  int heads, rows;
  float scale;
};
#include "generated/params.cuh"

constexpr int BLOCK_ROWS = 64;
constexpr int THREADS = 256;
constexpr int CHUNKS = DIM / 8;

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_fmha_finish(const __grid_constant__ Params p) {
  // The last sums to be written come first, while they are still in L2.
  const u32 block = gridDim.x - 1 - blockIdx.x;
  const u32 tiles = ceil_div(p.rows, BLOCK_ROWS);
  const u32 all_heads = block / tiles;
  const int first = block % tiles * BLOCK_ROWS;
  const int batch = all_heads / p.heads;
  const int head = all_heads % p.heads;
  await_previous_kernel();

  float4 loaded[ceil_div(BLOCK_ROWS * CHUNKS, THREADS)][2];
  auto each_chunk = [&](auto visit) {
    UNROLL
    for (int n = 0; n < ceil_div(BLOCK_ROWS * CHUNKS, THREADS); ++n) {
      const u32 i = n * THREADS + threadIdx.x;
      if (i < BLOCK_ROWS * CHUNKS && first + (int)(i / CHUNKS) < p.rows) {
        visit(loaded[n][0], loaded[n][1], first + i / CHUNKS, i % CHUNKS);
      }
    }
  };
  each_chunk([&](float4& a, float4& b, int row, int chunk) {
    const float4* from =
        (const float4*)(p.sums + ((i64)all_heads * p.rows + row) * DIM + Sums<DIM>::chunk_start(chunk, row));
    a = from[0];
    b = from[1];
  });
  each_chunk([&](float4& a, float4& b, int row, int chunk) {
    auto round = [&](float x, float y) { return pack(x * p.scale, y * p.scale); };
    ((uint4*)p.gradient.at(batch, row, head))[chunk] = {round(a.x, a.y), round(a.z, a.w), round(b.x, b.y),
                                                        round(b.z, b.w)};
  });
}
