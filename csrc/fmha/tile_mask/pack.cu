// Turns a bias into a bit for each score, for cells.cu. A block takes one row.
//
// An additive bias is only a mask if its elements are 0, or so low that they hide their key. Otherwise this sets
// `is_general`, and the kernels for any bias do the work. So they do for a row whose keys all have the lowest finite
// bias, since those then share the weight.
//
// The host defines BOOLEAN, and ALIGNED if the keys of a row lie in runs of eight that one load can take.
#include "common/element.cuh"
#include "common/sm80.cuh"

struct Params {
  const void* bias;
  unsigned char* bit_rows;  // contiguous [masks, rows, pitch]
  int* is_general;          // zeroed
  i64 bias_strides[4];
  int heads, rows;  // of the masks
  int kv_len, pitch, threads;
  int keys_ahead;  // query i sees keys up to i + keys_ahead
};
#include "generated/params.cuh"

constexpr int AT_ONCE = 4;
constexpr u32 MINUS_INFINITY = ELEMENT_IS_BF16 ? 0xff80 : 0xfc00;
// No score makes up for -2^100. In float16 this is the lowest finite number.
constexpr u32 HIGHEST_HIDING = ELEMENT_IS_BF16 ? 0xf180 : 0xfbff;
constexpr int BITS = BOOLEAN ? 8 : 16;

struct alignas(BITS) Eight {
  u32 words[BITS / 4];
  DEVICE u32 operator[](int i) const { return words[i * BITS / 32] >> i * BITS % 32 & (1 << BITS) - 1; }
};

// Only the first `count` exist.
DEVICE Eight load_eight(const Params& p, i64 first, int count) {
  Eight eight{};
  if (ALIGNED && count >= 8) {
    if constexpr (BOOLEAN) {
      *(uint2*)eight.words = __ldcs((const uint2*)((const char*)p.bias + first));
    } else {
      *(uint4*)eight.words = __ldcs((const uint4*)((const u16*)p.bias + first));
    }
    return eight;
  }
  UNROLL
  for (int i = 0; i < 8; ++i) {
    const i64 index = first + i * p.bias_strides[3];
    if (i >= count) continue;
    const u32 element = BOOLEAN ? ((const unsigned char*)p.bias)[index] : ((const u16*)p.bias)[index];
    eight.words[i * BITS / 32] |= element << i * BITS % 32;
  }
  return eight;
}

extern "C" __global__ void __launch_bounds__(256) fusedops_mask_pack(const __grid_constant__ Params p) {
  const int row = blockIdx.x % p.rows;
  const u32 mask = blockIdx.x / p.rows;
  const i64* strides = p.bias_strides;
  const i64 start = mask / p.heads * strides[0] + mask % p.heads * strides[1] + row * strides[2];
  const int keys = min(p.kv_len, row + p.keys_ahead + 1);
  unsigned char* to = p.bit_rows + (i64)blockIdx.x * p.pitch;
  if (!BOOLEAN && __syncthreads_or(*(const volatile int*)p.is_general)) return;

  bool shows = false;
  bool has_lowest = false;
  bool is_general = false;
  NO_UNROLL
  for (int first = threadIdx.x; first < p.pitch; first += AT_ONCE * p.threads) {
    Eight loaded[AT_ONCE];
    UNROLL
    for (int n = 0; n < AT_ONCE; ++n) {
      const int key = 8 * (first + n * p.threads);
      if (key < keys) loaded[n] = load_eight(p, start + key * strides[3], keys - key);
    }
    UNROLL
    for (int n = 0; n < AT_ONCE; ++n) {
      const int byte = first + n * p.threads;
      u32 bits = 0;
      UNROLL
      for (int i = 0; i < 8; ++i) {
        if (8 * byte + i >= keys) continue;
        const u32 element = loaded[n][i];
        const bool is_visible = BOOLEAN ? element != 0 : (element & 0x7fff) == 0;
        bits |= is_visible << i;
        has_lowest |= !is_visible && element != MINUS_INFINITY;
        is_general |= !is_visible && (element < HIGHEST_HIDING || element > MINUS_INFINITY);
      }
      shows |= bits != 0;
      if (byte < p.pitch) to[byte] = bits;
    }
  }
  if constexpr (!BOOLEAN) {
    const bool row_shows = __syncthreads_or(shows);
    if (is_general || (has_lowest && !row_shows)) *p.is_general = 1;
  }
}
