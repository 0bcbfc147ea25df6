// A thread's 8 x 8 block of a dense matrix, and its mask. Needs nothing past sm80.
//
// A thread block covers a square of 128 x 128. ELEMENT is "f16", "bf16" or "f32".
#pragma once
#include "common/base.cuh"

using u8 = unsigned char;

constexpr bool WIDE = ELEMENT[1] == '3';
constexpr bool BFLOAT = ELEMENT[0] == 'b';
constexpr int ELEMENT_BYTES = WIDE ? 4 : 2;
constexpr int SQUARE = 128;
constexpr int THREADS = 256;

// The four elements of one row of a 4 x 4 tile.
struct Line {
  u32 words[ELEMENT_BYTES];

  DEVICE u32 get(int i) const {
    if constexpr (WIDE) {
      return words[i];
    } else {
      return i % 2 ? words[i / 2] >> 16 : words[i / 2] & 0xffff;
    }
  }
  // Call with i = 0, 1, 2, 3 in turn.
  DEVICE void set(int i, u32 bits) {
    if constexpr (WIDE) {
      words[i] = bits;
    } else {
      words[i / 2] = i % 2 ? words[i / 2] | bits << 16 : bits;
    }
  }
};

// Each nibble of `selector` picks one of the eight bytes: 0x5410 takes the low halves, and 0x7632 the high ones.
DEVICE u32 permute(u32 low, u32 high, u32 selector) {
  u32 chosen;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(chosen) : "r"(low), "r"(high), "r"(selector));
  return chosen;
}

// Which square a thread block has, and which of its 16 x 16 blocks a thread has. A warp has 4 x 8.
struct Place {
  int square_row, square_column, row, column;

  DEVICE explicit Place(int square_columns)
      : square_row(blockIdx.x / square_columns),
        square_column(blockIdx.x % square_columns),
        row(threadIdx.x / 64 * 4 + threadIdx.x / 8 % 4),
        column(threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8) {}

  DEVICE int block_row() const { return square_row * 16 + row; }
  DEVICE int block_column() const { return square_column * 16 + column; }
};

// A matrix with contiguous rows. `aligned` says that each row starts on 16 bytes.
struct Matrix {
  char* data;
  i64 row_bytes;
  int rows, columns, aligned;

  DEVICE int square_rows() const { return ceil_div(rows, SQUARE); }
  DEVICE int square_columns() const { return ceil_div(columns, SQUARE); }
};

struct Block {
  Line lines[8][2];

  // `outside` stands in for elements beyond the matrix.
  DEVICE void load(const Matrix& x, const Place& at, u32 outside) {
    const char* from = corner(x, at);
    if (whole(x, at)) {
      UNROLL
      for (int r = 0; r < 8; ++r) {
        UNROLL
        for (int i = 0; i < ELEMENT_BYTES / 2; ++i) {
          const uint4 v = __ldg((const uint4*)(from + r * x.row_bytes) + i);
          word(r, 4 * i) = v.x;
          word(r, 4 * i + 1) = v.y;
          word(r, 4 * i + 2) = v.z;
          word(r, 4 * i + 3) = v.w;
        }
      }
      return;
    }
    UNROLL
    for (int r = 0; r < 8; ++r) {
      UNROLL
      for (int c = 0; c < 8; ++c) {
        const char* element = from + r * x.row_bytes + c * ELEMENT_BYTES;
        lines[r][c / 4].set(c % 4, !inside(x, at, r, c) ? outside : WIDE ? *(const u32*)element : *(const u16*)element);
      }
    }
  }

  DEVICE void store(const Matrix& x, const Place& at) {
    char* to = corner(x, at);
    if (whole(x, at)) {
      UNROLL
      for (int r = 0; r < 8; ++r) {
        UNROLL
        for (int i = 0; i < ELEMENT_BYTES / 2; ++i) {
          ((uint4*)(to + r * x.row_bytes))[i] = {word(r, 4 * i), word(r, 4 * i + 1), word(r, 4 * i + 2),
                                                 word(r, 4 * i + 3)};
        }
      }
      return;
    }
    UNROLL
    for (int r = 0; r < 8; ++r) {
      UNROLL
      for (int c = 0; c < 8; ++c) {
        if (!inside(x, at, r, c)) continue;
        char* element = to + r * x.row_bytes + c * ELEMENT_BYTES;
        if constexpr (WIDE) {
          *(u32*)element = lines[r][c / 4].get(c % 4);
        } else {
          *(u16*)element = lines[r][c / 4].get(c % 4);
        }
      }
    }
  }

  // Puts `outside` back beyond the matrix.
  DEVICE void pad(const Matrix& x, const Place& at, u32 outside) {
    if (inside(x, at, 7, 7)) return;
    UNROLL
    for (int r = 0; r < 8; ++r) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const Line before = lines[r][half];
        UNROLL
        for (int i = 0; i < 4; ++i) lines[r][half].set(i, inside(x, at, r, 4 * half + i) ? before.get(i) : outside);
      }
    }
  }

  // Row r of the block's transpose, in its left or right half.
  DEVICE Line column(int r, int half) const {
    Line out;
    UNROLL
    for (int i = 0; i < ELEMENT_BYTES; ++i) {
      if constexpr (WIDE) {
        out.words[i] = lines[4 * half + i][r / 4].words[r % 4];
      } else {
        out.words[i] = permute(lines[4 * half + 2 * i][r / 4].words[r % 4 / 2],
                               lines[4 * half + 2 * i + 1][r / 4].words[r % 4 / 2], r % 2 ? 0x7632 : 0x5410);
      }
    }
    return out;
  }

 private:
  DEVICE u32& word(int r, int i) { return lines[r][i / ELEMENT_BYTES].words[i % ELEMENT_BYTES]; }
  static DEVICE char* corner(const Matrix& x, const Place& at) {
    return x.data + at.block_row() * 8 * x.row_bytes + (i64)at.block_column() * 8 * ELEMENT_BYTES;
  }
  static DEVICE bool inside(const Matrix& x, const Place& at, int r, int c) {
    return r < x.rows - at.block_row() * 8 && c < x.columns - at.block_column() * 8;
  }
  static DEVICE bool whole(const Matrix& x, const Place& at) { return x.aligned && inside(x, at, 7, 7); }
};

// Four tiles of 16 bits, with bit 4 * row + column set where an element is kept. The left tiles lie
// in the low halves.
struct alignas(8) BlockMask {
  u32 top, bottom;

  // The four bits of a line, times 2^Shift.
  template <int Shift = 0>
  DEVICE u32 line(int r, int half) const {
    const u32 both = r < 4 ? top : bottom;
    const int at = 16 * half + r % 4 * 4 - Shift;
    return (at < 0 ? both << -at : both >> at) & 15 << Shift;
  }

  DEVICE BlockMask transposed() const {
    return {transpose_tiles(permute(top, bottom, 0x5410)), transpose_tiles(permute(top, bottom, 0x7632))};
  }

  // With `flipped`, the stored mask is that of the transpose of x.
  static DEVICE BlockMask load(const BlockMask* masks, bool flipped, const Matrix& x, const Place& at) {
    if (flipped) return masks[(i64)at.block_column() * x.square_rows() * 16 + at.block_row()].transposed();
    return masks[(i64)at.block_row() * x.square_columns() * 16 + at.block_column()];
  }

  // Clears the elements beyond the matrix.
  DEVICE void clip(const Matrix& x, const Place& at) {
    const int rows = clamp(x.rows - at.block_row() * 8, 0, 8);
    const int columns = clamp(x.columns - at.block_column() * 8, 0, 8);
    if (rows + columns == 16) return;
    const u32 row = (1 << columns) - 1;
    const u32 across = (row % 16 | row / 16 << 16) * 0x1111;
    top &= across & ((1 << 4 * min(rows, 4)) - 1) * 0x10001u;
    bottom &= across & ((1 << 4 * max(rows - 4, 0)) - 1) * 0x10001u;
  }

 private:
  // Swaps bits across the diagonal of each 2 x 2, and then those 2 x 2 across the tile's.
  static DEVICE u32 transpose_tiles(u32 x) {
    u32 swap = (x ^ x >> 3) & 0x0a0a0a0a;
    x ^= swap | swap << 3;
    swap = (x ^ x >> 6) & 0x00cc00cc;
    return x ^ (swap | swap << 6);
  }
};
