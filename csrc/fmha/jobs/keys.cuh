// Which keys a job takes.
//
// The host defines (see hopper/jobs.py):
//
//   JOB_ROWS, KEYS        the rows of a job, and the keys in a tile
//   INVARIANT             a sequence's result must not depend on its batch: see plan.cu
//   EVEN, FEW             the host has planned the jobs: see table.cuh
#pragma once
#include "fmha/jobs/table.cuh"

constexpr bool HAS_TABLE = !EVEN && !FEW;

struct KeyRange {
  int first, end;

  // Tiles start on a multiple of 16 keys, as most pages do.
  DEVICE int origin() const { return first < end ? first & -16 : first; }
  DEVICE int tiles() const { return (u32)(end - origin() + KEYS - 1) / KEYS; }
};

// The keys that some row of a tile sees.
DEVICE KeyRange keys_of_tile(const Schedule& s, int q_len, int kv_len, int tile) {
  const int shift = s.band.shift(q_len, kv_len);
  const int first_token = s.group.quotient(tile * JOB_ROWS);
  const int last_token = min((int)s.group.quotient(tile * JOB_ROWS + JOB_ROWS - 1), q_len - 1);
  const int end = clamp(last_token + shift + s.band.right + 1, 0, kv_len);
  return {clamp(first_token + shift - s.band.left, 0, end), end};
}
