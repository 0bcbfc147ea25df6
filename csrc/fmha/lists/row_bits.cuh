// The lists of a dense batch as a bit for each score, which a kernel tests on its way over the band. The host defines
// LISTED for such a kernel. resolve.cu writes a query's bits only as far as the band reaches.
//
// Each group of 128 keys is four words. Word t has the keys that lane t of a quad holds in a row of scores, in order.
#pragma once
#include "common/base.cuh"

constexpr int GROUP_KEYS = 128;
constexpr int GROUP_WORDS = GROUP_KEYS / 32;

DEVICE i64 bit_of_key(i64 key) { return key & -GROUP_KEYS | (key & 6) << 4 | (key & 120) >> 2 | key & 1; }

struct RowBits {
  const u32* data;
  u32 entry_stride, row_stride, head_stride;  // in words. The heads are those of the keys
  int most_keys;                              // that a list names

  DEVICE u32 row(int entry, int query, int kv_head) const {
    return entry * entry_stride + query * row_stride + kv_head * head_stride;
  }
};
