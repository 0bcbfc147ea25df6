// Takes a warpgroup's sums through shared memory to the result, with a bias or a mask on the way.
#pragma once
#include "common/element.cuh"
#include "sparse24/product_config.cuh"

class Epilogue {
  u32 shared, group;
  int row, column;  // the warpgroup's first
  float row_bias[SLABS][2];
  u32 column_bias;  // a pair
  uint2 block_masks[2];

  static DEVICE u32 bias_at(const Params& p, int i) { return p.bias[min(i, (TRANSPOSED ? p.rows : p.columns) - 1)]; }

 public:
  // Starts the loads whose latency the tile's products will hide.
  DEVICE Epilogue(const Params& p, u32 shared, u32 group, int tile_row, int column)
      : shared(shared), group(group), row(tile_row + group * 64 * SLABS), column(column) {
    const int warp_row = row + thread_here() / 32 % 4 * 16, lane = thread_here() % 32;
    if constexpr (BIAS && !TRANSPOSED) {
      const int first = column + thread_here() % 128 * 2;
      column_bias = bias_at(p, first) | bias_at(p, first + 1) << 16;
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      if constexpr (BIAS && TRANSPOSED)
        UNROLL for (int slab = 0; slab < SLABS; ++slab) row_bias[slab][half] = unpack(bias_at(p, warp_row + 64 * slab + 8 * half + lane / 4)).x;
      if constexpr (!SPARSE) {
        const int across = round_up(p.columns, 128) / 8;
        block_masks[half] = p.masks[(i64)(min(warp_row + 8 * half, p.rows - 1) / 8) * across + min(column / 8 + lane, across - 1)];
      }
    }
  }

  DEVICE void write(const Params& p, float (&sums)[SLABS][COLUMNS / 2]) const {
    constexpr int SLAB_PIECES = COLUMNS / PIECE, ALL = SLABS * SLAB_PIECES;
    const u32 thread = thread_here() % 128, warp = thread / 32, lane = thread % 32;
    const u32 staging = shared + STAGING_AT + group * PIECES * PIECE_BYTES;
    const u32 side = shared + SIDE_AT + group * SIDE_BYTES, masks = side + warp * 2 * COLUMNS;
    if constexpr (BIAS && !TRANSPOSED)
      if (thread < COLUMNS / 2) store_shared(side + 4 * thread, __uint_as_float(column_bias));
    if constexpr (!SPARSE)
      UNROLL for (int half = 0; half < 2; ++half)
        if (lane < COLUMNS / 8)
          store_shared(masks + half * COLUMNS + lane * 8, float2{__uint_as_float(block_masks[half].x), __uint_as_float(block_masks[half].y)});

    UNROLL for (int first = 0; first < ALL; first += PIECES) {
      if (thread == 0) await_bulk_read();
      named_sync(1 + group, 128);
      UNROLL for (int piece = first; piece < first + PIECES && piece < ALL; ++piece)
        UNROLL for (int unit = 0; unit < PIECE / 16; ++unit) {
          const int slab = piece / SLAB_PIECES, at = piece % SLAB_PIECES * PIECE + 16 * unit;
          u32 words[4];
          UNROLL for (int i = 0; i < 4; ++i) {
            float low = sums[slab][at / 2 + 2 * i], high = sums[slab][at / 2 + 2 * i + 1];
            if constexpr (BIAS && TRANSPOSED) low += row_bias[slab][i % 2], high += row_bias[slab][i % 2];
            if constexpr (BIAS && !TRANSPOSED) {
              const float2 pair = unpack(__float_as_uint(load_shared_float(side + 2 * (at + i / 2 * 8) + lane % 4 * 4)));
              low += pair.x, high += pair.y;
            }
            words[i] = pack(low, high);
            if constexpr (!SPARSE) words[i] &= pair_mask(masks + i % 2 * COLUMNS + at + i / 2 * 8, lane);
          }
          const u32 to = staging + (piece - first) * PIECE_BYTES;
          if constexpr (TRANSPOSED)
            store_matrices_transposed(to + Tile<PIECE, 64, 64>::offset(16 * unit + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2), words);
          else
            store_matrices(to + Tile<64, 64, 64>::offset(16 * warp + lane % 16, 2 * unit + lane / 16), words[0], words[1], words[2], words[3]);
        }
      fence_async();
      named_sync(1 + group, 128);
      if (thread == 0) {
        UNROLL for (int piece = first; piece < first + PIECES && piece < ALL; ++piece) {
          const int r = row + piece / SLAB_PIECES * 64, c = column + piece % SLAB_PIECES * PIECE;
          tma_store_matrix(p.out, staging + (piece - first) * PIECE_BYTES, TRANSPOSED ? r : c, TRANSPOSED ? c : r);
        }
        commit_bulk();
      }
    }
  }

 private:
  // All ones in each half that the mask of an 8 x 8 block keeps, for this lane's two elements of it.
  static DEVICE u32 pair_mask(u32 block_mask, u32 lane) {
    const u32 shift = lane / 4 % 2 * 4 + lane % 2 * 2;
    u32 bits;
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(bits) : "r"(block_mask + lane / 16 * 4 + (lane & 2) + lane / 8 % 2) : "memory");
    // The two bits become the signs of bytes 0 and 2, which prmt spreads.
    asm("prmt.b32 %0, %1, 0, 0xaa88;" : "=r"(bits) : "r"(bits * (0x400080 >> shift)));
    return bits;
  }
};
