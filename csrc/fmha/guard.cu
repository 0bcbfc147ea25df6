// Before attention with a bias, or with the bits of lists in its place if LISTED, in one launch:
//
// - Finds the keys that no query sees and that are not finite, since a weight of 0 would let their NaN through. The
//   attention kernel's loader zeroes those. A key that the last query sees is not read at all.
// - Copies a bias that TMA cannot read: a boolean one, or one whose rows are not aligned runs.
#include "common/element.cuh"
#include "common/sm80.cuh"
#include "common/strided.cuh"
#include "fmha/gate.cuh"
#include "fmha/lists/row_bits.cuh"

struct Params {
  Strided v, k;  // K may be null
  u32* seen;     // [batch, kv_heads, key_pitch / 32]: a bit for each key, which is 0 for such a one
  const void* bias;
  u16* bias_copy;  // contiguous rows of bias_pitch, or null
  i64 bias_strides[4];
  int bias_sizes[3], bias_pitch;
  int value_dim, head_dim, key_pitch, key_blocks;
  int batch, q_rows, kv_rows, kv_heads, heads_per_kv;
  int keys_ahead;  // query i sees keys up to i + keys_ahead
  Gate gate;
};
#include "generated/params.cuh"

constexpr int THREADS = 256;
constexpr int ROWS_PER_WARP = 4;
constexpr int RUN = 256;
constexpr u32 EXPONENT = ELEMENT_IS_BF16 ? 0x7f80 : 0x7c00;
constexpr u32 HIDDEN = 0x8000 | EXPONENT;  // -inf

DEVICE u32 bias_at(const Params& p, i64 index) {
  if constexpr (LISTED)
    return __ldg((const u32*)p.bias + bit_of_key(index) / 32) >> bit_of_key(index) % 32 & 1 ? 0 : HIDDEN;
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

DEVICE bool is_finite(const u16* row, int columns) {
  // Adding the lowest bit of an exponent that is all ones carries into the sign.
  auto special = [](u32 pair) { return (pair & EXPONENT * 0x10001) + (EXPONENT & -EXPONENT) * 0x10001 & 0x80008000; };
  u32 found = 0;
  UNROLL_EIGHT_TIMES
  for (int chunk = 0; chunk < columns / 8; ++chunk) {
    const uint4 x = __ldg((const uint4*)row + chunk);
    found |= special(x.x) | special(x.y) | special(x.z) | special(x.w);
  }
  return !found;
}

DEVICE bool is_harmless(const Params& p, int batch, int key, int kv_head) {
  if (key >= p.kv_rows) return true;
  const i64* strides = p.bias_strides;
  const int last = p.q_rows - 1;
  const i64 of_last = batch * strides[0] + kv_head * p.heads_per_kv * strides[1] + last * strides[2] + key * strides[3];
  if (key <= last + p.keys_ahead && bias_at(p, of_last) != HIDDEN) return true;
  const bool is_clean = is_finite(p.v.at(batch, key, kv_head), p.value_dim) &&
                        (!p.k.data || is_finite(p.k.at(batch, key, kv_head), p.head_dim));
  return is_clean || is_seen(p, batch, key, kv_head);
}

// A thread takes a key.
DEVICE void check_keys(const Params& p, u32 block) {
  const u64 index = (u64)block * THREADS + threadIdx.x;
  const u32 head = index / p.key_pitch;
  const int batch = head / p.kv_heads;
  if (batch >= p.batch) return;
  const u32 word = __ballot_sync(ALL_LANES, is_harmless(p, batch, index % p.key_pitch, head % p.kv_heads));
  if (lane_index() == 0) p.seen[index / 32] = word;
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
  if (p.gate.is_closed()) return;
  if (blockIdx.x < p.key_blocks) {
    check_keys(p, blockIdx.x);
  } else {
    copy_bias(p, blockIdx.x - p.key_blocks);
  }
}
