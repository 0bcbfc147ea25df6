// The main loop with both products in 8 bits: INT8 for Q and K, and FP8 for the weights and V. docs/kernels.md says why
// it needs no exponential for each score.
//
// A tile's weights are relative to its own maximum, and its product with V starts from zero, since the tensor cores
// keep only 14 bits of an FP8 sum. That product is then scaled and added in float32. Rows of ones after V give its sums
// too.
#pragma once
#include "fmha/forward/modifiers.cuh"
#include "fmha/forward/visible.cuh"

// The tensor map orders the keys of each 16 so that a thread's scores are the weights that it must supply.
__host__ __device__ constexpr int key_of(int i) { return i / 8 * 16 + i / 4 % 2 * 2 + i % 2; }

// Without --use_fast_math's flush to zero. The bits of a denormal number are an integer, so these do integer arithmetic
// at the rate of floats, with rounding and a lower bound of 0 for nothing.
DEVICE u32 saturated_fma(u32 integer, float factor, u32 addend) {
  float result;
  asm("fma.rn.sat.f32 %0, %1, %2, %3;"
      : "=f"(result)
      : "f"(__uint_as_float(integer)), "f"(factor), "f"(__uint_as_float(addend)));
  return __float_as_uint(result);
}

// Called by the producer's warps, before the block's first barrier.
DEVICE void write_ones(const Shared& shared) {
  constexpr int ONES = 0x38383838;
  constexpr int CHUNKS = SUM_ROWS * KEYS / 16;
  for (int i = threadIdx.x; i < V_STAGES * CHUNKS; i += WARPGROUP_THREADS) {
    const u32 stage = shared.v.buffers + i / CHUNKS * V_BYTES;
    store_shared(stage + VALUE_DIM * KEYS + i % CHUNKS * 16, int4{ONES, ONES, ONES, ONES});
  }
}

struct Fp8Mainloop {
  // The code of 448. Reading codes as eighths of an octave errs by 0 to 6%, and at this one by the mean of that.
  static constexpr u32 TOP_CODE = 126;
  static constexpr float TOP_WEIGHT_LOG2 = 8.807354922057604f;
  static constexpr int HIDDEN = -(1 << 30);
  // By how many powers of two a tile's maximum may pass row_max before the output is rescaled.
  static constexpr float HEADROOM = 8;
  // The columns of V in one product.
  static constexpr int COLUMNS = VALUE_DIM > 128 ? 128 : VALUE_DIM;
  static_assert(!FP8_WEIGHTS || (KEYS == 128 && VALUE_DIM <= 2 * COLUMNS && !OVERLAP));

  using Codes = u32[KEYS / 8];

  const Params& p;
  Shared& shared;
  const TileRange tiles;
  const Edges edges;
  const Scale query_scale;
  Output& o;
  Softmax& softmax;

  const u32 queries = shared.q.buffer();

  DEVICE void run() {
    UNROLL
    for (int i = 0; i < VALUE_DIM / 2; ++i) o[i] = 0;
    NO_UNROLL
    for (int tile = tiles.begin; tile < tiles.end; ++tile) step(tile);
    if constexpr (!STAGE_OUTPUT) barrier_arrive_warp(shared.q.empty());
    // The epilogue adds up each quad.
    softmax.sum[0] /= 4;
    softmax.sum[1] /= 4;
  }

  DEVICE void issue_scores(Integers& x) const {
    wgmma_fence();
    UNROLL
    for (int i = 0; i < HEAD_DIM / 16; ++i) {
      wgmma_int8(x, QTile::over_columns(queries, i), KTile::over_columns(shared.k.buffer(), i), i > 0);
    }
    wgmma_commit();
  }

  DEVICE void step(int tile) {
    Integers x;
    shared.k.await_full();
    issue_scores(x);
    wgmma_wait<0>();
    const TileScale scale = read_word<TileScale>(shared.tile_scale());
    pin(x);
    shared.k.release();
    if (!edges.whole_tiles(p.schedule.band).has(tile)) hide(x, tile);
    Codes codes;
    float share[2];
    encode(codes, share, x, scale.of_keys);
    const float factor[2] = {share[0] * scale.of_values, share[1] * scale.of_values};

    shared.v.await_full();
    if constexpr (VALUE_DIM > COLUMNS) {
      float first[COLUMNS / 2];
      issue_values(first, codes, 0);
      wgmma_wait<0>();
      promote<0>(first, factor);
    }
    float last[(COLUMNS + SUM_ROWS) / 2];
    issue_values(last, codes, VALUE_DIM - COLUMNS);
    wgmma_wait<0>();
    shared.v.release();
    promote<VALUE_DIM - COLUMNS>(last, factor);
    UNROLL
    for (int r = 0; r < 2; ++r) softmax.sum[r] = fmaf(last[COLUMNS / 2 + 2 * r], share[r], softmax.sum[r]);
  }

  DEVICE void hide(Integers& x, int tile) const {
    const Band& band = p.schedule.band;
    const int first = tile * KEYS + 4 * (thread_here() % 4);
    const int diagonal = edges.diagonal + upper_row() - first;
    UNROLL
    for (int i = 0; i < KEYS / 2; ++i) {
      const int end = min(diagonal + 8 * half_of(i) + band.right + 1, edges.keys - first);
      x[i] = key_of(i) < end && key_of(i) >= diagonal + 8 * half_of(i) - band.left ? x[i] : HIDDEN;
    }
  }

  // `share` is what the tile's weights count for, relative to row_max.
  DEVICE void encode(Codes& codes, float (&share)[2], const Integers& x, float of_keys) {
    int top[2];
    float eighths[2], largest[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      top[r] = row_max(x, r);
      const float given = query_scale.of_row[r] * of_keys * p.scale_log2;
      const float scale = given < 0 ? NAN : max_keeping_nan(given, LEAST_SCALE);
      eighths[r] = -8 * scale;
      largest[r] = top[r] == HIDDEN ? -INFINITY : top[r] * scale;
    }
    UNROLL
    for (int word = 0; word < KEYS / 8; ++word) {
      const int r = word % 2;
      auto code = [&](int i) { return saturated_fma(top[r] - x[word / 2 * 8 + 2 * r + i], eighths[r], TOP_CODE); };
      codes[word] = __byte_perm(saturated_fma(code(1), 256, code(0)), saturated_fma(code(5), 256, code(4)), 0x5410);
    }
    const float (&row_max)[2] = softmax.row_max;
    if (__any_sync(ALL_LANES, largest[0] > row_max[0] + HEADROOM | largest[1] > row_max[1] + HEADROOM)) raise(largest);
    UNROLL
    for (int r = 0; r < 2; ++r) {
      share[r] = top[r] == HIDDEN ? 0.f : fast_exp2(largest[r] - row_max[r] - TOP_WEIGHT_LOG2);
    }
  }

  static DEVICE int row_max(const Integers& x, int r) {
    int top[2];
    UNROLL
    for (int i = 0; i < KEYS / 8; ++i) {
      const int pair = max(x[4 * i + 2 * r], x[4 * i + 2 * r + 1]);
      top[i % 2] = i < 2 ? pair : max(top[i % 2], pair);
    }
    int own = max(top[0], top[1]);
    own = max(own, __shfl_xor_sync(ALL_LANES, own, 1));
    return max(own, __shfl_xor_sync(ALL_LANES, own, 2));
  }

  DEVICE void raise(const float (&largest)[2]) {
    float factor[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      factor[r] = largest[r] > softmax.row_max[r] ? fast_exp2(softmax.row_max[r] - largest[r]) : 1.f;
      softmax.row_max[r] = fmaxf(softmax.row_max[r], largest[r]);
      softmax.sum[r] *= factor[r];
    }
    UNROLL
    for (int i = 0; i < VALUE_DIM / 2; ++i) o[i] *= factor[half_of(i)];
  }

  template <int N>
  DEVICE void issue_values(float (&sums)[N], const Codes& codes, int first_column) const {
    const u32 rows = shared.v.buffer() + first_column * KEYS;
    wgmma_fence();
    UNROLL
    for (int i = 0; i < KEYS / 32; ++i) wgmma_fp8(sums, codes + 4 * i, TransposedVTile::over_columns(rows, i), i > 0);
    wgmma_commit();
  }

  template <int FirstColumn, int N>
  DEVICE void promote(float (&sums)[N], const float (&factor)[2]) {
    pin(sums);
    UNROLL
    for (int i = 0; i < COLUMNS / 2; ++i)
      o[FirstColumn / 2 + i] = fmaf(sums[i], factor[half_of(i)], o[FirstColumn / 2 + i]);
  }
};
