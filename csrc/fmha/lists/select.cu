// Finds the keys with the highest scores, in rising order. A block takes one query.
//
// Three histograms find the last score that is taken, eleven bits at a time. A fourth pass then writes the keys above
// it, and the first of those that equal it.
#include "common/scan.cuh"

struct Params {
  const float* scores;  // [queries, pitch], with rows on 16-byte boundaries
  const int *firsts, *ends;
  int* chosen;  // [queries, count]
  int pitch, count;
};
#include "generated/params.cuh"

constexpr int THREADS = 1024;
constexpr int DIGIT_BITS = 11;
constexpr int BINS = 1 << DIGIT_BITS;
constexpr u32 NO_RANK = 0;

// Ranks are ordered as their scores are. NaN counts as infinity, and no score has NO_RANK.
DEVICE u32 rank_of(float score) {
  const u32 bits = __float_as_uint(score == 0 ? 0 : fminf(score, INFINITY));
  return bits ^ ((int)bits >> 31 | 0x80000000);
}

struct Row {
  const float* scores;
  int first, end;

  DEVICE void load(u32 (&ranks)[4], int key) const {
    const float4 four = key < end ? *(const float4*)(scores + key) : float4{};
    const float each[4] = {four.x, four.y, four.z, four.w};
    UNROLL
    for (int i = 0; i < 4; ++i) ranks[i] = key + i >= first && key + i < end ? rank_of(each[i]) : NO_RANK;
  }
};

// The last score that is taken starts with `digits`, and `wanted` of the scores that start so are taken.
struct Boundary {
  u32 digits;
  int wanted;
};

DEVICE Boundary refine(Row row, Boundary known, int low_bit, int bits) {
  __shared__ int histogram[BINS];
  __shared__ Boundary refined;
  const int higher = BINS - 1 - 2 * threadIdx.x;
  histogram[higher] = histogram[higher - 1] = 0;
  __syncthreads();
  UNROLL_TWICE
  for (int key = (row.first & -4) + 4 * threadIdx.x; key < row.end; key += 4 * THREADS) {
    u32 ranks[4];
    row.load(ranks, key);
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const u32 leading = ranks[i] >> low_bit;
      if (leading >> bits == known.digits) atomicAdd(&histogram[leading & (1 << bits) - 1], 1);
    }
  }
  __syncthreads();
  int above = block_sums<THREADS>(histogram[higher] + histogram[higher - 1]).before;
  UNROLL
  for (int bin = higher; bin > higher - 2; --bin) {
    const int wanted = known.wanted - above;
    if (wanted > 0 && wanted <= histogram[bin]) refined = {known.digits << bits | bin, wanted};
    above += histogram[bin];
  }
  __syncthreads();
  return refined;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) fusedops_lists_select(const __grid_constant__ Params p) {
  const Row row{p.scores + (i64)blockIdx.x * p.pitch, p.firsts[blockIdx.x], p.ends[blockIdx.x]};
  int* chosen = p.chosen + (i64)blockIdx.x * p.count;
  if (row.end - row.first <= p.count) {
    for (int place = threadIdx.x; place < p.count; place += THREADS) {
      chosen[place] = row.first + place < row.end ? row.first + place : -1;
    }
    return;
  }
  Boundary last{0, p.count};
  last = refine(row, last, 32 - DIGIT_BITS, DIGIT_BITS);
  last = refine(row, last, 32 - 2 * DIGIT_BITS, DIGIT_BITS);
  last = refine(row, last, 0, 32 - 2 * DIGIT_BITS);

  // One sum counts the scores above the boundary in its high half, and those on it in its low half.
  int all_above = 0;
  int all_tied = 0;
  NO_UNROLL
  for (int start = row.first & -4; start < row.end; start += 4 * THREADS) {
    const int key = start + 4 * threadIdx.x;
    u32 ranks[4];
    row.load(ranks, key);
    int own = 0;
    UNROLL
    for (int i = 0; i < 4; ++i) own += (ranks[i] > last.digits) << 16 | (ranks[i] == last.digits);
    const BlockSums sums = block_sums<THREADS>(own);
    int above = all_above + (sums.before >> 16);
    int tied = all_tied + (sums.before & 0xffff);
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const bool is_above = ranks[i] > last.digits;
      const bool is_tied = ranks[i] == last.digits;
      if (is_above || (is_tied && tied < last.wanted)) chosen[above + min(tied, last.wanted)] = key + i;
      above += is_above;
      tied += is_tied;
    }
    all_above += sums.total >> 16;
    all_tied += sums.total & 0xffff;
  }
}
