// The greedy rule without a sort, for the four 16-bit tiles of a block at once. Needs MAGNITUDE, and sm90.
//
// An element is kept unless two kept ones outrank it in its row, or two in its column. That takes only comparisons
// within rows and columns, two to an instruction. The rule is then applied to all 64 bits until nothing changes. An
// element depends only on higher ones, so that ends, and at the result of visiting them in order.
#pragma once
#include "sparse24/block.cuh"

// Leads from an element to one of its six rivals: its row and its column are XORed with these.
struct Flip {
  int row, column;
};
__host__ __device__ constexpr Flip flip_of(int rival) { return rival < 3 ? Flip{0, rival + 1} : Flip{rival - 2, 0}; }

// A bit for each element. Word row / 2 has it at 16 * (column % 2) + 8 * (column / 2) + 4 * (row % 2) + tile.
struct Bits {
  u32 words[2];

  // Each element's rival's bit, for one word.
  DEVICE u32 of_rivals(int word, Flip flip) const {
    const u32 x = words[word ^ flip.row / 2];
    if (flip.row % 2) return x << 4 & 0xf0f0f0f0 | x >> 4 & 0x0f0f0f0f;
    return flip.column ? permute(x, 0, flip.column == 1 ? 0x1032 : flip.column == 2 ? 0x2301 : 0x0123) : x;
  }

  // The elements that come before their rivals.
  static DEVICE u32 earlier(int word, Flip flip) {
    if (flip.row) return flip.row == 1 ? 0x0f0f0f0f : word ? 0 : ~0u;
    return flip.column == 1 ? 0x0000ffff : 0x00ff00ff;
  }

  DEVICE BlockMask to_mask() const {
    auto trade = [](u32 x, int shift, u32 places) {
      const u32 swap = (x ^ x >> shift) & places;
      return x ^ swap ^ swap << shift;
    };
    const u32 upper = trade(trade(words[0], 15, 0x0000aaaa), 6, 0x00cc00cc);
    const u32 lower = trade(trade(words[1], 15, 0x0000aaaa), 6, 0x00cc00cc);
    return {permute(upper, lower, 0x6240), permute(upper, lower, 0x7351)};
  }
};

// All ones in each half where `a` is the greater.
DEVICE u32 greater_pairs(u32 a, u32 b) {
  u32 result;
  if constexpr (MAGNITUDE) {
    asm("{.reg .b32 a, b; abs." ELEMENT "x2 a, %1; abs." ELEMENT "x2 b, %2; set.gt.u32." ELEMENT "x2 %0, a, b;}"
        : "=r"(result)
        : "r"(a), "r"(b));
  } else {
    asm("set.gt.u32." ELEMENT "x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

// Which elements their rival outranks. Of two equal ones, the earlier wins.
DEVICE Bits outranked(const Block& block, Flip flip) {
  Bits by_later{};
  UNROLL
  for (int i = 0; i < 32; ++i) {
    const int tile = i / 8;
    const int row = i / 2 % 4;
    const int pair = i % 2;
    const int place = 8 * pair + 4 * (row % 2) + tile;
    if (!(Bits::earlier(row / 2, flip) >> place & 1)) continue;
    const u32 own = block.lines[tile / 2 * 4 + row][tile % 2].words[pair];
    const u32 rival = block.lines[tile / 2 * 4 + row ^ flip.row][tile % 2].words[pair ^ flip.column / 2];
    const u32 halves = greater_pairs(flip.column % 2 ? permute(rival, 0, 0x1032) : rival, own);
    // Times -0x10001, a half of ones becomes a 1. A product leaves the busy integer unit alone.
    by_later.words[row / 2] += halves * (-0x10001u << place);
  }
  Bits all;
  UNROLL
  for (int word = 0; word < 2; ++word) {
    const u32 earlier = Bits::earlier(word, flip);
    all.words[word] = by_later.words[word] & earlier | ~by_later.of_rivals(word, flip) & ~earlier;
  }
  return all;
}

// Zero times every element is then a zero.
DEVICE bool is_finite(const Block& block) {
  u32 sums[2] = {};
  UNROLL
  for (int i = 0; i < 32; ++i) {
    const u32 word = block.lines[i / 4][i / 2 % 2].words[i % 2];
    asm("fma.rn." ELEMENT "x2 %0, %1, %2, %0;" : "+r"(sums[i % 2]) : "r"(word), "r"(0));
  }
  return !(sums[0] | sums[1]);
}

// The block must have no NaN.
DEVICE BlockMask select_by_comparing(const Block& block) {
  Bits below[6];
  UNROLL
  for (int rival = 0; rival < 6; ++rival) below[rival] = outranked(block, flip_of(rival));

  Bits kept{{~0u, ~0u}};
  auto settle = [&](int word) {
    u32 ahead[6];
    UNROLL
    for (int rival = 0; rival < 6; ++rival)
      ahead[rival] = kept.of_rivals(word, flip_of(rival)) & below[rival].words[word];
    auto two_of = [](const u32* three) { return three[0] & three[1] | three[2] & (three[0] | three[1]); };
    const u32 before = kept.words[word];
    kept.words[word] = ~(two_of(ahead) | two_of(ahead + 3));
    return kept.words[word] ^ before;
  };
  // Few blocks settle sooner than in these rounds, which need no test.
  UNROLL
  for (int i = 0; i < 8; ++i) settle(i % 2);
  NO_UNROLL
  for (u32 changed = 1; changed;) {
    changed = settle(0);
    changed |= settle(1);
  }
  return kept.to_mask();
}
