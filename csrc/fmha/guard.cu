// Before attention with a bias, in one launch:
//
// - Copies K and V, with zeros for each key that is not finite and that no query sees, since a weight
//   of 0 would let its NaN through. The bias is read only for such keys.
// - Copies a bias that TMA cannot read: a boolean one, or one whose rows are not aligned runs.
#include "common/element.cuh"
#include "common/sm80.cuh"
#include "common/strided.cuh"

struct Params {
  Strided v, k;          // K may be null
  u16 *v_copy, *k_copy;  // contiguous
  const void* bias;
  u16* bias_copy;  // contiguous rows of bias_pitch, or null
  i64 bias_strides[4];
  int bias_sizes[3], bias_pitch;
  int value_dim, head_dim, key_blocks;
  int batch, q_rows, kv_rows, kv_heads, heads_per_kv;
  int keys_ahead;  // query i sees keys up to i + keys_ahead
};
#include "generated/params.cuh"

constexpr int THREADS = 256;
constexpr int LANES_PER_KEY = 8;
constexpr int KEYS = THREADS / LANES_PER_KEY;
constexpr int ROWS_PER_WARP = 4;
constexpr int RUN = 256;
constexpr u32 EXPONENT = ELEMENT_IS_BF16 ? 0x7f80 : 0x7c00;
constexpr u32 HIDDEN = 0x8000 | EXPONENT;  // -inf

DEVICE u32 bias_at(const Params& p, i64 index) {
  if constexpr (BOOLEAN) return __ldg((const char*)p.bias + index) ? 0 : HIDDEN;
  return __ldcs((const u16*)p.bias + index);
}

DEVICE bool is_seen(const Params& p, int batch, int key, int kv_head) {
  const i64* strides = p.bias_strides;
  NO_UNROLL
  for (int head = kv_head * p.heads_per_kv; head < (kv_head + 1) * p.heads_per_kv; ++head) {
    NO_UNROLL
    for (int row = max(key - p.keys_ahead, strides[2] ? 0 : p.q_rows - 1); row < p.q_rows; ++row) {
      if (bias_at(p, batch * strides[0] + head * strides[1] + row * strides[2] + key * strides[3]) != HIDDEN) {
        return true;
      }
    }
  }
  return false;
}

DEVICE void copy_keys(const Params& p, bool of_k, u32 block) {
  const u32 index = block * KEYS + threadIdx.x / LANES_PER_KEY;
  const u32 head = index % p.kv_heads;
  const u32 rest = index / p.kv_heads;
  const int key = rest % p.kv_rows;
  const int batch = rest / p.kv_rows;
  const int chunks = (of_k ? p.head_dim : p.value_dim) / 8;
  if (batch >= p.batch) return;
  const uint4* from = (const uint4*)(of_k ? p.k : p.v).at(batch, key, head);
  uint4* to = (uint4*)(of_k ? p.k_copy : p.v_copy) + (i64)index * chunks;
  // Adding the lowest bit of an exponent that is all ones carries into the sign.
  auto special = [](u32 pair) { return (pair & EXPONENT * 0x10001) + (EXPONENT & -EXPONENT) * 0x10001 & 0x80008000; };
  for (int chunk = threadIdx.x % LANES_PER_KEY; chunk < chunks; chunk += LANES_PER_KEY) {
    const uint4 x = __ldcs(from + chunk);
    const bool harmful = (special(x.x) | special(x.y) | special(x.z) | special(x.w)) && !is_seen(p, batch, key, head);
    to[chunk] = harmful ? uint4{} : x;
  }
}

// A warp takes RUN keys of a few rows, with all its loads in flight at once.
DEVICE void copy_bias(const Params& p, u32 block) {
  const u32 warp = block * (THREADS / 32) + threadIdx.x / 32;
  const u32 runs = ceil_div(p.bias_pitch, RUN);
  const u32 groups = ceil_div(p.bias_sizes[2], ROWS_PER_WARP);
  const u32 matrix = warp / runs / groups;
  const u32 head = matrix % p.bias_sizes[1];
  const u32 batch = matrix / p.bias_sizes[1];
  const int row = warp / runs % groups * ROWS_PER_WARP;
  const int key = warp % runs * RUN + 2 * lane_index();
  if (batch >= p.bias_sizes[0]) return;
  const i64* strides = p.bias_strides;
  const i64 first = batch * strides[0] + head * strides[1] + row * strides[2] + key * strides[3];
  u32 values[ROWS_PER_WARP][RUN / 32];
  UNROLL
  for (int r = 0; r < ROWS_PER_WARP; ++r) {
    UNROLL
    for (int i = 0; i < RUN / 32; ++i) {
      const int ahead = i / 2 * 64 + i % 2;
      values[r][i] = row + r < p.bias_sizes[2] && key + ahead < p.kv_rows
                         ? bias_at(p, first + r * strides[2] + ahead * strides[3])
                         : 0;
    }
  }
  u16* to = p.bias_copy + ((i64)matrix * p.bias_sizes[2] + row) * p.bias_pitch + key;
  UNROLL
  for (int r = 0; r < ROWS_PER_WARP; ++r) {
    UNROLL
    for (int i = 0; i < RUN / 64; ++i) {
      if (row + r < p.bias_sizes[2] && key + 64 * i < p.bias_pitch) {
        *(u32*)(to + r * p.bias_pitch + 64 * i) = values[r][2 * i] | values[r][2 * i + 1] << 16;
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_fmha_guard(const __grid_constant__ Params p) {
  admit_next_kernel();
  const u32 tensors = p.k.data ? 2 : 1;
  if (blockIdx.x < tensors * p.key_blocks) {
    copy_keys(p, blockIdx.x / p.key_blocks, blockIdx.x % p.key_blocks);
  } else {
    copy_bias(p, blockIdx.x - tensors * p.key_blocks);
  }
}
