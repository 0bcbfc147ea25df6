// Says where a block's values and metadata lie within a packed square. `_format.py` describes the layout.
#pragma once
#include "sparse24/block.cuh"

constexpr int SQUARE_VALUE_BYTES = SQUARE * SQUARE / 2 * ELEMENT_BYTES;
constexpr int SQUARE_META_BYTES = SQUARE * SQUARE / 8;

// The four values that row r of block (row, column) keeps.
struct alignas(4 * ELEMENT_BYTES) Kept {
  u32 words[ELEMENT_BYTES];
};

// This counts in units of Kept.
DEVICE u32 kept_index(u32 row, u32 column, u32 r) {
  return column / 8 * 1024 + row * 64 + r * 8 + (column % 8 ^ r / 2 * 2);
}

// The byte with that row's two nibbles.
DEVICE u32 meta_index(u32 row, u32 column, u32 r) {
  return column / 8 * 1024 + row / 2 * 128 + r * 16 + column % 8 / 2 * 4 + row % 2 * 2 + column % 2;
}
