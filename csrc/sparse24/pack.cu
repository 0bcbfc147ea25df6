// Packs a matrix and its transpose in one pass, under a mask that it chooses (RULE) or is given.
//
// STRAIGHT and TRANSPOSE say which forms to write, and META whether with their metadata. For a fused MLP, what is
// packed is the activation of x, or with DERIVATIVE its derivative, times FACTORS further matrices.
#include "common/element.cuh"
#include "sparse24/activation.cuh"
#include "sparse24/layout.cuh"
#include "sparse24/select.cuh"

struct Params {
  Matrix x, factor, second_factor;
  BlockMask* masks;
  char *values, *meta, *values_t, *meta_t;
  int flipped;
  int one;  // see Orderer
};
#include "generated/params.cuh"

// How to pack a line with a given mask. A line that keeps fewer than two is filled up with zeros.
struct alignas(8) Recipe {
  u32 selector;  // for `permute`, with the metadata nibble in bits 24 to 27
  u32 kept;      // a 16-bit mask for each of the two values

  static DEVICE Recipe of(u32 bits) {
    const u32 first = bits % 8 ? __ffs(bits) - 1 : 0;
    const u32 rest = bits & bits - 1;
    const u32 second = rest ? __ffs(rest) - 1 : 3;
    // Element i of a line is bytes 2i and 2i + 1, so its two nibbles of the selector are 0x22 * i + 0x10.
    return {first * 0x22 + second * 0x2200 + 0x1010 | (first | second << 2) << 24,
            (bits >> first & 1) * 0xffff | (bits >> second & 1) * 0xffff0000};
  }

  DEVICE void apply(const Line& line, u32* to) const {
    if constexpr (WIDE) {
      const u32 first = selector >> 24 & 3;
      const u32 second = selector >> 26;
      to[0] = kept & 1 ? (first == 0 ? line.get(0) : first == 1 ? line.get(1) : line.get(2)) : 0;
      to[1] = kept >> 31 ? (second == 1 ? line.get(1) : second == 2 ? line.get(2) : line.get(3)) : 0;
    } else {
      to[0] = permute(line.words[0], line.words[1], selector) & kept;
    }
  }
};

// One packed square in shared memory, from where it leaves in whole lines.
struct Staging {
  Kept values[SQUARE_VALUE_BYTES / sizeof(Kept)];
  u8 meta[SQUARE_META_BYTES];

  // Spreads the blocks of one column over the banks, by moving whole 16-byte chunks.
  static DEVICE u32 spread(u32 row) { return row % 2 * 8 + (row & 6); }

  template <class Lines>
  DEVICE void put(u32 row, u32 column, BlockMask mask, const Recipe* recipes, Lines lines) {
    UNROLL
    for (int r = 0; r < 8; ++r) {
      Kept kept;
      u32 nibbles = 0;
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const Recipe recipe = *(const Recipe*)((const char*)recipes + mask.line<3>(r, half));
        recipe.apply(lines(r, half), kept.words + half * ELEMENT_BYTES / 2);
        nibbles += recipe.selector << 4 * half;
      }
      values[kept_index(row, column, r) ^ spread(row)] = kept;
      if constexpr (META) meta[meta_index(row, column, r)] = nibbles >> 24;
    }
  }

  DEVICE void send(char* to_values, char* to_meta, i64 square) const {
    UNROLL
    for (int i = 0; i < SQUARE_VALUE_BYTES / 16 / THREADS; ++i) {
      const u32 chunk = i * THREADS + threadIdx.x;
      const u32 row = chunk * 16 / sizeof(Kept) / 64;
      ((uint4*)(to_values + square * SQUARE_VALUE_BYTES))[chunk] =
          ((const uint4*)values)[chunk ^ spread(row) * sizeof(Kept) / 16];
    }
    if constexpr (META) {
      ((uint2*)(to_meta + square * SQUARE_META_BYTES))[threadIdx.x] = ((const uint2*)meta)[threadIdx.x];
    }
  }
};

static_assert(SHARED_BYTES == (STRAIGHT + TRANSPOSE) * sizeof(Staging));

DEVICE void activate(Block& block, const Params& p, const Place& at) {
  Block factors[larger(FACTORS, 1)];
  UNROLL
  for (int f = 0; f < FACTORS; ++f) factors[f].load(f ? p.second_factor : p.factor, at, 0);
  UNROLL
  for (int i = 0; i < 32; ++i) {
    auto word = [&](Block& of) -> u32& { return of.lines[i / 4][i / 2 % 2].words[i % 2]; };
    const Activation low(unpack(word(block)).x);
    const Activation high(unpack(word(block)).y);
    float2 pair = DERIVATIVE ? float2{low.derivative, high.derivative} : float2{low.value, high.value};
    UNROLL
    for (int f = 0; f < FACTORS; ++f) pair = {pair.x * unpack(word(factors[f])).x, pair.y * unpack(word(factors[f])).y};
    word(block) = pack(pair.x, pair.y);
  }
  if constexpr (RULE != GIVEN) block.pad(p.x, at, LEAST);
}

constexpr int RESIDENT_BLOCKS = WIDE || FACTORS > 0 ? 2 : 4;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) fusedops_sparse24_pack(const Params p) {
  extern __shared__ __align__(16) char memory[];
  Staging* const staging = (Staging*)memory;
  __shared__ u32 increments[16];
  __shared__ Recipe recipes[16];
  const int square_columns = p.x.square_columns();
  const Place at(square_columns);

  Block block;
  BlockMask mask;
  block.load(p.x, at, LEAST);
  if constexpr (RULE == GIVEN) mask = BlockMask::load(p.masks, p.flipped, p.x, at);
  if constexpr (ACTIVATION != NO_ACTIVATION) activate(block, p, at);
  if (threadIdx.x < 16) {
    increments[threadIdx.x] = state_increment(threadIdx.x);
    recipes[threadIdx.x] = Recipe::of(threadIdx.x);
  }
  __syncthreads();

  if constexpr (RULE != GIVEN) {
    mask = select_block(block, increments, p.one);
    mask.clip(p.x, at);
    p.masks[(i64)at.block_row() * square_columns * 16 + at.block_column()] = mask;
  }
  if constexpr (STRAIGHT) {
    staging[0].put(at.row, at.column, mask, recipes, [&](int r, int half) { return block.lines[r][half]; });
  }
  if constexpr (TRANSPOSE) {
    staging[STRAIGHT].put(at.column, at.row, mask.transposed(), recipes,
                          [&](int r, int half) { return block.column(r, half); });
  }
  __syncthreads();

  if constexpr (STRAIGHT) staging[0].send(p.values, p.meta, blockIdx.x);
  if constexpr (TRANSPOSE) {
    staging[STRAIGHT].send(p.values_t, p.meta_t, (i64)at.square_column * p.x.square_rows() + at.square_row);
  }
}
