// Chooses the elements that a 4 x 4 tile keeps. Needs RULE and MAGNITUDE.
//
// Elements are ranked by value or magnitude, NaN first; -0 equals +0; ties go to the lower index.
#pragma once
#include "sparse24/greedy.cuh"

enum Rule { GIVEN, GREEDY, CAUSAL, ROWS };

// Padding has the least rank, and follows the elements that share a row or column with it, so it
// never takes their place. The constants are -inf.
constexpr u32 LEAST = MAGNITUDE ? 0 : WIDE ? 0xff800000 : BFLOAT ? 0xff80 : 0xfc00;

template <bool Wide>
struct KeyOf {
  using Type = int;
};
template <>
struct KeyOf<true> {
  using Type = i64;
};
// The rank in the high half, and 4 * (15 - index) in the low one.
using Key = KeyOf<WIDE>::Type;

// Maps each element of a word to a signed integer of the same order. Adding zero leaves one NaN and one zero.
DEVICE u32 ranks(u32 word) {
  if constexpr (MAGNITUDE) word &= WIDE ? 0x7fffffff : 0x7fff7fff;
  // In 16 bits that is x * 1 + 0.
  if constexpr (WIDE) {
    asm("add.rn.f32 %0, %0, 0f00000000;" : "+r"(word));
  } else {
    asm("fma.rn." ELEMENT "x2 %0, %0, %1, %2;" : "+r"(word) : "r"(BFLOAT ? 0x3f803f80 : 0x3c003c00), "r"(0));
  }
  if constexpr (MAGNITUDE) return word;
  // A negative number has its other bits flipped. The selector spreads each half's sign over it.
  return word ^ (WIDE ? (int)word >> 31 & 0x7fffffff : permute(word, 0, 0xbb99) & 0x7fff7fff);
}

// Minima and maxima would keep the integer unit busy while the multiplier idles. So three maxima in four are made as
// a + b - min, by multiply-adds with a 1 that the compiler cannot see through.
struct Orderer {
  int one;
  int count = 0;

  DEVICE void operator()(Key& a, Key& b) {
    const Key low = min(a, b);
    const bool multiplies = !WIDE && count++ % 4 < 3;
    a = multiplies ? multiply_add(low, -one, multiply_add(a, one, b)) : max(a, b);
    b = low;
  }

  static DEVICE int multiply_add(int a, int b, int c) {
    int result;
    asm("mad.lo.s32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
  }
};

// Batcher's odd-even merge sort, descending.
template <int First, int Count, int Gap>
DEVICE void merge(Key (&keys)[16], Orderer& order) {
  if constexpr (2 * Gap >= Count) {
    order(keys[First], keys[First + Gap]);
  } else {
    merge<First, Count, 2 * Gap>(keys, order);
    merge<First + Gap, Count, 2 * Gap>(keys, order);
    UNROLL
    for (int i = Gap; i + Gap < Count; i += 2 * Gap) order(keys[First + i], keys[First + i + Gap]);
  }
}
template <int First, int Count>
DEVICE void sort(Key (&keys)[16], Orderer& order) {
  if constexpr (Count > 1) {
    sort<First, Count / 2>(keys, order);
    sort<First + Count / 2, Count / 2>(keys, order);
    merge<First, Count, 1>(keys, order);
  }
}

// A tile's state has a 2-bit count for each row, one for each column, and the mask in its high half.
// This is what keeping an element adds to it.
DEVICE u32 state_increment(int slot) {
  const int index = 15 - slot;
  return 1 << index / 4 * 2 | 256 << index % 4 * 2 | 0x10000u << index;
}

// The final state of the tile whose first line is block.lines[top][half].
DEVICE u32 select_tile(const Block& block, int top, int half, const u32* increments, int one) {
  Orderer order{one};
  Key keys[16];
  UNROLL
  for (int r = 0; r < 4; ++r) {
    UNROLL
    for (int w = 0; w < ELEMENT_BYTES; ++w) {
      const u32 rank = ranks(block.lines[top + r][half].words[w]);
      if constexpr (WIDE) {
        keys[4 * r + w] = (u64)rank << 32 | 4 * (15 - 4 * r - w);
      } else {
        const int index = 4 * r + 2 * w;
        keys[index] = rank * 0x10000 + 4 * (15 - index);
        keys[index + 1] = permute(rank, 4 * (14 - index), 0x3254);
      }
    }
  }
  if constexpr (RULE == GREEDY) {
    sort<0, 16>(keys, order);
  } else {
    sort<0, 4>(keys, order);
    sort<4, 4>(keys, order);
    sort<8, 4>(keys, order);
    sort<12, 4>(keys, order);
  }

  constexpr u32 FULL = 0xaaaa;              // the high bit of each count
  constexpr u32 SLOT = 4 * 15;              // the part of a key that finds its increment
  u32 state = RULE == CAUSAL ? 0b0101 : 0;  // the first two rows have one place each
  UNROLL
  for (int i = 0; i < 16; ++i) {
    const u32 increment = *(const u32*)((const char*)increments + (keys[i] & SLOT));
    if constexpr (RULE == ROWS) {
      state |= i % 4 < 2 ? increment : 0;
    } else if ((RULE == GREEDY && i < 2) || !(state & increment * 2 & FULL)) {
      state += increment;
    }
  }
  return state;
}

DEVICE BlockMask select_block(const Block& block, const u32* increments, int one) {
#if __CUDA_ARCH__ >= 900
  if constexpr (RULE == GREEDY && !WIDE) {
    if (is_finite(block)) return select_by_comparing(block);
  }
#endif
  return {permute(select_tile(block, 0, 0, increments, one), select_tile(block, 0, 1, increments, one), 0x7632),
          permute(select_tile(block, 4, 0, increments, one), select_tile(block, 4, 1, increments, one), 0x7632)};
}
