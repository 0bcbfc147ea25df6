// Writes out the matrix that packed values stand for. Nothing is multiplied, so an inf stays where it is.
#include "sparse24/layout.cuh"

struct Params {
  Matrix out;
  const char* values;
  const u8* meta;
};
#include "generated/params.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_sparse24_unpack(const Params p) {
  const Place at(p.out.square_columns());
  const Kept* values = (const Kept*)(p.values + (i64)blockIdx.x * SQUARE_VALUE_BYTES);
  const u8* meta = p.meta + (i64)blockIdx.x * SQUARE_META_BYTES;
  Block block;
  UNROLL
  for (int r = 0; r < 8; ++r) {
    const Kept kept = values[kept_index(at.row, at.column, r)];
    const u32 nibbles = meta[meta_index(at.row, at.column, r)];
    Line pairs;
    UNROLL
    for (int w = 0; w < ELEMENT_BYTES; ++w) pairs.words[w] = kept.words[w];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 first = nibbles >> 4 * half & 3;
      const u32 second = nibbles >> 4 * half + 2 & 3;
      UNROLL
      for (int i = 0; i < 4; ++i) {
        block.lines[r][half].set(i, i < 3 && i == first    ? pairs.get(2 * half)
                                    : i > 0 && i == second ? pairs.get(2 * half + 1)
                                                           : 0);
      }
    }
  }
  block.store(p.out, at);
}
