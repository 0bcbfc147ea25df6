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
    const int first_row = row + warp_row(thread_here());
    const int lane = thread_here() % 32;
    if constexpr (BIAS && !TRANSPOSED) {
      const int first = column + thread_here() % 128 * 2;
      column_bias = bias_at(p, first) | bias_at(p, first + 1) << 16;
    }
    UNROLL
    for (int half = 0; half < 2; ++half) {
      if constexpr (BIAS && TRANSPOSED) {
        UNROLL
        for (int slab = 0; slab < SLABS; ++slab) {
          row_bias[slab][half] = unpack(bias_at(p, first_row + 64 * slab + 8 * half + lane / 4)).x;
        }
      }
      if constexpr (!SPARSE) {
        const int across = round_up(p.columns, 128) / 8;
        block_masks[half] =
            p.masks[(i64)(min(first_row + 8 * half, p.rows - 1) / 8) * across + min(column / 8 + lane, across - 1)];
      }
    }
  }

  DEVICE void write(const Params& p, float (&sums)[SLABS][COLUMNS / 2]) const {
    constexpr int ALL_BOXES = SLABS * SLAB_BOXES;
    const u32 thread = thread_here() % WARPGROUP_THREADS;
    const u32 staging = shared + STAGING_AT + group * BOXES * BOX_BYTES;
    share_bias_and_masks(thread);
    UNROLL
    for (int first = 0; first < ALL_BOXES; first += BOXES) {
      if (thread == 0) await_bulk_read();
      named_sync(1 + group, WARPGROUP_THREADS);
      UNROLL
      for (int box = first; box < first + BOXES && box < ALL_BOXES; ++box) {
        stage_box(staging + (box - first) * BOX_BYTES, box, sums, thread);
      }
      fence_async();
      named_sync(1 + group, WARPGROUP_THREADS);
      if (thread == 0) {
        UNROLL
        for (int box = first; box < first + BOXES && box < ALL_BOXES; ++box) {
          const int r = row + box / SLAB_BOXES * 64;
          const int c = column + box % SLAB_BOXES * BOX_COLUMNS;
          tma_store_matrix(p.out, staging + (box - first) * BOX_BYTES, TRANSPOSED ? r : c, TRANSPOSED ? c : r);
        }
        commit_bulk();
      }
    }
  }

 private:
  static constexpr int SLAB_BOXES = COLUMNS / BOX_COLUMNS;

  DEVICE u32 side() const { return shared + SIDE_AT + group * SIDE_BYTES; }
  DEVICE u32 masks(u32 warp) const { return side() + warp * 2 * COLUMNS; }

  DEVICE void share_bias_and_masks(u32 thread) const {
    if constexpr (BIAS && !TRANSPOSED) {
      if (thread < COLUMNS / 2) store_shared(side() + 4 * thread, __uint_as_float(column_bias));
    }
    if constexpr (!SPARSE) {
      const u32 lane = thread % 32;
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const float2 bits{__uint_as_float(block_masks[half].x), __uint_as_float(block_masks[half].y)};
        if (lane < COLUMNS / 8) store_shared(masks(thread / 32) + half * COLUMNS + lane * 8, bits);
      }
    }
  }

  // Rounds the warp's 16 rows of a box, a strip of 16 columns at a time.
  DEVICE void stage_box(u32 to, int box, const float (&sums)[SLABS][COLUMNS / 2], u32 thread) const {
    const u32 warp = thread / 32;
    const u32 lane = thread % 32;
    UNROLL
    for (int strip = 0; strip < BOX_COLUMNS / 16; ++strip) {
      const int slab = box / SLAB_BOXES;
      const int at = box % SLAB_BOXES * BOX_COLUMNS + 16 * strip;
      u32 words[4];
      UNROLL
      for (int i = 0; i < 4; ++i) {
        float low = sums[slab][at / 2 + 2 * i];
        float high = sums[slab][at / 2 + 2 * i + 1];
        if constexpr (BIAS && TRANSPOSED) {
          low += row_bias[slab][i % 2];
          high += row_bias[slab][i % 2];
        } else if constexpr (BIAS) {
          const float2 pair = unpack(__float_as_uint(load_shared_float(side() + 2 * (at + i / 2 * 8) + lane % 4 * 4)));
          low += pair.x;
          high += pair.y;
        }
        words[i] = pack(low, high);
        if constexpr (!SPARSE) words[i] &= pair_mask(masks(warp) + i % 2 * COLUMNS + at + i / 2 * 8, lane);
      }
      if constexpr (TRANSPOSED) {
        store_matrices_transposed(
            to + Tile<BOX_COLUMNS, 64, 64>::offset(16 * strip + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2),
            words);
      } else {
        store_matrices(to + Tile<64, 64, 64>::offset(16 * warp + lane % 16, 2 * strip + lane / 16), words[0], words[1],
                       words[2], words[3]);
      }
    }
  }

  // All ones in each half that the mask of an 8 x 8 block keeps, for this lane's two elements of it.
  static DEVICE u32 pair_mask(u32 block_mask, u32 lane) {
    const u32 shift = lane / 4 % 2 * 4 + lane % 2 * 2;
    u32 bits;
    asm volatile("ld.shared.u8 %0, [%1];"
                 : "=r"(bits)
                 : "r"(block_mask + lane / 16 * 4 + (lane & 2) + lane / 8 % 2)
                 : "memory");
    // The two bits become the signs of bytes 0 and 2, which prmt spreads.
    asm("prmt.b32 %0, %1, 0, 0xaa88;" : "=r"(bits) : "r"(bits * (0x400080 >> shift)));
    return bits;
  }
};
