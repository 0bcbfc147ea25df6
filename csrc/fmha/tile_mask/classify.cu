// Says of each block of a mask whether its function hides all of it, none of it, or some. One warp takes a block.
#include "fmha/tile_mask/evaluate.cuh"

struct Params {
  unsigned char* classes;  // [batch, heads, rows, columns]
  i64 blocks;
  int heads, rows, columns;
  int q_len, kv_len, q_size, kv_size;
  Captured captured;
};
#include "generated/params.cuh"

constexpr int WARPS = 8;
constexpr int PARTIAL = 2;

DEVICE int classify(const Params& p, const Window& block) {
  bool some_visible = false;
  // As in PyTorch, whose kernels may rely on it, a block that reaches past an end is not full.
  bool some_hidden = block.query_end - block.query < p.q_size || block.key_end - block.key < p.kv_size;
  Window tile = block;
  NO_UNROLL
  for (tile.key = block.key; tile.key < block.key_end; tile.key += MASK_TILE) {
    NO_UNROLL
    for (tile.query = block.query; tile.query < block.query_end; tile.query += MASK_TILE / 4) {
      const u32 word = evaluate_word(p.captured, tile, 0);
      some_visible |= word != 0;
      some_hidden |= word != ~0u;
    }
    some_visible = __any_sync(ALL_LANES, some_visible);
    some_hidden = __any_sync(ALL_LANES, some_hidden);
    if (some_visible && some_hidden) return PARTIAL;
  }
  return some_visible ? FULL : EMPTY;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) fusedops_mask_classify(const __grid_constant__ Params p) {
  const i64 index = (i64)blockIdx.x * WARPS + threadIdx.x / 32;
  if (index >= p.blocks) return;
  const u32 row = index / p.columns;
  const u32 mask = row / p.rows;
  const int query = row % p.rows * p.q_size;
  const int key = (index - (i64)row * p.columns) * p.kv_size;
  const Window block{.batch = (int)(mask / p.heads),
                     .head = (int)(mask % p.heads),
                     .query = query,
                     .key = key,
                     .query_end = query + min(p.q_size, p.q_len - query),
                     .key_end = key + min(p.kv_size, p.kv_len - key)};
  const int found = classify(p, block);
  if (lane_index() == 0) p.classes[index] = found;
}
