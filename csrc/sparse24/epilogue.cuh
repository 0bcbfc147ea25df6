// Takes a warpgroup's sums through shared memory to the result, with scales, a bias, an activation or a mask
// on the way.
#pragma once
#include "sparse24/fusion.cuh"

class Epilogue {
  u32 shared, group;
  int row, column;  // the warpgroup's first
  float row_bias[SLABS][2];
  u32 column_bias;  // a pair
  uint2 block_masks[2];
  float row_scale[SLABS][2];
  float2 column_scale;

  static DEVICE u32 bias_at(const Params& p, int i) { return p.bias[min(i, (TRANSPOSED ? p.rows : p.columns) - 1)]; }
  static DEVICE float scale_at(const float* scales, int i, int count) { return scales ? scales[min(i, count - 1)] : 1; }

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
    if constexpr (FP8) {
      const int first = column + thread_here() % 128 * 2;
      column_scale = {scale_at(p.column_scales, first, p.columns), scale_at(p.column_scales, first + 1, p.columns)};
      UNROLL
      for (int i = 0; i < 2 * SLABS; ++i) {
        row_scale[i / 2][i % 2] = scale_at(p.row_scales, first_row + i / 2 * 64 + i % 2 * 8 + lane / 4, p.rows);
      }
    }
    if constexpr (READS_KEPT) places(p).prefetch(p.kept);
    if constexpr (READS_UP) places(p).prefetch(p.kept_up);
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

  DEVICE void write(const Params& p, const float (&sums)[SLABS][COLUMNS / 2]) const {
    const u32 thread = thread_here() % WARPGROUP_THREADS;
    share_vectors(thread);
    if constexpr (FUSION == KEEP) {
      const StripPlaces where = places(p);
      UNROLL
      for (int strip = 0; strip < ALL_STRIPS; ++strip) {
        float values[8];
        finish_strip(values, strip, sums, thread);
        Strip{}.apply(p, where, strip, 0, values);
      }
    }
    if constexpr (RESULTS > 1) write_result<1>(p, sums, thread);
    if constexpr (RESULTS > 0) write_result<0>(p, sums, thread);
  }

 private:
  static constexpr int SLAB_BOXES = COLUMNS / BOX_COLUMNS;
  static constexpr int ALL_BOXES = SLABS * SLAB_BOXES;
  static constexpr int BOX_STRIPS = BOX_COLUMNS / 16;
  static constexpr int ALL_STRIPS = ALL_BOXES * BOX_STRIPS;

  DEVICE StripPlaces places(const Params& p) const { return {p, row + (int)warp_row(thread_here()), column}; }

  template <int Result>
  DEVICE void write_result(const Params& p, const float (&sums)[SLABS][COLUMNS / 2], u32 thread) const {
    const u32 staging = shared + STAGING_AT + group * BOXES * BOX_BYTES;
    const StripPlaces where = places(p);
    Strip inputs[ALL_STRIPS];
    int loaded = 0;
    auto load_from = [&](int first) {
      if (!(READS_KEPT || READS_UP) || first < loaded) return;
      loaded += Strip::batch_from(first, Result);
      UNROLL
      for (int strip = 0; strip < ALL_STRIPS; ++strip) {
        if (strip >= first && strip < loaded) inputs[strip].load(p, where, strip, Result);
      }
    };
    load_from(0);
    UNROLL
    for (int first = 0; first < ALL_BOXES; first += BOXES) {
      if (thread == 0) await_bulk_read();
      named_sync(1 + group, WARPGROUP_THREADS);
      UNROLL
      for (int strip = first * BOX_STRIPS; strip < (first + BOXES) * BOX_STRIPS && strip < ALL_STRIPS; ++strip) {
        float values[8];
        finish_strip(values, strip, sums, thread);
        if constexpr (FUSION != PLAIN) inputs[strip].apply(p, where, strip, Result, values);
        stage_strip(staging + (strip / BOX_STRIPS - first) * BOX_BYTES, strip, values, thread);
        load_from(strip + 1);
      }
      fence_async();
      named_sync(1 + group, WARPGROUP_THREADS);
      if (thread == 0) {
        UNROLL
        for (int box = first; box < first + BOXES && box < ALL_BOXES; ++box) {
          const int r = row + box / SLAB_BOXES * 64;
          const int c = column + box % SLAB_BOXES * BOX_COLUMNS;
          const u32 from = staging + (box - first) * BOX_BYTES;
          tma_store_matrix(Result ? p.second_out : p.out, from, TRANSPOSED ? r : c, TRANSPOSED ? c : r);
        }
        commit_bulk();
      }
    }
  }

  DEVICE u32 side() const { return shared + SIDE_AT + group * SIDE_BYTES; }
  DEVICE u32 masks(u32 warp) const { return side() + warp * 2 * COLUMNS; }

  DEVICE u32 column_scales() const { return side() + 2 * COLUMNS; }

  DEVICE void share_vectors(u32 thread) const {
    if (FP8 && thread < COLUMNS / 2) store_shared(column_scales() + 8 * thread, column_scale);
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

  // The thread's sums of a strip, 16 columns of its warp's 16 rows, with their scales and bias.
  DEVICE void finish_strip(float (&to)[8], int strip, const float (&sums)[SLABS][COLUMNS / 2], u32 thread) const {
    const int slab = strip / SLAB_STRIPS;
    const int at = strip % SLAB_STRIPS * 16;
    UNROLL
    for (int i = 0; i < 8; ++i) {
      const u32 own_column = at + column_of(i) + thread % 4 * 2;
      to[i] = sums[slab][at / 2 + i];
      if constexpr (FP8) to[i] *= row_scale[slab][half_of(i)] * shared_value<float>(column_scales() + 4 * own_column);
      if constexpr (BIAS && TRANSPOSED) {
        to[i] += row_bias[slab][half_of(i)];
      } else if constexpr (BIAS) {
        const float2 pair = unpack(shared_value<u32>(side() + 2 * (own_column - i % 2)));
        to[i] += i % 2 ? pair.y : pair.x;
      }
    }
  }

  // A plain load, which the compiler may merge with its neighbours.
  template <class T>
  static DEVICE T shared_value(u32 address) {
    return *(const T*)__cvta_shared_to_generic(address);
  }

  // Rounds a strip into its box.
  DEVICE void stage_strip(u32 box, int strip, const float (&values)[8], u32 thread) const {
    const u32 warp = thread / 32;
    const u32 lane = thread % 32;
    const int in_box = strip % BOX_STRIPS;
    u32 words[4];
    pack(words, values);
    if constexpr (!SPARSE) {
      UNROLL
      for (int i = 0; i < 4; ++i) words[i] &= pair_mask(masks(warp) + i % 2 * COLUMNS + 16 * strip + i / 2 * 8, lane);
    }
    if constexpr (TRANSPOSED) {
      const u32 offset =
          Tile<BOX_COLUMNS, 64, 64>::offset(16 * in_box + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
      store_matrices_transposed(box + offset, words);
    } else {
      const u32 offset = Tile<64, 64, 64>::offset(16 * warp + lane % 16, 2 * in_box + lane / 16);
      store_matrices(box + offset, words[0], words[1], words[2], words[3]);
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
