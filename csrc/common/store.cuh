// Writes a warp's 16 rows of a rounded accumulator to global memory.
#pragma once
#include "common/element.cuh"
#include "common/tile.cuh"

// Rows 16 * warp onwards of a shared-memory tile receive the packed accumulator.
template <class TileType, int N>
DEVICE void stage_rows(u32 tile, int warp, int lane, const u32 (&packed)[N]) {
  const u32 row = warp * 16 + lane % 16;
  UNROLL
  for (int i = 0; i < N / 4; ++i) {
    store_matrices(tile + TileType::offset(row, 2 * i + lane / 16), packed[4 * i], packed[4 * i + 1], packed[4 * i + 2],
                   packed[4 * i + 3]);
  }
  if constexpr (N % 4) store_matrices(tile + TileType::offset(row, N / 2 - 1), packed[N - 2], packed[N - 1]);
}

// Goes through the warp's own rows of `tile`, so that each store covers whole lines. `line_of(row)` is the
// address of one of the warp's rows, and only `rows` of them exist. All that is staged is also read back, so the
// tile may go back to TMA without a proxy fence.
template <class TileType, int N, class LineOf>
DEVICE void scatter_rows_staged(LineOf line_of, int rows, u32 tile, const u32 (&packed)[N]) {
  // One store of the warp covers DOWN rows, with ACROSS chunks of 16 bytes in each.
  constexpr int ACROSS = TileType::ROW_CHUNKS;
  constexpr int DOWN = 32 / ACROSS;
  constexpr int CHUNKS = N / 2;
  const u32 thread = thread_here();
  const u32 lane = thread % 32;
  const u32 warp = thread / 32 % 4;
  stage_rows<TileType>(tile, warp, lane, packed);
  __syncwarp();
  UNROLL
  for (int r = 0; r < 16; r += DOWN) {
    const int row = r + lane / ACROSS;
    int4* line = (int4*)line_of(row) + lane % ACROSS;
    UNROLL
    for (int c = 0; c < CHUNKS; c += ACROSS) {
      const int4 chunk =
          load_shared(tile + TileType::offset(warp * 16 + row, lane % ACROSS) + c / ACROSS * TileType::SLAB_BYTES);
      if (row < rows && (c + ACROSS <= CHUNKS || c + lane % ACROSS < CHUNKS)) line[c] = chunk;
    }
  }
  __syncwarp();
}

// Needs no shared memory: neighbouring lanes trade registers, so that each store covers whole sectors.
template <int N, class LineOf>
DEVICE void scatter_rows_direct(LineOf line_of, int rows, const u32 (&packed)[N], int columns = 4 * N) {
  const int lane = thread_here() % 32;
  const bool odd = lane % 2;
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = lane / 4 + 8 * half;
    u16* line = line_of(row);
    UNROLL
    for (int i = 0; i < N / 4; ++i) {
      const u32 left = packed[4 * i + half];
      const u32 right = packed[4 * i + 2 + half];
      const u32 got = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
      if (row < rows && (columns >= 4 * N || 16 * i + 8 * odd < columns)) {
        ((uint2*)line)[4 * i + 2 * odd + lane / 2 % 2] = odd ? uint2{got, right} : uint2{left, got};
      }
    }
    if constexpr (N % 4) {
      if (row < rows) ((u32*)line)[2 * N - 4 + lane % 4] = packed[N - 2 + half];
    }
  }
}

// The same two for rows at equal distances, of which `to` is the warp's first.
template <class TileType, int N>
DEVICE void store_rows_staged(u16* to, i64 row_stride, int rows, u32 tile, const u32 (&packed)[N]) {
  scatter_rows_staged<TileType>([=](int row) { return to + row * row_stride; }, rows, tile, packed);
}
template <int N>
DEVICE void store_rows_direct(u16* to, i64 row_stride, int rows, const u32 (&packed)[N], int columns = 4 * N) {
  scatter_rows_direct([=](int row) { return to + row * row_stride; }, rows, packed, columns);
}
