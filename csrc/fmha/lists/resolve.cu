// Turns the list of a query into what the attention kernels read. A block takes one list.
//
// It marks what is listed in a bitmap, a window at a time, which drops repeats and sorts the rest. With AS_BITS a bit
// stands for a key, and the bitmap is the result, for tile_mask/cells.cu or in the order of row_bits.cuh. Otherwise it
// stands for a block of keys, and the result is a table of pages of one key.
//
// The host also defines WIDE_INDICES if an index has 64 bits, MARKS_RUNS if it stands for several bits, WINDOW_WORDS,
// THREADS, and AT_ONCE, the indices that each of them loads together.
#include "common/divisor.cuh"
#include "common/scan.cuh"
#include "common/sm80.cuh"
#include "fmha/check_sequences.cuh"
#include "fmha/lists/row_bits.cuh"
#include "generated/list_faults.cuh"

struct Params {
  const void* indices;
  u32* lists;    // [lists, pitch]: words of bits, or rows of K
  int* lengths;  // of the tables
  i64 index_strides[4];
  SequenceCheck batch;  // a dense one has no offsets
  Band band;
  Divisor block_size;
  int first_list, heads;  // the lists are ordered by batch entry, head and query
  int places, pitch;
  int entry_rows;  // a table counts so many rows of K for each entry of a dense batch
  int as_row_bits, padding;
};
#include "generated/params.cuh"

constexpr int WINDOW_BITS = 32 * WINDOW_WORDS;

template <bool Wide>
struct Integer {
  using Type = int;
};
template <>
struct Integer<true> {
  using Type = i64;
};
using ListEntry = Integer<WIDE_INDICES>::Type;

// A query sees keys `first` to `end` of a sequence that starts at `origin`.
struct Query {
  int sequence, origin, length, first, end;
  bool exists;
};

DEVICE Query locate(const Params& p, int row) {
  const SequenceCheck& batch = p.batch;
  Query query{0, 0, batch.kv_rows, 0, 0, true};
  int queries = batch.q_rows;
  if (batch.q_start) {
    if (row >= batch.q_start[batch.sequences]) return {};
    for (int end = batch.sequences; end - query.sequence > 1;) {
      const int middle = (query.sequence + end) / 2;
      (batch.q_start[middle] <= row ? query.sequence : end) = middle;
    }
    const SequenceCheck::Span keys = batch.cached_keys(query.sequence);
    query.origin = keys.start;
    query.length = keys.length - (batch.is_packed ? keys.start : 0);
    queries = batch.queries(query.sequence);
    row -= batch.q_start[query.sequence];
  }
  const int diagonal = row + p.band.shift(queries, query.length);
  query.end = clamp(diagonal + p.band.right + 1, 0, query.length);
  query.first = clamp(diagonal - p.band.left, 0, query.end);
  return query;
}

DEVICE void clear(u32* bitmap, int words) {
  __syncthreads();
  for (int word = threadIdx.x; word < words; word += THREADS) bitmap[word] = 0;
  __syncthreads();
}

// Sets the listed bits from `first` to `end`. The bitmap starts with bit `zero`.
DEVICE void mark(const Params& p, i64 list, int blocks, u32* bitmap, int first, int end, int zero) {
  const i64 step = THREADS * p.index_strides[3];
  const ListEntry* from = (const ListEntry*)p.indices + list + threadIdx.x * p.index_strides[3];
  bool is_bad = false;
  NO_UNROLL
  for (int place = threadIdx.x; place < p.places; place += AT_ONCE * THREADS) {
    ListEntry indices[AT_ONCE];
    UNROLL
    for (int i = 0; i < AT_ONCE; ++i, from += step) indices[i] = place + i * THREADS < p.places ? *from : -1;
    UNROLL
    for (const ListEntry index : indices) {
      is_bad |= index < -1 | index >= blocks;
      if constexpr (MARKS_RUNS) {
        if (index < 0 || index >= blocks) continue;
        const int start = (int)index * p.block_size.value;
        const int stop = min(start + (int)p.block_size.value, end) - zero;
        NO_UNROLL
        for (int bit = max(start, first) - zero; bit < stop; bit = (bit | 31) + 1) {
          atomicOr(&bitmap[bit / 32], ~0u >> (32 - min(stop - bit, 32)) << bit % 32);
        }
      } else {
        const u32 bit = (u32)index - zero;
        if (index >= first & index < end) atomicOr(&bitmap[bit / 32], 1u << bit % 32);
      }
    }
  }
  if (is_bad) fail(BAD_INDEX);
}

// The set bits pass through shared memory, so that neighbouring threads can take neighbouring ones.
constexpr int STAGED = 8 * THREADS;
struct Staged {
  int slots[STAGED + STAGED / 32];
  DEVICE int& operator[](u32 place) { return slots[place + place / 32]; }  // whole words start on different banks
};

// Calls visit(staged, count) with all threads, for some of the set bits at a time, in order.
template <class Visit>
DEVICE void each_set_bit(const u32* bitmap, int words, Visit visit) {
  __shared__ Staged staged;
  const int run = ceil_div(words, THREADS) | 1;  // an odd stride has no bank conflicts
  const int first = min(run * (int)threadIdx.x, words);
  const int end = min(first + run, words);
  int own = 0;
  for (int word = first; word < end; ++word) own += __popc(bitmap[word]);
  const BlockSums sums = block_sums<THREADS>(own);
  NO_UNROLL
  for (int passed = 0; passed < sums.total; passed += STAGED) {
    int place = sums.before - passed;
    const int stop = min(place + own, STAGED);
    NO_UNROLL
    for (int word = first; stop > 0 && place < stop; ++word) {
      NO_UNROLL
      for (u32 bits = bitmap[word]; bits; bits &= bits - 1, ++place) {
        if ((u32)place < STAGED) staged[place] = 32 * word + __ffs(bits) - 1;
      }
    }
    __syncthreads();
    visit(staged, min(sums.total - passed, STAGED));
    __syncthreads();
  }
}

DEVICE int row_of_key(const SequenceCheck& batch, const Query& query, int key) {
  key += query.origin;
  if (!batch.pages) return key;
  return batch.pages[(i64)query.sequence * batch.table_width + key / batch.page_size] * batch.page_size +
         key % batch.page_size;
}

// Collects every fourth pair of bits from the words of the group.
DEVICE u32 word_of_row_bits(const u32* bitmap, u32 word) {
  u32 result = 0;
  UNROLL
  for (int n = 0; n < GROUP_WORDS; ++n) {
    const u32 pairs = bitmap[word / GROUP_WORDS * GROUP_WORDS + n] >> 2 * (word % GROUP_WORDS) & 0x03030303;
    result |= pairs * 0x01041040 >> 24 << 8 * n;
  }
  return result;
}

DEVICE void write_bits(const Params& p, const Query& query, i64 list, u32* bitmap, u32* result) {
  const int blocks = p.block_size.quotient(query.length + p.block_size.value - 1);
  const int all_words = p.as_row_bits ? ceil_div(query.end, GROUP_KEYS) * GROUP_WORDS : p.pitch;
  NO_UNROLL
  for (int passed = 0; passed == 0 || passed < all_words; passed += WINDOW_WORDS) {
    const int words = min(all_words - passed, WINDOW_WORDS);
    const int zero = 32 * passed - query.origin;  // bits stand for all the rows of K
    clear(bitmap, words);
    if (query.exists) mark(p, list, blocks, bitmap, max(query.first, zero), min(query.end, zero + 32 * words), zero);
    __syncthreads();
    for (int word = threadIdx.x; word < words; word += THREADS) {
      result[passed + word] = p.as_row_bits ? word_of_row_bits(bitmap, word) : bitmap[word];
    }
  }
}

// Returns the table's length. The band may cut the first block and the last.
DEVICE int write_table(const Params& p, const Query& query, i64 list, u32* bitmap, u32* result, int entry) {
  const int size = p.block_size.value;
  const int blocks = p.block_size.quotient(query.length + size - 1);
  const int first = p.block_size.quotient(query.first);
  const int end = query.first < query.end ? p.block_size.quotient(query.end + size - 1) : first;
  int found = 0;
  NO_UNROLL
  for (int zero = first; zero == first || zero < end; zero += WINDOW_BITS) {
    const int words = min(ceil_div(end - zero, 32), WINDOW_WORDS);
    clear(bitmap, words);
    if (query.exists) mark(p, list, blocks, bitmap, zero, min(end, zero + 32 * words), zero);
    __syncthreads();
    each_set_bit(bitmap, words, [&](Staged& staged, int count) {
      const int skipped = max(query.first - (zero + staged[0]) * size, 0);
      const int stop = count * size - max((zero + staged[count - 1] + 1) * size - query.end, 0);
      UNROLL_TWICE
      for (int i = skipped + threadIdx.x; i < stop; i += THREADS) {
        const int place = p.block_size.quotient(i);
        const int key = (zero + staged[place] - place) * size + i;
        result[found + i - skipped] = entry * p.entry_rows + row_of_key(p.batch, query, key);
      }
      found += stop - skipped;
    });
  }
  return found;
}

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_lists_resolve(const __grid_constant__ Params p) {
  __shared__ u32 bitmap[WINDOW_WORDS];
  admit_next_kernel();
  const SequenceCheck& batch = p.batch;
  const int number = p.first_list + blockIdx.x;
  const int row = number % batch.q_rows;
  const int head = number / batch.q_rows % p.heads;
  const int entry = number / batch.q_rows / p.heads;
  const i64* strides = p.index_strides;
  const i64 list = entry * strides[0] + row * strides[1] + head * strides[2];
  const Query query = locate(p, row);
  u32* result = p.lists + (i64)blockIdx.x * p.pitch;
  if constexpr (AS_BITS) {
    write_bits(p, query, list, bitmap, result);
  } else {
    const int length = write_table(p, query, list, bitmap, result, entry);
    if (threadIdx.x == 0) p.lengths[blockIdx.x] = length;
  }
}
