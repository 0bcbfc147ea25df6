// Turns a bias, or a block mask and its function, into the bits of visible.cuh. A block takes one tile of keys of one
// mask, and its warps share the rows.
//
// The host defines KEYS; BIAS_KIND, which is one of those below; and AT_ONCE, the rows that a warp loads together.
#include "common/divisor.cuh"
#include "common/fail.cuh"
#include "common/sm80.cuh"
#include "fmha/band.cuh"
#include "fmha/ragged/visible.cuh"
#include "fmha/tile_mask/blocks.cuh"
#include "generated/function.cuh"

enum { NO_BIAS, BOOLEAN, FLOAT16, BFLOAT16 };

struct Params {
  Visibility visibility;
  StridedBias bias;
  BlockLists partial, full;  // without the first, every block is partial. All queries lie in the first row of blocks.
  int list_batch_step, list_head_step, block_rows, block_keys;
  Divisor group;  // of the masks, as are the heads: both are 1 if the heads share one
  int kv_heads;
  int q_len, kv_len, warps;
  Band band;
  Captured captured;
};
#include "generated/params.cuh"

constexpr int WORDS = KEYS / 32;

// A bit for each word of the tile whose block is listed. Called by a whole warp.
DEVICE u32 listed_words(const Params& p, const BlockLists& lists, i64 list, int first_key) {
  if (!lists.counts) return 0;
  int own[WORDS];
  UNROLL
  for (int w = 0; w < WORDS; ++w) own[w] = (u32)(first_key + 32 * w) / p.block_keys;
  const int count = clamp(lists.counts[list], 0, lists.width);
  u32 found = 0;
  UNROLL_EIGHT_TIMES
  for (int n = lane_index(); n < count; n += 32) {
    const int column = lists.columns[list * lists.width + n];
    UNROLL
    for (int w = 0; w < WORDS; ++w) found |= (u32)(column == own[w]) << w;
  }
  return __reduce_or_sync(ALL_LANES, found);
}

DEVICE bool bias_shows(const StridedBias& bias, i64 index) {
  if constexpr (BIAS_KIND == BOOLEAN) return ((const char*)bias.data)[index];
  constexpr u16 MINUS_INFINITY = BIAS_KIND == BFLOAT16 ? 0xff80 : 0xfc00;
  return BIAS_KIND == NO_BIAS || ((const u16*)bias.data)[index] != MINUS_INFINITY;
}

// Each lane says whether the row sees its key of each word.
DEVICE void evaluate_row(const Params& p, int batch, int head, int token, int first_key, bool (&visible)[WORDS]) {
  const i64 list = (i64)(batch * p.list_batch_step + head * p.list_head_step) * p.block_rows;
  const bool is_listed = BIAS_KIND == NO_BIAS && p.partial.counts;
  const u32 full = is_listed ? listed_words(p, p.full, list, first_key) : 0;
  const u32 partial = is_listed ? listed_words(p, p.partial, list, first_key) : ~0u;
  const i64 bias_row = p.bias.offset(batch, head, token);
  const int diagonal = token + p.band.shift(p.q_len, p.kv_len);
  bool in_range = true;
  UNROLL
  for (int w = 0; w < WORDS; ++w) {
    const int place = first_key + 32 * w + lane_index();
    const int key = min(place, p.kv_len - 1);
    visible[w] = full >> w & 1;
    if (!visible[w] && partial >> w & 1) visible[w] = is_visible(p.captured, batch, head, token, key, in_range);
    visible[w] &= bias_shows(p.bias, bias_row + key * p.bias.key_stride);
    visible[w] &= place < p.kv_len && key >= diagonal - p.band.left && key <= diagonal + p.band.right;
  }
  if (!in_range) fail("mask_mod indexes a captured tensor out of range");
}

extern "C" __global__ void __launch_bounds__(256) fusedops_fmha_visible(const __grid_constant__ Params p) {
  __shared__ u32 seen[WORDS];
  admit_next_kernel();
  const Visibility& to = p.visibility;
  const int mask = blockIdx.x / to.tile_pitch;
  const int tile = blockIdx.x % to.tile_pitch;
  const int lane = lane_index();
  if (threadIdx.x < WORDS) seen[threadIdx.x] = 0;
  __syncthreads();

  NO_UNROLL
  for (int first = threadIdx.x / 32 * AT_ONCE; first < to.rows && tile * KEYS < p.kv_len; first += p.warps * AT_ONCE) {
    bool visible[AT_ONCE][WORDS];
    UNROLL
    for (int i = 0; i < AT_ONCE; ++i) {
      const u32 row = min(first + i, to.rows - 1);
      const int head = mask % p.kv_heads * p.group.value + p.group.remainder(row);
      evaluate_row(p, mask / p.kv_heads, head, p.group.quotient(row), tile * KEYS, visible[i]);
    }
    // Each lane keeps one word of one row.
    u32 own = 0;
    UNROLL
    for (int i = 0; i < AT_ONCE * WORDS; ++i) {
      const u32 word = __ballot_sync(ALL_LANES, visible[i / WORDS][i % WORDS]);
      if (lane == i) own = word;
    }
    if (lane < AT_ONCE * WORDS && first + lane / WORDS < to.rows) {
      to.of_row(mask, first + lane / WORDS)[tile * WORDS + lane % WORDS] = own;
      atomicOr(&seen[lane % WORDS], own);
    }
  }
  __syncthreads();

  if (threadIdx.x < 32) {
    const u32 own = lane < WORDS ? seen[lane] : 0;
    if (lane < WORDS) to.of_keys(mask)[tile * WORDS + lane] = own;
    const bool is_seen = __any_sync(ALL_LANES, own);
    if (lane == 0) to.tiles[blockIdx.x] = is_seen;
  }
}
