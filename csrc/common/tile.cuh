// A 16-bit matrix in shared memory, as TMA writes it and wgmma reads it.
#pragma once
#include "common/sm90.cuh"

// Stored as slabs of [Rows][SlabColumns], each swizzled over its full width (16, 32 or 64 columns).
// A tile starts on a multiple of eight slab rows; its last slab may be partly unused.
template <int Rows, int Columns, int SlabColumns>
struct Tile {
  static constexpr int ROW_BYTES = 2 * SlabColumns;
  static constexpr int ROW_CHUNKS = SlabColumns / 8;
  static constexpr int SLABS = ceil_div(Columns, SlabColumns);
  static constexpr int SLAB_BYTES = Rows * ROW_BYTES;
  static constexpr int BYTES = SLABS * SLAB_BYTES;

  // Returns where the 16-byte chunk `chunk` of a row lies.
  static DEVICE u32 offset(u32 row, u32 chunk) {
    return chunk / ROW_CHUNKS * SLAB_BYTES + row * ROW_BYTES + (chunk ^ row * ROW_BYTES / 128) % ROW_CHUNKS * 16;
  }

  // Goes on from a chunk's address by `chunks`, which shares no bit with that chunk's number. For a constant, that is
  // one instruction.
  static DEVICE u32 along_row(u32 address, u32 chunks) {
    return (address ^ chunks % ROW_CHUNKS * 16) + chunks / ROW_CHUNKS * SLAB_BYTES;
  }

  static DEVICE void load(u32 tile, const TensorMap& map, u32 bar, int row, int head, int outer, int column = 0) {
    UNROLL
    for (int s = 0; s < SLABS; ++s) {
      tma_load(tile + s * SLAB_BYTES, map, bar, column + s * SlabColumns, row, head, outer);
    }
  }

  // `at` is the column, row, head and outer coordinate.
  static DEVICE void load(u32 tile, const TensorMap& map, u32 bar, int4 at, u64 policy) {
    UNROLL
    for (int s = 0; s < SLABS; ++s) {
      tma_load(tile + s * SLAB_BYTES, map, bar, {at.x + s * SlabColumns, at.y, at.z, at.w}, policy);
    }
  }

  static DEVICE void prefetch(const TensorMap& map, int row, int head, int outer) {
    UNROLL
    for (int s = 0; s < SLABS; ++s) tma_prefetch(map, s * SlabColumns, row, head, outer);
  }

  // The operand of a product that sums over columns 16 * step onwards ("K-major").
  static DEVICE u64 over_columns(u32 tile, int step) {
    constexpr int STEPS = SlabColumns / 16;
    return descriptor(tile, step / STEPS * SLAB_BYTES + step % STEPS * 32, 16);
  }
  // The operand of a product that sums over rows 16 * step onwards ("MN-major"; set the transpose flag).
  static DEVICE u64 over_rows(u32 tile, int step) { return descriptor(tile, step * 16 * ROW_BYTES, SLAB_BYTES); }

 private:
  // The low word has the address and the leading offset, and the high one the stride between groups of eight rows and
  // the swizzle mode. Bytes are counted in sixteens.
  static DEVICE u64 descriptor(u32 tile, u32 bytes, u32 leading_bytes) {
    constexpr u32 SWIZZLE = SlabColumns == 64 ? 1 : SlabColumns == 32 ? 2 : 3;
    const u32 low = (tile >> 4) + (bytes / 16 + (leading_bytes / 16 << 16));
    u64 both;
    asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "n"(8 * ROW_BYTES / 16 | SWIZZLE << 30));
    return both;
  }
};
