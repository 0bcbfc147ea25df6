// Warpgroup products over whole tiles. Each is issued as one group, and runs until it is waited for.
#pragma once
#include "common/tile.cuh"
#include "generated/wgmma.cuh"

// 64 rows of a shared-memory tile as the left operand, read into registers once if there is room: all of them, or
// the first `RegisterSteps` steps of 16 columns.
template <class TileType, int Columns, bool InRegisters, int RegisterSteps = 0>
struct Rows {
  static constexpr int STEPS = ceil_div(Columns, 16);
  static constexpr int STEPS_IN_REGISTERS = InRegisters ? STEPS : RegisterSteps;
  u32 tile;
  u32 registers[larger(4 * STEPS_IN_REGISTERS, 1)];

  DEVICE explicit Rows(u32 address) : tile(address) {
    if constexpr (STEPS_IN_REGISTERS > 0) {
      const u32 thread = thread_here();
      UNROLL
      for (int i = 0; i < STEPS_IN_REGISTERS; ++i) read(registers + 4 * i, thread, i);
    }
  }

  DEVICE void read(u32* to, u32 thread, int step) const {
    load_matrices(to, tile + TileType::offset(warp_row(thread) + thread % 16, 2 * step + thread / 16 % 2));
  }

  // d = these rows * other^T
  template <class OtherTile, int N>
  DEVICE void issue_times_transposed(float (&d)[N], u32 other) const {
    begin_times_transposed<OtherTile>(d, other);
    wgmma_commit();
  }

  // The same, but the caller may add steps, and then commits.
  template <class OtherTile, int N>
  DEVICE void begin_times_transposed(float (&d)[N], u32 other) const {
    wgmma_fence();
    UNROLL
    for (int i = 0; i < STEPS; ++i) {
      if (i < STEPS_IN_REGISTERS) {
        wgmma<0>(d, registers + 4 * i, OtherTile::over_columns(other, i), i > 0);
      } else {
        wgmma<0, 0>(d, TileType::over_columns(tile, i), OtherTile::over_columns(other, i), i > 0);
      }
    }
  }
};

// d += packed * tile
template <class TileType, int N, int M>
DEVICE void issue_accumulate(float (&d)[N], const u32 (&packed)[M], u32 tile) {
  wgmma_fence();
  UNROLL
  for (int i = 0; i < M / 4; ++i) wgmma<1>(d, packed + 4 * i, TileType::over_rows(tile, i), true);
  wgmma_commit();
}
