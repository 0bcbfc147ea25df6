// Turns the list of a query into what the attention kernels read. A block takes one list.
//
// It marks the listed keys in a bitmap, a window of keys at a time, which drops repeats and sorts the rest. With
// AS_BITS the bitmap is the result, for tile_mask/cells.cu. Otherwise the result is a table of pages of one key.
//
// The host also defines WIDE_INDICES if they have 64 bits, and WINDOW_WORDS.
#include "common/scan.cuh"
#include "common/sm80.cuh"
#include "fmha/check_sequences.cuh"
#include "generated/list_faults.cuh"

struct Params {
  const void* indices;
  u32* lists;    // [lists, pitch]: words of bits, or rows of K
  int* lengths;  // of the tables
  i64 index_strides[4];
  SequenceCheck batch;  // a dense one has no offsets
  Band band;
  int first_list, heads;  // the lists are ordered by batch entry, head and query
  int places, block_size, pitch;
  int entry_rows;  // a table counts so many rows of K for each entry of a dense batch
  int padding;
};
#include "generated/params.cuh"

constexpr int THREADS = 256;
constexpr int WINDOW_KEYS = 32 * WINDOW_WORDS;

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

// Sets the bits of the listed keys from `first` to `end`. Bit 0 stands for key `zero`.
DEVICE void mark(const Params& p, i64 list, int blocks, u32* bitmap, int first, int end, int zero) {
  constexpr int AT_ONCE = 8;  // loads in flight
  bool is_bad = false;
  NO_UNROLL
  for (int place = threadIdx.x; place < p.places; place += AT_ONCE * THREADS) {
    i64 indices[AT_ONCE];
    UNROLL
    for (int i = 0; i < AT_ONCE; ++i) {
      const i64 at = list + (place + i * THREADS) * p.index_strides[3];
      indices[i] = -1;
      if (place + i * THREADS < p.places) indices[i] = WIDE_INDICES ? ((const i64*)p.indices)[at] : ((const int*)p.indices)[at];
    }
    UNROLL
    for (const i64 index : indices) {
      is_bad |= index < -1 || index >= blocks;
      if (index < 0 || index >= blocks) continue;
      const int start = (int)index * p.block_size;
      const int stop = min(start + p.block_size, end) - zero;
      NO_UNROLL
      for (int bit = max(start, first) - zero; bit < stop; bit = (bit | 31) + 1) {
        atomicOr(&bitmap[bit / 32], ~0u >> (32 - min(stop - bit, 32)) << bit % 32);
      }
    }
  }
  if (is_bad) fail(BAD_INDEX);
}

// Calls write(place, bit) for each set bit, and returns their number. The bits pass through shared memory, so that
// neighbouring threads take neighbouring places.
template <class Write>
DEVICE int each_set_bit(const u32* bitmap, int words, Write write) {
  constexpr int STAGED = 2048;
  __shared__ int staged[STAGED + STAGED / 32];
  auto slot = [](u32 place) { return place + place / 32; };  // whole words then start on different banks
  const int run = ceil_div(words, THREADS) | 1;              // an odd stride has no bank conflicts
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
        if ((u32)place < STAGED) staged[slot(place)] = 32 * word + __ffs(bits) - 1;
      }
    }
    __syncthreads();
    UNROLL_TWICE
    for (int i = threadIdx.x; i < min(sums.total - passed, STAGED); i += THREADS) write(passed + i, staged[slot(i)]);
    __syncthreads();
  }
  return sums.total;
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

  // Bits stand for all the rows of K. A table needs only the keys that the query sees.
  const int begin = AS_BITS ? -query.origin : query.first;
  const int finish = AS_BITS ? begin + 32 * p.pitch : query.end;
  int found = 0;
  NO_UNROLL
  for (int zero = begin; zero == begin || zero < finish; zero += WINDOW_KEYS) {
    const int words = min(ceil_div(finish - zero, 32), WINDOW_WORDS);
    __syncthreads();
    for (int word = threadIdx.x; word < words; word += THREADS) bitmap[word] = 0;
    __syncthreads();
    const int blocks = ceil_div(query.length, p.block_size);
    if (query.exists) mark(p, list, blocks, bitmap, max(query.first, zero), min(query.end, zero + 32 * words), zero);
    __syncthreads();
    if constexpr (AS_BITS) {
      for (int word = threadIdx.x; word < words; word += THREADS) result[(zero - begin) / 32 + word] = bitmap[word];
    } else {
      found += each_set_bit(bitmap, words, [&](int place, int bit) {
        int key = query.origin + zero + bit;
        if (batch.pages) {
          const int page = batch.pages[(i64)query.sequence * batch.table_width + key / batch.page_size];
          key = page * batch.page_size + key % batch.page_size;
        }
        result[found + place] = entry * p.entry_rows + key;
      });
    }
  }
  if (!AS_BITS && threadIdx.x == 0) p.lengths[blockIdx.x] = found;
}
