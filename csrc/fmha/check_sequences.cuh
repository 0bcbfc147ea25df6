// Checks offsets, lengths and pages, as check_sequences.py defines it. The attention kernels clip those to the tensors
// and never look back. The check rides on the small kernel that runs before or beside them: table.cu or a merge.
#pragma once
#include "common/fail.cuh"
#include "fmha/band.cuh"
#include "generated/sequence_faults.cuh"

struct SequenceCheck {
  const int *q_start, *kv_start, *kv_len, *pages;  // null where the layout has none
  int sequences, q_rows, kv_rows;
  int max_q_len, max_kv_len;
  int is_packed;   // each sequence's keys end where the next one's start
  int ends_given;  // kv_len holds where the keys end
  int may_idle;    // a negative length counts as 0
  int page_size, table_width;
  Band band;

  struct Span {
    int start, length;
  };

  DEVICE int queries(int sequence) const { return q_start[sequence + 1] - q_start[sequence]; }

  DEVICE Span cached_keys(int sequence) const {
    const int start = kv_start ? kv_start[sequence] : 0;
    const int length = kv_len[sequence] - (ends_given ? start : 0);
    return {start, may_idle ? max(length, 0) : length};
  }

  DEVICE bool fits(Span keys) const {
    const int positions = pages ? max_kv_len : kv_rows;
    return keys.start >= 0 && keys.length >= 0 && keys.length <= min(max_kv_len, positions - keys.start);
  }

  static DEVICE bool are_offsets(const int* offsets, int sequence, int rows) {
    const int start = offsets[sequence];
    const int end = offsets[sequence + 1];
    return (sequence > 0 || start == 0) && start <= end && end <= rows;
  }

  // The message for a sequence's first fault, or null.
  DEVICE const char* fault_of(int sequence) const {
    if (!are_offsets(q_start, sequence, q_rows)) return BAD_QUERY_OFFSETS;
    if (queries(sequence) > max_q_len) return TOO_MANY_QUERIES;
    if (!is_packed) return queries(sequence) == 0 || fits(cached_keys(sequence)) ? nullptr : BAD_LENGTH;
    if (!are_offsets(kv_start, sequence, kv_rows)) return BAD_KEY_OFFSETS;
    return kv_start[sequence + 1] - kv_start[sequence] > max_kv_len ? TOO_MANY_KEYS : nullptr;
  }

  // The block's `threads` share the pages that some query of the sequence sees.
  DEVICE bool has_bad_page(int sequence, int threads) const {
    const int q_len = queries(sequence);
    const Span keys = cached_keys(sequence);
    if (q_len <= 0 || !fits(keys)) return false;
    const int end = band.seen_keys(q_len, keys.length);
    const int first = max(band.shift(q_len, keys.length) - band.left, 0);
    if (first >= end) return false;
    const int* own_pages = pages + (i64)sequence * table_width;
    const int end_entry = ceil_div(keys.start + end, page_size);
    u32 highest = 0;  // a negative page counts as a huge one
    UNROLL_EIGHT_TIMES
    for (int entry = (keys.start + first) / page_size + threadIdx.x; entry < end_entry; entry += threads) {
      highest = max(highest, (u32)own_pages[entry]);
    }
    return highest >= (u32)(kv_rows / page_size);
  }

  // Called by all `threads` of each of `blocks` blocks.
  DEVICE void run(int block, int blocks, int threads) const {
    const char* fault = nullptr;
    NO_UNROLL
    for (int sequence = block * threads + threadIdx.x; sequence < sequences && !fault; sequence += blocks * threads) {
      fault = fault_of(sequence);
    }
    NO_UNROLL
    for (int sequence = block; pages && sequence < sequences && !fault; sequence += blocks) {
      if (has_bad_page(sequence, threads)) fault = BAD_PAGE;
    }
    if (fault) fail(fault);
  }
};
