// Which keys a query sees, by position.
#pragma once
#include "common/base.cuh"

// Row i of a sequence sees keys i + shift - left to i + shift + right. No bound exceeds 2^29.
struct Band {
  int left, right, bottom_right;
  DEVICE int shift(int q_len, int kv_len) const { return bottom_right ? kv_len - q_len : 0; }
  // Keys from here on are seen by no query. They are never loaded, so they may hold anything.
  DEVICE int seen_keys(int q_len, int kv_len) const { return clamp(q_len + shift(q_len, kv_len) + right, 0, kv_len); }
};

// Steps of a job.
struct TileRange {
  int begin, end;
  DEVICE bool has(int t) const { return t >= begin && t < end; }
};

DEVICE TileRange uniform(TileRange range) { return {uniform(range.begin), uniform(range.end)}; }

// The tiles that lie wholly between two keys.
template <int Keys>
DEVICE TileRange tiles_within(int first, int end) {
  return {(int)((u32)(max(first, 0) + Keys - 1) / Keys), (int)((u32)max(end, 0) / Keys)};
}
